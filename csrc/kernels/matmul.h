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

  Prefetcher(const void* base, size_t ahead, size_t stride)
      : address(reinterpret_cast<uintptr_t>(base) + ahead), stride(stride) {}

  void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address));
    address += stride;
  }
};

// out[r] += w · block b of rows[r].
template <int kRows>
[[gnu::always_inline]] inline void q8_block(const WeightBlock& w,
                                            const ActivationBlock* const* rows, int b, float* out,
                                            Prefetcher& prefetcher) {
  constexpr int kWide = kRows * kHalves <= kDotVectors ? kHalves : 1;
#pragma GCC unroll 1
  for (int half = 0; half < kHalves; half += kWide) {
    I32 dot[kRows][kWide];
    for (int r = 0; r < kRows; ++r) {
      for (I32& d : dot[r]) d = splat(rows[r][b].offset);
    }
#pragma GCC unroll 1
    for (int quad = 0; quad < WeightBlock::kQuads; ++quad) {
      I32 weights[kWide];
      for (int h = 0; h < kWide; ++h) {
        weights[h] = load_quads(w.values[half + h][quad]);
        prefetcher.advance();
      }
      for (int r = 0; r < kRows; ++r) {
        const I32 values = splat_quad(rows[r][b].values + 4 * quad);
        for (int h = 0; h < kWide; ++h) dot[r][h] = dot4(dot[r][h], weights[h], values);
      }
    }
    for (int h = 0; h < kWide; ++h) {
      const F32 scales = load(w.scales + (half + h) * kLanes);
      for (int r = 0; r < kRows; ++r) {
        float* sum = out + r * kPanel + (half + h) * kLanes;
        store(sum, fma(to_float(dot[r][h]), scales * splat(rows[r][b].scale), load(sum)));
      }
    }
  }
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

// These two give `multiply_panels` one view of all formats, in blocks of kBlock inputs.
struct Q8Blocks {
  using Input = ActivationBlock;
  static constexpr int kMostRows = kDotRows;
  static constexpr size_t kBytes = sizeof(WeightBlock);
  static constexpr int kPrefetches = kHalves * WeightBlock::kQuads;

  template <int kRows>
  static void add(const void* panel, int begin, int end, const Input* const* rows, float* out,
                  Prefetcher& shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;  // Copies stay in registers.
    const Input* x[kRows];
    for (int r = 0; r < kRows; ++r) x[r] = rows[r];
    for (int b = begin; b < end; ++b) {
      q8_block<kRows>(static_cast<const WeightBlock*>(panel)[b], x, b, out, prefetcher);
    }
    shared_prefetcher = prefetcher;
  }
};

template <class Element>
struct FloatBlocks {
  using Input = float;
  static constexpr int kMostRows = kFloatRows;
  static constexpr size_t kBytes = sizeof(Element) * kBlock * kPanel;
  static constexpr int kPrefetches = kBlock;

  template <int kRows>
  static void add(const void* panel, int begin, int end, const Input* const* rows, float* out,
                  Prefetcher& prefetcher) {
    float_tile<kRows>(static_cast<const Element*>(panel) + begin * kBlock * kPanel,
                      (end - begin) * kBlock, rows, begin * kBlock, out, kPanel, prefetcher);
  }
};

template <class Blocks>
void multiply_panels(const PanelProduct& p) {
  constexpr size_t kNear = 384;
  const int blocks = p.inputs / kBlock,
            tiles = (p.count + Blocks::kMostRows - 1) / Blocks::kMostRows;
  for (int i = 0; i < p.panel_count; ++i) fill_zero(p.out[i], p.count * kPanel);

  // Calls f.operator()<kRows>(inputs, offset in the outputs) for each tile of rows.
  const auto for_row_tiles = [&](auto f) {
    for_tiles<Blocks::kMostRows>(p.count, [&]<int kRows>(int first) {
      const typename Blocks::Input* rows[kRows];
      for (int r = 0; r < kRows; ++r) {
        rows[r] = static_cast<const typename Blocks::Input*>(p.rows[first + r]);
      }
      f.template operator()<kRows>(rows, first * kPanel);
    });
  };

  if (tiles == 1) {
    // Memory is the limit, and a core draws more from several streams than from one.
    return for_row_tiles([&]<int kRows>(const auto* rows, int) {
      for (int b = 0; b < blocks; ++b) {
        for (int i = 0; i < p.panel_count; ++i) {
          Prefetcher near(p.panels[i], b * Blocks::kBytes + kNear,
                          Blocks::kBytes / Blocks::kPrefetches);
          Blocks::template add<kRows>(p.panels[i], b, b + 1, rows, p.out[i], near);
        }
      }
    });
  }
  // The tiles share the loading of the next panel in memory, so that it overlaps their arithmetic.
  const size_t steps = tiles * Blocks::kPrefetches;
  for (int i = 0; i < p.panel_count; ++i) {
    Prefetcher next(p.panels[i], blocks * Blocks::kBytes, (Blocks::kBytes + steps - 1) / steps);
    for_row_tiles([&]<int kRows>(const auto* rows, int offset) {
      Blocks::template add<kRows>(p.panels[i], 0, blocks, rows, p.out[i] + offset, next);
    });
  }
}

void multiply(const PanelProduct& p) {
  if (p.format == Format::kQ8) return multiply_panels<Q8Blocks>(p);
  with_elements(p.format, nullptr,
                [&]<class Element>(const Element*) { multiply_panels<FloatBlocks<Element>>(p); });
}

}  // namespace
}  // namespace rorqual
