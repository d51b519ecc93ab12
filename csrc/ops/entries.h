// Where a compressed cache lies in a page: its entries, then their index keys.
#pragma once

#include "ops/rounding.h"
#include "ops/sparse.h"

namespace rorqual::ops {

inline uint8_t* page_of(const Pass& pass, Slice slice, int row, int position) {
  const Chunk& chunk = *pass.step.chunk_of[row];
  const int page = (slice.window ? chunk.window_pages : chunk.pages)[position / kPageTokens];
  return reinterpret_cast<uint8_t*>(pass.tilings.at(slice.window).pages[page] + slice.offset);
}

inline int per_page(const Entries& e) { return kPageTokens / e.ratio; }

// How many entries the token in this row sees.
inline int visible(const Pass& pass, const Entries& e, int row) {
  return (pass.step.positions[row] + 1) / e.ratio;
}

inline uint8_t* entry_at(const Pass& pass, const Entries& e, int row, int entry) {
  return page_of(pass, e.slice, row, entry * e.ratio) + entry % per_page(e) * entry_bytes(e.dim);
}

// The keys of the kLanes entries around this one.
inline IndexBlock* keys_at(const Pass& pass, const Entries& e, int row, int entry) {
  uint8_t* keys = page_of(pass, e.slice, row, entry * e.ratio) + per_page(e) * entry_bytes(e.dim);
  return reinterpret_cast<IndexBlock*>(keys) +
         entry % per_page(e) / kLanes * (e.index_dim / kBlock);
}

inline void claim(Program& program, const Entries& e) {
  require(!e.slice.window, "entries do not fit a window");
  program.claim(e.slice, entries_bytes(e.ratio, e.dim, e.index_dim));
}

}  // namespace rorqual::ops
