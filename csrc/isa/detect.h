// Choosing kernels at run time.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace rorqual {

// The instruction sets that this CPU and its operating system support, best first.
std::vector<std::string> available_isas();

// Throws unless the instruction set is available.
const Kernels& kernels_for(const std::string& isa);

// Set by a check that traps the instructions, to list that set on a CPU that lacks it.
extern bool emulates_avx_vnni;

}  // namespace rorqual
