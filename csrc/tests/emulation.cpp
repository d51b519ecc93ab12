// AVX-VNNI's two instructions for a CPU without them, since QEMU has neither. Each one traps, and
// is carried out on the registers that the kernel has saved.
#include "tests/check.h"

#if defined(__x86_64__) && defined(__linux__)
#include <ucontext.h>

#include <csignal>
#include <cstring>

namespace rorqual::check {
namespace {

void emulate(int, siginfo_t*, void* context) {
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
  // The three bytes of VEX, the opcode, and ModRM. VEX holds its bits of registers inverted.
  const auto* code = reinterpret_cast<const uint8_t*>(machine.gregs[REG_RIP]);
  const bool bytes = code[3] == 0x50, words = code[3] == 0x52;
  if (code[0] != 0xc4 || (code[1] & 0x1f) != 2 || (code[2] & 0x87) != 5 || !(bytes || words) ||
      code[4] < 0xc0) {
    std::abort();
  }
  const int sum = (~code[1] >> 4 & 8) | (code[4] >> 3 & 7), a = ~code[2] >> 3 & 15;
  const int b = (~code[1] >> 2 & 8) | (code[4] & 7);

  // XSAVE's area has the registers' low halves, a bit for each of its parts that is not all zeros,
  // and their high halves.
  uint8_t* area = reinterpret_cast<uint8_t*>(machine.fpregs);
  for (const auto& [start, part] : {std::pair{160, 2}, {576, 4}}) {
    if (!(area[512] & part)) continue;
    const auto lane = [&](int reg, int i) { return area + start + 16 * reg + 4 * i; };
    for (int i = 0; i < 4; ++i) {
      uint32_t total, x, y;
      std::memcpy(&total, lane(sum, i), 4);
      std::memcpy(&x, lane(a, i), 4);
      std::memcpy(&y, lane(b, i), 4);
      for (int at = 0; at < 32; at += bytes ? 8 : 16) {
        total += bytes ? uint8_t(x >> at) * int8_t(y >> at) : int16_t(x >> at) * int16_t(y >> at);
      }
      std::memcpy(lane(sum, i), &total, 4);
    }
  }
  machine.gregs[REG_RIP] += 5;
}

}  // namespace

void emulate_avx_vnni() {
  struct sigaction action = {};
  action.sa_sigaction = emulate;
  action.sa_flags = SA_SIGINFO;
  emulates_avx_vnni = sigaction(SIGILL, &action, nullptr) == 0;
}

}  // namespace rorqual::check
#else
void rorqual::check::emulate_avx_vnni() {}
#endif
