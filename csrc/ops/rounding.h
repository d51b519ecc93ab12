// The FP8 and FP4 forms of sparse attention's rows. All rounding is to nearest, ties to even.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/kernels.h"

namespace rorqual::ops {

constexpr size_t window_row_bytes(int dim) { return dim + dim / kBlock; }
constexpr size_t entry_bytes(int dim) { return dim / 2 + dim / kLanes; }

inline float from_e8m0(uint8_t exponent) {
  return exponent ? std::bit_cast<float>(uint32_t(exponent) << 23) : 0x1p-127f;
}

inline float from_e4m3(uint8_t code) {
  const uint32_t magnitude = code & 0x7f;
  const float value =
      magnitude < 8 ? magnitude * 0x1p-9f : std::bit_cast<float>((magnitude + (120 << 3)) << 20);
  return code & 0x80 ? -value : value;
}

inline uint8_t to_e4m3(float x) {
  const float a = std::min(448.0f, std::fabs(x));
  const uint32_t bits = std::bit_cast<uint32_t>(a);
  const uint32_t normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const uint32_t small = std::bit_cast<uint32_t>(a + 0x1p14f) & 0xf;  // The sum has steps of 2^-9.
  return (a < 0x1p-6f ? small : normal) | std::signbit(x) << 7;
}

inline uint8_t to_e2m1(float x) {
  const float a = std::fabs(x);
  const int code =
      (a > 0.25f) + (a >= 0.75f) + (a > 1.25f) + (a >= 1.75f) + (a > 2.5f) + (a >= 3.5f) + (a > 5);
  return code | std::signbit(x) << 3;
}

inline float peak_of(const float* x, int count) {
  uint32_t peak = 0;  // Magnitudes sort as their bits.
  for (int i = 0; i < count; ++i) peak = std::max(peak, std::bit_cast<uint32_t>(x[i]) & 0x7fffffff);
  return std::bit_cast<float>(peak);
}

// The E8M0 code of the least power of two that is at least x.
inline uint8_t power_from(float x) {
  return std::clamp<uint32_t>((std::bit_cast<uint32_t>(x) + 0x7fffff) >> 23, 1, 253);
}

// E4M3 codes, then an E8M0 scale for each kBlock of them.
inline void write_window_row(const float* x, int dim, uint8_t* row) {
  for (int i = 0; i < dim; i += kBlock) {
    const uint8_t scale = power_from(std::max(peak_of(x + i, kBlock), 1e-4f) / 448);
    const float inverse = 1 / from_e8m0(scale);
    for (int j = i; j < i + kBlock; ++j) row[j] = to_e4m3(x[j] * inverse);
    row[dim + i / kBlock] = scale;
  }
}

// E2M1 codes, with channels i and i + kLanes of a block in one byte, then an E4M3 scale for each
// kLanes of them.
inline void write_entry(const float* x, int dim, uint8_t* row) {
  std::fill_n(row, dim / 2, 0);
  for (int i = 0; i < dim; i += kLanes) {
    const uint8_t scale = to_e4m3(std::max(peak_of(x + i, kLanes), 6 * 0x1p-9f) / 6);
    uint8_t* pairs = row + i / kBlock * kLanes;
    for (int j = 0; j < kLanes; ++j) {
      pairs[j] |= to_e2m1(x[i + j] / from_e4m3(scale)) << (i % kBlock ? 4 : 0);
    }
    row[dim / 2 + i / kLanes] = scale;
  }
}

// One block of an index key or query as E2M1 codes. Returns their E8M0 scale.
inline uint8_t round_for_index(const float* x, uint8_t* codes) {
  const uint8_t scale = power_from(std::max(peak_of(x, kBlock), 6 * 0x1p-126f) / 6);
  const float inverse = 1 / from_e8m0(scale);
  for (int i = 0; i < kBlock; ++i) codes[i] = to_e2m1(x[i] * inverse);
  return scale;
}

// RoPE on pairs of neighbouring channels, in the last of `dim`. `direction` is 1, or -1 to undo
// it.
inline void turn_tail(float* x, int dim, const float* angles, int turning, float direction = 1) {
  x += dim - turning;
  for (int i = 0; i < turning / 2; ++i) {
    const float a = x[2 * i], b = x[2 * i + 1], sine = direction * angles[turning / 2 + i];
    x[2 * i] = a * angles[i] - b * sine;
    x[2 * i + 1] = a * sine + b * angles[i];
  }
}

}  // namespace rorqual::ops
