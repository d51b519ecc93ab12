// The kernel tables, one for each instruction set.
#pragma once

#include "kernels/kernels.h"

namespace rorqual {

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kNeon;
const Kernels& i8mm_kernels();  // Only a CPU that has it may ask.

}  // namespace rorqual
