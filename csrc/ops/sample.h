// The choice of a token, which targets and drafters share, noise included.
#pragma once

#include "runtime/program.h"

namespace rorqual::ops {

// The token for `position`. Padding among the logits must be -infinity. `room` holds two rows.
int choose(const Kernels& k, const LogitsRequest& read, const Mask& mask, int last_token,
           int position, const float* logits, int length, float* room);

}  // namespace rorqual::ops
