// Attention over a cache of integers: scores in 16 bits, and the sum of values in 8.
//
// Queries, keys and values are all rotated by a Hadamard matrix first, which spreads an outlying
// channel over its slab. No scale is shared between queries, nor by a key with any that follows it.
#pragma once

#include "kernels/softmax.h"

namespace rorqual {
namespace {

constexpr float kWordReach = 8191;  // A slab's products of two such numbers add up in 32 bits.
// A span's weights are rounded in groups: one quad of slots from each page. The 16 weights of
// either pair of slots add up to this, and rounding adds at most 8. So their products with values
// add up in 16 bits, which spares CPUs without VNNI nearly half of their multiplications.
constexpr float kWeightSum = 250;

// A slab's channels. Rotating them twice multiplies them by kBlock.
struct Rotated {
  Rotated(F32 low, F32 high) : halves{low + high, low - high} {
    unrolled<4>([&]<int kBit>() {
      const F32 sign =
          from_bits(shift_left<31>(shift_right<kBit>(lane_indices())) ^ bits(splat(1.0f)));
      for (F32& x : halves) x = fma(x, sign, swap<1 << kBit>(x));
    });
  }
  explicit Rotated(const float* x) : Rotated(load(x), load(x + kLanes)) {}
  // As with halves, what is cached is finite.
  static Rotated saturated(const float* x) {
    return {saturate(load(x)), saturate(load(x + kLanes))};
  }

  F32 peaks() const { return max(abs(halves[0]), abs(halves[1])); }
  void round(F32 inverse, int32_t* out) const {
    for (int h = 0; h < kHalves; ++h)
      store_quads(out + h * kLanes, round_to_int(halves[h] * inverse));
  }

  F32 halves[kHalves];
};

// The least BFloats by which these magnitudes are within reach.
inline F32 scales_for(F32 peaks, float reach) {
  return from_bits((bits(peaks / splat(reach)) + splat(0xffff)) & splat(int32_t(0xffff0000)));
}

inline BFloat as_bfloat(float x) { return {uint16_t(__builtin_bit_cast(uint32_t, x) >> 16)}; }

// The sums of unsigned weights times signed values, for a tile of queries and one group of keys.
template <int kRows, int kWide, class Vector = I32>
struct GroupSums {
  template <int kPage>
  [[gnu::always_inline]] void add(const int8_t* values, const uint8_t* weights) {
    Vector v[kWide];
    for (int h = 0; h < kWide; ++h) {
      v[h] = load_quads(values + h * 4 * kLanes);
      if (kCentresWeights)
        centring[h] = dot4(kPage ? centring[h] : splat(0), dot_weights(splat(0)), v[h]);
    }
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      const Vector w = dot_weights(splat_quad(weights + r * kSpanTokens));
      for (int h = 0; h < kWide; ++h) {
        if constexpr (kSumsInWords) {
          sums[r][h] = kPage ? add_pair_products(sums[r][h], w, v[h]) : pair_products(w, v[h]);
        } else {
          sums[r][h] = dot4(kPage ? sums[r][h] : splat(0), w, v[h]);
        }
      }
    }
  }

  [[gnu::always_inline]] F32 at(int r, int h) const {
    if constexpr (kSumsInWords) return to_float(pair_sums(sums[r][h]));
    return kCentresWeights ? to_float(sums[r][h]) - to_float(centring[h]) : to_float(sums[r][h]);
  }

