// Operations that treat each token by itself.
#include <algorithm>
#include <cmath>

#include "ops/ops.h"
#include "ops/row_wise.h"

namespace rorqual::ops {
namespace {

class InputEmbeddings : public Op {
 public:
  InputEmbeddings(RowsRef out, RowsRef otherwise) : out_(out), otherwise_(otherwise) {}

  void schedule(const Pass& pass) override {
    for (const std::vector<float>* floats : pass.step.embeddings) {
      require(floats ? floats->size() == size_t(out_->width) : bool(otherwise_),
              "an input embedding is missing or does not fit");
    }
    pass.for_rows([this, &pass](int row) {
      const std::vector<float>* floats = pass.step.embeddings[row];
      float* values = scratch(out_->stride);
      const float* source = floats ? floats->data() : otherwise_->floats(row);
      std::fill(std::copy_n(source, out_->width, values), values + out_->stride, 0.0f);
      out_->write(pass.kernels, row, 0, values, out_->stride);
    });
  }

 private:
  const RowsRef out_, otherwise_;
};

class Emit : public Op {
 public:
  explicit Emit(RowsRef x) : x_(x) {}

  void schedule(const Pass& pass) override {
    float* floats = pass.step.emitted.emplace_back(size_t(pass.rows) * x_->width).data();
    pass.for_rows([this, floats](int row) {
      std::copy_n(x_->floats(row), x_->width, floats + size_t(row) * x_->width);
    });
  }

 private:
  const RowsRef x_;
};

class Receive : public Op {
 public:
  Receive(RowsRef out, size_t index) : out_(out), index_(index) {}

  void schedule(const Pass& pass) override {
    const auto& all = pass.step.received;
    const size_t width = out_->width;
    require(all.empty() || (index_ < all.size() && all[index_].size() == pass.step.rows() * width),
            "a received value is missing or does not fit");
    const float* floats = all.empty() ? nullptr : all[index_].data();
    pass.for_rows([this, &pass, floats, width](int row) {
      float* values = scratch(out_->stride);
      std::fill_n(values, out_->stride, 0.0f);
      if (floats) std::copy_n(floats + row * width, width, values);
      out_->write(pass.kernels, row, 0, values, out_->stride);
    });
  }

