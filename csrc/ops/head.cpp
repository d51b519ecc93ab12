#include "ops/head.h"

#include <algorithm>

#include "ops/ops.h"
#include "ops/sample.h"

namespace rorqual::ops {

AllowedColumns::AllowedColumns(const Pass& pass, int vocab_size) : pass_(pass) {
  pass.step.add(1, [&step = pass.step, vocab_size, allowed = allowed_](int) {
    constexpr int kBytes = kPanel / 8;
    const int all = divide_up(vocab_size, kPanel);
    Mask any(all * kBytes);
    for (size_t read = 0; read < step.reads.size(); ++read) {
      const Mask& mask = step.mask(read, vocab_size);
      if (mask.empty()) std::ranges::fill(any, 0xff);
      std::transform(mask.begin(), mask.end(), any.begin(), any.begin(), std::bit_or());
    }
    for (int column = 0; column < all; ++column) {
      if (std::ranges::any_of(std::span(&any[column * kBytes], kBytes), std::identity())) {
        allowed->push_back(column);
      }
    }
  });
}

void AllowedColumns::multiply(const Product& product, int rows) const {
  const int tasks = 16 * pass_.threads;
  const bool interleaved = product.cut(1, rows, pass_).interleaved;
  pass_.step.add(tasks, [=, &product, &kernels = pass_.kernels, allowed = allowed_](int task) {
    // As in a whole product, each task walks a comb, whose teeth are streams through memory.
    const int first = allowed->size() * task / tasks, end = allowed->size() * (task + 1) / tasks;
    const int gap = divide_up(end - first, interleaved ? PanelProduct::kMostPanels : 1);
    for (int start = first; start < first + gap; ++start) {
      int comb[PanelProduct::kMostPanels], teeth = 0;
      for (int i = start; i < end; i += gap) comb[teeth++] = (*allowed)[i];
      product.run(kernels, {0, 0, rows}, std::span(comb, teeth), interleaved, nullptr);
    }
  });
}

namespace {

struct Head : Op {
  Head(std::shared_ptr<Op> whole, Product product, RowsRef logits, bool drafts)
      : whole(whole), product(product), logits(logits), drafts(drafts) {}

  void schedule(const Pass& pass) override {
    const auto only_chooses = [&](const LogitsRequest& read) {
      return read.masked && (drafts || !(read.logprobs || read.keep_logits));
    };
    if (pass.rows == 0 || pass.rows > Group::kMaxRows ||
        !std::ranges::all_of(pass.step.reads, only_chooses)) {
      return whole->schedule(pass);
    }
    AllowedColumns(pass, logits->width).multiply(product, pass.rows);
    if (std::ranges::any_of(pass.step.reads, [](auto& read) { return bool(read.logprobs); })) {
      pass.for_rows([this, &pass](int row) {
        forbid(pass.step.mask(row, logits->width), logits->floats(row));
      });
    }
  }

  const std::shared_ptr<Op> whole;
  const Product product;
  const RowsRef logits;
  const bool drafts;
};

}  // namespace

void head(Program& program, RowsRef logits, RowsRef x, MatrixRef w, float scale, bool drafts) {
  require(program.reads_only && logits->has_floats && logits->width == program.limits.vocab_size &&
              w->experts == 1 && !w->gated,
          "head: the logits do not fit");
  linear(program, logits, x, w, scale, nullptr, {});
  std::shared_ptr<Op>& op = program.ops.back().op;
  op = std::make_shared<Head>(op, Product(logits, x, w, {}, scale), logits, drafts);
}

}  // namespace rorqual::ops
