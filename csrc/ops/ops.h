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

// The bytes of a page that such a layer takes.
size_t slice_bytes(int kv_heads, int head_dim, KvFormat format);

// Null angles turn nothing. With no `out` and no heads, it only caches keys and values.
void attend(Program& program, RowsRef out, RowsRef qkv, RowsRef angles, int heads, int kv_heads,
            int head_dim, float scale, KvFormat format, Slice slice);

// out = the floats that the step gives for a token, or else its row of `otherwise`, if not null.
void given(Program& program, RowsRef out, RowsRef otherwise);

// Adds the rows to the step's `emitted`.
void emit(Program& program, RowsRef x);

// Turns logits into the step's results.
void sample(Program& program, RowsRef logits);

// The same for chunks of `block` rows, all read. Each chunk's rows are drawn in order, from their
// logits plus head(e), where e is the table's row for the token before. It emits the product of
// each (state, e, 1) with `confidence`. `embedded` and `bias` are working space.
void draft(Program& program, RowsRef logits, RowsRef states, int block, MatrixRef table,
           MatrixRef head, std::vector<float> confidence, RowsRef embedded, RowsRef bias);

}  // namespace rorqual::ops
