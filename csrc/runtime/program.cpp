#include "runtime/program.h"

#include <cstring>

#include "isa/detect.h"

namespace rorqual {
namespace {

struct StepWithPasses : Step {
  using Step::Step;
  std::optional<Pass> all_rows, read_rows;
};

// One copy's source may be a later one's target, so tasks divide the bytes and not the copies.
void schedule_copies(Step& step, std::vector<std::pair<int, int>> copies) {
  static constexpr size_t kSlice = 1 << 16;
  for (const auto& [from, to] : copies) {
    require(std::min(from, to) >= 0 && std::max(from, to) < step.pages.count,
            "a copied page is out of range");
  }
  if (copies.empty()) return;
  step.add((step.pages.bytes + kSlice - 1) / kSlice, [&pages = step.pages, copies](int task) {
    const size_t begin = task * kSlice;
    for (const auto& [from, to] : copies) {
      std::memmove(pages[to] + begin, pages[from] + begin, std::min(kSlice, pages.bytes - begin));
    }
  });
}

int checked_threads(int threads) {
  require(0 < threads && threads <= 4096, "the thread count is out of range");
  return threads;
}

}  // namespace

Program::Program(const Limits& limits) : limits(limits) {
  require(0 < limits.reads && limits.reads <= limits.rows && limits.rows <= 1 << 16 &&
              0 < limits.vocab_size && limits.vocab_size <= kMaxWidth,
          "a limit is out of range");
}

void Program::check_capacity(const Rows& x, int copies) const {
  require(x.capacity >= int64_t(reads_only ? limits.reads : limits.rows) * copies,
          "a buffer has too few rows");
}

Runner::Runner(const Program& program, const std::string& isa, int threads, int pages)
    : program_(program),
      kernels_(kernels_for(isa)),
      pages_(pages, program.page_bytes()),
      previous_(std::make_shared<std::vector<Result>>()),
      pool_(checked_threads(threads)) {}

std::shared_ptr<Step> Runner::launch(std::vector<Chunk> chunks, std::vector<Read> reads,
                                     std::vector<std::pair<int, int>> copies) {
  const auto step = std::make_shared<StepWithPasses>(
      std::move(chunks), std::move(reads), program_.limits, pages_, previous_, pool_.threads());
  step->partials.reset(new float[step->partial_count * program_.partial_floats]);
  step->all_rows.emplace(Pass{kernels_, *step, step->rows(), pool_.threads(), interleaves});
  step->read_rows.emplace(
      Pass{kernels_, *step, int(step->reads.size()), pool_.threads(), interleaves});
  schedule_copies(*step, std::move(copies));
  for (const auto& [op, reads_only] : program_.ops) {
    step->op_phases.push_back(step->phases());
    op->schedule(reads_only ? *step->read_rows : *step->all_rows);
  }
  step->op_phases.push_back(step->phases());
  end_wait_for_masks();
  last_ = step;
  pool_.submit(step);
  previous_ = step->results;
  return step;
}

}  // namespace rorqual
