// A model's lowered operations, and the runner that runs them for each step.
#pragma once

#include <memory>
#include <set>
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
  const std::map<int, Tiling>& tilings;  // By window.
  const Pages* recurrent = nullptr;      // The blocks of recurrent state.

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
  // Whether it has work for other ranks, even in a step without rows.
  virtual bool serves_others() const { return false; }
};

// Where a layer keeps its keys and values: in every page, or in every window page if it has a
// window.
struct Slice {
  int window = 0;
  size_t offset = 0;
};

// ops/ops.h has the functions that append to it.
struct Program {
  explicit Program(const Limits& limits);

  // Throws unless an operation recorded now can use `copies` rows of x for each token.
  void check_capacity(const Rows& x, int copies = 1) const;
  void append(std::shared_ptr<Op> op) { ops.push_back({std::move(op), reads_only, late_only}); }
  // Notes that an operation uses so many bytes of the slice.
  void claim(Slice slice, size_t bytes);
  void claim_recurrent(size_t offset, size_t bytes);

  struct Entry {
    std::shared_ptr<Op> op;
    bool reads_only, late_only;
  };
  const Limits limits;
  std::vector<Entry> ops;
  bool reads_only = false;  // Whether operations recorded now serve only the rows that are read.
  bool late_only = false;   // Or only the late ones.
  std::set<int> windows, read_windows;  // Of attention for all rows, and for those that are read.
  size_t page_bytes = 0, window_page_bytes = 0, recurrent_bytes = 0;  // The least that will do.
  size_t partial_floats = 0;  // The most that any attention keeps for one token and span.
  int kv_heads = kMaxWidth;   // The fewest that any has.
};

// Threads and their kernels. Runners that share them take turns, in the order of their launches.
struct Machine {
  Machine(const std::string& isa, int threads);

  const Kernels& kernels;
  Pool pool;
  // Whether few rows read several panels side by side. It changes no bit, only the speed: Zen 3
  // draws a third more from four streams than from one, and Zen 5 a third less.
  bool interleaves = false;
};

using Copies = std::vector<std::pair<int, int>>;  // Of pages, (from, to), in order.

// This mirrors rorqual.backends.step.Step.
struct Order {
  std::vector<Chunk> chunks;
  std::vector<LogitsRequest> reads;
  Copies copies = {}, window_copies = {}, recurrent_copies = {};
  std::vector<std::vector<float>> received = {};
};

class Runner {
 public:
  Runner(const Program& program, std::shared_ptr<Machine> machine, std::shared_ptr<Pages> pages,
         std::shared_ptr<Pages> window_pages, std::shared_ptr<Pages> recurrent = nullptr);
  ~Runner() { finish(); }

  // Queues a step behind those already launched.
  std::shared_ptr<Step> launch(Order order);
  // Runs a step that reads no logits to its end. Other runners' steps come between its slices.
  std::shared_ptr<Step> run_in_slices(Order order, double seconds);
  // Begins a step that reads no logits, and whose operations run only as `sweep` asks. They keep
  // their values in the buffers of all steps, so the next launch ends it.
  void begin_sweep(Order order);
  // Runs what is left of its operations before `end`, and waits for them.
  void sweep(size_t end);
  // Queues a step without tokens. It is not the previous step of the next one.
  std::shared_ptr<Step> serve_others();
  void finish();  // Waits for its steps.

 private:
  std::shared_ptr<Step> schedule(Order order) const;
  // A step whose masks never came must fail, not hold up the pool for ever.
  void end_wait_for_masks() {
    if (const auto step = last_.lock()) step->allow({});
  }

  std::weak_ptr<Step> last_, last_for_others_;
  std::shared_ptr<Step> sweep_;
  size_t swept_ = 0;  // Its phases that have run.
  const Program program_;
  const std::shared_ptr<Machine> machine_;
  const std::shared_ptr<Pages> pages_, window_pages_, recurrent_;
  std::shared_ptr<const std::vector<Result>> previous_;
};

}  // namespace rorqual
