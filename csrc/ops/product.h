// A matrix product cut into tasks, for dense layers and experts alike.
#pragma once

#include <optional>

#include "runtime/program.h"

namespace rorqual::ops {

// Rows that meet one expert's weights together. A dense matrix is expert 0.
struct Group {
  // Enough to hide the loading of weights, while the rows' activations stay in the L2 cache.
  static constexpr int kMaxRows = 132;
  int expert, first, count;
};

// out = residual + scale * activation(w(x)), in columns that are kPanel outputs wide.
class Product {
 public:
  // How one group's columns are cut into tasks: into `parts` equal ranges, and each range into
  // `tasks_per_part` combs. Consecutive tasks then carry on each other's streams through memory.
  struct Cut {
    int parts, tasks_per_part;
    bool interleaved;  // Otherwise a comb has one tooth.
    int tasks() const { return parts * tasks_per_part; }
  };

  // With several `shares`, "expert" e maps the eth share of a row of x to that of out.
  Product(RowsRef out, RowsRef x, MatrixRef w, std::optional<Activation> activation = {},
          float scale = 1, RowsRef residual = nullptr, int shares = 1);

  Cut cut(int groups, int rows_per_group, const Pass& pass) const;
  // Output row r reads input row sources[r], or r where there are no sources.
  void run(const Kernels& kernels, const Group& group, Cut cut, int task, const int* sources) const;
  // The same for any columns, of at most PanelProduct::kMostPanels panels in all.
  void run(const Kernels& kernels, const Group& group, std::span<const int> chosen,
           bool interleaved, const int* sources) const;

 private:
  int columns() const { return padded(w_->outputs) / kPanel; }
  int share(const Group& group) const { return shares_ > 1 ? group.expert : 0; }
  int panels_per_column() const { return w_->gated ? 2 : 1; }
  void finish(const Kernels& kernels, const Group& group, int column, float* sums) const;

  const RowsRef out_, x_;
  const MatrixRef w_;
  const std::optional<Activation> activation_;
  const float scale_;
  const RowsRef residual_;
  const int shares_;
};

}  // namespace rorqual::ops
