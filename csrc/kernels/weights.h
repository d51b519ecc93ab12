// Quantising float panels, and reading single rows back out of any panel.
#pragma once

#include "kernels/codebooks.h"

namespace rorqual {
namespace {

// A grid is the values that a format's codes stand for, before their scale.
struct EvenGrid {
  float reach;
  float norm = kInfinity;  // The most that a run's may be, before rounding.
  float first_try() const { return reach - 0.75f; }
  float spacing() const { return reach / 256 + 0.0625f; }
  static constexpr float kLeaning = 0;

  F32 nearest(F32 x) const {
    return to_float(round_to_int(min(max(x, splat(-reach)), splat(reach - 1))));
  }
  F32 code(F32 x) const { return nearest(x) + splat(reach); }
};

// Its levels are closer together near zero, where most weights are.
struct TableGrid {
  static constexpr float norm = kInfinity;
  float first_try() const { return 49.25f; }
  float spacing() const { return 0.75f; }
  // How much more a large weight's error counts. With so few bits, that lowers the model's error.
  static constexpr float kLeaning = 1;

  F32 nearest(F32 x) const {
    return choose(x, [](int i) { return kBoundedLevels[i]; });
  }
  F32 code(F32 x) const {
    return choose(x, [](int i) { return i; });
  }
  template <class F>
  static F32 choose(F32 x, F result) {
    F32 chosen = splat(float(result(0)));
#pragma GCC unroll 16
    for (int i = 1; i < 16; ++i) {
      const float boundary = (kBoundedLevels[i - 1] + kBoundedLevels[i]) / 2.0f;
      chosen = if_less(splat(boundary), x, splat(float(result(i))), chosen);
    }
    return chosen;
  }
};

// The most by which weights may be multiplied, for each of their runs to keep within `norm`.
inline F32 room_in(const F32 (&w)[kBlock], F32 unit, float norm) {
  F32 most = splat(0.0f);
  for (int run = 0; run < 2; ++run) {
    F32 squares = splat(0.0f);
    for (int i = 0; i < kBlock / 2; ++i) {
      const F32 x = w[i / 2 * 4 + 2 * run + i % 2] * unit;
      squares = fma(x, x, squares);
    }
    most = max(squares, most);
  }
  float room[kLanes];
  store(room, most);
  for (float& each : room) each = norm / __builtin_sqrtf(each);
  return load(room);
}

constexpr int kCandidates = 12;

// A block's weights for kLanes outputs, and the search for their scales.
template <class Grid>
struct ScaleSearch {
  ScaleSearch(const auto& read, int half, Grid grid) : grid(grid) {
    for (int k = 0; k < kBlock; ++k) {
      w[k] = read(k, half * kLanes);
      peak = if_less(abs(peak), abs(w[k]), w[k], peak);
    }
    unit = reciprocal_or_zero(peak);  // Relative to the peak, nothing overflows.
    shrinking = min(room_in(w, unit, grid.norm) / splat(grid.first_try()), splat(1.0f));
  }

  // Candidates put the largest weight near the lowest level. They are relative to it, and grow.
  F32 candidate(int i) const {
    return splat(1.0f) / (splat(grid.spacing() * i - grid.first_try()) * shrinking);
  }

  // Fits each candidate to the levels that it picks by least squares, and keeps the one that
  // explains most. snap(scale, lean) gives a scale that the format has, and with a lean of a half
  // one that is no smaller.
  F32 best(auto snap) const {
    const F32 zero = splat(0.0f);
    F32 squares = zero, best = zero, most = zero, x[kBlock], importance[kBlock];
    for (int k = 0; k < kBlock; ++k) {
      x[k] = w[k] * unit;
      squares = fma(x[k], x[k], squares);
    }
    for (int k = 0; k < kBlock; ++k) {
      importance[k] = fma(x[k] * x[k], splat(Grid::kLeaning * kBlock), squares);
    }
    for (int i = 0; i < kCandidates; ++i) {
      const F32 inverse = reciprocal_or_zero(snap(candidate(i), 0.5f));
      F32 cross = zero, norm = zero;
      for (int k = 0; k < kBlock; ++k) {
        const F32 level = grid.nearest(x[k] * inverse), weighted = level * importance[k];
        cross = fma(weighted, x[k], cross);
        norm = fma(weighted, level, norm);
      }
      const F32 scale = snap(cross * reciprocal_or_zero(norm), 0.0f);
      const F32 explained = scale * (cross + cross - scale * norm);
      best = if_less(most, explained, scale, best);
      most = max(explained, most);
    }
    return best * peak;
  }

