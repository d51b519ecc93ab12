// 64-bit Arm with the dot-product instructions.
#include "isa/neon.h"

#include "kernels/table.h"

const rorqual::Kernels rorqual::kNeon = kTable;
