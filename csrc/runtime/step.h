// One forward pass: what the engine asks for, and the checked form that operations read.
#pragma once

#include <array>
#include <deque>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/memory.h"
#include "runtime/pool.h"
#include "runtime/tiling.h"

namespace rorqual {

constexpr int kMostTentative = 8, kRopeAxes = 3;

// These mirror rorqual.backends.step and rorqual.core.request, which explain the fields.
struct Sampling {
  float temperature;
  int64_t top_k;
  float top_p, min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  std::map<int, float> logit_bias;
  uint64_t seed;
  uint32_t choice;
};

struct Chunk {
  std::vector<int> tokens;
  int start;
  std::vector<int> pages, window_pages = {};
  std::map<int, std::vector<float>> embeddings = {};
  int attention_start = 0, kept = 0;
  bool bidirectional = false;
  int decoder_start = 0;
  std::vector<int> before = {};
  int recurrent_block = 0, pending = 0, tentative = 0;
  std::map<int, int> snapshots = {};
  std::vector<std::array<int, kRopeAxes>> rope_positions = {};
  std::vector<std::pair<int, int>> image_spans = {};

  int end() const { return start + tokens.size(); }
  int settled() const { return end() - tentative; }  // Where recurrent state stands afterwards.

  // The keys that the token at a position sees, in a layer with this window or with none (0).
  int first_key(int position, int window) const {
    if (bidirectional) return std::max(attention_start, window ? start - window : 0);
    return window ? std::max(attention_start, position + 1 - window) : 0;
  }
  int end_key(int position, int window) const {
    for (const auto& [first, after] : image_spans) {
      if (window && first <= position && position < after) return after;
    }
    return bidirectional ? end() : position + 1;
  }
};

// How often a sequence has used each token, for penalties. It lasts from step to step, and each
// step adds what is new when it starts to run.
class Tally {
 public:
  // Adds the next tokens of the sequence. Those of its prompt are only noted, with no use counted.
  void add(std::span<const int> tokens, int prompt_length);
  int uses(int token) const;

  int length() const { return length_; }
  const std::vector<std::pair<int, int>>& entries() const { return entries_; }  // (token, uses)

 private:
  std::vector<std::pair<int, int>> entries_;
  std::unordered_map<int, int> places_;  // Of the tokens among the entries.
  int length_ = 0;
};

struct LogitsRequest {
  int row;
  std::optional<int> token;
  Sampling sampling;
  std::vector<int> history;  // Only what the tally lacks.
  int prompt_length;
  std::optional<int> logprobs;
  bool keep_logits;
  bool masked = false;
  int drafts = 0;
  std::shared_ptr<Tally> tally = std::make_shared<Tally>();
};

using Mask = std::vector<uint8_t>;

struct Result {
  int token = 0;
  std::optional<float> logprob;
  std::vector<std::pair<int, float>> top;
  std::vector<float> logits;
};

struct Limits {
  int rows, reads, vocab_size;
};

class Step : public Job {
 public:
  // Throws unless every index is in range. `previous` holds the tokens that ~index stands for.
  Step(std::vector<Chunk> chunks, std::vector<LogitsRequest> reads, const Limits& limits,
       std::shared_ptr<const std::vector<Result>> previous);
  Step() : results(std::make_shared<std::vector<Result>>()) {}  // Without tokens.

  const std::vector<Chunk> chunks;
  const std::vector<LogitsRequest> reads;
  const std::shared_ptr<std::vector<Result>> results;
  std::deque<std::vector<float>> emitted;    // One for each operation that hands out floats.
  std::vector<std::vector<float>> received;  // What the stage before has emitted.

  // By row. Rows that are read come first and in order, then the other late ones, so work for
  // either takes a prefix.
  std::vector<int> tokens, positions;
  std::vector<const std::vector<float>*> embeddings;  // Null for most.
  std::vector<const Chunk*> chunk_of;
  int late_rows = 0;

  std::vector<size_t> op_phases;  // Where each operation's phases begin, and the last's end.

  int rows() const { return tokens.size(); }

  // The token so many positions before a row's, or -1 for an image or for none.
  int token_before(int row, int back) const;

  // A row's token, after the `count` that come before it in the step.
  std::vector<int> tokens_up_to(int row, int count) const;

  // The rows of one of its chunks' tokens, in order.
  std::span<const int> rows_of(const Chunk& chunk) const {
    return {&rows_[firsts_[&chunk - chunks.data()]], chunk.tokens.size()};
  }

  // For the first `rows` rows, in layers with this window or with none (0). Throws unless the pages
  // that they touch are in range.
  std::vector<Tile> tiles(int window, const Pages& pages, int rows) const;
  // Throws unless the chunks' recurrent state lies within these blocks.
  void check_recurrent(const Pages& blocks) const;

  // Masks arrive while the step runs, one for each read. Only the first call counts.
  void allow(std::vector<Mask> masks);
  // Waits for them, and throws unless this one is empty or fits the vocabulary.
  const Mask& mask(int read, int vocab_size) const;

 private:
  void lay_out_rows(int count);

  std::vector<int> rows_;    // Of the chunks' tokens, in order.
  std::vector<int> ranks_;   // The reverse.
  std::vector<int> firsts_;  // Each chunk's first rank.
  std::once_flag allowed_;
  std::promise<std::vector<Mask>> promised_masks_;
  const std::shared_future<std::vector<Mask>> masks_ = promised_masks_.get_future();
};

}  // namespace rorqual
