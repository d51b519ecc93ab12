// The weights of a rank's own experts.
#include <algorithm>

#include "ops/spread.h"

namespace rorqual::ops {
namespace {

struct Source {
  const Matrix& matrix;
  int expert;
};

// The copy is first touched here, so it lies on the NUMA node of the rank's cores.
MatrixRef gather_experts(const std::vector<Source>& sources) {
  const Matrix& like = sources[0].matrix;
  size_t bytes = 0;
  for (const Format format : like.formats) bytes += Matrix::panel_bytes(format, like.inputs);
  const auto memory = std::make_shared<Mapping>(sources.size() * bytes);
  const size_t biases = like.bias.size() / like.experts;
  std::vector<float> bias;
  std::byte* next = memory->as<std::byte>();
  for (const auto& [matrix, expert] : sources) {
    require(matrix.formats == like.formats && matrix.inputs == like.inputs &&
                matrix.bias.size() == matrix.experts * biases,
            "the experts differ in shape");
    next = std::copy_n(static_cast<const std::byte*>(matrix.panel(expert, 0)), bytes, next);
    const auto first = matrix.bias.begin() + expert * biases;
    bias.insert(bias.end(), first, first + biases);
  }
  const std::shared_ptr<const std::byte> data(memory, memory->as<std::byte>());
  return std::make_shared<Matrix>(data, sources.size() * bytes, like.formats, sources.size(),
                                  like.outputs, like.inputs, like.gated, bias);
}

}  // namespace

Share::Share(std::shared_ptr<Exchange> exchange, int layer, int experts)
    : exchange(exchange), layer(layer), chosen(std::clamp(experts, 0, kMaxWidth)) {}

void Share::prepare(const Matrix& gate_up, const Matrix& down, Holders holders) {
  const int experts = chosen.size();
  require(gate_up.experts == experts && down.experts == experts && int(holders.size()) == experts,
          "the placement does not fit the experts");
  std::vector<int> slots(experts, -1);
  std::vector<Source> of_gate_up, of_down;
  for (int expert = 0; expert < experts; ++expert) {
    const std::vector<int>& ranks = holders[expert];
    const auto is_rank = [&](int rank) { return 0 <= rank && rank < exchange->width(); };
    require(!ranks.empty() && std::ranges::all_of(ranks, is_rank), "an expert has no rank");
    if (std::ranges::count(ranks, exchange->index) == 0) continue;
    slots[expert] = of_down.size();
    const int held = holding_ ? holding_->slots[expert] : -1;
    of_gate_up.push_back(held < 0 ? Source{gate_up, expert} : Source{*holding_->gate_up, held});
    of_down.push_back(held < 0 ? Source{down, expert} : Source{*holding_->down, held});
  }
  require(!of_down.empty(), "a rank has no expert");
  prepared_ = std::make_shared<Holding>(
      Holding{std::move(holders), slots, gather_experts(of_gate_up), gather_experts(of_down)});
}

void Share::adopt() {
  require(prepared_ != nullptr, "no placement was prepared");
  holding_ = std::move(prepared_);
}

}  // namespace rorqual::ops
