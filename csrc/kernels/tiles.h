// The two inner loops. A lane belongs to one output and adds its inputs in ascending order whatever
// the tile, so a token's result never depends on the rest of the batch.
#pragma once

#include "kernels/codecs.h"

namespace rorqual {
namespace {

// Pulls memory in at an even pace while a kernel computes. It may run past the end of an array.
struct Prefetcher {
  uintptr_t address;
  uintptr_t stride;

  Prefetcher(const void* base, size_t ahead, size_t stride)
      : address(reinterpret_cast<uintptr_t>(base) + ahead), stride(stride) {}

  [[gnu::always_inline]] void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address));
    address += stride;
    asm("" : "+r"(address));  // Or the compiler gives each prefetch a register of its own.
  }
};

// Sums for kRows rows and kWide vectors of outputs, which stay in registers as far as they fit.
template <int kRows, int kWide>
struct Sums {
  [[gnu::always_inline]] Sums(const float* from, int stride) {
    each([&](int r, int h) {
      at[r][h] = from ? load(from + r * stride + h * kLanes) : splat(0.0f);
    });
  }
  [[gnu::always_inline]] void write(float* to, int stride) {
    each([&](int r, int h) { store(to + r * stride + h * kLanes, at[r][h]); });
  }
  template <class F>
  [[gnu::always_inline]] static void each(F f) {
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kWide; ++i) f(i / kWide, i % kWide);
  }

  F32 at[kRows][kWide];
};

// Adds one block of weights times block b of each row. It prefetches Codec::kBits + 1 times for
// each vector of outputs.
template <class Codec, int kRows, int kWide>
[[gnu::always_inline]] inline void add_block(const Codec& w, int half,
                                             const ActivationBlock* const (&rows)[kRows], int b,
                                             Sums<kRows, kWide>& sums, Prefetcher& prefetcher) {
  constexpr int kPartQuads = kQuads / Codec::kParts;
  for (int h = 0; h < kWide; ++h) prefetcher.advance();
  unrolled<Codec::kParts>([&]<int kPart>() __attribute__((always_inline)) {
    I32 dot[kRows][kWide];
    sums.each([&](int r, int h) {
      dot[r][h] =
          dot_start(Codec::kParts == 1 ? rows[r][b].offset : rows[r][b].part_offsets[kPart]);
    });
    unrolled<kPartQuads>([&]<int kStep>() __attribute__((always_inline)) {
      constexpr int kQuad = kPart * kPartQuads + kStep;
      I32 weights[kWide];
      for (int h = 0; h < kWide; ++h) {
        weights[h] = dot_weights(w.template bytes<kQuad>(half + h));
        if (kQuad < Codec::kBits) prefetcher.advance();
      }
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        const I32 values = splat_quad(rows[r][b].values + 4 * kQuad);
        for (int h = 0; h < kWide; ++h) dot[r][h] = dot4(dot[r][h], weights[h], values);
      }
    });

    F32 scale[kWide];
    [[maybe_unused]] F32 shift[kWide];  // What each unit of a row's offset adds.
    for (int h = 0; h < kWide; ++h) {
      scale[h] = w.scale(half + h, kPart);
      if constexpr (Codec::kHasMin) shift[h] = w.min(half + h) * splat(1.0f / 128) - scale[h];
    }
    sums.each([&](int r, int h) __attribute__((always_inline)) {
      F32 product = to_float(dot[r][h]) * scale[h];
      if constexpr (Codec::kHasMin) {
        product = fma(to_float(splat(rows[r][b].offset)), shift[h], product);
      }
      sums.at[r][h] = fma(product, splat(rows[r][b].scale), sums.at[r][h]);
    });
  });
}

// out[r] (+)= blocks [first, first + count) of the panel · `count` blocks of rows[r] from `skip`.
template <class Codec, int kRows>
[[gnu::always_inline]] inline void integer_tile(const void* panel, int first, int count,
                                                const void* const* rows, int skip, float* out,
                                                Prefetcher& shared_prefetcher) {
  constexpr int kWide = kRows * kHalves <= kDotVectors ? kHalves : 1;
  Prefetcher prefetcher = shared_prefetcher;  // A copy stays in registers.
  const ActivationBlock* x[kRows];
  for (int r = 0; r < kRows; ++r) x[r] = static_cast<const ActivationBlock*>(rows[r]) + skip;
#pragma GCC unroll 1
  for (int half = 0; half < kHalves; half += kWide) {
    Sums<kRows, kWide> sums(skip ? out + half * kLanes : nullptr, kPanel);
#pragma GCC unroll 1
    for (int b = 0; b < count; ++b)
      add_block(Codec(panel, first + b), half, x, b, sums, prefetcher);
    sums.write(out + half * kLanes, kPanel);
  }
  shared_prefetcher = prefetcher;
}

// Adds weights(k, lane) * rows[r][skip + k] for each k below `depth`. It serves weights, keys and
// values alike, and prefetches once for each k.
template <int kRows, int kWide, class Weights>
[[gnu::always_inline]] inline void add_floats(const Weights& weights, int lane, int depth,
                                              const float* const (&rows)[kRows], int skip,
                                              Sums<kRows, kWide>& sums, Prefetcher& prefetcher) {
#pragma GCC unroll 2
  for (int k = 0; k < depth; ++k) {
    F32 w[kWide];
    for (int h = 0; h < kWide; ++h) w[h] = weights(k, lane + h * kLanes);
    prefetcher.advance();
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      const F32 value = splat(rows[r][skip + k]);
      for (int h = 0; h < kWide; ++h) sums.at[r][h] = fma(w[h], value, sums.at[r][h]);
    }
  }
}

template <int kRows>
constexpr int kFloatWide = kRows * kHalves <= kFloatVectors ? kHalves : 1;

// Calls f.operator()<rows>(first row) for each tile of at most `most` <= kMost rows.
template <int kMost, class F>
void for_tiles(int count, int most, F&& f) {
  for (int row = 0, size; row < count; row += size) {
    size = next_tile(count - row, most);
    with_constant<kMost>(size, [&]<int kRows>() { f.template operator()<kRows>(row); });
  }
}

}  // namespace
}  // namespace rorqual
