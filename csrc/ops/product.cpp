#include "ops/product.h"

#include "ops/ops.h"

namespace rorqual::ops {

Product::Product(RowsRef out, RowsRef x, MatrixRef w, float scale, RowsRef residual)
    : out_(out), x_(x), w_(w), scale_(scale), residual_(residual) {
  require(w->accepts(*x) && w->outputs == out->width && out != x, "the matrix does not fit");
  require(!residual || (residual->has_floats && residual->width == out->width),
          "the residual does not fit");
}

void Product::run(const Kernels& kernels, const Group& group, int column,
                  const int* sources) const {
  const void* rows[Group::kMaxRows];
  for (int r = 0; r < group.count; ++r) {
    const int row = sources ? sources[group.first + r] : group.first + r;
    rows[r] = w_->format == Format::kQ8 ? static_cast<void*>(x_->blocks(row)) : x_->floats(row);
  }

  const int panels = w_->gated ? 2 : 1;
  alignas(64) float sums[2][Group::kMaxRows * kPanel];
  for (int p = 0; p < panels; ++p) {
    const int panel = column * panels + p;
    kernels.multiply({w_->format, w_->panel(group.expert, panel), padded(w_->inputs), rows,
                      group.count, sums[p]});
    for (int r = 0; r < group.count && !w_->bias.empty(); ++r) {
      float* sum = sums[p] + r * kPanel;
      kernels.add_scaled(sum, &w_->bias[panel * kPanel], 1, kPanel, sum);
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
    pass.step.add(groups(pass) * product_.columns(), [this, &pass](int task) {
      const int group = task / product_.columns();
      const int first = pass.rows * group / groups(pass);
      const int end = pass.rows * (group + 1) / groups(pass);
      product_.run(pass.kernels, {0, first, end - first}, task % product_.columns(), nullptr);
    });
  }

 private:
  static int groups(const Pass& pass) { return divide_up(pass.rows, Group::kMaxRows); }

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
