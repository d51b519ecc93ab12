// A matrix product cut into tasks, for dense layers and experts alike.
#pragma once

#include "runtime/program.h"

namespace rorqual::ops {

// Rows that meet one expert's weights together. A dense matrix is expert 0.
struct Group {
  // Enough to hide the loading of weights, while the rows' activations stay in the L2 cache.
  static constexpr int kMaxRows = 96;
  int expert, first, count;
};

// out = residual + scale * w(x). A task is one group and kPanel output columns.
class Product {
 public:
  Product(RowsRef out, RowsRef x, MatrixRef w, float scale = 1, RowsRef residual = nullptr);

  int columns() const { return out_->stride / kPanel; }
  // Output row r reads input row sources[r], or r where there are no sources.
  void run(const Kernels& kernels, const Group& group, int column, const int* sources) const;

 private:
  const RowsRef out_, x_;
  const MatrixRef w_;
  const float scale_;
  const RowsRef residual_;
};

}  // namespace rorqual::ops
