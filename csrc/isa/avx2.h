// What the two AVX2 variants share: all but dot products. A vector is two registers. portable.cpp
// defines the operations.
#pragma once

#include <immintrin.h>

#include "isa/isa.h"

namespace rorqual {
namespace {

// Of 16 registers, sums take 8 or 12; the rest hold weights, a broadcast value and products.
constexpr int kDotVectors = 4, kDotRows = 4, kMostDotRows = 4;
constexpr int kFloatVectors = 6, kFloatRows = 6;
constexpr int kRegisterBytes = 32;
constexpr bool kCentresWeights = false;

struct F32 {
  __m256 low, high;
};
struct I32 {
  __m256i low, high;
};
#define BOTH(f, x, ...) {f(x.low, ##__VA_ARGS__), f(x.high, ##__VA_ARGS__)}
#define PAIRS(f, a, b) {f(a.low, b.low), f(a.high, b.high)}

inline __m128i load_eight(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
inline __m256 widen(const BFloat* p) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_eight(p)), 16));
}

inline F32 splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
inline F32 load(const float* p) { return {_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
inline F32 load(const Half* p) {
  return {_mm256_cvtph_ps(load_eight(p)), _mm256_cvtph_ps(load_eight(p + 8))};
}
inline F32 load(const BFloat* p) { return {widen(p), widen(p + 8)}; }
inline void store(float* p, F32 x) {
  _mm256_storeu_ps(p, x.low);
  _mm256_storeu_ps(p + 8, x.high);
}
inline void store(Half* p, F32 x) {
  _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(p + 8), reinterpret_cast<__m128i*>(p),
                       _mm256_set_m128i(_mm256_cvtps_ph(x.high, _MM_FROUND_TO_NEAREST_INT),
                                        _mm256_cvtps_ph(x.low, _MM_FROUND_TO_NEAREST_INT)));
}
inline float first(F32 x) { return _mm256_cvtss_f32(x.low); }

inline F32 operator+(F32 a, F32 b) { return PAIRS(_mm256_add_ps, a, b); }
inline F32 operator-(F32 a, F32 b) { return PAIRS(_mm256_sub_ps, a, b); }
inline F32 operator*(F32 a, F32 b) { return PAIRS(_mm256_mul_ps, a, b); }
inline F32 operator/(F32 a, F32 b) { return PAIRS(_mm256_div_ps, a, b); }
inline F32 fma(F32 a, F32 b, F32 c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
inline F32 if_less(F32 a, F32 b, F32 yes, F32 no) {
  return {a.low < b.low ? yes.low : no.low, a.high < b.high ? yes.high : no.high};
}
inline F32 max(F32 a, F32 b) { return PAIRS(_mm256_max_ps, a, b); }
inline F32 min(F32 a, F32 b) { return PAIRS(_mm256_min_ps, a, b); }
template <int kDistance>
inline F32 swap(F32 x) {
  if constexpr (kDistance == 8) return {x.high, x.low};
  if constexpr (kDistance == 4) {
    return {_mm256_permute2f128_ps(x.low, x.low, 1), _mm256_permute2f128_ps(x.high, x.high, 1)};
  }
  return BOTH(_mm256_permute_ps, x, kDistance == 2 ? 0x4e : 0xb1);
}

inline I32 load_quads(const void* p) {
  const auto* halves = static_cast<const __m256i*>(p);
  return {_mm256_loadu_si256(halves), _mm256_loadu_si256(halves + 1)};
}
inline void store_quads(void* p, I32 x) {
  _mm256_storeu_si256(static_cast<__m256i*>(p), x.low);
  _mm256_storeu_si256(static_cast<__m256i*>(p) + 1, x.high);
}
inline I32 splat(int32_t x) { return {_mm256_set1_epi32(x), _mm256_set1_epi32(x)}; }
inline I32 load(const int32_t* p) { return load_quads(p); }
inline I32 load(const int8_t* p) {
  return {_mm256_cvtepi8_epi32(_mm_loadu_si64(p)), _mm256_cvtepi8_epi32(_mm_loadu_si64(p + 8))};
}
inline I32 load(const uint8_t* p) {
  return {_mm256_cvtepu8_epi32(_mm_loadu_si64(p)), _mm256_cvtepu8_epi32(_mm_loadu_si64(p + 8))};
}
inline void store(int8_t* p, I32 x) {
  const __m256i words = _mm256_permute4x64_epi64(_mm256_packs_epi32(x.low, x.high), 0xd8);
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(p),
      _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}
inline void store(uint8_t* p, I32 low, I32 high) {
  const __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(low.low, low.high),
                                            _mm256_packs_epi32(high.low, high.high));
  _mm256_storeu_si256(
      reinterpret_cast<__m256i*>(p),
      _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}
inline I32 operator+(I32 a, I32 b) { return PAIRS(_mm256_add_epi32, a, b); }
inline I32 operator*(I32 a, I32 b) { return PAIRS(_mm256_mullo_epi32, a, b); }
inline I32 operator&(I32 a, I32 b) { return PAIRS(_mm256_and_si256, a, b); }
inline I32 operator^(I32 a, I32 b) { return PAIRS(_mm256_xor_si256, a, b); }
template <int kBits>
inline I32 shift_left(I32 x) {
  return BOTH(_mm256_slli_epi32, x, kBits);
}
template <int kBits>
inline I32 shift_right(I32 x) {
  return BOTH(_mm256_srli_epi32, x, kBits);
}

inline I32 bits(F32 x) { return BOTH(_mm256_castps_si256, x); }
inline F32 from_bits(I32 x) { return BOTH(_mm256_castsi256_ps, x); }
inline F32 to_float(I32 x) { return BOTH(_mm256_cvtepi32_ps, x); }
inline I32 round_to_int(F32 x) { return BOTH(_mm256_cvtps_epi32, x); }

inline I32 splat_quad(const void* p) {
  int32_t quad;
  __builtin_memcpy(&quad, p, sizeof quad);
  return splat(quad);
}
inline I32 look_up(const int8_t* table, I32 bytes) {
  const __m256i both = _mm256_broadcastsi128_si256(load_eight(table));
  return {_mm256_shuffle_epi8(both, bytes.low), _mm256_shuffle_epi8(both, bytes.high)};
}
// The gather instruction is slower than this on Zen, and on Intel's CPUs with current microcode.
[[gnu::always_inline]] inline I32 gather(const uint32_t* table, const auto* at) {
  const auto two = [&](int i) __attribute__((always_inline)) {
    const auto entry = [&](int i) { return _mm256_set1_epi32(table[uint32_t(at[i])]); };
    return _mm256_blend_epi32(entry(i), entry(i + 1), 0xaa);
  };
  const auto eight = [&](int i) __attribute__((always_inline)) {
    return _mm256_blend_epi32(_mm256_blend_epi32(two(i), two(i + 2), 0xcc),
                              _mm256_blend_epi32(two(i + 4), two(i + 6), 0xcc), 0xf0);
  };
  return {eight(0), eight(8)};
}
inline I32 load_pairs(const int16_t* p) { return load_quads(p); }
inline I32 dot_start(int32_t offset) { return splat(offset); }
inline I32 uncentred_start(int32_t) { return splat(0); }
inline I32 dot_weights(I32 bytes) { return bytes; }

}  // namespace
}  // namespace rorqual
