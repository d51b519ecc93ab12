// Products with FP8 weights. Each block's inputs are summed by themselves, then scaled and added.
#pragma once

#include "kernels/matmul.h"

namespace rorqual {
namespace {

// out (+)= scale * sums
template <int kRows, int kWide>
[[gnu::always_inline]] inline void add_scaled_sums(Sums<kRows, kWide>& sums, float scale,
                                                   bool is_first, float* out) {
  sums.each([&](int r, int h) __attribute__((always_inline)) {
    float* total = out + r * kPanel + h * kLanes;
    store(total, fma(sums.at[r][h], splat(scale), is_first ? splat(0.0f) : load(total)));
  });
}

// For as many rows as pass over a block at once. Each weight, once used, gives way to one of the
// following block, so that the widening overlaps the arithmetic.
template <int kRows>
[[gnu::noinline]] void stream_fp8(const PanelProduct& p) {
  const int blocks = p.inputs / kBlock;
  const size_t ahead = p.interleaved ? sizeof(Fp8Block) : kStretchBytes;
  WideFp8 wide;
  wide.fill(*static_cast<const Fp8Block*>(p.panels[0]));
  for (int left = p.panel_count * blocks, i = 0, b = 0; left > 0; --left) {
    int next_i = i, next_b = b;
    if (left > 1 && p.interleaved && ++next_i == p.panel_count) next_i = 0, ++next_b;
    if (left > 1 && !p.interleaved && ++next_b == blocks) next_b = 0, ++next_i;
    const Fp8Block& next = static_cast<const Fp8Block*>(p.panels[next_i])[next_b];
    Prefetcher prefetcher(&next, ahead, sizeof next / kBlock);
    Sums<kRows, kHalves> sums(nullptr, 0);
    const float* x[kRows];
    for (int r = 0; r < kRows; ++r) x[r] = static_cast<const float*>(p.rows[r]) + b * kBlock;
#pragma GCC unroll 4
    for (int pair = 0; pair < kBlock / 2; ++pair) {
      add_floats(wide.from(2 * pair), 0, 2, x, 2 * pair, sums, prefetcher);
      wide.fill(next, pair);
    }
    add_scaled_sums(sums, wide.scale, b == 0, p.out[i]);
    wide.take_scale(next);
    i = next_i, b = next_b;
  }
}

// Blocks that are wide already, for `add_stretch`.
struct WideBlocks {
  static constexpr int kBestRows = kFloatRows, kMostRows = kFloatRows, kPrefetches = kBlock;

  template <int kRows>
  [[gnu::noinline]] static void add(const void* blocks, int, int count, const void* const* rows,
                                    int skip, float* out, Prefetcher& shared_prefetcher) {
    const float* x[kRows];
    for (int r = 0; r < kRows; ++r) x[r] = static_cast<const float*>(rows[r]) + skip * kBlock;
    Prefetcher prefetcher = shared_prefetcher;
    for (int b = 0; b < count; ++b) {
      const WideFp8& wide = static_cast<const WideFp8*>(blocks)[b];
      for (int lane = 0; lane < kPanel; lane += kFloatWide<kRows> * kLanes) {
        Sums<kRows, kFloatWide<kRows>> sums(nullptr, 0);
        add_floats(wide.from(0), lane, kBlock, x, b * kBlock, sums, prefetcher);
        add_scaled_sums(sums, wide.scale, skip + b == 0, out + lane);
      }
    }
    shared_prefetcher = prefetcher;
  }
};

void multiply_fp8(const PanelProduct& p) {
  if (constexpr int kFew = kFloatVectors / kHalves; p.count <= kFew) {
    return with_constant<kFew>(p.count, [&]<int kRows>() { stream_fp8<kRows>(p); });
  }
  WideFp8 blocks[kStretchBytes / sizeof(WideFp8)];
  for_stretches(p, sizeof(WideFp8), [&](int i, int first, int count, uintptr_t) {
    const Fp8Block* narrow = static_cast<const Fp8Block*>(p.panels[i]) + first;
    for (int b = 0; b < count; ++b) blocks[b].fill(narrow[b]);
    const auto next = reinterpret_cast<uintptr_t>(narrow + count);
    add_stretch<WideBlocks>(p, blocks, 0, count, first, p.out[i], next, sizeof(Fp8Block));
  });
}

}  // namespace
}  // namespace rorqual
