// AVX-512 F and BW, as on Skylake servers.
#include "isa/avx512.h"

namespace rorqual {
namespace {

constexpr bool kSumsInWords = true;

// Without this the compiler regroups a block's additions and runs out of registers.
inline I32 in_order(__m512i sum) {
  asm("" : "+v"(sum));
  return {sum};
}
inline I32 pair_products(I32 weights, I32 values) {
  return {_mm512_maddubs_epi16(weights.v, values.v)};
}
inline I32 add_pair_products(I32 words, I32 weights, I32 values) {
  return in_order(_mm512_add_epi16(words.v, pair_products(weights, values).v));
}
inline I32 add_pairs(I32 sum, I32 words, int16_t factor) {
  return in_order(_mm512_add_epi32(sum.v, _mm512_madd_epi16(words.v, _mm512_set1_epi16(factor))));
}
inline I32 pair_sums(I32 words) { return {_mm512_madd_epi16(words.v, _mm512_set1_epi16(1))}; }
inline I32 pair_sums(I32 words, I32 factors) { return {_mm512_madd_epi16(words.v, factors.v)}; }
inline I32 load_steps(const int8_t* p) { return look_up(p, load(kStepPlaces.lanes)); }
inline I32 dot2(I32 sum, I32 pairs, I32 words) {
  // In a loop, GCC 12 copies the sum after every _mm512_add_epi32.
  asm("vpaddd %1, %0, %0" : "+v"(sum.v) : "v"(_mm512_madd_epi16(pairs.v, words.v)));
  return sum;
}
inline I32 dot4(I32 sum, I32 weights, I32 values) {
  return add_pairs(sum, pair_products(weights, values), 1);
}

}  // namespace
}  // namespace rorqual

#include "kernels/table.h"

const rorqual::Kernels rorqual::kAvx512 = kTable;
