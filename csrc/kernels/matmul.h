// Panel products. A lane belongs to one output and adds its inputs in ascending order whatever
// the tile, so a token's result never depends on the rest of the batch.
#pragma once

#include "kernels/math.h"

namespace rorqual {
namespace {

constexpr int kHalves = kPanel / kLanes;
constexpr int kLine = 64;

// Pulls memory in at an even pace while a kernel computes. It may run past the end of an array.
struct Prefetcher {
  uintptr_t address;
  uintptr_t stride;

  void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += stride;
  }
};

// A single pass over a panel reads just ahead of itself. Several passes share the loading of the
// next panel among them, so that memory and arithmetic overlap.
inline Prefetcher prefetch_for(const void* panel, size_t bytes, int passes, int steps_per_pass) {
  constexpr size_t kNear = 4096;
  const size_t steps = size_t(passes) * steps_per_pass;
  return {reinterpret_cast<uintptr_t>(panel) + (passes == 1 ? kNear : bytes),
          (bytes + steps - 1) / steps};
}

template <int kRows>
void q8_tile(const WeightBlock* panel, int blocks, const void* const* rows, float* out,
             Prefetcher& shared_prefetcher) {
  constexpr int kWide = kRows * kHalves <= kDotVectors ? kHalves : 1;
  Prefetcher prefetcher = shared_prefetcher;
  F32 sum[kRows][kHalves];
  const ActivationBlock* x[kRows];
  for (int r = 0; r < kRows; ++r) {
    x[r] = static_cast<const ActivationBlock*>(rows[r]);
    for (F32& half : sum[r]) half = splat(0.0f);
  }
  for (int b = 0; b < blocks; ++b) {
    const WeightBlock& w = panel[b];
#pragma GCC unroll 1
    for (int half = 0; half < kHalves; half += kWide) {
      I32 dot[kRows][kWide];
      for (int r = 0; r < kRows; ++r) {
        for (I32& d : dot[r]) d = splat(x[r][b].offset);
      }
#pragma GCC unroll 8
      for (int quad = 0; quad < WeightBlock::kQuads; ++quad) {
        I32 weights[kWide];
        for (int h = 0; h < kWide; ++h) {
          weights[h] = load_quads(w.values[half + h][quad]);
          prefetcher.advance();
        }
        for (int r = 0; r < kRows; ++r) {
          const I32 values = splat_quad(x[r][b].values + 4 * quad);
          for (int h = 0; h < kWide; ++h) dot[r][h] = dot4(dot[r][h], weights[h], values);
        }
      }
      for (int h = 0; h < kWide; ++h) {
        const F32 scales = load(w.scales + (half + h) * kLanes);
        for (int r = 0; r < kRows; ++r) {
          F32& total = sum[r][half + h];
          total = fma(to_float(dot[r][h]), scales * splat(x[r][b].scale), total);
        }
      }
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int h = 0; h < kHalves; ++h) store(out + r * kPanel + h * kLanes, sum[r][h]);
  }
  shared_prefetcher = prefetcher;
}

// out[r] += panel · rows[r][skip, skip + depth). Serves weights, keys and values alike.
template <int kRows, class Element>
void float_tile(const Element* panel, int depth, const float* const* rows, int skip, float* out,
                int out_stride, Prefetcher& shared_prefetcher) {
  constexpr int kWide = kRows * kHalves <= kFloatVectors ? kHalves : 1;
  Prefetcher prefetcher = shared_prefetcher;
  const float* x[kRows];
  for (int r = 0; r < kRows; ++r) x[r] = rows[r] + skip;
  for (int lane = 0; lane < kPanel; lane += kWide * kLanes) {
    F32 sum[kRows][kWide];
    for (int r = 0; r < kRows; ++r) {
      for (int h = 0; h < kWide; ++h) sum[r][h] = load(out + r * out_stride + lane + h * kLanes);
    }
    for (int k = 0; k < depth; ++k) {
      F32 weights[kWide];
      for (int h = 0; h < kWide; ++h) weights[h] = load(panel + k * kPanel + lane + h * kLanes);
      if (lane == 0) prefetcher.advance();
      for (int r = 0; r < kRows; ++r) {
        const F32 value = splat(x[r][k]);
        for (int h = 0; h < kWide; ++h) sum[r][h] = fma(weights[h], value, sum[r][h]);
      }
    }
    for (int r = 0; r < kRows; ++r) {
      for (int h = 0; h < kWide; ++h) store(out + r * out_stride + lane + h * kLanes, sum[r][h]);
    }
  }
  shared_prefetcher = prefetcher;
}

inline void fill_zero(float* out, int length) {
  for (int i = 0; i < length; i += kLanes) store(out + i, splat(0.0f));
}

// Calls f with the panel as an array of its element type. Not for q8.
template <class F>
void with_elements(Format format, const void* panel, F&& f) {
  if (format == Format::kF32) return f(static_cast<const float*>(panel));
  if (format == Format::kF16) return f(static_cast<const Half*>(panel));
  f(static_cast<const BFloat*>(panel));
}

// Calls f.operator()<rows>(first row) for each tile.
template <int kMost, class F>
void for_tiles(int count, F&& f) {
  for (int row = 0, size; row < count; row += size) {
    size = next_tile(count - row, kMost);
    with_constant<kMost>(size, [&]<int kRows>() { f.template operator()<kRows>(row); });
  }
}

void multiply(const PanelProduct& p) {
  if (p.format == Format::kQ8) {
    const auto* panel = static_cast<const WeightBlock*>(p.panel);
    const int blocks = p.inputs / kBlock;
    Prefetcher prefetcher =
        prefetch_for(panel, blocks * sizeof(WeightBlock), (p.count + kDotRows - 1) / kDotRows,
                     blocks * kHalves * WeightBlock::kQuads);
    return for_tiles<kDotRows>(p.count, [&]<int kRows>(int row) {
      q8_tile<kRows>(panel, blocks, p.rows + row, p.out + row * kPanel, prefetcher);
    });
  }
  fill_zero(p.out, p.count * kPanel);
  with_elements(p.format, p.panel, [&](const auto* panel) {
    Prefetcher prefetcher = prefetch_for(panel, sizeof(*panel) * kPanel * p.inputs,
                                         (p.count + kFloatRows - 1) / kFloatRows, p.inputs);
    for_tiles<kFloatRows>(p.count, [&]<int kRows>(int row) {
      const float* rows[kRows];
      for (int r = 0; r < kRows; ++r) rows[r] = static_cast<const float*>(p.rows[row + r]);
      float_tile<kRows>(panel, p.inputs, rows, 0, p.out + row * kPanel, kPanel, prefetcher);
    });
  });
}

}  // namespace
}  // namespace rorqual
