// A mixture of experts: route, sort by expert, two grouped products, and mix.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "ops/ops.h"
#include "ops/product.h"

namespace rorqual::ops {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();

struct MixExperts : Op {
  struct Choice {
    int expert;
    float weight;
    int slot;  // Its row once the choices are sorted by expert.
  };

  MixExperts(Product gate_up, Product down) : gate_up(gate_up), down(down) {}

  void schedule(const Pass& pass) override {
    if (pass.rows == 0) return;
    pass.step.add(1, [this](int) { std::fill(loads.begin(), loads.end(), 0); });
    pass.for_rows([this, &pass](int row) { route(pass.kernels, row, pass.step.given[row]); });
    pass.step.add(1, [this](int) { lay_out_groups(); });
    pass.for_rows([this](int row) { place(row); });
    schedule_product(pass, gate_up, sources.data());
    schedule_product(pass, down, nullptr);
    pass.for_rows([this, &pass](int row) { mix(pass.kernels, row); });
  }

  void schedule_product(const Pass& pass, const Product& product, const int* rows) {
    // The groups are not known yet, so there are tasks for as many as there can be.
    const int count = pass.rows * top_k;
    const int most = std::min(count, logits->width + count / Group::kMaxRows);
    const Product::Cut cut = product.cut(most, count / std::min(count, logits->width), pass);
    pass.step.add(most * cut.tasks(), [this, &pass, &product, cut, rows](int task) {
      const size_t group = task / cut.tasks();
      if (group >= groups.size()) return;
      product.run(pass.kernels, groups[group], cut, task % cut.tasks(), rows);
    });
  }

  // Takes the highest ranks, the lowest index among equals.
  void route(const Kernels& kernels, int row, bool is_given) {
    const int experts = logits->width, length = logits->stride;
    float* ranks = scratch(4 * length);
    float *scores = ranks + length, *best = scores + length, *spare = best + length;
    std::fill_n(ranks, 3 * length, kNever);
    std::copy_n(logits->floats(row), experts, ranks);
    const float* values = logits->floats(row);
    float whole = 1;  // What the weights are shares of, unless they are normalised.
    if (!is_softmax()) {
      score(kernels, values, scores);
      const auto& bias = is_given && routing.given_bias ? routing.given_bias : routing.bias;
      for (int e = 0; e < experts; ++e) ranks[e] = bias ? scores[e] + (*bias)[e] : scores[e];
      if (routing.top_groups < routing.groups) drop_worst_groups(kernels, ranks, spare);
      values = scores;
    } else if (!routing.normalised) {
      whole = kernels.exponentiate(ranks, length, ranks[kernels.argmax(ranks, length)], 1, spare);
    }

    Choice* mine = &choices[size_t(row) * top_k];
    for (int k = 0; k < top_k; ++k) {
      mine[k].expert = kernels.argmax(ranks, length);
      ranks[mine[k].expert] = kNever;
      best[k] = values[mine[k].expert];
      mine[k].slot = loads[mine[k].expert]++;  // Any order will do: rows do not affect each other.
    }
    const float total = !is_softmax() ? std::accumulate(best, best + top_k, 1e-20f)
                                      : kernels.exponentiate(best, padded(top_k), best[0], 1, best);
    for (int k = 0; k < top_k; ++k) mine[k].weight = best[k] / (routing.normalised ? total : whole);
  }

  bool is_softmax() const { return routing.scores == Routing::Scores::kSoftmax; }

  void score(const Kernels& kernels, const float* x, float* scores) const {
    const int experts = logits->width, length = logits->stride;
    if (routing.scores == Routing::Scores::kSigmoid) {
      kernels.exponentiate(x, length, 0, -1, scores);
      for (int e = 0; e < experts; ++e) scores[e] = 1 / (1 + scores[e]);
      return;
    }
    for (int e = 0; e < length; ++e) scores[e] = -std::fabs(x[e]);
    kernels.exponentiate(scores, length, 0, 1, scores);
    for (int e = 0; e < experts; ++e) {
      // log(1 + small), with the rounding of the sum taken out again.
      const float small = scores[e], sum = 1 + small;
      const float tail = sum > 1 ? kernels.log(sum) * (small / (sum - 1)) : small;
      scores[e] = std::sqrt(std::max(x[e], 0.0f) + tail);
    }
  }

