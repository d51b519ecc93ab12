// What the two AVX-512 variants share: all but dot products. portable.cpp defines the operations.
#pragma once

#include <immintrin.h>

#include "isa/isa.h"

namespace rorqual {
namespace {

// Of 32 registers, six rows take 12 for integer sums and 12 for float sums. Eight rows spill a few,
// but spare eight streams a second pass over the weights.
constexpr int kDotVectors = 16, kDotRows = 6, kMostDotRows = 8;
constexpr int kFloatVectors = 16, kFloatRows = 8;
constexpr int kRegisterBytes = 64;
constexpr bool kCentresWeights = false;

struct F32 {
  __m512 v;
};
struct I32 {
  __m512i v;
};

inline __m128i load_bytes(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
inline __m256i load_words(const void* p) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(p));
}

inline F32 splat(float x) { return {_mm512_set1_ps(x)}; }
inline F32 load(const float* p) { return {_mm512_loadu_ps(p)}; }
inline F32 load(const Half* p) { return {_mm512_cvtph_ps(load_words(p))}; }
inline F32 load(const BFloat* p) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_words(p)), 16))};
}
inline void store(float* p, F32 x) { _mm512_storeu_ps(p, x.v); }
inline void store(Half* p, F32 x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p),
                      _mm512_cvtps_ph(x.v, _MM_FROUND_TO_NEAREST_INT));
}
inline float first(F32 x) { return _mm512_cvtss_f32(x.v); }

inline F32 operator+(F32 a, F32 b) { return {_mm512_add_ps(a.v, b.v)}; }
inline F32 operator-(F32 a, F32 b) { return {_mm512_sub_ps(a.v, b.v)}; }
inline F32 operator*(F32 a, F32 b) { return {_mm512_mul_ps(a.v, b.v)}; }
inline F32 operator/(F32 a, F32 b) { return {_mm512_div_ps(a.v, b.v)}; }
inline F32 fma(F32 a, F32 b, F32 c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
inline F32 if_less(F32 a, F32 b, F32 yes, F32 no) {
  return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.v, b.v, _CMP_LT_OQ), no.v, yes.v)};
}
inline F32 max(F32 a, F32 b) { return {_mm512_max_ps(a.v, b.v)}; }
inline F32 min(F32 a, F32 b) { return {_mm512_min_ps(a.v, b.v)}; }
template <int kDistance>
inline F32 swap(F32 x) {
  // The patterns exchange the halves, or the neighbours, among four items.
  constexpr int kPattern = kDistance == 8 || kDistance == 2 ? 0x4e : 0xb1;
  if constexpr (kDistance >= 4) return {_mm512_shuffle_f32x4(x.v, x.v, kPattern)};
  return {_mm512_permute_ps(x.v, kPattern)};
}

inline I32 splat(int32_t x) { return {_mm512_set1_epi32(x)}; }
inline I32 load(const int32_t* p) { return {_mm512_loadu_si512(p)}; }
inline I32 load(const int8_t* p) { return {_mm512_cvtepi8_epi32(load_bytes(p))}; }
inline I32 load(const uint8_t* p) { return {_mm512_cvtepu8_epi32(load_bytes(p))}; }
inline void store(int8_t* p, I32 x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtsepi32_epi8(x.v));
}
inline void store(uint8_t* p, I32 low, I32 high) {
  const __m512i words = _mm512_packs_epi32(low.v, high.v),
                bytes = _mm512_packus_epi16(words, words);
  const __m512i order = _mm512_zextsi256_si512(_mm256_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p),
                      _mm512_castsi512_si256(_mm512_permutexvar_epi32(order, bytes)));
}
inline I32 operator+(I32 a, I32 b) { return {_mm512_add_epi32(a.v, b.v)}; }
inline I32 operator*(I32 a, I32 b) { return {_mm512_mullo_epi32(a.v, b.v)}; }
inline I32 operator&(I32 a, I32 b) { return {_mm512_and_si512(a.v, b.v)}; }
inline I32 operator^(I32 a, I32 b) { return {_mm512_xor_si512(a.v, b.v)}; }
template <int kBits>
inline I32 shift_left(I32 x) {
  return {_mm512_slli_epi32(x.v, kBits)};
}
template <int kBits>
inline I32 shift_right(I32 x) {
  return {_mm512_srli_epi32(x.v, kBits)};
}

inline I32 bits(F32 x) { return {_mm512_castps_si512(x.v)}; }
inline F32 from_bits(I32 x) { return {_mm512_castsi512_ps(x.v)}; }
inline F32 to_float(I32 x) { return {_mm512_cvtepi32_ps(x.v)}; }
inline I32 round_to_int(F32 x) { return {_mm512_cvtps_epi32(x.v)}; }

inline I32 load_quads(const void* p) { return {_mm512_loadu_si512(p)}; }
inline void store_quads(void* p, I32 x) { _mm512_storeu_si512(p, x.v); }
inline I32 splat_quad(const void* p) {
  int32_t quad;
  __builtin_memcpy(&quad, p, sizeof quad);
  return splat(quad);
}
inline I32 look_up(const int8_t* table, I32 bytes) {
  return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_bytes(table)), bytes.v)};
}
inline I32 gather(const uint32_t* table, const auto* indices) {
  return {_mm512_i32gather_epi32(load(indices).v, table, sizeof *table)};
}
inline I32 load_pairs(const int16_t* p) { return load_quads(p); }
inline I32 dot_start(int32_t offset) { return splat(offset); }
inline I32 uncentred_start(int32_t) { return splat(0); }
inline I32 dot_weights(I32 bytes) { return bytes; }

}  // namespace
}  // namespace rorqual
