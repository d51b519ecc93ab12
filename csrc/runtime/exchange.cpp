#include "runtime/exchange.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <chrono>

#include "runtime/memory.h"

namespace rorqual {
namespace {

using Moment = std::chrono::steady_clock::time_point;

// A core that sleeps is slow to wake. But a longer wait is time that the front end could use.
constexpr double kSpinSeconds = 200e-6;

Moment now() { return std::chrono::steady_clock::now(); }
double seconds_since(Moment start) { return std::chrono::duration<double>(now() - start).count(); }

void await_byte(int socket, char wanted, Moment start, double patience) {
  char byte;
  for (ssize_t got; (got = recv(socket, &byte, 1, MSG_DONTWAIT)) != 1;) {
    if (got == 0 || (errno != EAGAIN && errno != EINTR)) throw std::runtime_error("a rank is gone");
    const double waited = seconds_since(start);
    if (waited > patience) throw std::runtime_error("a rank does not answer");
    pollfd readable{socket, POLLIN, 0};
    if (waited > kSpinSeconds) poll(&readable, 1, 1 + 1000 * (patience - waited));
  }
  if (byte != wanted) throw std::runtime_error("the ranks are out of step");
}

}  // namespace

Exchange::Exchange(int index, Boxes out, Boxes in, Carry carry)
    : index(index), outboxes(std::move(out)), inboxes(std::move(in)), carry_(std::move(carry)) {
  require(0 <= index && index < width(), "the rank is out of range");
  for (const Leg leg : {kOut, kBack}) {
    for (const auto* boxes : {&outboxes[leg], &inboxes[leg]}) {
      require(int(boxes->size()) == width(), "a rank lacks a box");
      for (const std::span<std::byte> box : *boxes) {
        require(box.size() == box_bytes(leg) && uintptr_t(box.data()) % alignof(float) == 0,
                "the boxes differ in size, or are misaligned");
      }
    }
  }
}

void Exchange::swap(Leg leg, const Lengths& sent, const Lengths& expected) {
  if (broken_) throw std::runtime_error("an earlier exchange failed");
  const Moment start = now();
  broken_ = true;
  carry_(leg, sent, expected);
  broken_ = false;
  waited_ = waited_ + seconds_since(start);
}

Exchange::Carry meet_over(const std::vector<int>& sockets, double patience) {
  return [sockets, patience](int leg, const Exchange::Lengths&, const Exchange::Lengths&) {
    const char byte = leg;
    // If this fails, so does the wait.
    for (const int socket : sockets) send(socket, &byte, 1, MSG_NOSIGNAL);
    const Moment start = now();
    for (const int socket : sockets) await_byte(socket, byte, start, patience);
  };
}

}  // namespace rorqual
