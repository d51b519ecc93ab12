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

// A tile as the kernels have it, with no scales, conversions or misses.
template <int kRows, int kWide, class Vector, class Add>
int64_t spin_tile(int rounds, Vector zero, Add add) {
  Vector sums[kRows][kWide], weights[kWide], values[kRows];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kWide; ++i) sums[i / kWide][i % kWide] = zero;
  for (Vector& each : weights) each = zero;
  for (Vector& each : values) each = zero;
  for (int round = 0; round < rounds; ++round) {
    forget_memory(weights);
    forget_memory(values);
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kWide; ++i) {
      Vector& sum = sums[i / kWide][i % kWide];
      sum = add(sum, weights[i % kWide], values[i / kWide]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kWide; ++i) {
    weights[0] = sums[i / kWide][i % kWide];
    forget_memory(weights);
  }
  return int64_t(2) * rounds * kRows * kWide * kLanes;
}

int64_t spin(bool integers, int rounds) {
  if (integers) {
    const auto add = [](I32 sum, I32 w, I32 x) { return dot4(sum, w, x); };
    return 4 * spin_tile<kDotRows, lesser(kHalves, kDotVectors / kDotRows)>(rounds, splat(0), add);
  }
  const auto add = [](F32 sum, F32 w, F32 x) { return fma(w, x, sum); };
  return spin_tile<kFloatVectors / kHalves, kHalves>(rounds, splat(0.0f), add);
}

}  // namespace
}  // namespace rorqual
