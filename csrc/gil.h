// Giving up and taking Python's lock, in a way that lets Python exit meanwhile.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace rorqual {

// Once it is exiting, Python before 3.14 ends a thread that asks for the lock by unwinding its
// stack, which aborts the process at the first destructor. Such a thread sleeps for good instead.
template <class Take>
auto take_gil(Take take) {
  try {
    return take();
  } catch (...) {
    for (;;) pause();
  }
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    take_gil([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

class WithGil {
 public:
  WithGil() = default;
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  const PyGILState_STATE state_ = take_gil([] { return PyGILState_Ensure(); });
};

}  // namespace rorqual
