#include "isa/detect.h"

#include <stdexcept>
#include <utility>

#include "isa/isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace rorqual {

bool emulates_avx_vnni = false;

namespace {

std::vector<std::pair<std::string, const Kernels*>> detect() {
  std::vector<std::pair<std::string, const Kernels*>> found;
#ifdef __x86_64__
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef RORQUAL_AVX512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
      if (__builtin_cpu_supports("avx512vnni")) found.emplace_back("avx512-vnni", &kAvx512Vnni);
      found.emplace_back("avx512", &kAvx512);
    }
#endif
#ifdef RORQUAL_AVX_VNNI
    const bool vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
    if (vnni || emulates_avx_vnni) found.emplace_back("avx-vnni", &kAvxVnni);
#endif
    found.emplace_back("avx2", &kAvx2);
  }
#elif defined(__aarch64__) && defined(__linux__)
  constexpr int kHwcap2I8mm = 1 << 13;  // Older headers lack it.
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    if (getauxval(AT_HWCAP2) & kHwcap2I8mm) found.emplace_back("i8mm", &i8mm_kernels());
    found.emplace_back("neon", &kNeon);
  }
#elif defined(__aarch64__) && defined(__APPLE__)
  found.emplace_back("neon", &kNeon);  // Every Arm Mac has the dot products.
#endif
  found.emplace_back("portable", &kPortable);
  return found;
}

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const auto& [name, kernels] : detect()) names.push_back(name);
  return names;
}

const Kernels& kernels_for(const std::string& isa) {
  for (const auto& [name, kernels] : detect()) {
    if (name == isa) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run " + isa);
}

}  // namespace rorqual
