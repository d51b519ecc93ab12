// Attention over chosen rows of FP8 and FP4 caches, and the scores by which they are chosen.
// Each token is computed by itself, in an order that only its own rows decide.
#pragma once

#include "kernels/tiles.h"

namespace rorqual {
namespace {

// Twice the values of E2M1, and the same with 128 added.
alignas(16) constexpr int8_t kDoubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
alignas(16) constexpr int8_t kRaised[] = {-128, -127, -126, -125, -124, -122, -120, -116,
                                          -128, 127,  126,  125,  124,  122,  120,  116};

inline F32 from_e4m3(I32 codes) {
  const I32 magnitude = codes & splat(0x7f);
  const F32 steps = to_float(magnitude);
  const F32 normal = from_bits(shift_left<20>(magnitude) + splat(120 << 23));
  const F32 value = if_less(steps, splat(8.0f), steps * splat(0x1p-9f), normal);
  return from_bits(bits(value) ^ shift_left<24>(codes & splat(0x80)));
}

inline void read_window_row(const uint8_t* row, int dim, float* out) {
  for (int i = 0; i < dim; i += kLanes) {
    const F32 scale = from_bits(splat(int32_t(row[dim + i / kBlock]) << 23));
    store(out + i, from_e4m3(load(reinterpret_cast<const int8_t*>(row + i))) * scale);
  }
}

inline void read_entry(const uint8_t* row, int dim, float* out) {
  const auto read = [&](I32 codes, int channel) {
    const int scale = row[dim / 2 + channel / kLanes] & 0x7f;
    // The table's byte lands at the top of the lane, so it stands for 2^25 times the value.
    const F32 factor =
        scale < 8 ? splat(scale * 0x1p-34f) : from_bits(splat((scale + (95 << 3)) << 20));
    store(out + channel, to_float(shift_left<24>(look_up(kDoubled, codes & splat(15)))) * factor);
  };
  for (int i = 0; i < dim; i += kBlock) {
    const I32 pairs = load(reinterpret_cast<const int8_t*>(row + i / 2));
    read(pairs, i);
    read(shift_right<4>(pairs), i + kLanes);
  }
}

// Folds `depth` of kLanes rows into the results of kRows heads.
template <int kRows>
void attend_rows(const float* rows, int depth, int dim, const float* queries, float* partials) {
  constexpr int kWide = kFloatWide<kRows>;
  const int pitch = dim + kLanes, stride = dim + kPartialTail;
  alignas(kLine) float scores[kRows][kLanes] = {};
  for (int k = 0; k < depth; k += kWide) {
    Sums<kRows, kWide> sums(nullptr, 0);
    for (int c = 0; c < dim; c += kLanes) {
      sums.each([&](int r, int h) __attribute__((always_inline)) {
        sums.at[r][h] =
            fma(load(queries + r * dim + c), load(rows + (k + h) * pitch + c), sums.at[r][h]);
      });
    }
    sums.each([&](int r, int h) { scores[r][k + h] = reduce_sum(sums.at[r][h]); });
  }

  const float* weights[kRows];
  float keep[kRows];
  for (int r = 0; r < kRows; ++r) {
    float* tail = partials + r * stride + dim;
    const F32 seen =
        if_less(to_float(lane_indices()), splat(float(depth)), load(scores[r]), splat(-kInfinity));
    const F32 peak = max(splat(reduce_max(seen)), splat(tail[0])), shares = two_to(seen - peak);
    keep[r] = first(two_to(splat(tail[0]) - peak));
    tail[0] = first(peak);
    tail[1] = tail[1] * keep[r] + reduce_sum(shares);
    store(scores[r], shares);
    weights[r] = scores[r];
  }

  for (int c = 0; c < dim; c += kWide * kLanes) {
    Sums<kRows, kWide> sums(partials + c, stride);
    sums.each([&](int r, int h) { sums.at[r][h] = sums.at[r][h] * splat(keep[r]); });
    Prefetcher idle(rows, 0, 0);
    const auto values = [&](int k, int lane) { return load(rows + k * pitch + lane); };
    add_floats(values, c, depth, weights, 0, sums, idle);
    sums.write(partials + c, stride);
  }
}

void attend_sparse(const Gathered& g, const float* queries, int heads, float* partials,
                   float* room) {
  const int dim = g.dim;
  for (int done = 0; done < g.count; done += kLanes) {
    const int depth = lesser(kLanes, g.count - done);
    for (int k = 0; k < kLanes; ++k) {
      const int at = done + lesser(k, depth - 1);  // A short batch repeats its last row.
      if (at + kLanes < g.count) {
        for (int i = 0; i < dim * 9 / 16; i += kLine) __builtin_prefetch(g.rows[at + kLanes] + i);
      }
      (at < g.window_rows ? read_window_row : read_entry)(g.rows[at], dim,
                                                          room + k * (dim + kLanes));
    }
    for_tiles<kFloatRows>(heads, kFloatRows, [&]<int kRows>(int head) {
      attend_rows<kRows>(room, depth, dim, queries + head * dim,
                         partials + head * (dim + kPartialTail));
    });
  }
}

// Both sides are small integers times powers of two, so each block's product is exact.
void score_entries(const IndexQuery& q, const IndexBlock* const* groups, int count, float* out) {
  constexpr int kHeads = kDotVectors < 8 ? 2 : 4;
  for (int g = 0; g < count; ++g) {
    I32 keys[kMostIndexBlocks][kQuads];
    F32 scales[kMostIndexBlocks];
    for (int b = 0; b < q.blocks; ++b) {
      const IndexBlock& block = groups[g][b];
      for (int i = 0; i < kQuads / 2; ++i) {
        const I32 pairs = load_quads(block.codes[i]), low = splat(0x0f0f0f0f);
        keys[b][i] = dot_weights(look_up(kRaised, pairs & low));
        keys[b][i + kQuads / 2] = dot_weights(look_up(kRaised, shift_right<4>(pairs) & low));
      }
      scales[b] = from_bits(
          shift_left<23>(load(reinterpret_cast<const int8_t*>(block.exponents)) & splat(0xff)));
    }
    F32 total = splat(0.0f);
    for_tiles<kHeads>(q.heads, kHeads, [&]<int kRows>(int head) {
      Sums<kRows, 1> sums(nullptr, 0);
      for (int b = 0; b < q.blocks; ++b) {
        const auto query = [&](int r) -> auto& { return q.rows[(head + r) * q.blocks + b]; };
        I32 exact[kRows];
        sums.each([&](int r, int) { exact[r] = dot_start(query(r).offset); });
        unrolled<kQuads>([&]<int kQuad>() __attribute__((always_inline)) {
          sums.each([&](int r, int) __attribute__((always_inline)) {
            exact[r] = dot4(exact[r], keys[b][kQuad], splat_quad(query(r).values + 4 * kQuad));
          });
        });
        sums.each([&](int r, int) {
          sums.at[r][0] = fma(to_float(exact[r]) * scales[b], splat(query(r).scale), sums.at[r][0]);
        });
      }
      sums.each([&](int r, int) {
        total = fma(max(sums.at[r][0], splat(0.0f)), splat(q.weights[head + r]), total);
      });
    });
    store(out + g * kLanes, total);
  }
}

}  // namespace
}  // namespace rorqual
