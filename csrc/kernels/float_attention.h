// Attention over a cache of halves, in float32.
#pragma once

#include "kernels/softmax.h"

namespace rorqual {
namespace {

// A perfect shuffle rotates the ten bits of each index by one place, so five swap rows and columns.
// Unlike the plain way, compilers vectorise it.
inline void transpose(const HalfSlab& slab, HalfSlab& out) {
  constexpr int kHalf = kBlock * kPanel / 2;
  alignas(kLine) uint16_t turns[2][2 * kHalf];
  __builtin_memcpy(turns[0], &slab, sizeof turns[0]);
#pragma GCC unroll 5
  for (int round = 0; round < 5; ++round) {
    for (int i = 0; i < kHalf; ++i) {
      turns[~round & 1][2 * i] = turns[round & 1][i];
      turns[~round & 1][2 * i + 1] = turns[round & 1][kHalf + i];
    }
  }
  __builtin_memcpy(&out, turns[1], sizeof turns[1]);
}

struct FloatAttention {
  static void write_value(HalfSlab& slab, int slot, const float* x) {
    // It saturates, since one infinite value would turn masked attention weights into NaN.
    for (int i = 0; i < kBlock; i += kLanes) store(slab.values[slot] + i, saturate(load(x + i)));
  }

  static void write_key(HalfSlab& slab, int slot, const float* x) {
    Half key[kBlock];
    for (int i = 0; i < kBlock; i += kLanes) store(key + i, saturate(load(x + i)));
    for (int i = 0; i < kBlock; ++i) slab.values[i][slot] = key[i];
  }

  static auto reader(const HalfSlab& slab) {
    return [&slab](int row, int lane) { return load(slab.values[row] + lane); };
  }

  void cache(void* page, int slot, const float* key, const float* value) const {
    for (int s = 0; s < slabs; ++s) {
      write_key(static_cast<HalfSlab*>(page)[s], slot, key + s * kBlock);
      write_value(static_cast<HalfSlab*>(page)[slabs + s], slot, value + s * kBlock);
    }
  }

  void cache_once(void* page, int slot, const float* key) const {
    for (int s = 0; s < slabs; ++s) {
      write_value(static_cast<HalfSlab*>(page)[s], slot, key + s * kBlock);
    }
  }

  void expand(const void* page, int, void* out) const {
    for (int s = 0; s < slabs; ++s) {
      transpose(static_cast<const HalfSlab*>(page)[s], static_cast<HalfSlab*>(out)[s]);
      static_cast<HalfSlab*>(out)[slabs + s] = static_cast<const HalfSlab*>(page)[s];
    }
  }

  void copy_slot(const void* page, int slot, void* out, int out_slot) const {
    const auto* from = static_cast<const HalfSlab*>(page);
    auto* to = static_cast<HalfSlab*>(out);
    for (int s = 0; s < slabs; ++s) {
      for (int c = 0; c < kBlock; ++c) {
        to[s].values[c][out_slot] = from[s].values[c][slot];
        to[slabs + s].values[out_slot][c] = from[slabs + s].values[slot][c];
      }
    }
  }

  void encode_query(float*) const {}
  void decode_values(float*) const {}

  void attend(const Span& span, const float* queries, const Sight* sights, int count,
              float* partials) const {
    const int dim = slabs * kBlock;
    for_tiles<kFloatRows>(count, kFloatRows, [&]<int kRows>(int row) {
      attend_tile<kRows>(span, queries + row * dim, sights + row,
                         partials + row * (dim + kPartialTail));
    });
  }

  // Turns scores into weights.
  static void softmax(float* scores, Sight sight, PageRange pages, float* tail) {
    const float peak = mask_scores(scores, sight, pages);
    F32 sum = splat(0.0f);
    for (int i = pages.first * kPageTokens; i < pages.end * kPageTokens; i += kPageTokens) {
      const F32 low = two_to(load(scores + i) - splat(peak));
      const F32 high = two_to(load(scores + i + kLanes) - splat(peak));
      store(scores + i, low);
      store(scores + i + kLanes, high);
      sum = sum + (low + high);
    }
    tail[0] = peak;
    tail[1] = reduce_sum(sum);
  }

  // As it reads the span, it prefetches as much of the next one, in the order of memory.
  template <int kRows>
  void attend_tile(const Span& span, const float* queries, const Sight* sights,
                   float* partials) const {
    constexpr int kWide = kFloatWide<kRows>, kPasses = kHalves / kWide;
    constexpr size_t kPart = sizeof(HalfSlab) / kPasses;
    const int dim = slabs * kBlock, stride = dim + kPartialTail, keys = sights[kRows - 1].end;
    const PageRange pages(sights, kRows);
    const auto slabs_of = [&](int p) { return static_cast<const HalfSlab*>(span.pages[p]); };
    auto next_part = [&span, parts = 2 * slabs * kPasses, page = 0, part = 0]() mutable {
      if (part == parts) ++page, part = 0;
      return Prefetcher(span.next[page], part++ * kPart, kPart / kBlock);
    };
    alignas(kLine) float scores[kRows][kSpanTokens];
    const float* rows[kRows];

    for (int r = 0; r < kRows; ++r) rows[r] = queries + r * dim;
    for (int p = pages.first; p < pages.end; ++p) {
      for (int slot = 0; slot < kPageTokens; slot += kWide * kLanes) {
        Sums<kRows, kWide> sums(nullptr, 0);
        for (int s = 0; s < slabs; ++s) {
          Prefetcher next = next_part();
          add_floats(reader(slabs_of(p)[s]), slot, kBlock, rows, s * kBlock, sums, next);
        }
        sums.write(scores[0] + p * kPageTokens + slot, kSpanTokens);
      }
    }

    for (int r = 0; r < kRows; ++r) {
      rows[r] = scores[r];
      softmax(scores[r], sights[r], pages, partials + r * stride + dim);
    }

    for (int channel = 0; channel < dim; channel += kWide * kLanes) {
      Sums<kRows, kWide> sums(nullptr, 0);
      for (int p = pages.first; p < pages.end; ++p) {
        Prefetcher next = next_part();
        const int depth = lesser(kPageTokens, keys - p * kPageTokens);  // Later slots are stale.
        add_floats(reader(slabs_of(p)[slabs + channel / kBlock]), channel % kBlock, depth, rows,
                   p * kPageTokens, sums, next);
      }
      sums.write(partials + channel, stride);
    }
  }

  int slabs;
};

}  // namespace
}  // namespace rorqual
