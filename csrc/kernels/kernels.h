// The vector kernels. Every instruction set has one table, and all tables give the same bits.
#pragma once

#include "kernels/formats.h"

namespace rorqual {

// out[i][row][0, kPanel) = panels[i] · rows[row].
struct PanelProduct {
  static constexpr int kMostPanels = 4;
  Format format;
  int inputs;
  const void* const* rows;  // ActivationBlock for q8 weights, else float.
  int count;
  int panel_count;
  const void* panels[kMostPanels];
  float* out[kMostPanels];
};

// The part of a sequence's keys that starts at a multiple of kSpanTokens, for one KV head.
struct Span {
  HeadLayout layout;
  const Half* pages[kSpanPages + 1];  // One more, to prefetch. None is null.
};

// All lengths are multiples of kBlock.
struct Kernels {
  void (*multiply)(const PanelProduct& product);
  void (*quantize_panel)(Format format, const void* panel, int inputs, WeightBlock* out);
  void (*read_output)(Format format, const void* panel, int inputs, int output, float scale,
                      float* out);

  void (*quantize)(const float* x, int length, ActivationBlock* out);
  void (*narrow)(const float* x, int length, Half* out);
  void (*rms_norm)(const float* x, const float* gain, int length, int width, float epsilon,
                   float* out);
  void (*swiglu)(const float* gate, const float* up, int length, float* out);
  // out = base + scale * x, where a null base is zero.
  void (*add_scaled)(const float* base, const float* x, float scale, int length, float* out);

  // Query q sees the span's first visible[q] keys: at least one, and no fewer than query q - 1.
  void (*attend)(const Span& span, const float* queries, const int* visible, int count,
                 float* partials);
  void (*merge)(float* total, const float* partial, int padded_dim);

  int (*argmax)(const float* x, int length);  // The first of equals.
  // Writes exp((x - peak) * scale) and returns its sum.
  float (*exponentiate)(const float* x, int length, float peak, float scale, float* out);
  float (*log)(float x);
  float (*sum_from)(const float* weights, int length, float floor);
  float (*count_from)(const float* weights, int length, float floor);
  // Picks an index with weight >= floor, in proportion to it. Overwrites the weights.
  int (*draw)(float* weights, int length, float floor, uint64_t key);
};

}  // namespace rorqual