  Vector sums[kRows][kWide], centring[kWide];
};

// A tile of queries' softmax over a span, with each value's scale folded into its weight.
struct Weights {
  // Each step takes all rows, so that their reductions overlap.
  [[gnu::noinline]] void round(const Sight* sights, int rows, float* tails, int stride) {
    const PageRange pages(sights, rows);
    const int first = pages.first * kPageTokens, end = pages.end * kPageTokens;
    float peaks[kFloatRows];
    for (int r = 0; r < rows; ++r) peaks[r] = mask_scores(scores[r], sights[r], pages);

    for (int r = 0; r < rows; ++r) {
      const F32 peak = splat(peaks[r]);
      const float query_scale = query_scales[r];
      F32 total = splat(0.0f);
      for (int slot = 0; slot < kPageTokens; slot += kLanes) {
        F32 sum = splat(0.0f);
        for (int i = first + slot; i < end; i += kPageTokens) {
          const F32 weight = roughly_two_to(load(scores[r] + i) - peak, query_scale);
          const F32 scaled = weight * load(value_scales + i);
          store(scores[r] + i, scaled);
          total = total + weight;
          sum = sum + scaled;
        }
        const F32 pairs = sum + swap<1>(sum);
        store(scales[r] + slot, max(pairs, swap<2>(pairs)) * splat(1 / kWeightSum));
      }
      tails[r * stride] = peaks[r] * query_scale;
      tails[r * stride + 1] = reduce_sum(total);
    }

    if (end - first < kSpanTokens) __builtin_memset(bytes, 0, rows * sizeof *bytes);
    for (int r = 0; r < rows; ++r) {
      const F32 low = reciprocal_or_zero(load(scales[r])),
                high = reciprocal_or_zero(load(scales[r] + kLanes));
      for (int i = first; i < end; i += kPageTokens) {
        store(bytes[r] + i, round_to_int(load(scores[r] + i) * low),
              round_to_int(load(scores[r] + i + kLanes) * high));
      }
    }
  }

  alignas(kLine) float scores[kFloatRows][kSpanTokens], value_scales[kSpanTokens];
  uint8_t bytes[kFloatRows][kSpanTokens];
  float scales[kFloatRows][kPageTokens];  // For each slot, its group's.
  float query_scales[kFloatRows];         // The scores are yet to be multiplied by these.
};

// partials[r] = the values, weighed. Pages out of sight are read too, with weights of zero.
template <int kRows>
[[gnu::noinline]] void mix_values(const ValueSlab* const* pages, const ValueSlab* const* next,
                                  int slabs, const Weights& weights, float* partials) {
  static_assert(kSpanPages == kQuads, "a group's turn prefetches from one page");
  constexpr int kWide = kFloatWide<kRows>;
  const int stride = slabs * kBlock + kPartialTail;
  for (int channel = 0; channel < slabs * kBlock; channel += kWide * kLanes) {
    for (int r = 0; r < kRows; ++r) {
      for (int h = 0; h < kWide; ++h)
        store(partials + r * stride + channel + h * kLanes, splat(0.0f));
    }
#pragma GCC unroll 1
    for (int group = 0; group < kQuads; ++group) {
      const size_t at =
          channel / kBlock * sizeof(ValueSlab) + (group * kBlock + channel % kBlock) * 4;
      const char* ahead = reinterpret_cast<const char*>(next[group]) + channel * kPageTokens;
      GroupSums<kRows, kWide> sums;
      unrolled<kSpanPages>([&]<int kPage>() __attribute__((always_inline)) {
        for (int h = 0; h < kWide; ++h) __builtin_prefetch(ahead + (kPage * kWide + h) * kLine);
        sums.template add<kPage>(reinterpret_cast<const int8_t*>(pages[kPage]) + at,
                                 weights.bytes[0] + kPage * kPageTokens + 4 * group);
      });
      Sums<kRows, kWide>::each([&](int r, int h) __attribute__((always_inline)) {
        float* out = partials + r * stride + channel + h * kLanes;
        store(out, fma(sums.at(r, h), splat(weights.scales[r][4 * group]), load(out)));
      });
    }
  }
}

// An encoded query is its channels as words, and in its last float their scale.
template <class Number>
struct IntegerAttention {
  using Keys = KeySlab<Number>;
  static constexpr float kKeyReach = sizeof(Number) == 1 ? 127 : kWordReach;

  static Keys* keys(const void* page) { return static_cast<Keys*>(const_cast<void*>(page)); }
  BFloat* value_scales(const void* page) const {
    return reinterpret_cast<BFloat*>(keys(page) + slabs);
  }
  ValueSlab* values(const void* page) const {
    return reinterpret_cast<ValueSlab*>(value_scales(page) + kPageTokens);
  }

