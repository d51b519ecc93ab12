// Reductions and elementary functions from exactly rounded operations, since libm differs
// between machines. Like all kernel headers, it is included after an instruction set's vectors.
#pragma once

#include "kernels/kernels.h"

namespace rorqual {
namespace {

constexpr int kLine = 64;  // Of the cache.
constexpr float kInfinity = __builtin_inff();
constexpr float kLn2High = 0.693359375f;  // Few bits, so that its multiples are exact.
constexpr float kLn2Low = -2.12194440e-4f;

constexpr int lesser(int a, int b) { return a < b ? a : b; }

// Calls f.operator()<n>(), for a tile whose size is known only at run time. 1 <= n <= kMost.
template <int kMost, class F>
void with_constant(int n, F&& f) {
  if constexpr (kMost > 1) {
    if (n < kMost) return with_constant<kMost - 1>(n, f);
  }
  f.template operator()<kMost>();
}

// Calls f.operator()<i>() for each i below kCount.
template <int kCount, class F>
[[gnu::always_inline]] inline void unrolled(F&& f) {
  if constexpr (kCount > 1) unrolled<kCount - 1>(f);
  f.template operator()<kCount - 1>();
}

// The size of the next tile when `count` rows are cut evenly into tiles of at most `most`.
constexpr int next_tile(int count, int most) {
  const int tiles = (count + most - 1) / most;
  return (count + tiles - 1) / tiles;
}

inline I32 lane_indices() {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kIndices);
}

inline F32 abs(F32 x) { return from_bits(bits(x) & splat(0x7fffffff)); }

inline F32 clamp(F32 x, float bound) { return min(max(x, splat(-bound)), splat(bound)); }

inline F32 saturate(F32 x) { return clamp(x, 65504.0f); }  // To the range of Half.

inline F32 reciprocal_or_zero(F32 x) {
  return if_less(splat(1e-30f), abs(x), splat(1.0f) / x, splat(0.0f));
}

template <class Combine>
inline float reduce(F32 x, Combine combine) {
  x = combine(x, swap<8>(x));
  x = combine(x, swap<4>(x));
  x = combine(x, swap<2>(x));
  return first(combine(x, swap<1>(x)));
}

inline float reduce_sum(F32 x) {
  return reduce(x, [](F32 a, F32 b) { return a + b; });
}

inline float reduce_max(F32 x) {
  return reduce(x, [](F32 a, F32 b) { return max(a, b); });
}

// Horner's rule, highest coefficient first.
template <class... Floats>
inline F32 polynomial(F32 x, float highest, Floats... rest) {
  F32 sum = splat(highest);
  ((sum = fma(sum, x, splat(rest))), ...);
  return sum;
}

// Zero below -87, where subnormal results would be slow. Saturates above 87.
inline F32 exp(F32 x) {
  const F32 bounded = clamp(x, 87.0f);
  const I32 power = round_to_int(bounded * splat(1.44269504f));
  const F32 n = to_float(power);
  const F32 r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), bounded));
  const F32 series =
      polynomial(r, 1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f);
  return if_less(x, splat(-87.0f), splat(0.0f), from_bits(bits(series) + shift_left<23>(power)));
}

// For x <= 0, to within two units in the last place: half the work of `exp`, for attention.
// Zero below -100, so that products with it are seldom subnormal.
[[gnu::always_inline]] inline F32 two_to(F32 x) {
  const I32 power = round_to_int(x);
  const F32 series = polynomial(x - to_float(power), 0.00132647273f, 0.00967151299f, 0.0555073358f,
                                0.240222424f, 0.693147004f, 1.0f);
  return if_less(splat(-100.0f), x, from_bits(bits(series) + shift_left<23>(power)), splat(0.0f));
}

// log((1 + s) / (1 - s)), for |s| < 0.172.
inline F32 log_ratio(F32 s) {
  return s * polynomial(s * s, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f);
}

// For positive normal x, which is split into a power of two and a factor in [√½, √2).
inline F32 log(F32 x) {
  constexpr int32_t kRootHalf = 0x3f3504f3;
  const I32 shifted = bits(x) + splat(0x3f800000 - kRootHalf);
  const F32 n = to_float(shift_right<23>(shifted) + splat(-127));
  const F32 m = from_bits((shifted & splat(0x007fffff)) + splat(kRootHalf));
  const F32 one = splat(1.0f);
  return fma(n, splat(kLn2High), fma(n, splat(kLn2Low), log_ratio((m - one) / (m + one))));
}

// log(1 + exp(x)), which keeps its precision where that is small.
inline F32 softplus(F32 x) {
  const F32 zero = splat(0.0f), small = exp(zero - abs(x));
  const F32 near_one = log_ratio(small / (small + splat(2.0f)));
  return max(zero, x) + if_less(small, splat(0.4f), near_one, log(small + splat(1.0f)));
}

}  // namespace
}  // namespace rorqual
