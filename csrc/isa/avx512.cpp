// AVX-512 F and BW, as on Skylake servers.
#include "isa/avx512.h"

namespace rorqual {
namespace {

inline I32 dot4(I32 sum, I32 weights, I32 values) {
  const __m512i pairs = _mm512_maddubs_epi16(weights.v, values.v);
  __m512i total = _mm512_add_epi32(sum.v, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
  asm("" : "+v"(total));  // Or the compiler regroups a block's additions and runs out of registers.
  return {total};
}

}  // namespace
}  // namespace rorqual

#include "kernels/table.h"

const rorqual::Kernels rorqual::kAvx512 = kTable;
