// What all forms of attention do to scores. They are powers of two, not of e.
#pragma once

#include "kernels/tiles.h"

namespace rorqual {
namespace {

// The pages of a span that a tile of queries sees. Keys out of sight weigh exactly zero, so
// skipping the others changes no bit.
struct PageRange {
  PageRange(const Sight* sights, int count)
      : first(sights[0].begin / kPageTokens),
        end((sights[count - 1].end + kPageTokens - 1) / kPageTokens) {}

  int first, end;
};

// Hides the scores of these pages that are out of sight, and returns the highest of the others.
inline float mask_scores(float* scores, Sight sight, PageRange pages) {
  const auto index = [](int i) { return to_float(lane_indices() + splat(i)); };
  const int first = pages.first * kPageTokens, end = pages.end * kPageTokens;
  const F32 hidden = splat(-kInfinity);
  for (int i = first; i < sight.begin; i += kLanes) {
    store(scores + i, if_less(index(i), splat(float(sight.begin)), hidden, load(scores + i)));
  }
  for (int i = sight.end / kLanes * kLanes; i < end; i += kLanes) {
    store(scores + i, if_less(index(i), splat(float(sight.end)), load(scores + i), hidden));
  }
  F32 peaks = hidden;
  for (int i = first; i < end; i += kPageTokens) {
    peaks = max(max(load(scores + i), load(scores + i + kLanes)), peaks);
  }
  return reduce_max(peaks);
}

// The highest of a span's numbers, none negative, that lie in sight.
inline float peak_in_sight(const float* x, Sight sight) {
  const F32 zero = splat(0.0f), begin = splat(float(sight.begin)), end = splat(float(sight.end));
  F32 peaks = zero;
  for (int i = sight.begin / kLanes * kLanes; i < sight.end; i += kLanes) {
    F32 seen = load(x + i);
    if (i < sight.begin || i + kLanes > sight.end) {
      const F32 index = to_float(lane_indices() + splat(i));
      seen = if_less(index, begin, zero, if_less(index, end, seen, zero));
    }
    peaks = max(seen, peaks);
  }
  return reduce_max(peaks);
}

void merge(float* total, const float* partial, int padded_dim) {
  const float old_peak = total[padded_dim], new_peak = partial[padded_dim];
  const bool rises = new_peak > old_peak;
  const float peak = rises ? new_peak : old_peak;
  const F32 one = splat(1.0f), lower = two_to(splat((rises ? old_peak : new_peak) - peak));
  const F32 keep = rises ? lower : one, take = rises ? one : lower;
  for (int i = 0; i < padded_dim; i += kLanes) {
    store(total + i, fma(load(total + i), keep, load(partial + i) * take));
  }
  total[padded_dim] = peak;
  total[padded_dim + 1] =
      total[padded_dim + 1] * first(keep) + partial[padded_dim + 1] * first(take);
}

// 2^(x * scale) for x <= 0 <= scale, to one part in 10,000, which is enough for a byte. It is zero
// below 2^-40.
inline F32 roughly_two_to(F32 x, float scale) {
  constexpr float kRounder = 0x1.8p23f;  // A sum with it has a whole number in its lowest bits.
  const F32 power = fma(x, splat(scale), splat(kRounder));
  const F32 rest = fma(x, splat(scale), splat(kRounder) - power);
  const F32 series = polynomial(rest, 0.0550089f, 0.242211f, 0.693283f, 1.0f);
  const F32 result = from_bits(bits(series) + shift_left<23>(bits(power)));
  return if_less(splat(kRounder - 41), power, result, splat(0.0f));
}

}  // namespace
}  // namespace rorqual
