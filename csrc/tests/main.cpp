// Checks the native core without Python, so that it runs under sanitizers and emulators.
//
//   cmake -B build/check -DRORQUAL_CHECK=ON && cmake --build build/check
//   build/check/check [--emulate-avx-vnni] [part...]
//
// The same parts must give the same digest with any CPU and compiler.
#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <map>

#include "tests/check.h"

namespace rorqual::check {
namespace {

std::map<std::string, int> failures;
uint64_t digest = 0;

uint64_t hash(const Trace& trace, uint64_t state = 0) {
  for (uint32_t word : trace.words) state = std::rotl((state + word + 1) * 0x100000001b3, 29);
  return state;
}

}  // namespace

void expect(bool condition, const std::string& what) {
  if (!condition) ++failures[what];
}

void expect_same(const Trace& actual, const Trace& expected, const std::string& what) {
  const auto &a = actual.words, &e = expected.words;
  expect(!e.empty() && a == e, what);
  const auto [found, wanted] = std::mismatch(a.begin(), a.end(), e.begin(), e.end());
  if (found == a.end() || wanted == e.end()) return;
  // The hashes show whether several instruction sets are wrong in the same way.
  std::printf("%s: word %td is %08x, not %08x; the hash is %016" PRIx64 ", not %016" PRIx64 "\n",
              what.c_str(), found - a.begin(), *found, *wanted, hash(actual), hash(expected));
}

void publish(const Trace& trace) { digest = hash(trace, digest); }

}  // namespace rorqual::check

int main(int argc, char** argv) {
  using namespace rorqual::check;
  const std::map<std::string, void (*)()> parts = {{"kernels", compare_kernels},
                                                   {"references", compare_with_doubles},
                                                   {"programs", compare_programs},
                                                   {"schedules", compare_schedules},
                                                   {"bad-weights", survive_bad_weights}};
  if (argc > 1 && argv[1] == std::string("--emulate-avx-vnni")) emulate_avx_vnni(), --argc, ++argv;
  std::printf("instruction sets:");
  for (const std::string& isa : rorqual::available_isas()) std::printf(" %s", isa.c_str());
  std::printf("\n");

  for (int i = 1; i < argc; ++i) expect(parts.contains(argv[i]), std::string("no part ") + argv[i]);
  for (const auto& [name, run] : parts) {
    if (argc == 1 || std::count(argv + 1, argv + argc, name)) run();
  }

  for (const auto& [what, count] : failures) std::printf("FAILED (%d): %s\n", count, what.c_str());
  std::printf("digest: %016" PRIx64 "\n", digest);
  return !failures.empty();
}