  // A group is worth the sum of its two highest ranks.
  void drop_worst_groups(const Kernels& kernels, float* ranks, float* worth) const {
    const int size = logits->width / routing.groups, length = padded(routing.groups);
    std::fill_n(worth, length, kNever);
    for (int group = 0; group < routing.groups; ++group) {
      float first = kNever, second = kNever;
      for (float rank : std::span(ranks + group * size, size)) {
        second = std::max(second, std::min(first, rank));
        first = std::max(first, rank);
      }
      worth[group] = first + second;
    }
    for (int k = 0; k < routing.top_groups; ++k) worth[kernels.argmax(worth, length)] = kNever;
    for (int group = 0; group < routing.groups; ++group) {
      if (worth[group] != kNever) std::fill_n(ranks + group * size, size, kNever);
    }
  }

  // The one serial part. It visits experts and groups, never tokens.
  void lay_out_groups() {
    groups.clear();
    for (int expert = 0, slot = 0; expert < logits->width; ++expert) {
      starts[expert] = slot;
      for (int size, left = loads[expert]; left > 0; left -= size, slot += size) {
        size = divide_up(left, divide_up(left, Group::kMaxRows));
        groups.push_back({expert, slot, size});
      }
    }
  }

  void place(int row) {
    for (Choice& choice : std::span(&choices[size_t(row) * top_k], top_k)) {
      choice.slot += starts[choice.expert];
      sources[choice.slot] = row;
    }
  }

  // Adds a token's experts in the router's order, whenever and wherever they were computed.
  void mix(const Kernels& kernels, int row) const {
    float* sum = scratch(out->stride);
    for (int k = 0; k < top_k; ++k) {
      const Choice& choice = choices[size_t(row) * top_k + k];
      kernels.add_scaled(k ? sum : nullptr, outputs->floats(choice.slot), choice.weight,
                         out->stride, sum);
    }
    kernels.add_scaled(residual ? residual->floats(row) : nullptr, sum, scale, out->stride, sum);
    out->write(kernels, row, 0, sum, out->stride);
  }

  const Product gate_up, down;
  RowsRef out, logits, outputs, residual;
  int top_k;
  Routing routing;
  float scale;
  std::vector<Choice> choices;  // [row][top_k]
  std::vector<int> sources;     // The token's row, by slot.
  std::vector<std::atomic<int>> loads;
  std::vector<int> starts;  // Each expert's first slot.
  std::vector<Group> groups;
};

}  // namespace

void mix_experts(Program& program, RowsRef out, RowsRef x, RowsRef router_logits, MatrixRef gate_up,
                 MatrixRef down, int top_k, RowsRef hidden, RowsRef outputs, float scale,
                 RowsRef residual, Routing routing, Activation activation) {
  const int experts = router_logits->width;
  require(router_logits->has_floats && gate_up->experts == experts && down->experts == experts &&
              0 < top_k && top_k <= experts,
          "mix_experts: the router does not fit the experts");
  require(
      0 < routing.top_groups && routing.top_groups <= routing.groups &&
          experts % routing.groups == 0 &&
          (routing.top_groups == routing.groups || experts / routing.groups >= 2) &&
          top_k <= experts / routing.groups * routing.top_groups &&
          (!routing.bias || routing.bias->size() == size_t(experts)) &&
          (!routing.given_bias || routing.given_bias->size() == size_t(experts)) &&
          (routing.scores != Routing::Scores::kSoftmax || (!routing.bias && routing.groups == 1)),
      "mix_experts: the routing does not fit the experts");
  for (const RowsRef& rows : {outputs, residual}) {
    require(!rows || (rows->has_floats && rows->width == out->width),
            "mix_experts: the widths differ");
  }
  for (const RowsRef& rows : {out, x, router_logits, residual}) {
    if (rows) program.check_capacity(*rows);
  }
  program.check_capacity(*hidden, top_k);
  program.check_capacity(*outputs, top_k);

  const auto op = std::make_shared<MixExperts>(Product(hidden, x, gate_up, activation),
                                               Product(outputs, hidden, down));
  op->out = out;
  op->logits = router_logits;
  op->outputs = outputs;
  op->residual = residual;
  op->top_k = top_k;
  op->routing = routing;
  op->scale = scale;
  op->choices.resize(hidden->capacity);
  op->sources.resize(hidden->capacity);
  op->loads = std::vector<std::atomic<int>>(experts);
  op->starts.resize(experts);
  program.append(op);
}

}  // namespace rorqual::ops