  Grid grid;
  F32 w[kBlock], peak = splat(0.0f), unit, shrinking;
};

// Keeps the scales as halves, in these units.
template <class Grid>
void write_codes(const F32 (&w)[kBlock], F32 scales, F32 units, Grid grid, int half,
                 ScaledBlock<8>& out) {
  store(out.scales + half * kLanes, saturate(scales));
  F32 inverse = reciprocal_or_zero(load(out.scales + half * kLanes) * units);
  // Fitting and rounding the scale may have made it a little too small.
  if (grid.norm < kInfinity) inverse = inverse * min(room_in(w, inverse, grid.norm), splat(1.0f));
  for (int quad = 0; quad < kQuads; ++quad) {
    I32 codes = splat(0);
    for (int k = 4 * quad + 3; k >= 4 * quad; --k) {
      codes = shift_left<8>(codes) + round_to_int(grid.code(w[k] * inverse));
    }
    store_quads(out.codes.vectors[half][quad], codes);
  }
}

template <class Codec>
void quantize_scaled(const void* panel, int blocks, EvenGrid grid, ScaledBlock<8>* out) {
  for (int b = 0; b < blocks; ++b) {
    for (int half = 0; half < kHalves; ++half) {
      const ScaleSearch search(Codec::at(panel, b), half, grid);
      const F32 scales = search.best([](F32 scale, float) { return scale; });
      write_codes(search.w, scales, splat(1.0f), grid, half, out[b]);
    }
  }
}

// The scales that it writes are steps.
template <class Codec, class Grid>
void quantize_stepped(const void* panel, int blocks, Grid grid, ScaledBlock<8>* out,
                      float* row_scales) {
  const F32 most = splat(127.0f);
  for (int half = 0; half < kHalves; ++half) {
    F32 step = splat(0.0f);
    for (int b = 0; b < blocks; ++b) {
      const ScaleSearch search(Codec::at(panel, b), half, grid);
      step = max(abs(search.candidate(kCandidates - 1) * search.peak) / most, step);
    }
    step = if_less(splat(1e-30f), step, step, splat(0.0f));
    store(row_scales + half * kLanes, step * splat(1 / kStepUnit));
    for (int b = 0; b < blocks; ++b) {
      const ScaleSearch search(Codec::at(panel, b), half, grid);
      const F32 grain = splat(0.0f) - abs(step * search.unit), steps = reciprocal_or_zero(grain);
      const F32 scales = search.best([&](F32 scale, float lean) {
        const F32 count = min(max(fma(scale, steps, splat(lean)), splat(1.0f)), most);
        return to_float(round_to_int(count)) * grain;
      });
      const F32 count = to_float(round_to_int(clamp(scales * reciprocal_or_zero(step), 127)));
      write_codes(search.w, count, step, grid, half, out[b]);
    }
  }
}

void quantize_panel(Format from, const void* panel, int inputs, Format to, ScaledBlock<8>* out,
                    float* row_scales) {
  const int blocks = inputs / kBlock;
  const auto floats = [&]<class Codec>() {
    if (to == Format::kQ4Bounded) {
      quantize_stepped<Codec>(panel, blocks, TableGrid{}, out, row_scales);
    } else if (to == Format::kQ8Bounded) {
      const EvenGrid grid{128, kWeightNorm - kRoundingNorm};
      quantize_stepped<Codec>(panel, blocks, grid, out, row_scales);
    } else {
      quantize_scaled<Codec>(panel, blocks, EvenGrid{to == Format::kQ6 ? 32.0f : 128.0f}, out);
    }
  };
  with_format(from, []<class>() {}, floats, [] {});
}

void read_output(Format format, const void* panel, int inputs, int output, float scale,
                 float* out) {
  const int half = output / kLanes, lane = output % kLanes;
  const auto integers = [&]<class Codec>() {
    typename Unpacked<8, Codec::kParts, Codec::kHasMin>::Block block;
    for (int k = 0; k < inputs; ++k) {
      if (k % kBlock == 0) block.fill(Codec(panel, k / kBlock));
      const int byte = block.codes.vectors[half][k % kBlock / 4][4 * lane + k % 4];
      const int part = k % kBlock * Codec::kParts / kBlock;
      const float step = block.floats[part][output];
      if constexpr (Codec::kHasMin) {
        out[k] = step * byte - 128 * block.floats[Codec::kParts + part][output];
      } else {
        out[k] = step * (byte - 128);
      }
    }
  };
  const auto pick = [&](F32 weights) {
    float lanes[kLanes];
    store(lanes, weights);
    return lanes[lane];
  };
  const auto floats = [&]<class Codec>() {
    for (int k = 0; k < inputs; ++k) out[k] = pick(Codec::at(panel, 0)(k, half * kLanes));
  };
  with_format(format, integers, floats, [&] {
    WideFp8 wide;
    for (int k = 0; k < inputs; ++k) {
      if (k % kBlock == 0) wide.fill(static_cast<const Fp8Block*>(panel)[k / kBlock]);
      out[k] = pick(wide.from(0)(k % kBlock, half * kLanes)) * wide.scale;
    }
  });
  const float own = has_row_scales(format) ? row_scales(format, panel, inputs)[output] : 1;
  for (int k = 0; k < inputs; ++k) out[k] = out[k] * own * scale;
}

}  // namespace
}  // namespace rorqual
