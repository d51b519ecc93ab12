// The vector kernels. Every instruction set has one table, and all tables give the same bits.
#pragma once

#include "kernels/panels.h"

namespace rorqual {

// out[i][row][0, kPanel) = panels[i] · rows[row].
struct PanelProduct {
  static constexpr int kMostPanels = 4;
  Format format;
  int inputs;
  const void* const* rows;  // ActivationBlock for integer weights, else float.
  int count;
  int panel_count;
  const void* panels[kMostPanels];
  float* out[kMostPanels];
  bool interleaved = false;  // Read the panels side by side, if the rows are few.
};

// Where a panel's sums go: base + scale * sums, as floats, as blocks or as both.
struct Column {
  float* sums;  // [rows][kPanel]. They may be overwritten.
  int rows;
  float scale;
  const float* base;  // These three may be null.
  float* floats;
  ActivationBlock* blocks;
  size_t float_pitch, block_pitch;
};

// f(x) = x * sigmoid(x * (slope + cubic * x²)), which is SiLU by default. With x and up, a gated
// map gives f(min(x, limit)) * (clamp(up, -limit, limit) + shift).
struct Activation {
  float slope = 1, cubic = 0, limit = __builtin_inff(), shift = 0;
  bool squared_relu = false;  // In place of that f: max(x, 0)².
};

enum class Function { kIdentity, kSigmoid, kSilu, kGelu, kTanh, kSoftplus };

// One token of one head of a recurrent layer, whose state S is a matrix of keys by values:
//
//   update = strength * (value - decay * Sᵀ key), or strength * value without the delta rule
//   out = decay * Sᵀ query + overlap * update, which is what the query reads from the next S
//   S = decay * S + key updateᵀ
struct RecurrentToken {
  const float* key;
  const float* query;  // Null if its update is known, and its output is not wanted.
  float* value;        // It is replaced by the update.
  float* out;
  float decay = 0, strength = 0;
  float overlap = 0;  // key · query
};

// A run of tokens. S lies in slabs of kLanes values, each [depth][kLanes]. `from` stands before the
// first token. Unless that is the only one, `to` gets the state before the last, and may be `from`.
struct Recurrence {
  const float* from;
  float* to;
  int depth, width;
  const RecurrentToken* tokens;
  int count;
  bool delta;
};

// The part of a sequence's keys that starts at a multiple of kSpanTokens, for one KV head.
struct Span {
  HeadLayout layout;
  const void* pages[kSpanPages];
  const void* next[kSpanPages];  // To prefetch.
};

// The keys of a span that one query sees: at least one.
struct Sight {
  int begin, end;
  bool is_distant;  // They hold none of its latest keys, which get most of its attention.
};

// The cached rows that one token attends to, in the forms of ops/rounding.h.
struct Gathered {
  const uint8_t* const* rows;  // Those of its window, then entries.
  int window_rows, count, dim;
};

struct IndexQuery {
  const ActivationBlock* rows;  // [heads][blocks], of doubled E2M1 values.
  const float* weights;         // [heads]
  int heads, blocks;
};

// All lengths are multiples of kBlock.
struct Kernels {
  void (*multiply)(const PanelProduct& product);
  // From a float format to kQ8, kQ8Bounded, kQ6 or kQ4Bounded, whose codes still take a byte each.
  // The bounded ones have steps for scales, and get a scale for each row.
  void (*quantize_panel)(Format from, const void* panel, int inputs, Format to, ScaledBlock<8>* out,
                         float* row_scales);
  void (*read_output)(Format format, const void* panel, int inputs, int output, float scale,
                      float* out);

  void (*quantize)(const float* x, int length, ActivationBlock* out);
  void (*write_column)(const Column& column);
  void (*rms_norm)(const float* x, const float* gain, int length, int width, float epsilon,
                   float* out);
  void (*layer_norm)(const float* x, const float* gain, const float* bias, int length, int width,
                     float epsilon, float* out);
  // `up` is null for a map that is not gated.
  void (*activate)(Activation f, const float* x, const float* up, int length, float* out);
  float (*dot)(const float* a, const float* b, int length);
  // out = base + scale * x, where a null base is zero.
  void (*add_scaled)(const float* base, const float* x, float scale, int length, float* out);
  // out = base + a * b, likewise.
  void (*multiply_add)(const float* base, const float* a, const float* b, int length, float* out);
  void (*apply)(Function f, const float* x, int length, float* out);
  void (*recur)(const Recurrence& run);

  // `angles` holds dim / 2 cosines, then as many sines. Any even dim will do.
  void (*rotate)(const float* x, const float* angles, int dim, float factor, float* out);
  void (*cache)(HeadLayout head, void* page, int slot, const float* key, const float* value);
  // For keys whose first `value_dim` channels are their values. A page holds only the keys, and
  // `expand` writes it out as an ordinary head. Both that and `copy_slot` write without a gap.
  void (*cache_once)(HeadLayout head, void* page, int slot, const float* key);
  void (*expand)(HeadLayout head, const void* page, int value_dim, void* out);
  void (*copy_slot)(HeadLayout head, const void* page, int slot, void* out, int out_slot);
  // `attend` takes queries that are encoded, and gives sums of values that are yet to be decoded.
  // Both are done in place.
  void (*encode_query)(HeadLayout head, float* query);
  void (*decode_values)(HeadLayout head, float* total);
  // Scores are powers of two, not of e.
  // Neither edge of a query's sight lies before that of the previous query.
  void (*attend)(const Span& span, const float* queries, const Sight* sights, int count,
                 float* partials);
  void (*merge)(float* total, const float* partial, int padded_dim);
  // Folds the rows into each head's partial result. `room` holds kLanes rows of dim + kLanes.
  void (*attend_sparse)(const Gathered& rows, const float* queries, int heads, float* partials,
                        float* room);
  // For each entry of each group: the sum over heads of weight * max(0, query · key).
  void (*score_entries)(const IndexQuery& query, const IndexBlock* const* groups, int count,
                        float* out);

  int (*argmax)(const float* x, int length);  // The first of equals.
  // Writes exp((x - peak) * scale) and returns its sum.
  float (*exponentiate)(const float* x, int length, float peak, float scale, float* out);
  float (*log)(float x);
  float (*sum_from)(const float* weights, int length, float floor);
  float (*count_from)(const float* weights, int length, float floor);
  // Picks an index with weight >= floor, in proportion to it. Overwrites the weights.
  int (*draw)(float* weights, int length, float floor, uint64_t key);

  // Reads memory in several streams, prefetching so far ahead, if at all.
  void (*scan)(const void* data, size_t bytes, int streams, size_t ahead);
  // Multiplies and adds, and returns how many operations it did.
  int64_t (*spin)(bool integers, int rounds);
};

}  // namespace rorqual
