// AVX-512 with VNNI, as on Cascade Lake, Zen 4 and later.
#include "isa/avx512.h"

namespace rorqual {
namespace {

constexpr bool kSumsInWords = false;

inline I32 dot4(I32 sum, I32 weights, I32 values) {
  // In a loop, GCC 12 copies the sum before and after every _mm512_dpbusd_epi32.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum.v) : "v"(weights.v), "v"(values.v));
  return sum;
}
inline I32 dot2(I32 sum, I32 pairs, I32 words) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum.v) : "v"(pairs.v), "v"(words.v));
  return sum;
}

}  // namespace
}  // namespace rorqual

#include "kernels/table.h"

const rorqual::Kernels rorqual::kAvx512Vnni = kTable;
