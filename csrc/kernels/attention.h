// Attention over one span of keys. A span's result uses its own highest score and spans merge in
// order, so prefill and decode agree whichever thread takes which span.
#pragma once

#include "kernels/tiles.h"

namespace rorqual {
namespace {

// Each kind of slab has two writers of a token's kBlock channels, and two readers of (k, lane).

inline void write_value(HalfSlab& slab, int slot, const float* x) {
  // It saturates, since one infinite value would turn masked attention weights into NaN.
  for (int i = 0; i < kBlock; i += kLanes) store(slab.values[slot] + i, saturate(load(x + i)));
}

inline void write_key(HalfSlab& slab, int slot, const float* x) {
  Half key[kBlock];
  for (int i = 0; i < kBlock; i += kLanes) store(key + i, saturate(load(x + i)));
  for (int i = 0; i < kBlock; ++i) slab.values[i][slot] = key[i];
}

inline auto read_keys(const HalfSlab& slab) {
  return [&slab](int channel, int slot) { return load(slab.values[channel] + slot); };
}

inline auto read_values(const HalfSlab& slab, float*) { return read_keys(slab); }

inline Half narrow_to_bytes(const float* x, int8_t* out) {
  const F32 low = saturate(load(x)), high = saturate(load(x + kLanes));
  Half scale[kLanes];
  store(scale, splat(reduce_max(max(abs(low), abs(high))) / 127));
  const F32 inverse = reciprocal_or_zero(load(scale));
  store(out, round_to_int(low * inverse));
  store(out + kLanes, round_to_int(high * inverse));
  return scale[0];
}

inline void write_value(ByteSlab& slab, int slot, const float* x) {
  slab.scales[slot] = narrow_to_bytes(x, slab.values[slot]);
}

inline void write_key(ByteSlab& slab, int slot, const float* x) {
  int8_t key[kBlock];
  slab.scales[slot] = narrow_to_bytes(x, key);
  for (int i = 0; i < kBlock; ++i) slab.values[i][slot] = key[i];
}

inline auto read_keys(const ByteSlab& slab) {
  return [&slab](int channel, int slot) {
    return to_float(load(slab.values[channel] + slot)) * load(slab.scales + slot);
  };
}

inline auto read_values(const ByteSlab& slab, float* scales) {
  for (int i = 0; i < kPageTokens; i += kLanes) store(scales + i, load(slab.scales + i));
  return [&slab, scales](int slot, int channel) {
    return to_float(load(slab.values[slot] + channel)) * splat(scales[slot]);
  };
}

template <class F>
void with_slabs(KvFormat format, F&& f) {
  if (format == KvFormat::kQ8) return f.template operator()<ByteSlab>();
  f.template operator()<HalfSlab>();
}

void cache(HeadLayout head, void* page, int slot, const float* key, const float* value) {
  with_slabs(head.format, [&]<class Slab>() {
    for (int slabs = head.padded_dim / kBlock, s = 0; s < slabs; ++s) {
      write_key(static_cast<Slab*>(page)[s], slot, key + s * kBlock);
      write_value(static_cast<Slab*>(page)[slabs + s], slot, value + s * kBlock);
    }
  });
}

void cache_once(HeadLayout head, void* page, int slot, const float* key) {
  with_slabs(head.format, [&]<class Slab>() {
    for (int s = 0; s < head.padded_dim / kBlock; ++s) {
      write_value(static_cast<Slab*>(page)[s], slot, key + s * kBlock);
    }
  });
}

// A perfect shuffle rotates the ten bits of each index by one place, so five swap rows and columns.
// Unlike the plain way, compilers vectorise it.
template <class Number>
void transpose(const void* square, void* out) {
  constexpr int kHalf = kBlock * kPanel / 2;
  alignas(kLine) Number turns[2][2 * kHalf];
  __builtin_memcpy(turns[0], square, sizeof turns[0]);
#pragma GCC unroll 5
  for (int round = 0; round < 5; ++round) {
    for (int i = 0; i < kHalf; ++i) {
      turns[~round & 1][2 * i] = turns[round & 1][i];
      turns[~round & 1][2 * i + 1] = turns[round & 1][kHalf + i];
    }
  }
  __builtin_memcpy(out, turns[1], sizeof turns[1]);
}

inline void as_keys(const HalfSlab& values, HalfSlab& keys) {
  transpose<uint16_t>(values.values, keys.values);
}

inline void as_keys(const ByteSlab& values, ByteSlab& keys) {
  transpose<int8_t>(values.values, keys.values);
  __builtin_memcpy(keys.scales, values.scales, sizeof keys.scales);
}

void expand(HeadLayout head, const void* page, void* out) {
  with_slabs(head.format, [&]<class Slab>() {
    for (int slabs = head.padded_dim / kBlock, s = 0; s < slabs; ++s) {
      as_keys(static_cast<const Slab*>(page)[s], static_cast<Slab*>(out)[s]);
      static_cast<Slab*>(out)[slabs + s] = static_cast<const Slab*>(page)[s];
    }
  });
}

// Turns the scores in sight into weights and the rest of `length` into zeros.
inline void softmax_span(float* scores, Sight sight, int length, float* tail) {
  const auto index = [](int i) { return to_float(lane_indices() + splat(i)); };
  const F32 hidden = splat(-kInfinity);
  for (int i = 0; i < sight.begin; i += kLanes) {
    store(scores + i, if_less(index(i), splat(float(sight.begin)), hidden, load(scores + i)));
  }
  for (int i = sight.end / kLanes * kLanes; i < length; i += kLanes) {
    store(scores + i, if_less(index(i), splat(float(sight.end)), load(scores + i), hidden));
  }
  F32 peaks = splat(-kInfinity), sum = splat(0.0f);
  for (int i = 0; i < length; i += kPageTokens) {
    peaks = max(max(load(scores + i), load(scores + i + kLanes)), peaks);
  }
  const float peak = reduce_max(peaks);
  for (int i = 0; i < length; i += kPageTokens) {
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
template <class Slab, int kRows>
void attend_tile(const Span& span, const float* queries, const Sight* sights, float* partials) {
  constexpr int kWide = kFloatWide<kRows>, kPasses = kHalves / kWide;
  constexpr size_t kPart = sizeof(Slab) / kPasses;
  const int dim = span.layout.padded_dim, slabs = dim / kBlock, stride = dim + kPartialTail;
  // Keys out of sight weigh exactly zero, so skipping whole pages of them changes no bit.
  const int first_page = sights[0].begin / kPageTokens, skipped = first_page * kPageTokens;
  const int keys = sights[kRows - 1].end - skipped, pages = (keys + kPageTokens - 1) / kPageTokens;
  const auto slabs_of = [&](int p) { return static_cast<const Slab*>(span.pages[first_page + p]); };
  auto next_part = [&span, slabs, page = 0, part = 0]() mutable {
    if (part == 2 * slabs * kPasses) ++page, part = 0;
    return Prefetcher(span.next[page], part++ * kPart, kPart / kBlock);
  };
  alignas(kLine) float scores[kRows][kSpanTokens], scales[kPageTokens];
  const float* rows[kRows];

  for (int r = 0; r < kRows; ++r) rows[r] = queries + r * dim;
  for (int p = 0; p < pages; ++p) {
    for (int slot = 0; slot < kPageTokens; slot += kWide * kLanes) {
      Sums<kRows, kWide> sums(nullptr, 0);
      for (int s = 0; s < slabs; ++s) {
        Prefetcher next = next_part();
        add_floats(read_keys(slabs_of(p)[s]), slot, kBlock, rows, s * kBlock, sums, next);
      }
      sums.write(scores[0] + p * kPageTokens + slot, kSpanTokens);
    }
  }

  for (int r = 0; r < kRows; ++r) {
    rows[r] = scores[r];
    const Sight sight{sights[r].begin - skipped, sights[r].end - skipped};
    softmax_span(scores[r], sight, pages * kPageTokens, partials + r * stride + dim);
  }

  for (int channel = 0; channel < dim; channel += kWide * kLanes) {
    Sums<kRows, kWide> sums(nullptr, 0);
    for (int p = 0; p < pages; ++p) {
      Prefetcher next = next_part();
      const int depth = lesser(kPageTokens, keys - p * kPageTokens);  // Later slots are stale.
      add_floats(read_values(slabs_of(p)[slabs + channel / kBlock], scales), channel % kBlock,
                 depth, rows, p * kPageTokens, sums, next);
    }
    sums.write(partials + channel, stride);
  }
}

void attend(const Span& span, const float* queries, const Sight* sights, int count,
            float* partials) {
  const int dim = span.layout.padded_dim;
  with_slabs(span.layout.format, [&]<class Slab>() {
    for_tiles<kFloatRows>(count, kFloatRows, [&]<int kRows>(int row) {
      attend_tile<Slab, kRows>(span, queries + row * dim, sights + row,
                               partials + row * (dim + kPartialTail));
    });
  });
}

void merge(float* total, const float* partial, int padded_dim) {
  const float old_peak = total[padded_dim], new_peak = partial[padded_dim];
  const float peak = new_peak > old_peak ? new_peak : old_peak;
  const F32 keep = two_to(splat(old_peak - peak)), take = two_to(splat(new_peak - peak));
  for (int i = 0; i < padded_dim; i += kLanes) {
    store(total + i, fma(load(total + i), keep, load(partial + i) * take));
  }
  total[padded_dim] = peak;
  total[padded_dim + 1] =
      total[padded_dim + 1] * first(keep) + partial[padded_dim + 1] * first(take);
}

// For x <= 0, to one part in 10,000, which is enough for a byte. It never gives less than 2^-40.
inline F32 roughly_two_to(F32 x) {
  x = clamp(x, 40);
  const I32 power = round_to_int(x);
  const F32 series = polynomial(x - to_float(power), 0.0550089f, 0.242211f, 0.693283f, 1.0f);
  return from_bits(bits(series) + shift_left<23>(power));
}

// Each loop is short, so that the reductions of several blocks overlap.
float weigh(float* scores, size_t pitch, int blocks, ActivationBlock* out) {
  const auto at = [&](int b, int half) { return scores + b * pitch + half * kLanes; };
  F32 peaks = splat(-kInfinity);
  for (int b = 0; b < blocks; ++b) peaks = max(max(load(at(b, 0)), load(at(b, 1))), peaks);
  const F32 peak = splat(reduce_max(peaks));
  for (int b = 0; b < blocks; ++b) {
    for (int h = 0; h < kHalves; ++h) store(at(b, h), roughly_two_to(load(at(b, h)) - peak));
  }
  for (int b = 0; b < blocks; ++b) {
    const F32 low = load(at(b, 0)), high = load(at(b, 1));  // See ActivationBlock for the pairs.
    out[b].scale = reduce_max(max(low + swap<1>(low), high + swap<1>(high))) * (1.0f / 127);
  }
  float total = 0;
  for (int b = 0; b < blocks; ++b) {
    const F32 inverse = splat(1 / out[b].scale);
    const I32 low = round_to_int(load(at(b, 0)) * inverse);
    const I32 high = round_to_int(load(at(b, 1)) * inverse);
    store(out[b].values, low);
    store(out[b].values + kLanes, high);
    const float steps = reduce_sum(to_float(low + high));
    out[b].offset = -128 * int(steps);
    total += steps * out[b].scale;
  }
  return total;
}

}  // namespace
}  // namespace rorqual