  void cache(void* page, int slot, const float* key, const float* value) const {
    cache_once(page, slot, key);
    F32 peaks = splat(0.0f);
    for (int s = 0; s < slabs; ++s)
      peaks = max(Rotated::saturated(value + s * kBlock).peaks(), peaks);
    const F32 scale = scales_for(splat(reduce_max(peaks)), 127),
              inverse = reciprocal_or_zero(scale);
    value_scales(page)[slot] = as_bfloat(first(scale));
    for (int s = 0; s < slabs; ++s) {
      int32_t codes[kBlock];
      Rotated::saturated(value + s * kBlock).round(inverse, codes);
      for (int c = 0; c < kBlock; ++c) values(page)[s].quads[slot / 4][c][slot % 4] = codes[c];
    }
  }

  void cache_once(void* page, int slot, const float* key) const {
    for (int s = 0; s < slabs; ++s) {
      const Rotated x = Rotated::saturated(key + s * kBlock);
      const F32 scale = scales_for(splat(reduce_max(x.peaks())), kKeyReach);
      int32_t codes[kBlock];
      x.round(reciprocal_or_zero(scale), codes);
      Keys& slab = keys(page)[s];
      slab.scales[slot] = as_bfloat(first(scale));
      for (int c = 0; c < kBlock; ++c) slab.pairs[c / 2][slot][c % 2] = codes[c];
    }
  }

  // The values are the keys as they were cached, rounded again. Here a lane is a token.
  void expand(const void* page, int value_dim, void* out) const {
    __builtin_memcpy(out, page, slabs * sizeof(Keys));
    const int value_slabs = value_dim / kBlock;
    __builtin_memset(values(out) + value_slabs, 0, (slabs - value_slabs) * sizeof(ValueSlab));
    for (int slot = 0; slot < kPageTokens; slot += kLanes) {
      F32 peaks = splat(0.0f);
      for (int s = 0; s < value_slabs; ++s) peaks = max(load(keys(page)[s].scales + slot), peaks);
      const F32 scale = scales_for(peaks * splat(kKeyReach), 127),
                inverse = reciprocal_or_zero(scale);
      float floats[kLanes];
      store(floats, scale);
      for (int i = 0; i < kLanes; ++i) value_scales(out)[slot + i] = as_bfloat(floats[i]);
      for (int s = 0; s < value_slabs; ++s) {
        const Keys& slab = keys(page)[s];
        const F32 factor = load(slab.scales + slot) * inverse;
        for (int c = 0; c < kBlock; ++c) {
          const I32 codes =
              dot2(splat(0), load_pairs(slab.pairs[c / 2][slot]), splat(1 << c % 2 * 16));
          int8_t bytes[kLanes];
          store(bytes, round_to_int(to_float(codes) * factor));
          for (int i = 0; i < kLanes; i += 4) {
            __builtin_memcpy(values(out)[s].quads[(slot + i) / 4][c], bytes + i, 4);
          }
        }
      }
    }
  }

  void copy_slot(const void* page, int slot, void* out, int out_slot) const {
    value_scales(out)[out_slot] = value_scales(page)[slot];
    for (int s = 0; s < slabs; ++s) {
      keys(out)[s].scales[out_slot] = keys(page)[s].scales[slot];
      for (int c = 0; c < kBlock; ++c) {
        keys(out)[s].pairs[c / 2][out_slot][c % 2] = keys(page)[s].pairs[c / 2][slot][c % 2];
        values(out)[s].quads[out_slot / 4][c][out_slot % 4] =
            values(page)[s].quads[slot / 4][c][slot % 4];
      }
    }
  }

  void encode_query(float* query) const {
    F32 peaks = splat(0.0f), poison = peaks;  // x - x is NaN unless x is finite.
    for (int s = 0; s < slabs; ++s) {
      const Rotated x(query + s * kBlock);
      peaks = max(x.peaks(), peaks);
      poison = poison + (x.halves[0] - x.halves[0]) + (x.halves[1] - x.halves[1]);
    }
    const F32 scale = splat(reduce_max(peaks) / kWordReach + reduce_sum(poison));
    for (int s = 0; s < slabs; ++s) {
      int32_t codes[kBlock];
      int16_t words[kBlock];
      Rotated(query + s * kBlock).round(reciprocal_or_zero(scale), codes);
      for (int c = 0; c < kBlock; ++c) words[c] = codes[c];
      __builtin_memcpy(query + s * kBlock / 2, words, sizeof words);
    }
    query[slabs * kBlock - 1] = first(scale) / kBlock;
  }

