// Operations on one token's activations.
#pragma once

#include "kernels/math.h"

namespace rorqual {
namespace {

// Gives each lane the sum of its run's lanes.
inline F32 sum_runs(F32 x) {
  x = x + swap<8>(x);
  x = x + swap<4>(x);
  return x + swap<1>(x);
}

// What must become 127 for a block's magnitudes to fit bytes, and its runs to keep within `norm`.
[[gnu::always_inline]] inline float bounded_peak(F32 low, F32 high, F32 magnitudes, float norm) {
  const float share = 127 / (norm - kRoundingNorm);
  const F32 norms = sum_runs(fma(low, low, high * high));
  return __builtin_sqrtf(reduce_max(max(magnitudes * magnitudes, norms * splat(share * share))));
}

// See ActivationBlock: neighbours count together. Rounding adds at most 1 to their sum.
[[gnu::always_inline]] inline float activation_peak(F32 low, F32 high,
                                                    float norm = kActivationNorm) {
  const auto reach = [](F32 v) { return max(abs(v), abs(v + swap<1>(v))); };
  return bounded_peak(low, high, max(reach(low), reach(high)), norm);
}

// Returns what it multiplied them by.
[[gnu::always_inline]] inline F32 round_activations(F32 low, F32 high, float peak,
                                                    ActivationBlock& out) {
  const F32 inverse = splat(peak > 1e-18f ? 127.0f / peak : 0.0f);
  const I32 low_steps = round_to_int(low * inverse), high_steps = round_to_int(high * inverse);
  store(out.values, low_steps);
  store(out.values + kLanes, high_steps);
  // Each half's sum is within 1,024, so one exact float carries both.
  // x - x is NaN unless x is finite. Such a block has no exact product, so it poisons its row.
  const F32 both = to_float(low_steps + shift_left<12>(high_steps));
  const F32 runs = sum_runs(both + ((low - low) + (high - high)));
  const float sums[] = {first(runs), first(swap<2>(runs))}, total = sums[0] + sums[1];
  out.scale = total == total ? peak * (1.0f / 127) : total;
  out.part_offsets[0] = out.part_offsets[1] = 0;
  for (int run = 0; run < 2; ++run) {
    const int32_t sum = total == total ? static_cast<int32_t>(sums[run]) : 0;
    const int32_t high_sum = (sum + 2048) >> 12, low_sum = sum - high_sum * 4096;
    out.part_offsets[0] -= 128 * low_sum;
    out.part_offsets[1] -= 128 * high_sum;
    out.run_offsets[run] = -128 * (low_sum + high_sum);
  }
  out.offset = out.part_offsets[0] + out.part_offsets[1];
  return inverse;
}

// Two short loops, so that the reductions of several blocks overlap.
void quantize_rows(const float* x, int count, ActivationBlock* out, size_t pitch) {
  for (int b = 0; b < count; ++b)
    out[b * pitch].scale = activation_peak(load(x + b * kBlock), load(x + b * kBlock + kLanes));
  for (int b = 0; b < count; ++b, x += kBlock, out += pitch)
    round_activations(load(x), load(x + kLanes), out->scale, *out);
}

void quantize(const float* x, int length, ActivationBlock* out) {
  quantize_rows(x, length / kBlock, out, 1);
}

// Tight loops, so that the misses of many rows overlap.
void write_column(const Column& given) {
  const Column c = given;
  for (int r = 0; r < c.rows; ++r) {
    for (int i = 0; i < kPanel; i += kLanes) {
      const size_t at = r * c.float_pitch + i;
      float* sums = c.sums + r * kPanel + i;
      const F32 x = fma(load(sums), splat(c.scale), c.base ? load(c.base + at) : splat(0.0f));
      if (c.floats) store(c.floats + at, x);
      if (c.blocks) store(sums, x);
    }
  }
  if (c.blocks) quantize_rows(c.sums, c.rows, c.blocks, c.block_pitch);
}

// The compiler may vectorise this as it likes: no result depends on another.
void rotate(const float* __restrict x, const float* __restrict angles, int dim, float factor,
            float* __restrict out) {
  const int half = dim / 2;
  const float *cosine = angles, *sine = angles + half;
  for (int i = 0; i < half; ++i) {
    out[i] = (x[i] * cosine[i] - x[half + i] * sine[i]) * factor;
    out[half + i] = (x[half + i] * cosine[i] + x[i] * sine[i]) * factor;
  }
}

void rms_norm(const float* x, const float* gain, int length, int width, float epsilon, float* out) {
  F32 squares = splat(0.0f);
  for (int i = 0; i < length; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  const F32 scale = splat(1.0f / __builtin_sqrtf(reduce_sum(squares) / width + epsilon));
  for (int i = 0; i < length; i += kLanes) store(out + i, load(x + i) * scale * load(gain + i));
}

void layer_norm(const float* x, const float* gain, const float* bias, int length, int width,
                float epsilon, float* out) {
  F32 sum = splat(0.0f), squares = sum;
  for (int i = 0; i < length; i += kLanes) sum = sum + load(x + i);
  const F32 mean = splat(reduce_sum(sum) / width);
  const auto centred = [&](int i) {  // The padding stays zero.
    const F32 index = to_float(lane_indices() + splat(i));
    return if_less(index, splat(float(width)), load(x + i) - mean, splat(0.0f));
  };
  for (int i = 0; i < length; i += kLanes) squares = fma(centred(i), centred(i), squares);
  const F32 scale = splat(1.0f / __builtin_sqrtf(reduce_sum(squares) / width + epsilon));
  for (int i = 0; i < length; i += kLanes) {
    store(out + i, fma(centred(i) * scale, load(gain + i), load(bias + i)));
  }
}

// The order of the operands of `min` and `max` lets a NaN through.
void activate(Activation f, const float* x, const float* up, int length, float* out) {
  if (f.squared_relu) {
    for (int i = 0; i < length; i += kLanes) {
      const F32 y = max(splat(0.0f), load(x + i));
      store(out + i, up ? y * y * load(up + i) : y * y);
    }
    return;
  }
  const F32 limit = splat(f.limit);
  for (int i = 0; i < length; i += kLanes) {
    const F32 g = min(limit, load(x + i));
    const F32 steepness = fma(splat(-f.cubic) * g, g, splat(-f.slope));
    F32 y = g / (splat(1.0f) + exp(steepness * g));
    if (up) y = y * (max(splat(-f.limit), min(limit, load(up + i))) + splat(f.shift));
    store(out + i, y);
  }
}

float dot_product(const float* a, const float* b, int length) {
  F32 sums[2] = {splat(0.0f), splat(0.0f)};
  for (int i = 0; i < length; i += kBlock) {
    for (int h = 0; h < 2; ++h)
      sums[h] = fma(load(a + i + h * kLanes), load(b + i + h * kLanes), sums[h]);
  }
  return reduce_sum(sums[0] + sums[1]);
}

void add_scaled(const float* base, const float* x, float scale, int length, float* out) {
  for (int i = 0; i < length; i += kLanes) {
    store(out + i, fma(load(x + i), splat(scale), base ? load(base + i) : splat(0.0f)));
  }
}

void multiply_add(const float* base, const float* a, const float* b, int length, float* out) {
  for (int i = 0; i < length; i += kLanes) {
    store(out + i, fma(load(a + i), load(b + i), base ? load(base + i) : splat(0.0f)));
  }
}

void apply(Function f, const float* x, int length, float* out) {
  const auto each = [&](auto map) {
    for (int i = 0; i < length; i += kLanes) store(out + i, map(load(x + i)));
  };
  const F32 zero = splat(0.0f), one = splat(1.0f), two = splat(2.0f);
  constexpr float kGeluSlope = 1.59576912f;  // sqrt(8 / pi)
  switch (f) {
    case Function::kIdentity: return each([](F32 v) { return v; });
    case Function::kSilu: return activate({}, x, nullptr, length, out);
    case Function::kGelu:
      return activate({kGeluSlope, 0.044715f * kGeluSlope}, x, nullptr, length, out);
    case Function::kSoftplus: return each(softplus);
    // v - v lets a NaN through, which `exp` would lose.
    case Function::kSigmoid:
      return each([&](F32 v) { return one / (one + exp(zero - v)) + (v - v); });
    case Function::kTanh:
      return each([&](F32 v) { return one - two / (one + exp(v + v)) + (v - v); });
  }
}

}  // namespace
}  // namespace rorqual
