// How a step's attention is cut into tasks. No cut changes a bit.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/memory.h"

namespace rorqual {

// Consecutive tokens of one sequence, which attend together.
struct Tile {
  static constexpr int kTokens = 24;
  int start, count;
  int kept;  // Positions before this are cached already.
  const int* pages;
  int rows[kTokens] = {};
  int begins[kTokens] = {}, ends[kTokens] = {};  // The keys that each token sees. Neither falls.
  int64_t first_partial = -1;  // Where its spans' results are kept, if they are separate tasks.

  int first_span() const { return begins[0] / kSpanTokens; }
  int end_span() const { return divide_up(ends[count - 1], kSpanTokens); }
  int spans() const { return end_span() - first_span(); }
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

// It serves all the layers that have one size of window.
struct Tiling {
  // `partial_floats` is the most that a layer keeps for one token and span, and `kv_heads` the
  // fewest that one has.
  Tiling(const Pages& pages, std::vector<Tile> tiles, int threads, int kv_heads,
         size_t partial_floats);

  // A task's piece and KV head. After the last comes the first again.
  std::pair<const Piece&, int> task(int index, int kv_heads) const;

  const Pages& pages;
  std::vector<Tile> tiles;
  std::vector<Piece> pieces;
  int whole_pieces;                      // So many of the first are tiles that are not split.
  std::vector<const Tile*> split_tiles;  // Those with several pieces.
  std::unique_ptr<float[]> partials;     // For each token and span of those, and for its query.
};

}  // namespace rorqual
