// Operations that treat each channel of a token by itself, or each group of channels.
#include <algorithm>

#include "ops/ops.h"
#include "ops/row_wise.h"

namespace rorqual::ops {

void gate(Program& program, RowsRef out, RowsRef x, RowsRef gates, Function f, RowsRef residual) {
  check_floats(program, {x, gates, residual});
  require(x->width == out->width && x->width % gates->width == 0 &&
              (!residual || residual->width == out->width),
          "gate: the shapes differ");
  append_row_wise(program, out, [=](const Pass& pass, int row, float* values) {
    pass.kernels.apply(f, gates->floats(row), gates->stride, values);
    if (const int share = x->width / gates->width; share > 1) {
      for (int g = gates->width - 1; g >= 0; --g) {
        std::fill_n(values + g * share, share, float(values[g]));
      }
    }
    std::fill(values + x->width, values + x->stride, 0.0f);
    pass.kernels.multiply_add(residual ? residual->floats(row) : nullptr, x->floats(row), values,
                              x->stride, values);
  });
}

void add(Program& program, RowsRef out, RowsRef x, RowsRef y, float scale) {
  check_floats(program, {x, y});
  require(x->width == out->width && (!y || y->width == out->width), "add: the shapes differ");
  append_row_wise(program, out, [=](const Pass& pass, int row, float* values) {
    pass.kernels.add_scaled(y ? y->floats(row) : nullptr, x->floats(row), 1, x->stride, values);
    if (scale != 1) pass.kernels.add_scaled(nullptr, values, scale, x->stride, values);
  });
}

void soft_cap(Program& program, RowsRef out, RowsRef x, float cap) {
  check_floats(program, {x});
  require(x->width == out->width && cap > 0, "soft_cap: the shapes differ");
  append_row_wise(program, out, [=](const Pass& pass, int row, float* values) {
    pass.kernels.add_scaled(nullptr, x->floats(row), 1 / cap, x->stride, values);
    pass.kernels.apply(Function::kTanh, values, x->stride, values);
    pass.kernels.add_scaled(nullptr, values, cap, x->stride, values);
  });
}

void clamp(Program& program, RowsRef out, RowsRef x, float least, float most) {
  check_floats(program, {x});
  require(x->width == out->width && least <= most, "clamp: the shapes or bounds differ");
  append_row_wise(program, out, [=](const Pass&, int row, float* values) {
    const auto bound = [=](float v) { return std::clamp(v, least, most); };
    std::transform(x->floats(row), x->floats(row) + x->width, values, bound);
    std::fill(values + x->width, values + x->stride, 0.0f);
  });
}

void concatenate(Program& program, RowsRef out, RowsRef x, RowsRef y) {
  check_floats(program, {x, y});
  require(x->width + y->width == out->width, "concatenate: the shapes differ");
  append_row_wise(program, out, [=](const Pass&, int row, float* values) {
    float* rest = std::copy_n(x->floats(row), x->width, values);
    std::fill(std::copy_n(y->floats(row), y->width, rest), values + out->stride, 0.0f);
  });
}

void gather(Program& program, RowsRef out, RowsRef x, std::vector<int> order) {
  check_floats(program, {x});
  const auto is_channel = [&](int channel) { return 0 <= channel && channel < x->width; };
  require(order.size() == size_t(out->width) && std::all_of(order.begin(), order.end(), is_channel),
          "gather: the shapes differ");
  append_row_wise(program, out, [=](const Pass&, int row, float* values) {
    const float* from = x->floats(row);
    for (int i = 0; i < out->width; ++i) values[i] = from[order[i]];
    std::fill(values + out->width, values + out->stride, 0.0f);
  });
}

void columns(Program& program, RowsRef out, RowsRef x, int first) {
  check_floats(program, {x});
  require(0 <= first && first <= x->width - out->width, "columns: the shapes differ");
  append_row_wise(program, out, [=](const Pass&, int row, float* values) {
    std::fill(std::copy_n(x->floats(row) + first, out->width, values), values + out->stride, 0.0f);
  });
}

void group_norm(Program& program, RowsRef out, RowsRef x, int size, std::vector<float> gain,
                float epsilon) {
  check_floats(program, {x});
  const bool shared = gain.size() == size_t(size);
  require(x->width == out->width && size > 0 && x->width % size == 0 &&
              (shared || gain.size() == size_t(x->width)),
          "group_norm: the shapes differ");
  const int length = padded(size);
  std::vector<float> gains(gain.size() / size * length);
  for (size_t i = 0; i < gain.size(); ++i) gains[i / size * length + i % size] = gain[i];
  // A group's padding spills into the next group, or into the room after the row.
  const auto compute = [=](const Pass& pass, int row, float* values) {
    for (int group = 0; group < x->width / size; ++group) {
      float* own = values + group * size;
      std::fill(std::copy_n(x->floats(row) + group * size, size, own), own + length, 0.0f);
      pass.kernels.rms_norm(own, &gains[shared ? 0 : group * length], length, size, epsilon, own);
    }
    std::fill(values + x->width, values + x->stride, 0.0f);
  };
  append_row_wise(program, out, compute);
}

}  // namespace rorqual::ops
