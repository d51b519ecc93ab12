// Panel products: the order in which tiles walk the weights, and what they prefetch.
#pragma once

#include "kernels/tiles.h"

namespace rorqual {
namespace {

// Blocks of a panel that stay in the L1 cache while every tile of rows passes over them.
constexpr int kStretch = 16;
constexpr size_t kStretchBytes = kStretch * sizeof(ScaledBlock<8>);

// These two give `multiply_panels` one view of all formats, in blocks of kBlock inputs.
template <class Codec>
struct IntegerBlocks {
  static constexpr int kMostRows = lesser(kMostDotRows, Codec::kDirectRows);
  static constexpr int kBestRows = lesser(kDotRows, kMostRows);
  static constexpr size_t kBytes = Codec::kBytes;
  static constexpr int kPrefetches = kHalves * kBlockLines<Codec>;

  template <int kRows>
  [[gnu::noinline]] static void add(const void* panel, int first, int count,
                                    const void* const* rows, int skip, float* out,
                                    Prefetcher& prefetcher) {
    integer_tile<Codec, kRows>(panel, first, count, rows, skip, out, prefetcher);
  }
};

template <class Codec>
struct FloatBlocks {
  static constexpr int kBestRows = kFloatRows, kMostRows = kFloatRows;
  static constexpr size_t kBytes = Codec::kBytes;
  static constexpr int kPrefetches = kBlock;

  template <int kRows>
  [[gnu::noinline]] static void add(const void* panel, int first, int count,
                                    const void* const* rows, int skip, float* out,
                                    Prefetcher& shared_prefetcher) {
    const float* x[kRows];
    for (int r = 0; r < kRows; ++r) x[r] = static_cast<const float*>(rows[r]) + skip * kBlock;
    Prefetcher prefetcher = shared_prefetcher;
    for (int lane = 0; lane < kPanel; lane += kFloatWide<kRows> * kLanes) {
      Sums<kRows, kFloatWide<kRows>> sums(skip ? out + lane : nullptr, kPanel);
      add_floats(Codec::at(panel, first), lane, count * kBlock, x, 0, sums, prefetcher);
      sums.write(out + lane, kPanel);
    }
    shared_prefetcher = prefetcher;
  }
};

// Passes every tile of rows over blocks [first, first + count), which stand for those from `skip`.
// Meanwhile the tiles share the prefetching of as many blocks of `bytes` each, from `next`.
template <class Blocks>
void add_stretch(const PanelProduct& p, const void* panel, int first, int count, int skip,
                 float* out, uintptr_t next, size_t bytes) {
  const int most = p.count > 2 * Blocks::kMostRows ? Blocks::kBestRows : Blocks::kMostRows;
  const size_t steps = (p.count + most - 1) / most * Blocks::kPrefetches;
  Prefetcher prefetcher(nullptr, next, (bytes + steps - 1) / steps);
  for_tiles<Blocks::kMostRows>(p.count, most, [&]<int kRows>(int row) {
    Blocks::template add<kRows>(panel, first, count, p.rows + row, skip, out + row * kPanel,
                                prefetcher);
  });
}

// Calls f(panel, first block, count, the address one stretch ahead) for each stretch.
template <class F>
void for_stretches(const PanelProduct& p, size_t block_bytes, F f) {
  const int blocks = p.inputs / kBlock, length = kStretchBytes / block_bytes;
  for (int i = 0; i < p.panel_count; ++i) {
    for (int b = 0, count; b < blocks; b += count) {
      count = next_tile(blocks - b, lesser(length, kStretch));
      f(i, b, count, reinterpret_cast<uintptr_t>(p.panels[i]) + b * block_bytes + kStretchBytes);
    }
  }
}

template <class Blocks>
void multiply_panels(const PanelProduct& p) {
  if (p.interleaved && p.count <= Blocks::kMostRows) {
    constexpr size_t kNear = 384, kPace = Blocks::kBytes / Blocks::kPrefetches;
    return with_constant<Blocks::kMostRows>(p.count, [&]<int kRows>() {
      for (int b = 0; b < p.inputs / kBlock; ++b) {
        for (int i = 0; i < p.panel_count; ++i) {
          Prefetcher near(p.panels[i], b * Blocks::kBytes + kNear, kPace);
          Blocks::template add<kRows>(p.panels[i], b, 1, p.rows, b, p.out[i], near);
        }
      }
    });
  }
  for_stretches(p, Blocks::kBytes, [&](int i, int first, int count, uintptr_t next) {
    add_stretch<Blocks>(p, p.panels[i], first, count, first, p.out[i], next, Blocks::kBytes);
  });
}

// Unpacks each stretch into the L1 cache, as the blocks of `Bytes`.
template <class Codec, class Bytes, class Blocks = IntegerBlocks<Bytes>>
void multiply_unpacked(const PanelProduct& p) {
  alignas(kLine) typename Bytes::Block blocks[kStretch];
  for_stretches(p, Codec::kBytes, [&](int i, int first, int count, uintptr_t next) {
    for (int b = 0; b < count; ++b) blocks[b].fill(Codec(p.panels[i], first + b));
    add_stretch<Blocks>(p, blocks, 0, count, first, p.out[i], next, Codec::kBytes);
  });
}

template <class From>
void multiply_integers(const PanelProduct& p) {
  if constexpr (From::kDirectRows > 0) {
    if (p.count <= From::kDirectRows) return multiply_panels<IntegerBlocks<From>>(p);
  }
  if constexpr (kAddsRuns<From>) {
    multiply_unpacked<From, Codec<BoundedBlock>>(p);
  } else {
    // Codes any shorter would gain nothing, and would take tiles of their own to compile.
    constexpr int kLeast = !kSumsInWords ? 8 : From::kParts == 1 ? 5 : 6;
    constexpr int kBits = kLeast < From::kBits ? From::kBits : kLeast;
    multiply_unpacked<From, Unpacked<kBits, From::kParts, From::kHasMin>>(p);
  }
}

inline void scale_rows(const PanelProduct& p) {
  for (int i = 0; i < p.panel_count && has_row_scales(p.format); ++i) {
    const float* scales = row_scales(p.format, p.panels[i], p.inputs);
    const F32 halves[] = {load(scales), load(scales + kLanes)};
    for (float* sums = p.out[i]; sums < p.out[i] + p.count * kPanel; sums += kPanel) {
      for (int h = 0; h < kHalves; ++h)
        store(sums + h * kLanes, load(sums + h * kLanes) * halves[h]);
    }
  }
}

}  // namespace
}  // namespace rorqual
