#include "runtime/step.h"

#include <algorithm>

namespace rorqual {
namespace {

bool all_within(const std::vector<int>& values, int low, int end) {
  return std::all_of(values.begin(), values.end(), [&](int v) { return low <= v && v < end; });
}

void check_chunk(const Chunk& chunk, const Limits& limits, int pages, int carried) {
  require(!chunk.tokens.empty(), "a chunk is empty");
  require(all_within(chunk.tokens, -carried, limits.vocab_size), "a token id is out of range");
  require(chunk.start >= 0 && chunk.start + chunk.tokens.size() <= kMaxWidth,
          "a position is out of range");
  require(chunk.start + chunk.tokens.size() <= chunk.pages.size() * kPageTokens,
          "a chunk has too few pages");
  require(all_within(chunk.pages, 0, pages), "a page is out of range");
}

void check_read(const Read& read, int vocab_size) {
  const auto is_token = [&](int id) { return 0 <= id && id < vocab_size; };
  require(is_token(read.token.value_or(0)) && all_within(read.history, 0, vocab_size),
          "a token id is out of range");
  for (const auto& [id, bias] : read.sampling.logit_bias) {
    require(is_token(id), "a biased token id is out of range");
  }
  require(read.logprobs.value_or(0) >= 0 && read.prompt_length >= 0, "a count is negative");
}

// The pages of the spans that all of a tile's tokens see whole.
std::span<const int> whole_spans(const Tile& tile) {
  return {tile.pages, size_t(tile.start / kSpanTokens * kSpanPages)};
}

// Whether `tile` can join a piece of this many tokens, led by `lead`, in one span.
bool can_join(const Tile& lead, int tokens, const Tile& tile, int span) {
  const size_t end = (span + 1) * kSpanPages;
  return tokens + tile.count <= Tile::kTokens &&
         end <= std::min(whole_spans(lead).size(), whole_spans(tile).size()) &&
         std::equal(lead.pages + end - kSpanPages, lead.pages + end, tile.pages + end - kSpanPages);
}

}  // namespace

Step::Step(std::vector<Chunk> chunks, std::vector<Read> wanted, const Limits& limits,
           const Pages& pages, std::shared_ptr<const std::vector<Result>> previous, int threads)
    : pages(pages),
      reads(std::move(wanted)),
      results(std::make_shared<std::vector<Result>>(reads.size())),
      chunks_(std::move(chunks)) {
  size_t count = 0;
  for (const Chunk& chunk : chunks_) {
    check_chunk(chunk, limits, pages.count, previous->size());
    count += chunk.tokens.size();
  }
  require(0 < count && count <= size_t(limits.rows), "the step has no tokens, or too many");
  require(reads.size() <= size_t(limits.reads), "the step has too many reads");
  int last_row = -1;
  for (const Read& read : reads) {
    require(last_row < read.row && read.row < int(count), "read rows must rise within the step");
    check_read(read, limits.vocab_size);
    last_row = read.row;
  }

  lay_out_rows(count);
  cut_pieces(threads);
  add(1, [this, previous](int) {
    for (int& token : tokens) {
      if (token < 0) token = (*previous)[~token].token;
    }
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
  tokens.resize(count);
  positions.resize(count);
  int given_row = 0;
  size_t next_read = 0, next_unread = reads.size();
  for (const Chunk& chunk : chunks_) {
    for (size_t i = 0; i < chunk.tokens.size(); ++i, ++given_row) {
      const bool is_read = next_read < reads.size() && reads[next_read].row == given_row;
      const int row = is_read ? next_read++ : next_unread++;
      tokens[row] = chunk.tokens[i];
      positions[row] = chunk.start + i;
      if (i % Tile::kTokens == 0) tiles.push_back({positions[row], 0, {}, chunk.pages.data()});
      tiles.back().rows[tiles.back().count++] = row;
    }
  }
}

// A tile is split if it can share pieces, or if it has much of the work, as one long decode has.
void Step::cut_pieces(int threads) {
  const auto work = [](const Tile& tile) { return int64_t(tile.count) * tile.spans(); };
  int64_t total = 0;
  std::vector<Tile*> sorted;  // So that tiles with the same first pages are neighbours.
  for (Tile& tile : tiles) {
    total += work(tile);
    sorted.push_back(&tile);
  }
  std::stable_sort(sorted.begin(), sorted.end(), [](const Tile* a, const Tile* b) {
    return std::ranges::lexicographical_compare(whole_spans(*a), whole_spans(*b));
  });

  int longest = 0;
  for (size_t i = 0; i < sorted.size(); ++i) {
    Tile& tile = *sorted[i];
    const auto shares_with = [&](size_t j) {
      return j < sorted.size() && can_join(*sorted[j], sorted[j]->count, tile, 0);
    };
    const bool is_large = tile.spans() > 1 && work(tile) * 2 * threads > total;
    if (is_large || shares_with(i - 1) || shares_with(i + 1)) {
      split_tiles.push_back(&tile);
      tile.first_partial = partial_count;
      partial_count += work(tile);
      longest = std::max(longest, tile.spans());
    } else {
      pieces.push_back({0, tile.spans()});
      pieces.back().add(tile);
    }
  }

  for (int span = 0; span < longest; ++span) {
    const size_t first = pieces.size();
    for (const Tile* tile : split_tiles) {
      if (span >= tile->spans()) continue;
      if (pieces.size() == first ||
          !can_join(*pieces.back().tiles[0], pieces.back().tokens, *tile, span)) {
        pieces.push_back({span, span + 1});
      }
      pieces.back().add(*tile);
    }
  }
}

}  // namespace rorqual
