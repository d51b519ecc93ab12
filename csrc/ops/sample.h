// The choice of a token, which targets and drafters share, noise included.
#pragma once

#include "runtime/program.h"

namespace rorqual::ops {

// Sets the logits that a mask forbids to -infinity.
void forbid(const Mask& mask, float* logits);

// The token for `position`. `recent` has the tokens between the read's tally and that position.
// Padding among the logits must be -infinity. `room` holds one row.
int choose(const Kernels& k, const LogitsRequest& read, const Mask& mask,
           std::span<const int> recent, int position, const float* logits, int length, float* room);

}  // namespace rorqual::ops
