// 64-bit Arm with the dot-product instructions: a vector is four registers. portable.cpp defines
// the operations.
#pragma once

#include <arm_neon.h>

#include "isa/isa.h"

namespace rorqual {
namespace {

// Of 32 registers, sums take 16 or 20; the rest hold weights and a broadcast value.
constexpr int kDotVectors = 4, kDotRows = 4, kMostDotRows = 4;
constexpr int kFloatVectors = 5, kFloatRows = 5;
constexpr int kRegisterBytes = 16;
constexpr bool kSumsInWords = false, kCentresWeights = true;

struct F32 {
  float32x4_t q[4];
};
struct I32 {
  int32x4_t q[4];
};
#define EACH(Vector, expression)                                        \
  [&] {                                                                 \
    const auto at = [&]([[maybe_unused]] int i) { return expression; }; \
    return Vector{{at(0), at(1), at(2), at(3)}};                        \
  }()

template <class T>
inline uint16x4_t load_four(const T* p) {
  return vld1_u16(reinterpret_cast<const uint16_t*>(p));
}

inline F32 splat(float x) { return EACH(F32, vdupq_n_f32(x)); }
inline F32 load(const float* p) { return EACH(F32, vld1q_f32(p + 4 * i)); }
inline F32 load(const Half* p) {
  return EACH(F32, vcvt_f32_f16(vreinterpret_f16_u16(load_four(p + 4 * i))));
}
inline F32 load(const BFloat* p) {
  return EACH(F32, vreinterpretq_f32_u32(vshll_n_u16(load_four(p + 4 * i), 16)));
}
inline void store(float* p, F32 x) {
  for (int i = 0; i < 4; ++i) vst1q_f32(p + 4 * i, x.q[i]);
}
inline void store(Half* p, F32 x) {
  for (int i = 0; i < 4; ++i) {
    vst1_u16(reinterpret_cast<uint16_t*>(p + 4 * i), vreinterpret_u16_f16(vcvt_f16_f32(x.q[i])));
  }
}
inline float first(F32 x) { return vgetq_lane_f32(x.q[0], 0); }

inline F32 operator+(F32 a, F32 b) { return EACH(F32, vaddq_f32(a.q[i], b.q[i])); }
inline F32 operator-(F32 a, F32 b) { return EACH(F32, vsubq_f32(a.q[i], b.q[i])); }
inline F32 operator*(F32 a, F32 b) { return EACH(F32, vmulq_f32(a.q[i], b.q[i])); }
inline F32 operator/(F32 a, F32 b) { return EACH(F32, vdivq_f32(a.q[i], b.q[i])); }
inline F32 fma(F32 a, F32 b, F32 c) { return EACH(F32, vfmaq_f32(c.q[i], a.q[i], b.q[i])); }
inline F32 if_less(F32 a, F32 b, F32 yes, F32 no) {
  return EACH(F32, vbslq_f32(vcltq_f32(a.q[i], b.q[i]), yes.q[i], no.q[i]));
}
// Arm's own treat NaN and zeros otherwise.
inline F32 max(F32 a, F32 b) { return if_less(b, a, a, b); }
inline F32 min(F32 a, F32 b) { return if_less(a, b, a, b); }
template <int kDistance>
inline F32 swap(F32 x) {
  if constexpr (kDistance >= 4) return EACH(F32, x.q[i ^ kDistance / 4]);
  if constexpr (kDistance == 2) return EACH(F32, vextq_f32(x.q[i], x.q[i], 2));
  return EACH(F32, vrev64q_f32(x.q[i]));
}

inline I32 splat(int32_t x) { return EACH(I32, vdupq_n_s32(x)); }
inline I32 load(const int32_t* p) { return EACH(I32, vld1q_s32(p + 4 * i)); }
inline I32 widen(int16x8_t low, int16x8_t high) {
  return {{vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)),
           vmovl_high_s16(high)}};
}
inline I32 load(const int8_t* p) { return widen(vmovl_s8(vld1_s8(p)), vmovl_s8(vld1_s8(p + 8))); }
inline I32 load(const uint8_t* p) {
  const auto words = [](const uint8_t* p) { return vreinterpretq_s16_u16(vmovl_u8(vld1_u8(p))); };
  return widen(words(p), words(p + 8));
}
inline void store(int8_t* p, I32 x) {
  const auto words = [&](int i) { return vqmovn_high_s32(vqmovn_s32(x.q[i]), x.q[i + 1]); };
  vst1q_s8(p, vqmovn_high_s16(vqmovn_s16(words(0)), words(2)));
}
inline void store(uint8_t* p, I32 low, I32 high) {
  const auto bytes = [](I32 x) {
    const auto words = [&](int i) { return vqmovn_high_s32(vqmovn_s32(x.q[i]), x.q[i + 1]); };
    return vqmovun_high_s16(vqmovun_s16(words(0)), words(2));
  };
  vst1q_u8(p, bytes(low));
  vst1q_u8(p + kLanes, bytes(high));
}
// Unsigned, so that the compiler knows that they wrap.
inline uint32x4_t wrapping(int32x4_t x) { return vreinterpretq_u32_s32(x); }
inline I32 operator+(I32 a, I32 b) {
  return EACH(I32, vreinterpretq_s32_u32(vaddq_u32(wrapping(a.q[i]), wrapping(b.q[i]))));
}
inline I32 operator*(I32 a, I32 b) {
  return EACH(I32, vreinterpretq_s32_u32(vmulq_u32(wrapping(a.q[i]), wrapping(b.q[i]))));
}
inline I32 operator&(I32 a, I32 b) { return EACH(I32, vandq_s32(a.q[i], b.q[i])); }
inline I32 operator^(I32 a, I32 b) { return EACH(I32, veorq_s32(a.q[i], b.q[i])); }
template <int kBits>
inline I32 shift_left(I32 x) {
  return EACH(I32, vshlq_n_s32(x.q[i], kBits));
}
template <int kBits>
inline I32 shift_right(I32 x) {
  return EACH(I32, vreinterpretq_s32_u32(vshrq_n_u32(wrapping(x.q[i]), kBits)));
}

