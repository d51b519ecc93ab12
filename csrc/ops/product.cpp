#include "ops/product.h"

#include <algorithm>

#include "ops/ops.h"

namespace rorqual::ops {

Product::Product(RowsRef out, RowsRef x, MatrixRef w, std::optional<Activation> activation,
                 float scale, RowsRef residual, int shares)
    : out_(out),
      x_(x),
      w_(w),
      activation_(w->gated ? activation.value_or(Activation{}) : activation),
      scale_(scale),
      residual_(residual),
      shares_(shares) {
  require(w->accepts(*x, shares) && int64_t(w->outputs) * shares == out->width && out != x,
          "the matrix does not fit");
  require(shares == 1 || (w->inputs % kBlock == 0 && w->outputs % kPanel == 0),
          "the widths of a stack's matrices must be multiples of 32");
  require(!residual || (residual->has_floats && residual->width == out->width),
          "the residual does not fit");
}

Product::Cut Product::cut(int groups, int rows_per_group, const Pass& pass) const {
  constexpr int kFewRows = 4;  // One tile, on AVX2. More do better reading in order.
  const bool interleaved = pass.interleaves && rows_per_group <= kFewRows;
  const int most = interleaved ? PanelProduct::kMostPanels / panels_per_column() : 1;
  const int parts = std::min(divide_up(pass.threads, groups), columns());
  return {parts, divide_up(divide_up(columns(), parts), most), interleaved};
}

void Product::run(const Kernels& kernels, const Group& group, Cut cut, int task,
                  const int* sources) const {
  const int64_t part = task / cut.tasks_per_part;
  const int first = columns() * part / cut.parts + task % cut.tasks_per_part;
  const int end = columns() * (part + 1) / cut.parts;
  int comb[PanelProduct::kMostPanels], teeth = 0;
  for (int column = first; column < end; column += cut.tasks_per_part) comb[teeth++] = column;
  run(kernels, group, std::span(comb, teeth), cut.interleaved, sources);
}

void Product::run(const Kernels& kernels, const Group& group, std::span<const int> chosen,
                  bool interleaved, const int* sources) const {
  const void* rows[Group::kMaxRows];
  const int skip = share(group) * w_->inputs;
  PanelProduct product{{}, padded(w_->inputs), rows, group.count, 0, {}, {}, interleaved};
  const auto multiply = [&] {
    if (product.panel_count == 0) return;
    for (int r = 0; r < group.count; ++r) {
      const int row = sources ? sources[group.first + r] : group.first + r;
      rows[r] = is_integer(product.format) ? static_cast<void*>(x_->blocks(row) + skip / kBlock)
                                           : x_->floats(row) + skip;
    }
    kernels.multiply(product);
    product.panel_count = 0;
  };

  const int floats = group.count * kPanel;
  float* sums = scratch(PanelProduct::kMostPanels * floats);
  for (int i = 0; const int column : chosen) {
    for (int panel = column; panel < w_->panels(); panel += columns(), ++i) {
      if (w_->formats[panel] != product.format) multiply();
      product.format = w_->formats[panel];
      product.panels[product.panel_count] = w_->panel(group.expert, panel);
      product.out[product.panel_count++] = sums + i * floats;
    }
  }
  multiply();
  for (int i = 0; const int column : chosen) {
    finish(kernels, group, column, sums + i++ * panels_per_column() * floats);
  }
}

void Product::finish(const Kernels& kernels, const Group& group, int column, float* sums) const {
  const int floats = group.count * kPanel;
  for (int p = 0; p < panels_per_column() && !w_->bias.empty(); ++p) {
    const size_t panel = size_t(group.expert) * w_->panels() + p * columns() + column;
    float bias[kPanel];  // A copy, which the compiler keeps in registers.
    std::copy_n(&w_->bias[panel * kPanel], kPanel, bias);
    for (float* sum = sums + p * floats; sum < sums + (p + 1) * floats; sum += kPanel) {
      for (int i = 0; i < kPanel; ++i) sum[i] += bias[i];
    }
  }
  if (activation_) {
    kernels.activate(*activation_, sums, w_->gated ? sums + floats : nullptr, floats, sums);
  }

  const int row = group.first, at = (share(group) * columns() + column) * kPanel;
  kernels.write_column({.sums = sums,
                        .rows = group.count,
                        .scale = scale_,
                        .base = residual_ ? residual_->floats(row) + at : nullptr,
                        .floats = out_->has_floats ? out_->floats(row) + at : nullptr,
                        .blocks = out_->has_blocks ? out_->blocks(row) + at / kBlock : nullptr,
                        .float_pitch = out_->float_pitch,
                        .block_pitch = out_->block_pitch});
}

namespace {

class Linear : public Op {
 public:
  Linear(Product product, int shares) : product_(product), shares_(shares) {}

  void schedule(const Pass& pass) override {
    if (pass.rows == 0) return;
    const int groups = divide_up(pass.rows, Group::kMaxRows);
    const Product::Cut cut = product_.cut(shares_ * groups, pass.rows / groups, pass);
    pass.step.add(shares_ * groups * cut.tasks(), [this, &pass, groups, cut](int task) {
      const int share = task / cut.tasks() / groups, group = task / cut.tasks() % groups;
      const int first = pass.rows * group / groups, end = pass.rows * (group + 1) / groups;
      product_.run(pass.kernels, {share, first, end - first}, cut, task % cut.tasks(), nullptr);
    });
  }

 private:
  const Product product_;
  const int shares_;
};

}  // namespace

void linear(Program& program, RowsRef out, RowsRef x, MatrixRef w, float scale, RowsRef residual,
            std::optional<Activation> activation) {
  for (const RowsRef& rows : {out, x, residual}) {
    if (rows) program.check_capacity(*rows);
  }
  const Product product(out, x, w, activation, scale, residual, w->experts);
  program.append(std::make_shared<Linear>(product, w->experts));
}

}  // namespace rorqual::ops
