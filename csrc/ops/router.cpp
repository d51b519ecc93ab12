#include "ops/router.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace rorqual::ops {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();

}  // namespace

Router::Router(const Program& program, RowsRef out, RowsRef logits, const Matrix& gate_up,
               const Matrix& down, int top_k, float scale, RowsRef residual, Routing routing)
    : top_k(top_k),
      out_(out),
      logits_(logits),
      residual_(residual),
      routing_(routing),
      scale_(scale) {
  const int experts = logits->width;
  require(logits->has_floats && gate_up.experts == experts && down.experts == experts &&
              0 < top_k && top_k <= experts,
          "mix_experts: the router does not fit the experts");
  require(
      0 < routing.top_groups && routing.top_groups <= routing.groups &&
          experts % routing.groups == 0 &&
          (routing.top_groups == routing.groups || experts / routing.groups >= 2) &&
          top_k <= experts / routing.groups * routing.top_groups &&
          (!routing.bias || routing.bias->size() == size_t(experts)) &&
          (!routing.image_bias || routing.image_bias->size() == size_t(experts)) &&
          (!routing.scales || routing.scales->size() == size_t(experts)) &&
          (routing.scores != Routing::Scores::kSoftmax || (!routing.bias && routing.groups == 1)),
      "mix_experts: the routing does not fit the experts");
  require(!residual || (residual->has_floats && residual->width == out->width),
          "mix_experts: the widths differ");
  for (const RowsRef& rows : {out, logits, residual}) {
    if (rows) program.check_capacity(*rows);
  }
  choices_.resize(size_t(logits->capacity) * top_k);
}

// Takes the highest ranks, the lowest index among equals.
void Router::route(const Kernels& kernels, int row, bool is_image) {
  const int experts = logits_->width, length = logits_->stride;
  float* ranks = scratch(4 * length);
  float *scores = ranks + length, *best = scores + length, *spare = best + length;
  std::fill_n(ranks, 3 * length, kNever);
  std::copy_n(logits_->floats(row), experts, ranks);
  const float* values = logits_->floats(row);
  float whole = 1;  // What the weights are shares of, unless they are normalised.
  if (!is_softmax()) {
    score(kernels, values, scores);
    const auto& bias = is_image && routing_.image_bias ? routing_.image_bias : routing_.bias;
    for (int e = 0; e < experts; ++e) ranks[e] = bias ? scores[e] + (*bias)[e] : scores[e];
    if (routing_.top_groups < routing_.groups) drop_worst_groups(kernels, ranks, spare);
    values = scores;
  } else if (!routing_.normalised) {
    whole = kernels.exponentiate(ranks, length, ranks[kernels.argmax(ranks, length)], 1, spare);
  }

  const std::span<Choice> mine = choices(row);
  for (int k = 0; k < top_k; ++k) {
    mine[k].expert = kernels.argmax(ranks, length);
    ranks[mine[k].expert] = kNever;
    best[k] = values[mine[k].expert];
  }
  const float total = !is_softmax() ? std::accumulate(best, best + top_k, 1e-20f)
                                    : kernels.exponentiate(best, padded(top_k), best[0], 1, best);
  for (int k = 0; k < top_k; ++k) {
    mine[k].weight = best[k] / (routing_.normalised ? total : whole);
    if (routing_.scales) mine[k].weight *= (*routing_.scales)[mine[k].expert];
  }
}

void Router::score(const Kernels& kernels, const float* x, float* scores) const {
  const int experts = logits_->width, length = logits_->stride;
  if (routing_.scores == Routing::Scores::kSigmoid) {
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
void Router::drop_worst_groups(const Kernels& kernels, float* ranks, float* worth) const {
  const int size = logits_->width / routing_.groups, length = padded(routing_.groups);
  std::fill_n(worth, length, kNever);
  for (int group = 0; group < routing_.groups; ++group) {
    float first = kNever, second = kNever;
    for (float rank : std::span(ranks + group * size, size)) {
      second = std::max(second, std::min(first, rank));
      first = std::max(first, rank);
    }
    worth[group] = first + second;
  }
  for (int k = 0; k < routing_.top_groups; ++k) worth[kernels.argmax(worth, length)] = kNever;
  for (int group = 0; group < routing_.groups; ++group) {
    if (worth[group] != kNever) std::fill_n(ranks + group * size, size, kNever);
  }
}

void Router::mix(const Kernels& kernels, int row) {
  float* sum = scratch(out_->stride);
  const float* before = nullptr;
  for (const Choice& choice : choices(row)) {
    kernels.add_scaled(before, choice.output, choice.weight, out_->stride, sum);
    before = sum;
  }
  kernels.add_scaled(residual_ ? residual_->floats(row) : nullptr, sum, scale_, out_->stride, sum);
  out_->write(kernels, row, 0, sum, out_->stride);
}

void lay_out_groups(std::span<const int> loads, std::vector<int>& starts,
                    std::vector<Group>& groups) {
  groups.clear();
  starts.resize(loads.size());
  for (int expert = 0, slot = 0; expert < int(loads.size()); ++expert) {
    starts[expert] = slot;
    for (int size, left = loads[expert]; left > 0; left -= size, slot += size) {
      size = divide_up(left, divide_up(left, Group::kMaxRows));
      groups.push_back({expert, slot, size});
    }
  }
}

}  // namespace rorqual::ops
