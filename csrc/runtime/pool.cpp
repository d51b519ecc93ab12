#include "runtime/pool.h"

#include <pthread.h>

#include <algorithm>
#include <span>

namespace rorqual {
namespace {

// Waking a sleeper costs about this much. A longer wait suggests that a task's thread has lost its
// core; sleeping then frees ours for it.
constexpr std::chrono::microseconds kSpinTime{50};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void Job::add(int tasks, std::function<void(int)> run) {
  if (tasks > 0) phases_.push_back({tasks, std::move(run)});
}

std::shared_ptr<Job> Job::part(size_t first, size_t end) const {
  const auto job = std::make_shared<Job>();
  job->phases_.assign(phases_.begin() + first, phases_.begin() + end);
  return job;
}

double Job::wait() {
  std::unique_lock lock(mutex_);
  job_ended_.wait(lock, [&] { return done_; });
  if (failure_) std::rethrow_exception(failure_);
  return seconds_;
}

double Job::seconds_in(size_t first, size_t end) const {
  return std::chrono::duration<double>(marks_[end].load() - marks_[first].load()).count();
}

void Job::prepare(int threads) {
  const size_t count = phases_.size();
  shares_ = std::vector<std::atomic<Range>>(threads * count);
  unfinished_ = std::vector<std::atomic<int>>(count);
  marks_ = std::vector<std::atomic<Clock::time_point>>(count + 1);
  for (size_t p = 0; p < count; ++p) {
    const int64_t tasks = phases_[p].tasks;
    unfinished_[p].store(tasks, std::memory_order_relaxed);
    for (int t = 0; t < threads; ++t) {
      const Range share{int32_t(tasks * t / threads), int32_t(tasks * (t + 1) / threads)};
      shares_[t * count + p].store(share, std::memory_order_relaxed);
    }
  }
}

void Job::work(int thread, int threads) {
  std::call_once(began_, [&] { mark(0); });
  const size_t count = phases_.size();
  for (size_t p = 0; p < count; ++p) {
    for (int other = 0; other < threads && unfinished_[p] > 0; ++other) {
      const int owner = (thread + other) % threads;
      const int ran = run_share(phases_[p], shares_[owner * count + p], owner == thread);
      if (ran == 0) continue;
      mark(p + 1);  // The last to do so is about the last to finish.
      if ((unfinished_[p] -= ran) == 0 && sleepers_ > 0) {
        {
          std::lock_guard lock(mutex_);
        }  // A sleeper is now past its check, or yet to make it.
        phase_ended_.notify_all();
      }
    }
    await(unfinished_[p]);
  }
}

int Job::run_share(const Phase& phase, std::atomic<Range>& share, bool own) {
  int ran = 0;
  for (Range range = share; range.begin < range.end;) {
    const Range rest{range.begin + own, range.end - !own};
    if (!share.compare_exchange_weak(range, rest)) continue;
    try {
      if (!failed_) phase.run(own ? range.begin : rest.end);
    } catch (...) {
      std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
      failed_ = true;
    }
    range = rest;
    ++ran;
  }
  return ran;
}

void Job::await(const std::atomic<int>& unfinished) {
  if (unfinished == 0) return;
  for (const auto deadline = Clock::now() + kSpinTime; Clock::now() < deadline; relax()) {
    if (unfinished == 0) return;
  }
  std::unique_lock lock(mutex_);
  ++sleepers_;
  phase_ended_.wait(lock, [&] { return unfinished == 0; });
  --sleepers_;
}

void Job::finish() {
  {
    std::lock_guard lock(mutex_);
    seconds_ = std::chrono::duration<double>(Clock::now() - marks_[0].load()).count();
    done_ = true;
  }
  job_ended_.notify_all();
}

Pool::Pool(int threads) : size_(threads) {
  try {
    for (int t = 0; t < threads; ++t) threads_.emplace_back([this, t] { work(t); });
  } catch (...) {
    stop();
    throw;
  }
}

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  submitted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

void Pool::submit(std::shared_ptr<Job> job) {
  job->prepare(size_);
  {
    std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  submitted_.notify_all();
}

void Pool::run_in_slices(const Job& job, double seconds) {
  struct alignas(64) Share {
    std::atomic<int> next;
    int end;
  };
  const size_t count = job.phases_.size();
  std::vector<Share> all(count * size_);
  const auto shares_of = [&](size_t phase) { return std::span(all).subspan(phase * size_, size_); };
  for (size_t i = 0; i < all.size(); ++i) {
    const int64_t tasks = job.phases_[i / size_].tasks, thread = i % size_;
    all[i].next = tasks * thread / size_;
    all[i].end = tasks * (thread + 1) / size_;
  }
  const auto is_taken = [](const Share& share) { return share.next >= share.end; };

  for (size_t first = 0; first < count;) {
    const auto slice = std::make_shared<Job>();
    std::atomic<bool> late = false;  // Once a phase has been left unfinished, no later one begins.
    Job::Clock::time_point began;
    slice->add(1, [&](int) { began = Job::Clock::now(); });
    for (size_t p = first; p < count; ++p) {
      slice->add(size_, [&, p](int own) {
        for (int other = 0; other < size_ && !late; ++other) {
          Share& share = shares_of(p)[(own + other) % size_];
          for (int task; !late && (task = share.next++) < share.end;) {
            job.phases_[p].run(task);
            if (Job::Clock::now() - began >= std::chrono::duration<double>(seconds)) late = true;
          }
        }
      });
    }
    submit(slice);
    slice->wait();
    while (first < count && std::ranges::all_of(shares_of(first), is_taken)) ++first;
  }
}

void Pool::work(int thread) {
#ifdef __linux__
  pthread_setname_np(pthread_self(), "rorqual-kernels");
#endif
  while (true) {
    std::unique_lock lock(mutex_);
    submitted_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    const std::shared_ptr<Job> job = jobs_.front();
    lock.unlock();

    job->work(thread, size_);

    lock.lock();
    const bool first_out = !jobs_.empty() && jobs_.front() == job;
    if (first_out) jobs_.pop_front();
    lock.unlock();
    if (first_out) job->finish();
  }
}

}  // namespace rorqual
