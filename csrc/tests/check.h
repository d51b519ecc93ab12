// What the parts of the check share: inputs that are the same everywhere, and ways to fail.
#pragma once

#include <bit>
#include <limits>
#include <string>
#include <vector>

#include "isa/detect.h"
#include "runtime/memory.h"
#include "runtime/packing.h"

namespace rorqual::check {

using Floats = std::vector<float>;
using Bytes = std::vector<std::byte>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr Format kFormats[] = {Format::kF32, Format::kF16, Format::kBF16, Format::kQ8};
constexpr Activation kSilu, kGelu = {1.5957691f, 0.0713548f}, kClamped = {1.702f, 0, 7, 1};
constexpr KvFormat kKvFormats[] = {KvFormat::kF16, KvFormat::kK16V8, KvFormat::kQ8};
constexpr Format kBoundedFormats[] = {Format::kQ8Bounded, Format::kQ4Bounded};

// The standard distributions and libm differ between machines, so this uses neither. Compilers
// evaluate arguments and operands in different orders: draw at most once in an expression.
class Random {
 public:
  uint32_t bits() { return (state_ = state_ * 6364136223846793005 + 1442695040888963407) >> 32; }
  int below(int end) { return uint64_t(bits()) * end >> 32; }

  Floats uniform(int count, float bound = 1) {
    Floats values(count);
    for (float& value : values) value = float(int32_t(bits())) * 0x1p-31f * bound;
    return values;
  }

  // Mostly ordinary blocks, so that sums stay informative, and some of each awkward kind.
  Floats extreme(int count) {
    Floats values = uniform(count);
    for (int i = 0, kind = 0; i < count; ++i) {
      if (i % kBlock == 0) kind = below(16);
      float& value = values[i];
      if (kind == 0) value *= 0.0f;  // Of both signs.
      if (kind == 1) value *= 0x1p-130f;
      if (kind == 2) value *= 1e-30f;
      if (kind == 3) value *= 100;
      if (kind == 4) value *= 3e38f;
      if (kind == 5) value = value < 0 ? -1 : 1;
      if (kind == 6) value = i % kBlock < 2 ? 63.5f : int(value * 127) / 2.0f;  // Ties, as q8.
      if (kind == 7) value = std::bit_cast<float>(bits() % 0x7f800000) * value;
    }
    return values;
  }

 private:
  uint64_t state_ = 1;
};

// Results as 32-bit words. All NaNs count as one, since their signs and payloads are the CPU's.
struct Trace {
  void add(int value) { words.push_back(value); }
  void add(float value) { words.push_back(std::bit_cast<uint32_t>(value == value ? value : kNan)); }
  void add(std::byte value) { add(int(value)); }
  void add(Half value) { add(value.bits); }
  void add(const ActivationBlock& block) {
    add(block.values);
    add(block.scale);
    add(block.offset);
    add(block.part_offsets);
    add(block.run_offsets);
  }
  template <class Values>
    requires requires(Values& values) { std::begin(values); }
  void add(const Values& values) {
    for (const auto& value : values) add(value);
  }

  std::vector<uint32_t> words;
};

void expect(bool condition, const std::string& what);
void expect_same(const Trace& actual, const Trace& expected, const std::string& what);
// Adds portable results to the digest, by which machines and compilers are compared.
void publish(const Trace& trace);

inline const Kernels& portable() {
  static const Kernels& kernels = kernels_for("portable");
  return kernels;
}

// Float panels, [inputs][kPanel] each, in another format.
Bytes pack(Format format, const Floats& weights);
// Any blocks of that type whose weights are of a moderate size. Codebooks are random too.
Bytes random_panels(const BlockType& type, int inputs, int count, Random& random);
// Rounds as the cache does.
std::vector<Half> narrow(const Kernels& k, const Floats& x);
std::vector<ActivationBlock> quantize(const Kernels& k, const Floats& x);
// x is [rows][inputs], and the result [panels][rows][kPanel].
Floats multiply(const Kernels& k, Format format, const Bytes& panels, int inputs, const Floats& x,
                bool interleaved = false);

// One span of keys and values for one head. Slots that they do not fill hold NaN.
struct Cache {
  Cache(const Kernels& k, HeadLayout head, Floats keys, Floats values);
  Cache(const Kernels& k, Random& random, HeadLayout head);

  int stride() const { return head.padded_dim + kPartialTail; }
  // The results are decoded.
  Floats attend(const Kernels& k, Floats queries, const std::vector<int>& visible,
                bool distant = false) const;

  HeadLayout head;
  Floats keys, values;  // [token][channel], before rounding.
  Bytes pages[kSpanPages];
};

void emulate_avx_vnni();
void compare_kernels();
void compare_with_doubles();
void compare_programs();
void compare_recurrent();
void compare_schedules();
void survive_bad_weights();

}  // namespace rorqual::check
