// AVX-512 with VNNI, as on Cascade Lake, Zen 4 and later.
#include "isa/avx512.h"

namespace rorqual {
namespace {

inline I32 dot4(I32 sum, I32 weights, I32 values) {
  return {_mm512_dpbusd_epi32(sum.v, weights.v, values.v)};
}

}  // namespace
}  // namespace rorqual

#include "kernels/table.h"

const rorqual::Kernels rorqual::kAvx512Vnni = kTable;
