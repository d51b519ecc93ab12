#include "runtime/tiling.h"

#include <algorithm>

namespace rorqual {
namespace {

constexpr int kFewTokens = 8;

// The pages of the first spans, as far as all of a tile's tokens see them whole.
std::span<const int> whole_spans(const Tile& tile) {
  const int keys = tile.begins[tile.count - 1] == 0 ? tile.start : 0;
  return {tile.pages, size_t(keys / kSpanTokens * kSpanPages)};
}

// Whether `tile` can join a piece of this many tokens, led by `lead`, in one span.
bool can_join(const Tile& lead, int tokens, const Tile& tile, int span) {
  const size_t end = (span + 1) * kSpanPages;
  return tokens + tile.count <= Tile::kTokens &&
         end <= std::min(whole_spans(lead).size(), whole_spans(tile).size()) &&
         std::equal(lead.pages + end - kSpanPages, lead.pages + end, tile.pages + end - kSpanPages);
}

int64_t work(const Tile& tile) { return int64_t(tile.count) * tile.spans(); }

}  // namespace

// A tile is split if it can share pieces, or if one of its heads has much of the work. A tile of
// few tokens is bound by memory, and is split sooner, to read that in order.
Tiling::Tiling(const Pages& pages, std::vector<Tile> given, int threads, int kv_heads,
               size_t partial_floats)
    : pages(pages), tiles(std::move(given)) {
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
  size_t partial_count = 0;
  for (size_t i = 0; i < sorted.size(); ++i) {
    Tile& tile = *sorted[i];
    const auto shares_with = [&](size_t j) {
      return j < sorted.size() && can_join(*sorted[j], sorted[j]->count, tile, 0);
    };
    const int parts = tile.count > kFewTokens ? kv_heads : 1;
    const bool is_large = tile.spans() > 1 && work(tile) * 2 * threads > total * parts;
    if (is_large || shares_with(i - 1) || shares_with(i + 1)) {
      split_tiles.push_back(&tile);
      tile.first_partial = partial_count;
      partial_count += work(tile) + tile.count;
      longest = std::max(longest, tile.spans());
    } else {
      pieces.push_back({tile.first_span(), tile.end_span()});
      pieces.back().add(tile);
    }
  }
  whole_pieces = pieces.size();
  partials.reset(new float[partial_count * partial_floats]);

  for (int nth = 0; nth < longest; ++nth) {
    const size_t first = pieces.size();
    for (const Tile* tile : split_tiles) {
      if (nth >= tile->spans()) continue;
      const int span = tile->first_span() + nth;
      if (pieces.size() == first ||
          !can_join(*pieces.back().tiles[0], pieces.back().tokens, *tile, span)) {
        pieces.push_back({span, span + 1});
      }
      pieces.back().add(*tile);
    }
  }
}

// Whole tiles go head by head, so that a head's keys stay in the CPU's caches. The others go span
// by span, since a page's heads follow each other in memory.
std::pair<const Piece&, int> Tiling::task(int index, int kv_heads) const {
  index %= pieces.size() * kv_heads;
  if (index < whole_pieces * kv_heads) return {pieces[index % whole_pieces], index / whole_pieces};
  return {pieces[index / kv_heads], index % kv_heads};
}

}  // namespace rorqual
