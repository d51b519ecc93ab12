// The operations that a program can hold. Each function checks its shapes, throws if they do not
// fit, and otherwise appends the operation. A residual may be null.
#pragma once

#include "runtime/program.h"

namespace rorqual::ops {

void embed(Program& program, RowsRef out, MatrixRef table, float scale);

struct RmsNorm {
  std::vector<float> gain;
  float epsilon;
};

// out = residual + the norm of x.
void rms_norm(Program& program, RowsRef out, RowsRef x, std::vector<float> gain, float epsilon,
              RowsRef residual = nullptr);

void layer_norm(Program& program, RowsRef out, RowsRef x, std::vector<float> gain,
                std::vector<float> bias, float epsilon);

// An RMS norm of each group of `size` channels. The gain is one group's, or the whole row's.
void group_norm(Program& program, RowsRef out, RowsRef x, int size, std::vector<float> gain,
                float epsilon);

// out = residual + x * f(gates), where each gate serves an equal share of x.
void gate(Program& program, RowsRef out, RowsRef x, RowsRef gates, Function f, RowsRef residual);

// out = scale * (x + y), where y may be null.
void add(Program& program, RowsRef out, RowsRef x, RowsRef y, float scale);

// out = cap * tanh(x / cap).
void soft_cap(Program& program, RowsRef out, RowsRef x, float cap);

// out = x, within these bounds.
void clamp(Program& program, RowsRef out, RowsRef x, float least, float most);

// out = the channels of x from `first` on.
void columns(Program& program, RowsRef out, RowsRef x, int first);

// out = the channels of x that `order` lists.
void gather(Program& program, RowsRef out, RowsRef x, std::vector<int> order);

// The channels of x, and then those of y.
void concatenate(Program& program, RowsRef out, RowsRef x, RowsRef y);

// out = x * the normal distribution function of x.
void exact_gelu(Program& program, RowsRef out, RowsRef x);

// out = residual + scale * activation(w(x)). Without one, a gated w takes SiLU. If w is a stack,
// each of its matrices maps its own share of x to its own share of out.
void linear(Program& program, RowsRef out, RowsRef x, MatrixRef w, float scale, RowsRef residual,
            std::optional<Activation> activation = {});

// This mirrors rorqual.backends.ops.Routing.
struct Routing {
  enum class Scores { kSoftmax, kSigmoid, kRootOfSoftplus } scores = Scores::kSoftmax;
  bool normalised = true;
  std::optional<std::vector<float>> bias = {};
  int groups = 1, top_groups = 1;
  std::optional<std::vector<float>> image_bias = {}, scales = {};
};

// `hidden` and `outputs` are working space, with a row for each token and chosen expert.
void mix_experts(Program& program, RowsRef out, RowsRef x, RowsRef router_logits, MatrixRef gate_up,
                 MatrixRef down, int top_k, RowsRef hidden, RowsRef outputs, float scale,
                 RowsRef residual, Routing routing = {}, Activation activation = {});

// out = the cosines, then the sines, of each position's angles, rounded down to a multiple of
// `every`.
void rotary(Program& program, RowsRef out, std::vector<float> frequencies, float amplitude,
            int every = 1);

// The same for the cells of a grid in reading order, each of whose ids is the grid's width. The
// frequencies serve twice: for the row, and then for the column.
void planar_rotary(Program& program, RowsRef out, std::vector<float> frequencies, float amplitude);

// The same for M-RoPE, where each frequency follows one of the axes of a chunk's `rope_positions`.
void multiaxis_rotary(Program& program, RowsRef out, std::vector<float> frequencies,
                      float amplitude, std::vector<int> axes);

// out = 1 + beta * log(1 + how many whole periods lie before the position).
void position_scales(Program& program, RowsRef out, float beta, int period);

// The bytes of a page that such a layer takes.
size_t slice_bytes(int kv_heads, int head_dim, KvFormat format);
size_t latent_bytes(int width, KvFormat format);

// A row of `qkv` is queries, keys and values. Without values the keys serve as those too, and
// without either it attends over what is cached. With no `out` and no heads, it only caches. RoPE
// takes as many of a head's first channels as `angles` has, if that is not null.
void attend(Program& program, RowsRef out, RowsRef qkv, RowsRef angles, int heads, int kv_heads,
            int head_dim, float scale, KvFormat format, Slice slice,
            std::optional<RmsNorm> query_norm = {}, std::optional<RmsNorm> key_norm = {},
            std::optional<std::vector<float>> sinks = {}, std::optional<float> value_epsilon = {},
            RowsRef query_scales = nullptr);

// Attends over the cached blocks of tokens that a row of `selection` names, and over the row's own
// block if that is unfinished.
void attend_selected(Program& program, RowsRef out, RowsRef queries, RowsRef angles, int heads,
                     int kv_heads, int head_dim, float scale, KvFormat format, Slice slice,
                     std::optional<RmsNorm> query_norm, RowsRef selection, int block_size);

// All heads read one cached row a token: that of `kv`, whose first channels are normalised and
// serve as the value too, and whose last take RoPE. `queries` and `turning` hold each head's
// channels for those two. It takes half the slice_bytes of one head as wide as `kv`. With no
// `out`, queries or heads, it only caches.
void attend_latent(Program& program, RowsRef out, RowsRef queries, RowsRef turning, RowsRef kv,
                   RowsRef angles, int heads, float scale, KvFormat format, Slice slice,
                   RmsNorm norm, bool interleaved);

// out = the floats that the step gives for a token, or else its row of `otherwise`, if not null.
void input_embeddings(Program& program, RowsRef out, RowsRef otherwise);

constexpr int kLastRows = 8;  // Of each page, for `delay`.
size_t last_rows_bytes(int width);

// out = the row of x of the token before, or zeros. With no x, it keeps no row for later steps.
void delay(Program& program, RowsRef out, RowsRef x, Slice slice);

// Adds the rows to the step's `emitted`.
void emit(Program& program, RowsRef x);
// The reverse: the rows of the step's `received[index]`, or zeros if it has received nothing.
void receive(Program& program, RowsRef out, size_t index);

// As `linear`, for logits that only `sample` or `draft` reads. Where all reads are masked and none
// wants its logits or their probabilities, it skips what the masks forbid. With `drafts` it does
// so whatever they want, and probabilities are among the allowed tokens.
void head(Program& program, RowsRef logits, RowsRef x, MatrixRef w, float scale, bool drafts);
// Turns logits into the step's results.
void sample(Program& program, RowsRef logits);
// Gives each read its row of x in place of logits, and chooses no token.
void hand_out(Program& program, RowsRef x);

// The same for chunks of `block` rows, all read. Each chunk's rows are sampled in order, from
// their logits plus head(e), where e is the table's row for the token before. It emits the product
// of each (state, e, 1) with `confidence`. `embedded` and `bias` are working space. Every
// read is masked.
void draft(Program& program, RowsRef logits, RowsRef states, int block, MatrixRef table,
           MatrixRef head, std::vector<float> confidence, RowsRef embedded, RowsRef bias);

}  // namespace rorqual::ops
