// A mixture whose experts are spread over the ranks of a group.
#pragma once

#include "ops/ops.h"
#include "runtime/exchange.h"

namespace rorqual::ops {

// For each expert, the rank of each of its copies.
using Holders = std::vector<std::vector<int>>;

// A placement, and the weights that it gives this rank.
struct Holding {
  Holders holders;
  std::vector<int> slots;  // Where each expert lies in the matrices, or -1.
  MatrixRef gate_up, down;
};

// One rank's part in one layer's experts.
class Share {
 public:
  Share(std::shared_ptr<Exchange> exchange, int layer, int experts);

  const std::shared_ptr<Exchange> exchange;
  const int layer;
  std::vector<std::atomic<int64_t>> chosen;  // How often this rank's tokens took each expert.
  std::atomic<int64_t> served = 0;           // The choices, of any rank, that were computed here.

  // Copies the weights that a placement gives this rank into memory of its own. Only those that it
  // does not hold yet are read from these matrices, which have all experts. Steps may be running.
  void prepare(const Matrix& gate_up, const Matrix& down, Holders holders);
  // Steps that are launched from now on use what was prepared. All ranks must do so between the
  // same two steps. The old weights are freed with the last step that uses them.
  void adopt();
  std::shared_ptr<const Holding> holding() const { return holding_; }

 private:
  std::shared_ptr<const Holding> holding_, prepared_;
};

// The most that a rank sends another on each leg, for so many tokens.
std::array<size_t, 2> box_bytes(int tokens, int top_k, int width, bool floats, bool blocks);

// As mix_experts, and with the same bits. Only the shapes of `gate_up` and `down` are used. Working
// space is for the tokens of all ranks: `arrived` for their rows of x, in the forms that are sent.
void spread_experts(Program& program, std::shared_ptr<Share> share, RowsRef arrived, RowsRef out,
                    RowsRef x, RowsRef router_logits, MatrixRef gate_up, MatrixRef down, int top_k,
                    RowsRef hidden, RowsRef outputs, float scale, RowsRef residual,
                    Routing routing = {}, Activation activation = {});

}  // namespace rorqual::ops
