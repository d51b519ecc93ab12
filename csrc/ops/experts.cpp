// A mixture of experts: route, sort by expert, two grouped products, and mix.
#include <algorithm>

#include "ops/router.h"

namespace rorqual::ops {
namespace {

struct MixExperts : Op {
  MixExperts(Router router, Product gate_up, Product down, RowsRef outputs)
      : router(router),
        gate_up(gate_up),
        down(down),
        outputs(outputs),
        turns(outputs->capacity),
        sources(outputs->capacity),
        loads(router.experts()) {}

  void schedule(const Pass& pass) override {
    if (pass.rows == 0) return;
    pass.step.add(1, [this](int) { std::fill(loads.begin(), loads.end(), 0); });
    pass.for_rows([this, &pass](int row) { route(pass, row); });
    // The one serial part. It visits experts and groups, never tokens.
    pass.step.add(1, [this](int) {
      lay_out_groups(std::vector<int>(loads.begin(), loads.end()), starts, groups);
    });
    pass.for_rows([this](int row) { place(row); });
    schedule_product(pass, gate_up, sources.data());
    schedule_product(pass, down, nullptr);
    pass.for_rows([this, &pass](int row) { router.mix(pass.kernels, row); });
  }

  void schedule_product(const Pass& pass, const Product& product, const int* rows) {
    // The groups are not known yet, so there are tasks for as many as there can be.
    const int count = pass.rows * router.top_k;
    const int most = std::min(count, router.experts() + count / Group::kMaxRows);
    const Product::Cut cut = product.cut(most, count / std::min(count, router.experts()), pass);
    pass.step.add(most * cut.tasks(), [this, &pass, &product, cut, rows](int task) {
      const size_t group = task / cut.tasks();
      if (group >= groups.size()) return;
      product.run(pass.kernels, groups[group], cut, task % cut.tasks(), rows);
    });
  }

  void route(const Pass& pass, int row) {
    router.route(pass.kernels, row, pass.step.embeddings[row]);
    int* turn = &turns[size_t(row) * router.top_k];
    // Any order will do: rows do not affect each other.
    for (const Router::Choice& choice : router.choices(row)) *turn++ = loads[choice.expert]++;
  }

  void place(int row) {
    const int* turn = &turns[size_t(row) * router.top_k];
    for (Router::Choice& choice : router.choices(row)) {
      const int slot = starts[choice.expert] + *turn++;
      sources[slot] = row;
      choice.output = outputs->floats(slot);
    }
  }

  Router router;
  const Product gate_up, down;
  const RowsRef outputs;
  std::vector<int> turns;    // Each choice's place among those of its expert.
  std::vector<int> sources;  // The token's row, once the choices are sorted by expert.
  std::vector<std::atomic<int>> loads;
  std::vector<int> starts;
  std::vector<Group> groups;
};

}  // namespace

void mix_experts(Program& program, RowsRef out, RowsRef x, RowsRef router_logits, MatrixRef gate_up,
                 MatrixRef down, int top_k, RowsRef hidden, RowsRef outputs, float scale,
                 RowsRef residual, Routing routing, Activation activation) {
  const Router router(program, out, router_logits, *gate_up, *down, top_k, scale, residual,
                      routing);
  require(outputs->has_floats && outputs->width == out->width, "mix_experts: the widths differ");
  program.check_capacity(*x);
  program.check_capacity(*hidden, top_k);
  program.check_capacity(*outputs, top_k);
  program.append(std::make_shared<MixExperts>(router, Product(hidden, x, gate_up, activation),
                                              Product(outputs, hidden, down), outputs));
}

}  // namespace rorqual::ops
