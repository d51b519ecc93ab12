// Attention over one span of keys. A span's result uses its own highest score and spans merge in
// order, so prefill and decode agree whichever thread takes which span.
#pragma once

#include "kernels/matmul.h"

namespace rorqual {
namespace {

// Turns `visible` scores into weights and the rest of `length` into zeros.
inline void softmax_span(float* scores, int visible, int length, float* tail) {
  for (int i = visible / kLanes * kLanes; i < length; i += kLanes) {
    const F32 index = to_float(lane_indices() + splat(i));
    store(scores + i, if_less(index, splat(float(visible)), load(scores + i), splat(-kInfinity)));
  }
  F32 peaks = splat(-kInfinity), sum = splat(0.0f);
  for (int i = 0; i < length; i += kLanes) peaks = max(load(scores + i), peaks);
  const float peak = reduce_max(peaks);
  for (int i = 0; i < length; i += kLanes) {
    const F32 weight = exp(load(scores + i) - splat(peak));
    store(scores + i, weight);
    sum = sum + weight;
  }
  tail[0] = peak;
  tail[1] = reduce_sum(sum);
}

template <int kRows>
void attend_tile(const Span& span, const float* queries, const int* visible, float* partials) {
  const HeadLayout& head = span.layout;
  const int keys = visible[kRows - 1], pages = (keys + kPageTokens - 1) / kPageTokens;
  const int stride = head.padded_dim + kPartialTail;
  const auto ahead = [](const Half* next) { return Prefetcher(next, 0, kLine); };
  alignas(kLine) float scores[kRows][kSpanTokens];
  const float* rows[kRows];

  for (int r = 0; r < kRows; ++r) {
    rows[r] = queries + r * head.dim;
    fill_zero(scores[r], pages * kPageTokens);
  }
  for (int p = 0; p < pages; ++p) {
    Prefetcher next = ahead(p + 1 < pages ? span.pages[p + 1] : span.pages[0] + head.values);
    float_tile<kRows>(span.pages[p], head.dim, rows, 0, scores[0] + p * kPageTokens, kSpanTokens,
                      next);
  }

  for (int r = 0; r < kRows; ++r) {
    rows[r] = scores[r];
    softmax_span(scores[r], visible[r], pages * kPageTokens,
                 partials + r * stride + head.padded_dim);
    fill_zero(partials + r * stride, head.padded_dim);
  }
  for (int p = 0; p < pages; ++p) {
    Prefetcher next = ahead(span.pages[p + 1] + (p + 1 < pages ? head.values : 0));
    const int depth = lesser(kPageTokens, keys - p * kPageTokens);  // Later slots hold stale data.
    for (int channel = 0; channel < head.padded_dim; channel += kPanel) {
      float_tile<kRows>(span.pages[p] + head.values + channel * kPageTokens, depth, rows,
                        p * kPageTokens, partials + channel, stride, next);
    }
  }
}

void attend(const Span& span, const float* queries, const int* visible, int count,
            float* partials) {
  for_tiles<kFloatRows>(count, [&]<int kRows>(int row) {
    attend_tile<kRows>(span, queries + row * span.layout.dim, visible + row,
                       partials + row * (span.layout.padded_dim + kPartialTail));
  });
}

void merge(float* total, const float* partial, int padded_dim) {
  const float old_peak = total[padded_dim], new_peak = partial[padded_dim];
  const float peak = new_peak > old_peak ? new_peak : old_peak;
  const F32 keep = exp(splat(old_peak - peak)), take = exp(splat(new_peak - peak));
  for (int i = 0; i < padded_dim; i += kLanes) {
    store(total + i, fma(load(total + i), keep, load(partial + i) * take));
  }
  total[padded_dim] = peak;
  total[padded_dim + 1] =
      total[padded_dim + 1] * first(keep) + partial[padded_dim + 1] * first(take);
}

}  // namespace
}  // namespace rorqual
