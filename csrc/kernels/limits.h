// Loops that do nothing but read or multiply, to measure what a machine can do at best.
#pragma once

#include "kernels/tiles.h"

namespace rorqual {
namespace {

inline void forget_memory(const void* p) { asm volatile("" : : "r"(p) : "memory"); }

void scan(const void* data, size_t bytes, int streams, size_t ahead) {
  constexpr size_t kRun = 4 * kLine;
  const size_t length = bytes / streams / kRun * kRun;
  I32 seen = splat(0);
  for (size_t i = 0; i < length; i += kRun) {
    for (int stream = 0; stream < streams; ++stream) {
      const char* run = static_cast<const char*>(data) + stream * length + i;
      Prefetcher prefetcher(run, ahead, kLine);
      for (size_t line = 0; line < kRun; line += kLine) {
        if (ahead) prefetcher.advance();
        seen = seen ^ load_quads(run + line);
      }
    }
  }
  int32_t result[kLanes];
  store_quads(result, seen);
  forget_memory(result);
}

template <class Vector>
[[gnu::always_inline]] inline Vector quickest_dot(Vector sum, Vector weights, Vector values) {
  if constexpr (kSumsInWords) return add_pair_products(sum, weights, values);
  return dot4(sum, weights, values);
}

// These two are tiles as the kernels have them, with no scales, conversions or misses.
int64_t spin_integers(int rounds) {
  constexpr int kWide = lesser(kHalves, kDotVectors / kDotRows);
  I32 sums[kDotRows * kWide] = {}, weights[kWide] = {}, values[kDotRows] = {};
  for (int round = 0; round < rounds; ++round) {
    forget_memory(weights);
    forget_memory(values);
#pragma GCC unroll 32
    for (int i = 0; i < kDotRows * kWide; ++i) {
      sums[i] = quickest_dot(sums[i], weights[i % kWide], values[i / kWide]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kDotRows * kWide; ++i) {
    weights[0] = sums[i];
    forget_memory(weights);
  }
  return int64_t(8) * rounds * kDotRows * kWide * kLanes;
}

int64_t spin_floats(int rounds) {
  constexpr int kWide = kFloatWide<kFloatRows>;
  alignas(kLine) float weights[kPanel] = {}, values[kFloatRows] = {}, out[kFloatRows * kPanel] = {};
  forget_memory(out);  // Or the compiler sees that some sums are equal, and keeps one of them.
  Sums<kFloatRows, kWide> sums(out, kPanel);
  for (int round = 0; round < rounds; ++round) {
    forget_memory(weights);
    forget_memory(values);
    sums.each([&](int r, int h) __attribute__((always_inline)) {
      sums.at[r][h] = fma(load(weights + h * kLanes), splat(values[r]), sums.at[r][h]);
    });
  }
  sums.write(out, kPanel);
  forget_memory(out);
  return int64_t(2) * rounds * kFloatRows * kWide * kLanes;
}

int64_t spin(bool integers, int rounds) {
  return integers ? spin_integers(rounds) : spin_floats(rounds);
}

}  // namespace
}  // namespace rorqual
