// The two ends of a mixture of experts, which are the same wherever the experts are.
#pragma once

#include <span>

#include "ops/ops.h"
#include "ops/product.h"

namespace rorqual::ops {

class Router {
 public:
  struct Choice {
    int expert;
    float weight;
    const float* output;  // Where the expert's result will be.
  };

  // Throws unless the shapes fit.
  Router(const Program& program, RowsRef out, RowsRef logits, const Matrix& gate_up,
         const Matrix& down, int top_k, float scale, RowsRef residual, Routing routing);

  const int top_k;

  int experts() const { return logits_->width; }
  std::span<Choice> choices(int row) { return {&choices_[size_t(row) * top_k], size_t(top_k)}; }
  void route(const Kernels& kernels, int row, bool is_image);
  // Adds a token's experts in the router's order, whenever and wherever they were computed.
  void mix(const Kernels& kernels, int row);

 private:
  bool is_softmax() const { return routing_.scores == Routing::Scores::kSoftmax; }
  void score(const Kernels& kernels, const float* x, float* scores) const;
  void drop_worst_groups(const Kernels& kernels, float* ranks, float* worth) const;

  const RowsRef out_, logits_, residual_;
  const Routing routing_;
  const float scale_;
  std::vector<Choice> choices_;  // [row][top_k]
};

// Sorts by expert, given how many rows each has. `starts` gets each expert's first row.
void lay_out_groups(std::span<const int> loads, std::vector<int>& starts,
                    std::vector<Group>& groups);

}  // namespace rorqual::ops
