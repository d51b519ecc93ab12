// The kernel tables, one for each instruction set.
#pragma once

#include "kernels/kernels.h"

namespace rorqual {

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kNeon;
const Kernels& i8mm_kernels();  // Only a CPU that has it may ask.

// For x86's byte shuffle: byte i to the top of both words of lane i, over zeros.
constexpr struct StepPlaces {
  consteval StepPlaces() {
    for (int i = 0; i < kLanes; ++i) lanes[i] = i * 0x01000100 + 0x00800080;
  }
  int32_t lanes[kLanes];
} kStepPlaces;

}  // namespace rorqual
