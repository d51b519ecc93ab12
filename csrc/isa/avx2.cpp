// AVX2 with FMA and F16C.
#include "isa/avx2.h"

namespace rorqual {
namespace {

constexpr bool kSumsInWords = true;

// Without this the compiler regroups a block's additions and runs out of registers.
inline __m256i in_order(__m256i sum) {
  asm("" : "+x"(sum));
  return sum;
}
inline __m256i add_pairs(__m256i sum, __m256i words, int16_t factor) {
  return in_order(_mm256_add_epi32(sum, _mm256_madd_epi16(words, _mm256_set1_epi16(factor))));
}
inline I32 pair_products(I32 weights, I32 values) {
  return PAIRS(_mm256_maddubs_epi16, weights, values);
}
inline I32 add_pair_products(I32 words, I32 weights, I32 values) {
  return {in_order(_mm256_add_epi16(words.low, _mm256_maddubs_epi16(weights.low, values.low))),
          in_order(_mm256_add_epi16(words.high, _mm256_maddubs_epi16(weights.high, values.high)))};
}
inline I32 add_pairs(I32 sum, I32 words, int16_t factor) {
  return {add_pairs(sum.low, words.low, factor), add_pairs(sum.high, words.high, factor)};
}
inline I32 pair_sums(I32 words) { return BOTH(_mm256_madd_epi16, words, _mm256_set1_epi16(1)); }
inline I32 pair_sums(I32 words, I32 factors) { return PAIRS(_mm256_madd_epi16, words, factors); }
inline I32 load_steps(const int8_t* p) { return look_up(p, load(kStepPlaces.lanes)); }
inline I32 dot2(I32 sum, I32 pairs, I32 words) {
  // In a loop, GCC 12 copies the sum after every _mm256_add_epi32.
  asm("vpaddd %1, %0, %0" : "+x"(sum.low) : "x"(_mm256_madd_epi16(pairs.low, words.low)));
  asm("vpaddd %1, %0, %0" : "+x"(sum.high) : "x"(_mm256_madd_epi16(pairs.high, words.high)));
  return sum;
}
inline I32 dot4(I32 sum, I32 weights, I32 values) {
  return {add_pairs(sum.low, _mm256_maddubs_epi16(weights.low, values.low), 1),
          add_pairs(sum.high, _mm256_maddubs_epi16(weights.high, values.high), 1)};
}

}  // namespace
}  // namespace rorqual

#include "kernels/table.h"

const rorqual::Kernels rorqual::kAvx2 = kTable;
