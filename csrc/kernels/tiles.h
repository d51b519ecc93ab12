// The two inner loops. A lane belongs to one output and adds its inputs in ascending order whatever
// the tile, so a token's result never depends on the rest of the batch.
#pragma once

#include "kernels/codebooks.h"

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

// The bits that a codec's codes leave free at the top of their bytes, for the tiles. With n of
// them, 2^n quads' products can be added in 16 bits.
template <class Codec>
constexpr int kHeadroom = kSumsInWords ? 8 - Codec::kBits : 0;

// How often `add_block` prefetches for each vector of outputs: once for a line of the cache.
template <class Codec>
constexpr int kBlockLines = lesser(kQuads + 1, (Codec::kBytes / kHalves + kLine - 1) / kLine);

// Adds step kStep, of kSteps, to a dot product with codes that are kRoom bits short of the top.
template <int kRoom, int kStep, int kSteps, class Vector>
[[gnu::always_inline]] inline void add_quad(Vector& dot, Vector& words, Vector codes, Vector x) {
  if constexpr (constexpr int kRun = lesser(1 << kRoom, kSteps); kRoom == 0) {
    dot = dot4(dot, codes, x);
  } else {
    words = kStep % kRun ? add_pair_products(words, codes, x) : pair_products(codes, x);
    if constexpr ((kStep + 1) % kRun == 0) dot = add_pairs(dot, words, 1 << kRoom);
  }
}

template <class Codec>
constexpr bool kAddsRuns = kSumsInWords && requires { Codec::kBounded; };

// The same for codes that fill their bytes, but whose runs are bounded.
template <int kQuad, class Vector>
[[gnu::always_inline]] inline void add_to_runs(Vector& words, Vector codes, Vector x,
                                               const ActivationBlock& row) {
  words = add_pair_products(kQuad ? words : splat_quad(row.run_offsets), codes, x);
}

template <class Codec>
[[gnu::always_inline]] inline int32_t part_offset(const ActivationBlock& row, int part) {
  return Codec::kParts == 1 ? row.offset : row.part_offsets[part];
}

// What each unit of a row's offset adds.
template <class Codec>
[[gnu::always_inline]] inline F32 shift_of(const Codec& w, int half, int part) {
  if constexpr (Codec::kHasMin) return w.shift(half, part);
  return splat(0.0f);
}

// Adds the dot product of one part of a block, at its scales.
template <class Codec>
[[gnu::always_inline]] inline F32 add_part(F32 sum, I32 dot, F32 scale, F32 shift,
                                           const ActivationBlock& row, int part) {
  F32 product = to_float(dot) * scale;
  if (Codec::kHasMin) product = fma(to_float(splat(part_offset<Codec>(row, part))), shift, product);
  return fma(product, splat(row.scale), sum);
}

// Adds one block of weights times block b of each row.
template <class Codec, int kRows, int kWide>
[[gnu::always_inline]] inline void add_block(const Codec& w, int half,
                                             const ActivationBlock* const (&rows)[kRows], int b,
                                             Sums<kRows, kWide>& sums, Prefetcher& prefetcher) {
  constexpr int kPartQuads = kQuads / Codec::kParts, kRoom = kHeadroom<Codec>;
  for (int h = 0; h < kWide; ++h) prefetcher.advance();
  unrolled<Codec::kParts>([&]<int kPart>() __attribute__((always_inline)) {
    I32 dot[kRows][kWide], words[kRows][kWide];
    unrolled<kPartQuads>([&]<int kStep>() __attribute__((always_inline)) {
      constexpr int kQuad = kPart * kPartQuads + kStep;
      I32 weights[kWide];
      for (int h = 0; h < kWide; ++h) {
        weights[h] = dot_weights(w.template bytes<kQuad, 8 - Codec::kBits - kRoom>(half + h));
        if (kQuad + 1 < kBlockLines<Codec>) prefetcher.advance();
      }
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        const I32 values = splat_quad(rows[r][b].values + 4 * kQuad);
        for (int h = 0; h < kWide; ++h) {
          if constexpr (kAddsRuns<Codec>) {
            add_to_runs<kQuad>(words[r][h], weights[h], values, rows[r][b]);
          } else {
            if (kStep + 1 == lesser(1 << kRoom, kPartQuads)) {  // Not before it is needed.
              const int32_t offset = part_offset<Codec>(rows[r][b], kPart);
              dot[r][h] = Codec::kHasMin ? uncentred_start(offset) : dot_start(offset);
            }
            add_quad<kRoom, kStep, kPartQuads>(dot[r][h], words[r][h], weights[h], values);
          }
        }
      }
    });

    if constexpr (kAddsRuns<Codec>) {  // It rounds the same product as `add_part` does.
      I32 steps[kWide];
      for (int h = 0; h < kWide; ++h) steps[h] = load_steps(w.steps(half + h));
      sums.each([&](int r, int h) __attribute__((always_inline)) {
        const F32 product = to_float(pair_sums(words[r][h], steps[h]));
        sums.at[r][h] = fma(product, splat(rows[r][b].scale), sums.at[r][h]);
      });
    } else {
      F32 scale[kWide], shift[kWide];
      for (int h = 0; h < kWide; ++h) {
        scale[h] = w.scale(half + h, kPart);
        shift[h] = shift_of(w, half + h, kPart);
      }
      sums.each([&](int r, int h) __attribute__((always_inline)) {
        sums.at[r][h] =
            add_part<Codec>(sums.at[r][h], dot[r][h], scale[h], shift[h], rows[r][b], kPart);
      });
    }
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
