// The causal convolution. Its state and its log are one run of input rows.
#include <algorithm>

#include "ops/recurrent.h"
#include "ops/row_wise.h"

namespace rorqual::ops {
namespace {

constexpr int kColumns = 512;  // Of one task.

struct Convolve : Op {
  void schedule(const Pass& pass) override {
    const int parts = divide_up(x->stride, kColumns);
    pass.step.add(pass.step.chunks.size() * parts, [this, &pass, parts](int task) {
      run(pass, pass.step.chunks[task / parts], task % parts * kColumns);
    });
  }

  void run(const Pass& pass, const Chunk& chunk, int column) const {
    const int length = std::min(kColumns, x->stride - column), back = taps - 1;
    const std::span<const int> rows = pass.step.rows_of(chunk);
    // In a block whose state stands at `state`, the row of a position.
    const auto kept = [&](int block, int state, int position) {
      float* first = reinterpret_cast<float*>((*pass.recurrent)[block] + offset) + column;
      return first + size_t(position - state + back) * x->stride;
    };
    const auto input = [&](int position) -> const float* {
      if (position >= chunk.start) return x->floats(rows[position - chunk.start]) + column;
      return kept(chunk.recurrent_block, chunk.start - chunk.pending, position);
    };
    const auto keep = [&](int block, int state, int end) {
      for (int position = std::max(state - back, 0); position < end; ++position) {
        float* row = kept(block, state, position);
        if (row != input(position)) std::copy_n(input(position), length, row);
      }
    };

    float sums[kColumns];
    for (int position = chunk.start; position < chunk.end(); ++position) {
      const float* before = &bias[column];
      for (int tap = std::max(back - position, 0); tap < taps; ++tap, before = sums) {
        pass.kernels.multiply_add(before, input(position - back + tap),
                                  &weights[size_t(tap) * x->stride + column], length, sums);
      }
      if (silu) pass.kernels.apply(Function::kSilu, sums, length, sums);
      out->write(pass.kernels, rows[position - chunk.start], column, sums, length);
    }
    for (const auto& [position, block] : chunk.snapshots) keep(block, position, position);
    keep(chunk.recurrent_block, chunk.settled(), chunk.end());
  }

  RowsRef out, x;
  size_t offset;
  int taps;
  std::vector<float> weights, bias;  // By tap, and padded like a row.
  bool silu;
};

}  // namespace

RecurrentBytes convolution_bytes(int channels, int taps) {
  require(0 < channels && channels <= kMaxWidth && 1 < taps && taps <= kPageTokens,
          "convolve: the channels or taps are out of range");
  const size_t row = padded(channels) * sizeof(float);
  return {(taps - 1) * row, kMostTentative * row};
}

void convolve(Program& program, RowsRef out, RowsRef x, size_t offset, std::vector<float> weights,
              std::optional<std::vector<float>> bias, bool silu) {
  const int channels = x->width, taps = weights.size() / channels;
  require(out != x && out->width == channels && weights.size() == size_t(taps) * channels &&
              (!bias || bias->size() == size_t(channels)),
          "convolve: the shapes differ");
  check_floats(program, {x});
  program.check_capacity(*out);
  const RecurrentBytes bytes = convolution_bytes(channels, taps);
  program.claim_recurrent(offset, bytes.state + bytes.log);

  const auto op = std::make_shared<Convolve>();
  op->out = out;
  op->x = x;
  op->offset = offset;
  op->taps = taps;
  op->silu = silu;
  op->bias = bias.value_or(std::vector<float>());
  op->bias.resize(x->stride);
  op->weights.resize(size_t(taps) * x->stride);
  for (size_t i = 0; i < weights.size(); ++i) {
    op->weights[i % taps * x->stride + i / taps] = weights[i];
  }
  program.append(op);
}

}  // namespace rorqual::ops