  void decode_values(float* total) const {
    for (float* x = total; x < total + slabs * kBlock; x += kBlock) {
      const Rotated back(x);
      for (int h = 0; h < kHalves; ++h)
        store(x + h * kLanes, back.halves[h] * splat(1.0f / kBlock));
    }
  }

  // The first tile prefetches the next span, and later ones the next page of this one.
  void attend(const Span& span, const float* queries, const Sight* sights, int count,
              float* partials) const {
    const int dim = slabs * kBlock, stride = dim + kPartialTail;
    Weights weights;
    const ValueSlab *value_pages[kSpanPages], *next_values[kSpanPages];
    const void* following[kSpanPages];
    for (int p = 0; p < kSpanPages; ++p) {
      value_pages[p] = values(span.pages[p]);
      next_values[p] = values(span.next[p]);
      following[p] = span.pages[(p + 1) % kSpanPages];
      __builtin_prefetch(value_scales(span.next[p]));
      for (int slot = 0; slot < kPageTokens; slot += kLanes) {  // A stale slot's may be NaN.
        const F32 scale = load(value_scales(span.pages[p]) + slot);
        store(weights.value_scales + p * kPageTokens + slot,
              if_less(abs(scale), splat(kInfinity), scale, splat(0.0f)));
      }
    }

    for_tiles<kFloatRows>(count, kFloatRows, [&]<int kRows>(int row) {
      const PageRange pages(sights + row, kRows);
      for (int p = pages.first; p < pages.end; ++p) {
        score<kRows>(keys(span.pages[p]), keys(row ? following[p] : span.next[p]),
                     queries + row * dim, weights.scores[0] + p * kPageTokens);
      }
      for (int r = 0; r < kRows; ++r) weights.query_scales[r] = queries[(row + r + 1) * dim - 1];
      weights.round(sights + row, kRows, partials + row * stride + dim, stride);
      mix_values<kRows>(value_pages, row ? value_pages : next_values, slabs, weights,
                        partials + row * stride);
    });
  }

  // Each query's scores for one page, but for the query's own scale.
  template <int kRows>
  [[gnu::noinline]] void score(const Keys* page, const Keys* next, const float* queries,
                               float* scores) const {
    constexpr int kWide = kFloatWide<kRows>;
    const int dim = slabs * kBlock;
    Sums<kRows, kHalves>(nullptr, 0).write(scores, kSpanTokens);
    for (int s = 0; s < slabs; ++s) {
      __builtin_prefetch(next[s].scales);
#pragma GCC unroll 1
      for (int slot = 0; slot < kPageTokens; slot += kWide * kLanes) {
        const Number* ahead = next[s].pairs[0][0] + slot * kBlock;
        I32 dots[kRows][kWide] = {};
#pragma GCC unroll 2
        for (int pair = 0; pair < kBlock / 2; ++pair) {
          I32 pairs[kWide];
          for (int h = 0; h < kWide; ++h) {
            pairs[h] = load_pairs(page[s].pairs[pair][slot + h * kLanes]);
            __builtin_prefetch(ahead + (pair * kWide + h) * 2 * kLanes);
          }
#pragma GCC unroll 16
          for (int r = 0; r < kRows; ++r) {
            const I32 query = splat_quad(queries + r * dim + s * kBlock / 2 + pair);
            for (int h = 0; h < kWide; ++h) dots[r][h] = dot2(dots[r][h], pairs[h], query);
          }
        }
        F32 scales[kWide];
        for (int h = 0; h < kWide; ++h) scales[h] = load(page[s].scales + slot + h * kLanes);
        Sums<kRows, kWide>::each([&](int r, int h) __attribute__((always_inline)) {
          float* out = scores + r * kSpanTokens + slot + h * kLanes;
          store(out, fma(to_float(dots[r][h]), scales[h], load(out)));
        });
      }
    }
  }

  int slabs;
};

}  // namespace
}  // namespace rorqual
