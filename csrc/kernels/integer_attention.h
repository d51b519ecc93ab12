// Attention over a cache of integers, whose values are summed in 8 bits.
#pragma once

#include "kernels/integer_scores.h"

namespace rorqual {
namespace {

// A span's weights are rounded in groups: one quad of slots from each page. The 16 weights of
// either pair of slots add up to this, and rounding adds at most 8. So their products with values
// add up in 16 bits, which spares CPUs without VNNI nearly half of their multiplications.
constexpr float kWeightSum = 250;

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
  void load_value_scales(const Span& span) {
    for (int i = 0; i < kSpanTokens; i += kLanes) {  // A stale slot's scale may be NaN.
      const IntegerHead head(span.layout, span.pages[i / kPageTokens]);
      const F32 scale = load(head.value_scales + i % kPageTokens);
      store(value_scales + i, if_less(abs(scale), splat(kInfinity), scale, splat(0.0f)));
    }
  }

  // The scores are yet to be multiplied by `factors`. Each step takes all rows, so that their
  // reductions overlap.
  [[gnu::noinline]] void round(float (*scores)[kSpanTokens], const float* factors,
                               const Sight* sights, int rows, float* tails, int stride,
                               Lookahead& shared_ahead) {
    Lookahead ahead = shared_ahead;
    const PageRange pages(sights, rows);
    const int first = pages.first * kPageTokens, end = pages.end * kPageTokens;
    float peaks[kFloatRows];
    for (int r = 0; r < rows; ++r) peaks[r] = mask_scores(scores[r], sights[r], pages);

    for (int r = 0; r < rows; ++r) {
      const F32 peak = splat(peaks[r]);
      const float factor = factors[r];
      F32 total = splat(0.0f);
      for (int slot = 0; slot < kPageTokens; slot += kLanes) {
        F32 sum = splat(0.0f);
        for (int p = pages.first; p < pages.end; ++p) {
          const int i = p * kPageTokens + slot;
          const F32 weight = roughly_two_to(load(scores[r] + i) - peak, factor);
          const F32 scaled = weight * load(value_scales + i);
          ahead.touch(p, 1);
          store(scores[r] + i, scaled);
          total = total + weight;
          sum = sum + scaled;
        }
        ahead.pass(1);
        const F32 pairs = sum + swap<1>(sum);
        store(scales[r] + slot, max(pairs, swap<2>(pairs)) * splat(1 / kWeightSum));
      }
      tails[r * stride] = peaks[r] * factor;
      tails[r * stride + 1] = reduce_sum(total);
    }

    shared_ahead = ahead;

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

  alignas(kLine) float value_scales[kSpanTokens];
  uint8_t bytes[kFloatRows][kSpanTokens];
  float scales[kFloatRows][kPageTokens];  // For each slot, its group's.
};

// partials[r] = the values, weighed. Pages out of sight are read too, with weights of zero.
template <int kRows>
[[gnu::noinline]] void mix_values(const ValueSlab* const* pages, int slabs, const Weights& weights,
                                  float* partials, Lookahead& shared_ahead) {
  constexpr int kWide = kFloatWide<kRows>;
  const int stride = slabs * kBlock + kPartialTail;
  Lookahead ahead = shared_ahead;
  for (int channel = 0; channel < slabs * kBlock; channel += kWide * kLanes) {
    for (int r = 0; r < kRows; ++r) {
      for (int h = 0; h < kWide; ++h)
        store(partials + r * stride + channel + h * kLanes, splat(0.0f));
    }
#pragma GCC unroll 1
    for (int group = 0; group < kQuads; ++group) {
      const size_t at =
          channel / kBlock * sizeof(ValueSlab) + (group * kBlock + channel % kBlock) * 4;
      GroupSums<kRows, kWide> sums;
      unrolled<kSpanPages>([&]<int kPage>() __attribute__((always_inline)) {
        ahead.touch(kPage, kWide);
        sums.template add<kPage>(reinterpret_cast<const int8_t*>(pages[kPage]) + at,
                                 weights.bytes[0] + kPage * kPageTokens + 4 * group);
      });
      ahead.pass(kWide);
      Sums<kRows, kWide>::each([&](int r, int h) __attribute__((always_inline)) {
        float* out = partials + r * stride + channel + h * kLanes;
        store(out, fma(sums.at(r, h), splat(weights.scales[r][4 * group]), load(out)));
      });
    }
  }
  shared_ahead = ahead;
}

struct IntegerAttention : IntegerCache {
  void attend(const Span& span, const float* queries, const Sight* sights, int count,
              float* partials) const {
    const int dim = layout.padded_dim, slabs = dim / kBlock, stride = dim + kPartialTail;
    Lookahead ahead = look_ahead(span, count);
    SpanKeys keys(span);
    Weights weights;
    const ValueSlab* values[kSpanPages];
    for (int p = 0; p < kSpanPages; ++p) values[p] = IntegerHead(layout, span.pages[p]).values;

    for (int first = 0, rows; first < count; first += rows) {
      rows = lesser(count - first, QueryList::kMost);
      alignas(kLine) float scores[QueryList::kMost][kSpanTokens];
      float factors[QueryList::kMost];
      QueryList in_bytes, in_words;
      for (int r = 0; r < rows; ++r) {
        const float* query = queries + (first + r) * dim;
        const float scale = reinterpret_cast<const QuerySlab*>(query)->bytes.scale;
        const bool is_coarse = keys.bytes_suffice(scale, sights[first + r]);
        (is_coarse ? in_bytes : in_words).add(query, scores[r]);
        factors[r] = is_coarse ? scale : scale * (1.0f / (kKeySteps * kQuerySteps));
      }
      keys.score(in_bytes, in_words, PageRange(sights + first, rows), ahead);
      if (first == 0) weights.load_value_scales(span);  // Only now, in the order of memory.
      for_tiles<kFloatRows>(rows, kFloatRows, [&]<int kRows>(int r) {
        float* out = partials + (first + r) * stride;
        weights.round(scores + r, factors + r, sights + first + r, kRows, out + dim, stride, ahead);
        mix_values<kRows>(values, slabs, weights, out, ahead);
      });
    }
  }

  // All tiles share out the prefetching of the next span. Each takes a step for every channel, and
  // two for every query.
  Lookahead look_ahead(const Span& span, int count) const {
    const size_t bytes =
        IntegerHead(layout, span.pages[0]).end - static_cast<const char*>(span.pages[0]);
    const size_t steps = (count + kFloatRows - 1) / kFloatRows * layout.padded_dim + 2 * count;
    return {span.next, 0, (bytes + steps - 1) / steps};
  }
};

}  // namespace
}  // namespace rorqual
