// The kernel tables, one for each instruction set.
#pragma once

#include "kernels/kernels.h"

namespace rorqual {

extern const Kernels kPortable, kAvx2, kAvx512, kAvx512Vnni, kNeon;

}  // namespace rorqual
