// A model's recorded operations, and the runner that replays them for each step.
#pragma once

#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "runtime/step.h"

namespace rorqual {

using RowsRef = std::shared_ptr<Rows>;
using MatrixRef = std::shared_ptr<Matrix>;

// What an operation's tasks work with. It lives as long as the step.
struct Pass {
  const Kernels& kernels;
  Step& step;
  int rows;  // How many of the step's rows this operation computes.
  int threads;
  bool interleaves;

  // Adds a phase that calls f(row) for each of those rows.
  template <class F>
  void for_rows(F f) const {
    constexpr int kBatch = 4;
    step.add(divide_up(rows, kBatch), [this, f](int task) {
      for (int row = task * kBatch; row < std::min(rows, (task + 1) * kBatch); ++row) f(row);
    });
  }
};

class Op {
 public:
  virtual ~Op() = default;
  // Adds the operation's phases to the step.
  virtual void schedule(const Pass& pass) = 0;
};

// ops/ops.h has the functions that append to it.
struct Program {
  explicit Program(const Limits& limits);

  // Throws unless an operation recorded now can use `copies` rows of x for each token.
  void check_capacity(const Rows& x, int copies = 1) const;
  void append(std::shared_ptr<Op> op) { ops.push_back({std::move(op), reads_only}); }
  size_t used_bytes() const { return std::reduce(layer_bytes.begin(), layer_bytes.end()); }
  // Pages lie an odd multiple of 8 KiB apart, or one layer's keys would all meet in a few cache
  // sets.
  size_t page_bytes() const { return ((used_bytes() + 8191) / 8192 | 1) * 8192; }

  struct Entry {
    std::shared_ptr<Op> op;
    bool reads_only;
  };
  const Limits limits;
  std::vector<Entry> ops;
  bool reads_only = false;  // Whether operations from here on serve only the rows that are read.
  std::vector<size_t> layer_bytes;  // The slices of a page, in order.
  size_t partial_floats = 0;        // The most that any attention keeps for one token and span.
};

class Runner {
 public:
  Runner(const Program& program, const std::string& isa, int threads, int pages);
  ~Runner() { end_wait_for_masks(); }

  // Queues a step behind those already launched. Before it, pages are copied (from, to) in order.
  std::shared_ptr<Step> launch(std::vector<Chunk> chunks, std::vector<Read> reads,
                               std::vector<std::pair<int, int>> copies);

  const Pages& pages() const { return pages_; }

  // Whether few rows read several panels side by side. It changes no bit, only the speed: Zen 3
  // draws a third more from four streams than from one, and Zen 5 a third less.
  bool interleaves = false;

 private:
  // A step whose masks never came must fail, not hold up the pool for ever.
  void end_wait_for_masks() {
    if (const auto step = last_.lock()) step->allow({});
  }

  std::weak_ptr<Step> last_;
  const Program program_;
  const Kernels& kernels_;
  const Pages pages_;
  std::shared_ptr<const std::vector<Result>> previous_;
  Pool pool_;  // Last, so that it stops before the rest goes.
};

}  // namespace rorqual