inline I32 bits(F32 x) { return EACH(I32, vreinterpretq_s32_f32(x.q[i])); }
inline F32 from_bits(I32 x) { return EACH(F32, vreinterpretq_f32_s32(x.q[i])); }
inline F32 to_float(I32 x) { return EACH(F32, vcvtq_f32_s32(x.q[i])); }
inline I32 round_to_int(F32 x) {
  return EACH(I32, vbslq_s32(vcltq_f32(x.q[i], vdupq_n_f32(0x1p31f)), vcvtnq_s32_f32(x.q[i]),
                             vdupq_n_s32(INT32_MIN)));
}

inline int8x16_t as_bytes(int32x4_t x) { return vreinterpretq_s8_s32(x); }
inline I32 load_quads(const void* p) {
  return EACH(I32, vreinterpretq_s32_s8(vld1q_s8(static_cast<const int8_t*>(p) + 16 * i)));
}
inline void store_quads(void* p, I32 x) {
  for (int i = 0; i < 4; ++i) vst1q_s8(static_cast<int8_t*>(p) + 16 * i, as_bytes(x.q[i]));
}
inline I32 splat_quad(const void* p) {
  int32_t quad;
  __builtin_memcpy(&quad, p, sizeof quad);
  return splat(quad);
}
inline I32 look_up(const int8_t* table, I32 bytes) {
  const int8x16_t entries = vld1q_s8(table);
  return EACH(I32, vreinterpretq_s32_s8(vqtbl1q_s8(entries, vreinterpretq_u8_s32(bytes.q[i]))));
}
inline I32 gather(const uint32_t* table, const auto* indices) {
  uint32_t entries[kLanes];
  for (int i = 0; i < kLanes; ++i) entries[i] = table[indices[i]];
  return load_quads(entries);
}
// Both sides of this product are signed, so the weights are centred and no offset is needed.
inline I32 dot_start(int32_t) { return splat(0); }
inline I32 uncentred_start(int32_t offset) { return splat(-offset); }
inline I32 dot_weights(I32 bytes) { return bytes ^ splat(int32_t(0x80808080)); }
inline I32 dot4(I32 sum, I32 weights, I32 values) {
  return EACH(I32, vdotq_s32(sum.q[i], as_bytes(weights.q[i]), as_bytes(values.q[i])));
}

// Eight lanes' first numbers, then their second ones; and likewise for the other eight lanes.
inline I32 load_pairs(const int16_t* p) {
  const int16x8x2_t halves[] = {vld2q_s16(p), vld2q_s16(p + kLanes)};
  return EACH(I32, vreinterpretq_s32_s16(halves[i / 2].val[i % 2]));
}
inline I32 dot2(I32 sum, I32 pairs, I32 words) {
  const int16x8_t x = vreinterpretq_s16_s32(words.q[0]);
  const auto add = [&](int i) {
    const int16x8_t a = vreinterpretq_s16_s32(pairs.q[i & 2]),
                    b = vreinterpretq_s16_s32(pairs.q[i | 1]);
    if (i % 2) return vmlal_high_laneq_s16(vmlal_high_laneq_s16(sum.q[i], a, x, 0), b, x, 1);
    return vmlal_laneq_s16(vmlal_laneq_s16(sum.q[i], vget_low_s16(a), x, 0), vget_low_s16(b), x, 1);
  };
  return EACH(I32, add(i));
}

}  // namespace
}  // namespace rorqual
