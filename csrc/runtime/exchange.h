// How the ranks of a group hand each other bytes in mid-step. It mirrors
// rorqual.backends.expert_parallel.link.Mail.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <span>
#include <vector>

namespace rorqual {

class Exchange {
 public:
  // Rows go out to the experts, and results come back. The legs take turns, so a box has been read
  // by the time that it is written again.
  enum Leg { kOut, kBack };
  using Boxes = std::array<std::vector<std::span<std::byte>>, 2>;  // [leg][rank]
  using Lengths = std::vector<size_t>;                             // [rank]
  // Returns when the inboxes hold what the others sent. `expected` is empty where it is not known.
  using Carry = std::function<void(int leg, const Lengths& sent, const Lengths& expected)>;

  Exchange(int index, Boxes outboxes, Boxes inboxes, Carry carry);

  const int index;
  const Boxes outboxes, inboxes;

  int width() const { return outboxes[kOut].size(); }
  size_t box_bytes(Leg leg) const { return outboxes[leg][0].size(); }
  double waited() const { return waited_; }  // Seconds, in all.
  // After one failure, ranks are out of step, so every later call fails too.
  void swap(Leg leg, const Lengths& sent, const Lengths& expected);

 private:
  const Carry carry_;
  bool broken_ = false;
  std::atomic<double> waited_ = 0;
};

// For boxes in shared memory, where there is nothing to carry: waits until the rank at the far end
// of every socket has come as far. One that dies is noticed at once, and one that hangs after
// `patience` seconds.
Exchange::Carry meet_over(const std::vector<int>& sockets, double patience);

}  // namespace rorqual
