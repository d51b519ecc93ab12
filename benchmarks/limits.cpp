// Prints this machine's limits as JSON: bytes read a second, and float32 and exact 8-bit
// operations a second, where a multiply-add counts as two. Usage: limits THREADS

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#else
#error "The probe needs AVX2, or Arm's dot-product instructions."
#endif

namespace {

#if defined(__AVX512BW__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kBytes)));
using Ints = int32_t __attribute__((vector_size(kBytes)));

// Enough independent sums to hide every unit's latency, and few enough to stay in registers.
constexpr int kSums = 12;
constexpr long kRounds = 10'000'000;
// Far beyond any cache, as a model's weights are.
constexpr size_t kMemory = size_t{2} << 30;

// Makes the compiler forget what it knows of a value, at no cost.
template <class Vector>
void forget(Vector& value) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
}

Floats multiply_add(Floats sum, Floats a, Floats b) { return sum + a * b; }

// Without a dot-product instruction this is exact only for operands that cannot saturate 16 bits.
Ints multiply_add(Ints sum, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#elif defined(__AVX512BW__)
  const auto pairs = _mm512_maddubs_epi16(__m512i(a), __m512i(b));
  return sum + Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
#elif defined(__AVX2__)
  const auto pairs = _mm256_maddubs_epi16(__m256i(a), __m256i(b));
  return sum + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#else
  return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
#endif
}

template <class Vector>
void compute(int) {
  Vector sums[kSums] = {}, a = {}, b = {};
  forget(b);
  for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll kSums
    for (auto& sum : sums) {
      forget(a);
      sum = multiply_add(sum, a, b);
      forget(sum);
    }
  }
}

// Several streams at once keep more cache lines in flight than one does.
void scan(const Ints* data, size_t count, size_t streams) {
  constexpr size_t kRun = 256 / kBytes;
  const size_t length = count / streams / kRun * kRun;
  for (size_t i = 0; i < length; i += kRun) {
    for (size_t stream = 0; stream < streams; ++stream) {
      for (size_t j = 0; j < kRun; ++j) {
        Ints value = data[stream * length + i + j];
        forget(value);
      }
    }
  }
}

// The shortest of several runs, in seconds: a limit is what the machine does at its best.
template <class Work>
double best_time(int threads, Work work) {
  double best = 1e9;
  for (int run = 0; run < 5; ++run) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> workers;
    for (int thread = 0; thread < threads; ++thread) workers.emplace_back(work, thread);
    for (auto& worker : workers) worker.join();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::min(best, time.count());
  }
  return best;
}

double bandwidth(int threads) {
  auto* data = static_cast<Ints*>(std::aligned_alloc(2 << 20, kMemory));
  if (!data) std::abort();
#ifdef MADV_HUGEPAGE
  madvise(data, kMemory, MADV_HUGEPAGE);
#endif
  const size_t share = kMemory / kBytes / threads;
  best_time(threads, [&](int thread) { std::memset(data + thread * share, 1, share * kBytes); });
  double best = 1e9;
  for (const size_t streams : {1, 2, 3, 5, 7}) {
    const auto work = [&](int thread) { scan(data + thread * share, share, streams); };
    best = std::min(best, best_time(threads, work));
  }
  std::free(data);
  return kMemory / best;
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc > 1 ? std::max(1, std::atoi(argv[1])) : 1;
  const double per_lane = 2.0 * threads * kRounds * kSums;
  std::printf("{\"bandwidth\": %.4g, \"float32\": %.4g, \"int8\": %.4g}\n", bandwidth(threads),
              per_lane * (kBytes / 4) / best_time(threads, compute<Floats>),
              per_lane * kBytes / best_time(threads, compute<Ints>));
}
