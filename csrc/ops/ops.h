// The operations that a program can hold. Each function checks its shapes, throws if they do not
// fit, and otherwise appends the operation. A residual may be null.
#pragma once

#include "runtime/program.h"

namespace rorqual::ops {

void embed(Program& program, RowsRef out, MatrixRef table, float scale);

void rms_norm(Program& program, RowsRef out, RowsRef x, std::vector<float> gain, float epsilon);

// out = residual + scale * w(x), where a gated w gives silu(gate(x)) * up(x).
void linear(Program& program, RowsRef out, RowsRef x, MatrixRef w, float scale, RowsRef residual);

// `hidden` and `outputs` are working space, with a row for each token and chosen expert.
void mix_experts(Program& program, RowsRef out, RowsRef x, RowsRef router_logits, MatrixRef gate_up,
                 MatrixRef down, int top_k, RowsRef hidden, RowsRef outputs, float scale,
                 RowsRef residual);

// out = the cosines, then the sines, of each position's angles.
void rotary(Program& program, RowsRef out, std::vector<float> frequencies, float amplitude);

// Takes a slice of every KV page for itself.
void attend(Program& program, RowsRef out, RowsRef qkv, RowsRef angles, int heads, int kv_heads,
            int head_dim, float scale, KvFormat format);

// Turns logits into the step's results.
void sample(Program& program, RowsRef logits);

}  // namespace rorqual::ops
