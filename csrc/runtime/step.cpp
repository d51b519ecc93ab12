#include "runtime/step.h"

#include <algorithm>

namespace rorqual {
namespace {

bool all_within(std::span<const int> values, int low, int end) {
  return std::all_of(values.begin(), values.end(), [&](int v) { return low <= v && v < end; });
}

void check_chunk(const Chunk& chunk, const Limits& limits, int carried) {
  require(!chunk.tokens.empty(), "a chunk is empty");
  require(all_within(chunk.tokens, -carried, limits.vocab_size), "a token id is out of range");
  require(chunk.start >= 0 && chunk.start + chunk.tokens.size() <= kMaxWidth,
          "a position is out of range");
  require(all_within(chunk.before, -1, limits.vocab_size), "a token id is out of range");
  require(0 <= chunk.attention_start && chunk.attention_start <= chunk.start,
          "an attention start is out of range");
  require(chunk.rope_positions.empty() || chunk.rope_positions.size() == chunk.tokens.size(),
          "the positions for RoPE do not fit the tokens");
  for (const auto& axes : chunk.rope_positions) {
    require(all_within(axes, 0, kMaxWidth), "a position is out of range");
  }
  int earliest = 0;
  for (const auto& [first, after] : chunk.image_spans) {
    require(earliest <= first && first < after && after <= chunk.end(),
            "an image's span is out of range");
    earliest = after;
  }
}

void check_read(const LogitsRequest& read, int vocab_size) {
  const auto is_token = [&](int id) { return 0 <= id && id < vocab_size; };
  require(is_token(read.token.value_or(0)) && all_within(read.history, 0, vocab_size),
          "a token id is out of range");
  for (const auto& [id, bias] : read.sampling.logit_bias) {
    require(is_token(id), "a biased token id is out of range");
  }
  require(read.logprobs.value_or(0) >= 0 && read.prompt_length >= 0, "a count is negative");
  require(0 <= read.drafts && read.drafts <= read.row, "a read's drafts are not in the step");
}

}  // namespace

void Tally::add(std::span<const int> tokens, int prompt_length) {
  for (const int token : tokens) {
    const auto [place, is_new] = places_.try_emplace(token, entries_.size());
    if (is_new) entries_.emplace_back(token, 0);
    entries_[place->second].second += length_++ >= prompt_length;
  }
}

int Tally::uses(int token) const {
  const auto place = places_.find(token);
  return place == places_.end() ? 0 : entries_[place->second].second;
}

Step::Step(std::vector<Chunk> asked, std::vector<LogitsRequest> wanted, const Limits& limits,
           std::shared_ptr<const std::vector<Result>> previous)
    : chunks(std::move(asked)),
      reads(std::move(wanted)),
      results(std::make_shared<std::vector<Result>>(reads.size())) {
  size_t count = 0;
  for (const Chunk& chunk : chunks) {
    check_chunk(chunk, limits, previous->size());
    count += chunk.tokens.size();
  }
  require(0 < count && count <= size_t(limits.rows), "the step has no tokens, or too many");
  require(reads.size() <= size_t(limits.reads), "the step has too many reads");
  int last_row = -1;
  for (const LogitsRequest& read : reads) {
    require(last_row < read.row && read.row < int(count), "read rows must rise within the step");
    check_read(read, limits.vocab_size);
    last_row = read.row;
  }

  lay_out_rows(count);
  add(1, [this, previous](int) {
    for (int& token : tokens) {
      if (token < 0) token = (*previous)[~token].token;
    }
    for (const LogitsRequest& read : reads) read.tally->add(read.history, read.prompt_length);
  });
}

void Step::allow(std::vector<Mask> masks) {
  std::call_once(allowed_, [&] { promised_masks_.set_value(std::move(masks)); });
}

const Mask& Step::mask(int read, int vocab_size) const {
  const std::vector<Mask>& masks = masks_.get();
  require(masks.size() == reads.size(), "the step lacks a mask for each read");
  require(masks[read].empty() || masks[read].size() == size_t(divide_up(vocab_size, 8)),
          "a mask does not fit the vocabulary");
  return masks[read];
}

void Step::lay_out_rows(int count) {
  enum { kRead, kLate, kEarly };
  std::vector<int> kinds;
  for (const Chunk& chunk : chunks) {
    for (int i = 0; i < int(chunk.tokens.size()); ++i) {
      kinds.push_back(chunk.start + i >= chunk.decoder_start ? kLate : kEarly);
    }
  }
  for (const LogitsRequest& read : reads) kinds[read.row] = kRead;
  late_rows = count - std::ranges::count(kinds, kEarly);

  tokens.resize(count);
  positions.resize(count);
  embeddings.resize(count);
  chunk_of.resize(count);
  ranks_.resize(count);
  int next[] = {0, int(reads.size()), late_rows};
  for (const Chunk& chunk : chunks) {
    firsts_.push_back(rows_.size());
    for (size_t i = 0; i < chunk.tokens.size(); ++i) {
      const int row = next[kinds[rows_.size()]]++;
      ranks_[row] = rows_.size();
      rows_.push_back(row);
      tokens[row] = chunk.tokens[i];
      positions[row] = chunk.start + i;
      chunk_of[row] = &chunk;
      if (const auto floats = chunk.embeddings.find(i); floats != chunk.embeddings.end()) {
        embeddings[row] = &floats->second;
      }
    }
  }
}

int Step::token_before(int row, int back) const {
  const Chunk& chunk = *chunk_of[row];
  if (const int beyond = chunk.start - (positions[row] - back); beyond > 0) {
    return size_t(beyond) <= chunk.before.size() ? chunk.before.end()[-beyond] : -1;
  }
  const int earlier = rows_[ranks_[row] - back];
  return embeddings[earlier] ? -1 : tokens[earlier];
}

std::vector<int> Step::tokens_up_to(int row, int count) const {
  std::vector<int> last;
  for (int rank = ranks_[row] - count; rank <= ranks_[row]; ++rank) {
    last.push_back(tokens[rows_[rank]]);
  }
  return last;
}

void Step::check_recurrent(const Pages& blocks) const {
  const auto is_block = [&](int block) { return 0 <= block && block < blocks.count; };
  for (const Chunk& chunk : chunks) {
    require(is_block(chunk.recurrent_block), "a recurrent block is out of range");
    require(0 <= chunk.pending && chunk.pending <= std::min(kMostTentative, chunk.start) &&
                0 <= chunk.tentative && chunk.tentative <= kMostTentative &&
                chunk.settled() >= chunk.start,
            "too many tokens are pending or tentative");
    for (const auto& [position, block] : chunk.snapshots) {
      require(is_block(block) && position % kPageTokens == 0 && chunk.start < position &&
                  position <= chunk.end(),
              "a snapshot is out of range");
    }
  }
}

std::vector<Tile> Step::tiles(int window, const Pages& pages, int rows) const {
  std::vector<Tile> tiles;
  for (const Chunk& chunk : chunks) {
    const std::span<const int> table = window ? chunk.window_pages : chunk.pages;
    const int end_page = divide_up(chunk.end(), kPageTokens);
    const int first_page = chunk.first_key(chunk.start, window) / kPageTokens;
    require(size_t(end_page) <= table.size(), "a chunk has too few pages");
    require(all_within(table.first(end_page).subspan(first_page), 0, pages.count),
            "a page is out of range");
    int t = 0;
    for (const int row : rows_of(chunk)) {
      if (row >= rows) {
        t = 0;
        continue;
      }
      const int position = positions[row];
      if (t == 0) tiles.push_back({position, 0, window ? 0 : chunk.kept, table.data()});
      Tile& tile = tiles.back();
      tile.count = t + 1;
      tile.rows[t] = row;
      tile.begins[t] = chunk.first_key(position, window);
      tile.ends[t] = chunk.end_key(position, window);
      t = (t + 1) % Tile::kTokens;
    }
  }
  return tiles;
}

}  // namespace rorqual
