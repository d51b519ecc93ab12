// Making q8 panels, and reading single rows back out of any panel.
#pragma once

#include "kernels/matmul.h"

namespace rorqual {
namespace {

inline F32 weight_steps(F32 w, F32 inverse) {
  return to_float(round_to_int(clamp(w * inverse, 127.0f)));
}

inline F32 reciprocal_or_zero(F32 x) {
  return if_less(splat(0.0f), x, splat(1.0f) / x, splat(0.0f));
}

// Rounding errors vary by chance from one scale to the next, so the best of a few nearby scales
// is clearly better than the tightest. That pays for the activations' narrower range.
inline F32 best_scales(const F32 (&w)[kBlock]) {
  constexpr int kCandidates = 12;
  F32 peak = splat(0.0f), best = peak, least_error = splat(kInfinity);
  for (const F32& value : w) peak = max(abs(value), peak);
  for (int candidate = 0; candidate < kCandidates; ++candidate) {
    Half rounded[kLanes];
    store(rounded, min(peak / splat(127.25f - 0.5f * candidate), splat(65504.0f)));
    const F32 scale = load(rounded), inverse = reciprocal_or_zero(scale);
    F32 error = splat(0.0f);
    for (const F32& value : w) {
      const F32 miss = weight_steps(value, inverse) * scale - value;
      error = fma(miss, miss, error);
    }
    best = if_less(error, least_error, scale, best);
    least_error = min(error, least_error);
  }
  return best;
}

void quantize_panel(Format format, const void* source, int inputs, WeightBlock* out) {
  with_elements(format, source, [&](const auto* panel) {
    for (int b = 0; b < inputs / kBlock; ++b) {
      for (int half = 0; half < kHalves; ++half) {
        F32 w[kBlock];
        for (int k = 0; k < kBlock; ++k) {
          w[k] = load(panel + (b * kBlock + k) * kPanel + half * kLanes);
        }
        const F32 scale = best_scales(w), inverse = reciprocal_or_zero(scale);
        store(out[b].scales + half * kLanes, scale);
        for (int quad = 0; quad < WeightBlock::kQuads; ++quad) {
          I32 bytes = splat(0);
          for (int k = 4 * quad + 3; k >= 4 * quad; --k) {
            bytes = shift_left<8>(bytes) + round_to_int(weight_steps(w[k], inverse)) + splat(128);
          }
          store_quads(out[b].values[half][quad], bytes);
        }
      }
    }
  });
}

void read_output(Format format, const void* source, int inputs, int output, float scale,
                 float* out) {
  const int half = output / kLanes, lane = output % kLanes;
  float lanes[kLanes];
  if (format != Format::kQ8) {
    return with_elements(format, source, [&](const auto* panel) {
      for (int k = 0; k < inputs; ++k) {
        store(lanes, load(panel + k * kPanel + half * kLanes));
        out[k] = lanes[lane] * scale;
      }
    });
  }
  for (int b = 0; b < inputs / kBlock; ++b) {
    const WeightBlock& w = static_cast<const WeightBlock*>(source)[b];
    store(lanes, load(w.scales + half * kLanes));
    for (int k = 0; k < kBlock; ++k) {
      out[b * kBlock + k] = (w.values[half][k / 4][lane][k % 4] - 128) * lanes[lane] * scale;
    }
  }
}

}  // namespace
}  // namespace rorqual
