// A drafter's Markov head: the one part of a block that runs from left to right.
#include <algorithm>
#include <limits>
#include <numeric>

#include "ops/head.h"
#include "ops/ops.h"
#include "ops/sample.h"

namespace rorqual::ops {
namespace {

struct Draft : Op {
  explicit Draft(Product bias_of) : bias_of(bias_of) {}

  void schedule(const Pass& pass) override {
    Step& step = pass.step;
    const int chunks = step.chunks.size();
    const auto is_block = [&](const Chunk& chunk) { return int(chunk.tokens.size()) == block; };
    require(std::ranges::all_of(step.chunks, is_block) && pass.rows == step.rows() &&
                chunks <= Group::kMaxRows,
            "the chunks do not fit the drafter's block");
    float* confidences = step.emitted.emplace_back(pass.rows).data();
    const AllowedColumns columns(pass, logits->width);
    for (int k = 0; k < block; ++k) {
      step.add(chunks, [this, &pass, confidences, k](int chunk) {
        confidences[chunk * block + k] = embed(pass, chunk, k);
      });
      columns.multiply(bias_of, chunks);
      step.add(chunks, [this, &pass, k](int chunk) { draw(pass, chunk, k); });
    }
  }

  int token_before(const Step& step, int row) const {
    return row % block ? (*step.results)[row - 1].token : step.tokens[row];
  }

  float embed(const Pass& pass, int chunk, int k) const {
    const int row = chunk * block + k, token = token_before(pass.step, row);
    float* e = scratch(embedded->stride);
    pass.kernels.read_output(table->formats[token / kPanel], table->panel(0, token / kPanel),
                             embedded->stride, token % kPanel, 1, e);
    embedded->write(pass.kernels, chunk, 0, e, embedded->stride);
    const float *state = states->floats(row), *weights = confidence.data();
    const float sum = std::inner_product(state, state + states->width, weights, confidence.back());
    return std::inner_product(e, e + embedded->width, weights + states->width, sum);
  }

  void draw(const Pass& pass, int chunk, int k) const {
    const Step& step = pass.step;
    const int row = chunk * block + k, vocab_size = logits->width, length = logits->stride;
    float* sum = bias->floats(chunk);
    pass.kernels.add_scaled(sum, logits->floats(row), 1, length, sum);
    std::fill(sum + vocab_size, sum + length, -std::numeric_limits<float>::infinity());
    const int token = choose(pass.kernels, step.reads[row], step.mask(row, vocab_size),
                             std::array{token_before(step, row)}, step.positions[row] + 1, sum,
                             length, scratch(length));
    (*step.results)[row].token = std::min(token, vocab_size - 1);
  }

  const Product bias_of;
  RowsRef logits, states, embedded, bias;
  MatrixRef table;
  std::vector<float> confidence;
  int block;
};

}  // namespace

void draft(Program& program, RowsRef logits, RowsRef states, int block, MatrixRef table,
           MatrixRef head, std::vector<float> confidence, RowsRef embedded, RowsRef bias) {
  const int vocab_size = program.limits.vocab_size;
  require(program.reads_only && logits->has_floats && states->has_floats && bias->has_floats &&
              logits->width == vocab_size && bias->width == vocab_size && block > 0,
          "draft: the logits do not fit");
  require(!table->gated && !head->gated && table->outputs >= vocab_size &&
              table->inputs == embedded->width &&
              confidence.size() == size_t(states->width + embedded->width + 1),
          "draft: the heads do not fit");
  for (const RowsRef& rows : {logits, states, embedded, bias}) program.check_capacity(*rows);

  const auto op = std::make_shared<Draft>(Product(bias, embedded, head));
  op->logits = logits;
  op->states = states;
  op->embedded = embedded;
  op->bias = bias;
  op->table = table;
  op->confidence = std::move(confidence);
  op->block = block;
  program.append(op);
}

}  // namespace rorqual::ops
