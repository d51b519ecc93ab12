#include "runtime/program.h"

#include <cstring>

#include "isa/detect.h"

namespace rorqual {
namespace {

struct StepWithPasses : Step {
  using Step::Step;
  std::map<int, Tiling> tilings, read_tilings;
  std::optional<Pass> all_rows, late_pass, read_rows;
};

// One copy's source may be a later one's target, so tasks divide the bytes and not the copies.
void schedule_copies(Step& step, const Pages& pages, const Copies& copies) {
  static constexpr size_t kSlice = 1 << 16;
  for (const auto& [from, to] : copies) {
    require(std::min(from, to) >= 0 && std::max(from, to) < pages.count,
            "a copied page is out of range");
  }
  if (copies.empty()) return;
  step.add((pages.bytes + kSlice - 1) / kSlice, [&pages, copies](int task) {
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

void Program::claim(Slice slice, size_t bytes) {
  require(0 <= slice.window && slice.offset % 64 == 0 && slice.offset < size_t(1) << 36,
          "a slice is out of range");
  size_t& least = slice.window ? window_page_bytes : page_bytes;
  least = std::max(least, slice.offset + bytes);
  (reads_only ? read_windows : windows).insert(slice.window);
}

void Program::claim_recurrent(size_t offset, size_t bytes) {
  require(!reads_only && !late_only, "every token must reach a recurrent state");
  require(offset % 64 == 0 && offset < size_t(1) << 36, "a slice is out of range");
  recurrent_bytes = std::max(recurrent_bytes, offset + bytes);
}

Machine::Machine(const std::string& isa, int threads)
    : kernels(kernels_for(isa)), pool(checked_threads(threads)) {}

Runner::Runner(const Program& program, std::shared_ptr<Machine> machine,
               std::shared_ptr<Pages> pages, std::shared_ptr<Pages> window_pages,
               std::shared_ptr<Pages> recurrent)
    : program_(program),
      machine_(machine),
      pages_(pages),
      window_pages_(window_pages),
      recurrent_(recurrent),
      previous_(std::make_shared<std::vector<Result>>()) {
  require(pages->bytes >= program.page_bytes && window_pages->bytes >= program.window_page_bytes &&
              (recurrent ? recurrent->bytes : 0) >= program.recurrent_bytes,
          "the pages do not fit the program");
}

void Runner::finish() {
  end_wait_for_masks();
  for (const auto& last : {last_, last_for_others_}) {
    try {
      if (const auto step = last.lock()) step->wait();
    } catch (...) {  // Its failure is for whoever launched it.
    }
  }
}

std::shared_ptr<Step> Runner::schedule(Order order) const {
  const auto step = std::make_shared<StepWithPasses>(
      std::move(order.chunks), std::move(order.reads), program_.limits, previous_);
  step->received = std::move(order.received);
  const int threads = machine_->pool.threads();
  const auto tile = [&](const std::set<int>& windows, int rows, std::map<int, Tiling>& tilings) {
    for (const int window : windows) {
      const Pages& pages = window ? *window_pages_ : *pages_;
      tilings.try_emplace(window, pages, step->tiles(window, pages, rows), threads,
                          program_.kv_heads, program_.partial_floats);
    }
  };
  tile(program_.windows, step->rows(), step->tilings);
  tile(program_.read_windows, step->reads.size(), step->read_tilings);
  const auto pass = [&](int rows, const std::map<int, Tiling>& tilings) {
    return Pass{machine_->kernels, *step,           rows, threads, machine_->interleaves,
                tilings,           recurrent_.get()};
  };
  step->all_rows.emplace(pass(step->rows(), step->tilings));
  step->late_pass.emplace(pass(step->late_rows, step->tilings));
  step->read_rows.emplace(pass(step->reads.size(), step->read_tilings));
  if (program_.recurrent_bytes) {
    step->check_recurrent(*recurrent_);
    schedule_copies(*step, *recurrent_, order.recurrent_copies);
  }
  schedule_copies(*step, *pages_, order.copies);
  schedule_copies(*step, *window_pages_, order.window_copies);
  for (const auto& [op, reads_only, late_only] : program_.ops) {
    step->op_phases.push_back(step->phases());
    op->schedule(reads_only ? *step->read_rows : late_only ? *step->late_pass : *step->all_rows);
  }
  step->op_phases.push_back(step->phases());
  return step;
}

std::shared_ptr<Step> Runner::run_in_slices(Order order, double seconds) {
  require(order.reads.empty(), "a step in slices reads no logits");
  const auto step = schedule(std::move(order));
  machine_->pool.run_in_slices(*step, seconds);
  return step;
}

void Runner::begin_sweep(Order order) {
  require(order.reads.empty(), "a sweep reads no logits");
  sweep_ = schedule(std::move(order));
  swept_ = 0;
}

void Runner::sweep(size_t end) {
  const std::shared_ptr<Step> step = sweep_;
  require(step && end < step->op_phases.size(), "there is no sweep with such an operation");
  const size_t first = swept_;
  swept_ = std::max(first, step->op_phases[end]);
  const auto part = step->part(first, swept_);
  end_wait_for_masks();
  machine_->pool.submit(part);
  part->wait();
}

std::shared_ptr<Step> Runner::launch(Order order) {
  const auto step = schedule(std::move(order));
  sweep_.reset();
  end_wait_for_masks();
  last_ = step;
  machine_->pool.submit(step);
  previous_ = step->results;
  return step;
}

std::shared_ptr<Step> Runner::serve_others() {
  const auto step = std::make_shared<StepWithPasses>();
  step->all_rows.emplace(Pass{machine_->kernels, *step, 0, machine_->pool.threads(),
                              machine_->interleaves, step->tilings});
  for (const Program::Entry& entry : program_.ops) {
    if (entry.op->serves_others()) entry.op->schedule(*step->all_rows);
  }
  last_for_others_ = step;
  machine_->pool.submit(step);
  return step;
}

}  // namespace rorqual