 private:
  const RowsRef out_;
  const size_t index_;
};

// The cosine and sine, from basic operations in double precision, which all machines round alike.
std::pair<double, double> turn(double angle) {
  constexpr double kQuarterHigh = 0x1.921fb5p0;  // Few bits, so that its multiples are exact.
  constexpr double kQuarterLow = 0x1.110b4611a6263p-26;
  const double quarters = std::floor(angle / (kQuarterHigh + kQuarterLow) + 0.5);
  const double r = angle - quarters * kQuarterHigh - quarters * kQuarterLow;
  double cosine = 1, sine = 1;
  for (int n = 12; n > 0; n -= 2) {
    cosine = 1 - cosine * (r * r / (n * (n - 1)));
    sine = 1 - sine * (r * r / (n * (n + 1)));
  }
  sine *= r;
  const int64_t quadrant = int64_t(quarters);
  const double sign = quadrant & 2 ? -1 : 1;
  if (quadrant & 1) return {-sign * sine, sign * cosine};
  return {sign * cosine, sign * sine};
}

// Each frequency times coordinate(step, row, its index).
template <class Coordinate>
void append_angles(Program& program, RowsRef out, std::vector<float> frequencies, float amplitude,
                   Coordinate coordinate) {
  require(2 * frequencies.size() == size_t(out->width), "rotary: the shapes differ");
  for (float frequency : frequencies) {
    require(std::fabs(frequency) <= 1e6f, "rotary: a frequency is out of range");
  }
  append_row_wise(program, out, [=](const Pass& pass, int row, float* values) {
    const int count = frequencies.size();
    std::fill_n(values, padded(2 * count), 0.0f);
    for (int i = 0; i < count; ++i) {
      // The product is rounded to float32, as it was in training.
      const auto [cosine, sine] = turn(float(coordinate(pass.step, row, i)) * frequencies[i]);
      values[i] = float(cosine) * amplitude;
      values[count + i] = float(sine) * amplitude;
    }
  });
}

}  // namespace

void embed(Program& program, RowsRef out, MatrixRef table, float scale) {
  require(
      !table->gated && table->outputs >= program.limits.vocab_size && table->inputs == out->width,
      "embed: the table does not fit");
  append_row_wise(program, out, [table, scale](const Pass& pass, int row, float* values) {
    const int token = pass.step.tokens[row];
    pass.kernels.read_output(table->formats[token / kPanel], table->panel(0, token / kPanel),
                             padded(table->inputs), token % kPanel, scale, values);
  });
}

void input_embeddings(Program& program, RowsRef out, RowsRef otherwise) {
  require(!otherwise || (otherwise->has_floats && otherwise->width == out->width),
          "input_embeddings: the shapes differ");
  for (const RowsRef& rows : {out, otherwise}) {
    if (rows) program.check_capacity(*rows);
  }
  program.append(std::make_shared<InputEmbeddings>(out, otherwise));
}

void emit(Program& program, RowsRef x) {
  require(x->has_floats, "emit: the buffer holds no floats");
  program.check_capacity(*x);
  program.append(std::make_shared<Emit>(x));
}

void receive(Program& program, RowsRef out, size_t index) {
  program.check_capacity(*out);
  program.append(std::make_shared<Receive>(out, index));
}

void rms_norm(Program& program, RowsRef out, RowsRef x, std::vector<float> gain, float epsilon,
              RowsRef residual) {
  for (const RowsRef& rows : {x, residual ? residual : x}) {
    require(rows->has_floats && rows->width == out->width && gain.size() == size_t(out->width),
            "rms_norm: the shapes differ");
    program.check_capacity(*rows);
  }
  gain.resize(x->stride);
  append_row_wise(program, out, [=](const Pass& pass, int row, float* values) {
    pass.kernels.rms_norm(x->floats(row), gain.data(), x->stride, x->width, epsilon, values);
    if (residual) pass.kernels.add_scaled(residual->floats(row), values, 1, x->stride, values);
  });
}

void layer_norm(Program& program, RowsRef out, RowsRef x, std::vector<float> gain,
                std::vector<float> bias, float epsilon) {
  require(x->has_floats && x->width == out->width && gain.size() == size_t(x->width) &&
              bias.size() == gain.size(),
          "layer_norm: the shapes differ");
  program.check_capacity(*x);
  gain.resize(x->stride);
  bias.resize(x->stride);
  append_row_wise(program, out, [=](const Pass& pass, int row, float* values) {
    pass.kernels.layer_norm(x->floats(row), gain.data(), bias.data(), x->stride, x->width, epsilon,
                            values);
  });
}

void exact_gelu(Program& program, RowsRef out, RowsRef x) {
  check_floats(program, {x});
  require(x->width == out->width, "exact_gelu: the shapes differ");
  append_row_wise(program, out, [x](const Pass& pass, int row, float* values) {
    const float* in = x->floats(row);
    std::transform(in, in + x->stride, values, [](float v) { return v * v; });
    pass.kernels.exponentiate(values, x->stride, 0, -0.5f, values);
    for (int i = 0; i < x->stride; ++i) {
      // Hastings' approximation of erfc, which is within 1.5e-7. That of libm differs by machine.
      const float t = 1 / (1 + 0.23164189f * std::fabs(in[i]));
      float series = 0;
      for (float c : {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
        series = (series + c) * t;
      }
      const float tail = 0.5f * series * values[i];
      values[i] = in[i] * (in[i] < 0 ? tail : 1 - tail);
    }
  });
}

void rotary(Program& program, RowsRef out, std::vector<float> frequencies, float amplitude,
            int every) {
  require(every > 0, "rotary: the shapes differ");
  append_angles(program, out, frequencies, amplitude, [every](const Step& step, int row, int) {
    return step.positions[row] / every * every;
  });
}

void position_scales(Program& program, RowsRef out, float beta, int period) {
  require(out->width == 1 && period > 0, "position_scales: the shapes differ");
  append_row_wise(program, out, [=](const Pass& pass, int row, float* values) {
    std::fill_n(values, kBlock, 0.0f);
    values[0] = 1 + beta * pass.kernels.log(1 + pass.step.positions[row] / period);
  });
}

void planar_rotary(Program& program, RowsRef out, std::vector<float> frequencies, float amplitude) {
  std::vector<float> twice = frequencies;
  twice.insert(twice.end(), frequencies.begin(), frequencies.end());
  const int half = frequencies.size();
  append_angles(program, out, twice, amplitude, [half](const Step& step, int row, int i) {
    const int width = std::max(step.tokens[row], 1);
    return i < half ? step.positions[row] / width : step.positions[row] % width;
  });
}

void multiaxis_rotary(Program& program, RowsRef out, std::vector<float> frequencies,
                      float amplitude, std::vector<int> axes) {
  require(axes.size() == frequencies.size() &&
              std::ranges::all_of(axes, [](int axis) { return 0 <= axis && axis < kRopeAxes; }),
          "rotary: an axis is out of range");
  append_angles(program, out, frequencies, amplitude, [axes](const Step& step, int row, int i) {
    const Chunk& chunk = *step.chunk_of[row];
    const int position = step.positions[row];
    return chunk.rope_positions.empty() ? position
                                        : chunk.rope_positions[position - chunk.start][axes[i]];
  });
}

}  // namespace rorqual::ops
