// Operations on one token's activations.
#pragma once

#include "kernels/math.h"

namespace rorqual {
namespace {

void quantize(const float* x, int length, ActivationBlock* out) {
  // See ActivationBlock: neighbours count together. Rounding adds at most 1 to their sum.
  const auto reach = [](F32 v) { return max(abs(v), abs(v + swap<1>(v))); };
  for (int i = 0; i < length; i += kBlock, ++out) {
    const F32 low = load(x + i), high = load(x + i + kLanes);
    const float peak = reduce_max(max(reach(low), reach(high)));
    const F32 inverse = splat(peak > 1e-30f ? 127.0f / peak : 0.0f);
    const I32 low_steps = round_to_int(low * inverse), high_steps = round_to_int(high * inverse);
    store(out->values, low_steps);
    store(out->values + kLanes, high_steps);
    // x - x is NaN unless x is finite. Such a block has no exact product, so it poisons its row.
    const float sum = reduce_sum(to_float(low_steps + high_steps) + (low - low) + (high - high));
    out->scale = sum == sum ? peak / 127.0f : sum;
    out->offset = sum == sum ? -128 * static_cast<int32_t>(sum) : 0;
  }
}

// Saturates, since one infinite value would turn masked attention weights into NaN.
void narrow(const float* x, int length, Half* out) {
  for (int i = 0; i < length; i += kLanes) store(out + i, clamp(load(x + i), 65504.0f));
}

void rms_norm(const float* x, const float* gain, int length, int width, float epsilon, float* out) {
  F32 squares = splat(0.0f);
  for (int i = 0; i < length; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  const F32 scale = splat(1.0f / __builtin_sqrtf(reduce_sum(squares) / width + epsilon));
  for (int i = 0; i < length; i += kLanes) store(out + i, load(x + i) * scale * load(gain + i));
}

void swiglu(const float* gate, const float* up, int length, float* out) {
  for (int i = 0; i < length; i += kLanes) {
    const F32 g = load(gate + i);
    store(out + i, g / (splat(1.0f) + exp(splat(0.0f) - g)) * load(up + i));
  }
}

void add_scaled(const float* base, const float* x, float scale, int length, float* out) {
  for (int i = 0; i < length; i += kLanes) {
    store(out + i, fma(load(x + i), splat(scale), base ? load(base + i) : splat(0.0f)));
  }
}

}  // namespace
}  // namespace rorqual
