#include "ops/product.h"

#include <algorithm>

#include "ops/ops.h"

namespace rorqual::ops {

Product::Product(RowsRef out, RowsRef x, MatrixRef w, float scale, RowsRef residual)
    : out_(out), x_(x), w_(w), scale_(scale), residual_(residual) {
  require(w->accepts(*x) && w->outputs == out->width && out != x, "the matrix does not fit");
  require(!residual || (residual->has_floats && residual->width == out->width),
          "the residual does not fit");
}

Product::Cut Product::cut(int groups, int rows_per_group, int threads) const {
  // Few rows wait for memory, and gain from several streams. Many rows gain from small tasks.
  constexpr int kFewRows = 6;
  const int most = rows_per_group <= kFewRows ? PanelProduct::kMostPanels / panels_per_column() : 1;
  const int parts = std::min(divide_up(threads, groups), columns());
  return {parts, divide_up(divide_up(columns(), parts), most)};
}

void Product::run(const Kernels& kernels, const Group& group, Cut cut, int task,
                  const int* sources) const {
  const void* rows[Group::kMaxRows];
  for (int r = 0; r < group.count; ++r) {
    const int row = sources ? sources[group.first + r] : group.first + r;
    rows[r] = w_->format == Format::kQ8 ? static_cast<void*>(x_->blocks(row)) : x_->floats(row);
  }

  const int64_t part = task / cut.tasks_per_part;
  const int first = columns() * part / cut.parts + task % cut.tasks_per_part;
  const int end = columns() * (part + 1) / cut.parts;
  float* sums = scratch(PanelProduct::kMostPanels * group.count * kPanel);
  PanelProduct product{w_->format, padded(w_->inputs), rows, group.count, 0, {}, {}};
  for (int column = first; column < end; column += cut.tasks_per_part) {
    for (int panel = column; panel < w_->panels(); panel += columns()) {
      product.panels[product.panel_count] = w_->panel(group.expert, panel);
      product.out[product.panel_count] = sums + product.panel_count * group.count * kPanel;
      ++product.panel_count;
    }
  }
  kernels.multiply(product);
  for (int i = 0, column = first; column < end; ++i, column += cut.tasks_per_part) {
    finish(kernels, group, column, product.out + i * panels_per_column());
  }
}

void Product::finish(const Kernels& kernels, const Group& group, int column,
                     float* const* sums) const {
  for (int p = 0; p < panels_per_column() && !w_->bias.empty(); ++p) {
    const float* bias = &w_->bias[(p * columns() + column) * kPanel];
    for (float* sum = sums[p]; sum < sums[p] + group.count * kPanel; sum += kPanel) {
      kernels.add_scaled(sum, bias, 1, kPanel, sum);
    }
  }
  if (w_->gated) kernels.swiglu(sums[0], sums[1], group.count * kPanel, sums[0]);

  for (int r = 0; r < group.count; ++r) {
    const int row = group.first + r;
    float* sum = sums[0] + r * kPanel;
    if (residual_ || scale_ != 1) {
      const float* base = residual_ ? residual_->floats(row) + column * kPanel : nullptr;
      kernels.add_scaled(base, sum, scale_, kPanel, sum);
    }
    out_->write(kernels, row, column * kPanel, sum, kPanel);
  }
}

namespace {

class Linear : public Op {
 public:
  explicit Linear(Product product) : product_(product) {}

  void schedule(const Pass& pass) override {
    if (pass.rows == 0) return;
    const int groups = divide_up(pass.rows, Group::kMaxRows);
    const Product::Cut cut = product_.cut(groups, pass.rows / groups, pass.threads);
    pass.step.add(groups * cut.tasks(), [this, &pass, groups, cut](int task) {
      const int group = task / cut.tasks();
      const int first = pass.rows * group / groups, end = pass.rows * (group + 1) / groups;
      product_.run(pass.kernels, {0, first, end - first}, cut, task % cut.tasks(), nullptr);
    });
  }

 private:
  const Product product_;
};

}  // namespace

void linear(Program& program, RowsRef out, RowsRef x, MatrixRef w, float scale, RowsRef residual) {
  for (const RowsRef& rows : {out, x, residual}) {
    if (rows) program.check_capacity(*rows);
  }
  program.append(std::make_shared<Linear>(Product(out, x, w, scale, residual)));
}

}  // namespace rorqual::ops
