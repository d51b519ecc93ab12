// Recurrent layers give the same bits on every instruction set, in any chunks, around rejected
// drafts, and from snapshots. No width is a multiple of a vector.
#include <algorithm>

#include "ops/ops.h"
#include "ops/recurrent.h"
#include "tests/check.h"

namespace rorqual::check {
namespace recurrent {

constexpr int kHeads = 6, kKeyHeads = 2, kKeyDim = 20, kValueDim = 45, kTokens = 107;
constexpr int kValues = kHeads * kValueDim, kChannels = 2 * kKeyHeads * kKeyDim + kValues;
constexpr int kWidth = 2 * kChannels, kBlocks = 5;

Program build() {
  Program program({kTokens + kMostTentative, 1, 1});
  Random random;
  const auto rows = [&](int width) {
    return std::make_shared<Rows>(program.limits.rows, width, true, false);
  };
  const auto columns = [&](RowsRef x, int first, int count) {
    const RowsRef out = rows(count);
    ops::columns(program, out, x, first);
    return out;
  };
  const RowsRef x = rows(kWidth), mixed = rows(kWidth);
  ops::input_embeddings(program, x, nullptr);
  const Floats bias = random.uniform(kWidth);
  ops::convolve(program, mixed, x, 0, random.uniform(4 * kWidth), bias, true);

  const Floats rates = {-7, -5, -3, -1, 1, 5}, steps = random.uniform(kHeads, 3);
  const RowsRef delta = rows(kValues), scan = rows(kValues);
  const RowsRef qkv = columns(mixed, 0, kChannels), ubc = columns(mixed, kChannels, kChannels);
  const RowsRef gates = columns(x, 3, 2 * kHeads), dt = rows(kHeads);
  ops::gather(program, dt, x, {45, 0, kWidth - 1, 40, 40, 7});
  ops::delta_rule(program, delta, qkv, gates, program.recurrent_bytes, kKeyHeads, kKeyDim, rates,
                  steps);
  ops::selective_scan(program, scan, ubc, dt, program.recurrent_bytes, kKeyHeads, kKeyDim, rates,
                      steps, random.uniform(kHeads), 0.1f, 2);

  const RowsRef normed = rows(kValues), gated = rows(kValues), sum = rows(kValues);
  const RowsRef capped = rows(kValues);
  ops::group_norm(program, normed, delta, kValueDim, random.uniform(kValueDim), 1e-6f);
  ops::gate(program, gated, normed, dt, Function::kSigmoid, scan);
  ops::add(program, sum, gated, delta, 0.7f);
  ops::soft_cap(program, capped, sum, 9);
  ops::emit(program, capped);
  return program;
}

// With a seed of 0, in one chunk. Otherwise in chunks that end in drafts, of which some are wrong.
Trace run(const Program& program, const std::string& isa, int seed) {
  Random inputs, random;
  for (int i = 0; i < seed; ++i) random.bits();
  std::vector<Floats> truth, results(kTokens);
  for (int t = 0; t < kTokens; ++t) truth.push_back(inputs.uniform(kWidth, 3));
  const auto pages = std::make_shared<Pages>(1, 64);
  const auto blocks = std::make_shared<Pages>(kBlocks, program.recurrent_bytes);
  Runner runner(program, std::make_shared<Machine>(isa, 1 + seed % 4), pages, pages, blocks);

  bool has_gone_back = !seed;
  for (int start = 0, pending = 0; start < kTokens;) {
    Order order;
    if (start > 2 * kPageTokens + 9 && !std::exchange(has_gone_back, true)) {
      start = 2 * kPageTokens, pending = 0;
      order.recurrent_copies = {{2, 0}};
    }
    const int sure = seed ? 1 + random.below(random.below(2) ? 40 : 2) : kTokens;
    const int drafts = seed ? random.below(kMostTentative) : 0;
    const int count = std::min(sure + drafts, kTokens - start);
    const int tentative = seed ? std::max(count - sure, 0) + 1 : 0;
    const int wrong = seed ? random.below(tentative + 1) : 0;  // The last sure one may be repeated.
    Chunk chunk{.tokens = std::vector<int>(count), .start = start, .pages = {}};
    chunk.pending = pending;
    chunk.tentative = tentative;
    for (int i = 0; i < count; ++i) {
      chunk.embeddings[i] = i < count - wrong ? truth[start + i] : random.uniform(kWidth, 3);
      if (const int end = start + i + 1; end % kPageTokens == 0) {
        chunk.snapshots[end] = end / kPageTokens;
      }
    }
    order.chunks = {chunk};
    const auto step = runner.launch(order);
    step->wait();
    for (int i = 0; i < count - wrong; ++i) {
      const auto row = step->emitted[0].begin() + i * kValues;
      results[start + i].assign(row, row + kValues);
    }
    start += count - wrong;
    pending = tentative - wrong;
  }
  Trace trace;
  trace.add(results);
  return trace;
}

}  // namespace recurrent

void compare_recurrent() {
  const Program program = recurrent::build();
  const Trace expected = recurrent::run(program, "portable", 0);
  publish(expected);
  expect(!std::count(expected.words.begin(), expected.words.end(), std::bit_cast<uint32_t>(kNan)),
         "recurrent layers give no NaN");
  for (const std::string& isa : available_isas()) {
    for (int seed = 0; seed < (isa == "portable" ? 3 : 12); ++seed) {
      expect_same(recurrent::run(program, isa, seed), expected, "recurrent layers on " + isa);
    }
  }
}

}  // namespace rorqual::check
