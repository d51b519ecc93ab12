// One forward pass: what the engine asks for, and the checked form that operations read.
#pragma once

#include <future>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "runtime/memory.h"
#include "runtime/pool.h"

namespace rorqual {

// These mirror rorqual.backends.step and rorqual.request, which explain the fields.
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
  std::vector<int> pages;
};

struct Read {
  int row;
  std::optional<int> token;
  Sampling sampling;
  std::vector<int> history;
  int prompt_length;
  std::optional<int> logprobs;
  bool keep_logits;
  bool masked = false;
};

using Mask = std::vector<uint8_t>;

struct Result {
  int token = 0;
  std::optional<float> logprob;
  std::vector<std::pair<int, float>> top;
  std::vector<float> logits;
};

// Consecutive tokens of one sequence, which attend together.
struct Tile {
  static constexpr int kTokens = 16;
  int start, count;
  int rows[kTokens];
  const int* pages;
  int64_t first_partial = -1;  // Where its spans' results are kept, if they are separate tasks.

  int spans() const { return divide_up(start + count, kSpanTokens); }
  bool is_split() const { return first_partial >= 0; }
};

// A unit of attention work for each KV head: all of one tile, or one span of split tiles. Tiles
// join a piece where they have the same pages, so a prefix that streams share is read once.
struct Piece {
  int first_span, end_span;
  int tokens = 0, count = 0;  // At most Tile::kTokens.
  const Tile* tiles[Tile::kTokens] = {};

  std::span<const Tile* const> members() const { return {tiles, size_t(count)}; }
  void add(const Tile& tile) {
    tiles[count++] = &tile;
    tokens += tile.count;
  }
};

struct Limits {
  int rows, reads, vocab_size;
};

class Step : public Job {
 public:
  // Throws unless every index is in range. `previous` holds the tokens that ~index stands for.
  Step(std::vector<Chunk> chunks, std::vector<Read> reads, const Limits& limits, const Pages& pages,
       std::shared_ptr<const std::vector<Result>> previous, int threads);

  const Pages& pages;
  const std::vector<Read> reads;
  const std::shared_ptr<std::vector<Result>> results;

  // By row. Rows that are read come first and in order, so work for the logits takes a prefix.
  std::vector<int> tokens, positions;

  std::vector<Tile> tiles;
  std::vector<Piece> pieces;
  std::vector<const Tile*> split_tiles;  // Those with several pieces.
  size_t partial_count = 0;              // One for each token and span of those tiles.
  std::unique_ptr<float[]> partials;

  std::vector<size_t> op_phases;  // Where each operation's phases begin, and the last's end.

  int rows() const { return tokens.size(); }

  // Masks arrive while the step runs, one for each read. Only the first call counts.
  void allow(std::vector<Mask> masks);
  // Waits for them, and throws unless this one is empty or fits the vocabulary.
  const Mask& mask(int read, int vocab_size) const;

 private:
  void lay_out_rows(int count);
  void cut_pieces(int threads);

  const std::vector<Chunk> chunks_;
  std::once_flag allowed_;
  std::promise<std::vector<Mask>> promised_masks_;
  const std::shared_future<std::vector<Mask>> masks_ = promised_masks_.get_future();
};

}  // namespace rorqual
