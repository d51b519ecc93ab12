// AVX2 with VNNI, as on Intel's desktops and laptops from Alder Lake on.
#include "isa/avx2.h"

namespace rorqual {
namespace {

constexpr bool kSumsInWords = false;

// Without the prefix, the assembler would choose AVX-512's encoding.
#define DOT(instruction, half, a, b) \
  asm("%{vex%} " instruction " %2, %1, %0" : "+x"(sum.half) : "x"(a.half), "x"(b.half))

inline I32 dot4(I32 sum, I32 weights, I32 values) {
  DOT("vpdpbusd", low, weights, values);
  DOT("vpdpbusd", high, weights, values);
  return sum;
}
inline I32 dot2(I32 sum, I32 pairs, I32 words) {
  DOT("vpdpwssd", low, pairs, words);
  DOT("vpdpwssd", high, pairs, words);
  return sum;
}

}  // namespace
}  // namespace rorqual

#include "kernels/table.h"

const rorqual::Kernels rorqual::kAvxVnni = kTable;
