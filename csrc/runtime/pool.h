// Threads that run jobs one after another, and each job's phases one after another.
//
// No thread leads and none is waited for: a phase ends when its tasks are done, whoever did them.
// So a thread that loses its core between tasks delays nobody, and catches up when it returns.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace rorqual {

// Tasks that may run at the same time and in any order.
struct Phase {
  int tasks;
  std::function<void(int task)> run;
};

class Job {
 public:
  virtual ~Job() = default;

  void add(int tasks, std::function<void(int task)> run);
  // Blocks until the job is done, and returns the seconds it ran. Rethrows what a task threw.
  double wait();

  size_t phases() const { return phases_.size(); }
  // A job of phases [first, end) alone. This one must outlive it.
  std::shared_ptr<Job> part(size_t first, size_t end) const;
  // Once it is done: the seconds that phases [first, end) took.
  double seconds_in(size_t first, size_t end) const;

 private:
  friend class Pool;
  using Clock = std::chrono::steady_clock;

  // The unclaimed part of one thread's share of a phase. The owner takes tasks from the front,
  // which keeps its reads sequential; others steal from the back.
  struct alignas(8) Range {
    int32_t begin, end;
  };

  void prepare(int threads);
  void work(int thread, int threads);
  int run_share(const Phase& phase, std::atomic<Range>& share, bool own);
  void await(const std::atomic<int>& unfinished);
  void mark(size_t phase) { marks_[phase].store(Clock::now(), std::memory_order_relaxed); }
  void finish();

  std::vector<Phase> phases_;
  std::vector<std::atomic<Range>> shares_;    // [thread][phase]
  std::vector<std::atomic<int>> unfinished_;  // [phase]
  std::atomic<int> sleepers_ = 0;
  std::atomic<bool> failed_ = false;
  std::once_flag began_;
  std::vector<std::atomic<Clock::time_point>> marks_;  // When each phase began, and the last ended.

  std::mutex mutex_;
  std::condition_variable phase_ended_, job_ended_;
  std::exception_ptr failure_;
  bool done_ = false;
  double seconds_ = 0;
};

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool() { stop(); }  // Finishes the submitted jobs first.

  // Finishes the jobs, and ends the threads.
  void stop();

  int threads() const { return size_; }
  void submit(std::shared_ptr<Job> job);
  // Runs a long job's tasks as several jobs of about so many seconds, so that others come between.
  // It blocks until all are done, and rethrows what a task threw.
  void run_in_slices(const Job& job, double seconds);

 private:
  void work(int thread);

  const int size_;
  std::mutex mutex_;
  std::condition_variable submitted_;
  std::deque<std::shared_ptr<Job>> jobs_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace rorqual
