// Passes over a whole vocabulary. None sorts, and each returns a valid index even for NaN.
#pragma once

#include "kernels/math.h"

namespace rorqual {
namespace {

int argmax(const float* x, int length) {
  F32 best = splat(-kInfinity), where = splat(0.0f), index = to_float(lane_indices());
  for (int i = 0; i < length; i += kLanes) {
    where = if_less(best, load(x + i), index, where);
    best = max(load(x + i), best);
    index = index + splat(float(kLanes));
  }
  const F32 peak = splat(reduce_max(best));
  return int(-reduce_max(if_less(best, peak, splat(-kInfinity), splat(0.0f) - where)));
}

float exponentiate(const float* x, int length, float peak, float scale, float* out) {
  F32 sum = splat(0.0f);
  for (int i = 0; i < length; i += kLanes) {
    const F32 weight = exp((load(x + i) - splat(peak)) * splat(scale));
    store(out + i, weight);
    sum = sum + weight;
  }
  return reduce_sum(sum);
}

float scalar_log(float x) { return first(log(splat(x))); }

// The sum, or the count, of the weights that reach the floor. It never rises with the floor.
template <bool kCount>
float tally_from(const float* weights, int length, float floor) {
  const F32 zero = splat(0.0f);
  F32 sums[2] = {zero, zero};
  for (int i = 0; i < length; i += 2 * kLanes) {
    for (int s = 0; s < 2; ++s) {
      const F32 weight = load(weights + i + s * kLanes);
      sums[s] = sums[s] + if_less(weight, splat(floor), zero, kCount ? splat(1.0f) : weight);
    }
  }
  return reduce_sum(sums[0] + sums[1]);
}

inline I32 scramble(I32 x) {
  x = (x ^ shift_right<16>(x)) * splat(0x7feb352d);
  x = (x ^ shift_right<15>(x)) * splat(int32_t(0x846ca68b));
  return x ^ shift_right<16>(x);
}

// Exponentially distributed, as -log(1 - u). Unlikely tokens win on its smallest values, so those
// are computed without the rounding of 1 - u.
inline F32 noise(I32 token, uint64_t key) {
  const I32 hash = scramble(scramble(token ^ splat(int32_t(key))) + splat(int32_t(key >> 32)));
  const F32 u =
      min((to_float(shift_right<1>(hash)) + splat(0.5f)) * splat(0x1p-31f), splat(1.0f - 0x1p-24f));
  return if_less(u, splat(0.25f), log_ratio(u / (splat(2.0f) - u)),
                 splat(0.0f) - log(splat(1.0f) - u));
}

// The Gumbel-max rule, exponentiated: the greatest weight / noise wins.
int draw(float* weights, int length, float floor, uint64_t key) {
  for (int i = 0; i < length; i += kLanes) {
    const F32 weight = load(weights + i);
    const F32 score = weight / noise(lane_indices() + splat(i), key);
    store(weights + i, if_less(weight, splat(floor), splat(0.0f), score));
  }
  return argmax(weights, length);
}

}  // namespace
}  // namespace rorqual
