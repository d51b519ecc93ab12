// Plain C++ for any CPU. It is also the definition of the vector layer, which the other
// instruction sets match bit for bit.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "isa/isa.h"

namespace rorqual {
namespace {

// Tile sizes: how many vectors of sums fit in registers, the best number of rows to take at once,
// and the most.
constexpr int kDotVectors = 2, kDotRows = 1, kMostDotRows = 1;
constexpr int kFloatVectors = 2, kFloatRows = 1;
constexpr int kRegisterBytes = 16;
// Where a dot product takes two multiplications, the first one's 16-bit results can be added up
// before the second, if the weights are short enough. Such an instruction set has five more
// operations: `pair_products`, `add_pair_products`, `pair_sums`, `add_pairs` and `load_steps`.
constexpr bool kSumsInWords = false;
constexpr bool kCentresWeights = false;  // See `dot_weights`.

struct F32 {
  float lane[kLanes];
};
struct I32 {
  // Unsigned, so that it wraps. As one of the compiler's vectors, it compiles in half the time.
  typedef uint32_t Lanes __attribute__((vector_size(4 * kLanes), aligned(4)));
  Lanes lane;
};

// Not inlined, or the unrolled kernels would take minutes to compile.
template <class Vector, class F>
[[gnu::noinline]] Vector each(F f) {
  Vector v;
  for (int i = 0; i < kLanes; ++i) v.lane[i] = f(i);
  return v;
}
#define EACH(Vector, expression) each<Vector>([&]([[maybe_unused]] int i) { return expression; })

float widen(Half h) {
  const uint32_t magnitude = uint32_t(h.bits & 0x7fff) << 13;
  const float value = (h.bits & 0x7c00) == 0x7c00 ? std::bit_cast<float>(magnitude | 0x7f800000)
                                                  : std::bit_cast<float>(magnitude) * 0x1p112f;
  return h.bits & 0x8000 ? -value : value;
}

// Rounds to nearest even. |x| is at most 65504.
Half to_half(float x) {
  const uint32_t sign = std::bit_cast<uint32_t>(x) >> 16 & 0x8000;
  const uint32_t magnitude = std::bit_cast<uint32_t>(std::fabs(x));
  if (std::fabs(x) < 0x1p-14f) return {uint16_t(sign | std::lrint(std::fabs(x) * 0x1p24f))};
  return {uint16_t(sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13)};
}

F32 splat(float x) { return EACH(F32, x); }
F32 load(const float* p) { return EACH(F32, p[i]); }
F32 load(const Half* p) { return EACH(F32, widen(p[i])); }
F32 load(const BFloat* p) { return EACH(F32, std::bit_cast<float>(uint32_t(p[i].bits) << 16)); }
void store(float* p, F32 x) { std::memcpy(p, &x, sizeof x); }
void store(Half* p, F32 x) { std::transform(x.lane, x.lane + kLanes, p, to_half); }
float first(F32 x) { return x.lane[0]; }

F32 operator+(F32 a, F32 b) { return EACH(F32, a.lane[i] + b.lane[i]); }
F32 operator-(F32 a, F32 b) { return EACH(F32, a.lane[i] - b.lane[i]); }
F32 operator*(F32 a, F32 b) { return EACH(F32, a.lane[i] * b.lane[i]); }
F32 operator/(F32 a, F32 b) { return EACH(F32, a.lane[i] / b.lane[i]); }
F32 fma(F32 a, F32 b, F32 c) { return EACH(F32, std::fma(a.lane[i], b.lane[i], c.lane[i])); }
F32 if_less(F32 a, F32 b, F32 yes, F32 no) {
  return EACH(F32, a.lane[i] < b.lane[i] ? yes.lane[i] : no.lane[i]);
}
// Both give b where either is NaN, or both are zero.
F32 max(F32 a, F32 b) { return if_less(b, a, a, b); }
F32 min(F32 a, F32 b) { return if_less(a, b, a, b); }
template <int kDistance>
F32 swap(F32 x) {
  return EACH(F32, x.lane[i ^ kDistance]);
}

I32 splat(int32_t x) { return {I32{}.lane + x}; }
I32 load(const int32_t* p) { return EACH(I32, p[i]); }
I32 load(const int8_t* p) { return EACH(I32, p[i]); }
I32 load(const uint8_t* p) { return EACH(I32, p[i]); }
void store(int8_t* p, I32 x) {
  for (int i = 0; i < kLanes; ++i) p[i] = std::clamp(int32_t(x.lane[i]), -128, 127);
}
void store(uint8_t* p, I32 low, I32 high) {
  for (int i = 0; i < 2 * kLanes; ++i) {
    p[i] = std::clamp(int32_t((i < kLanes ? low : high).lane[i % kLanes]), 0, 255);
  }
}
I32 operator+(I32 a, I32 b) { return {a.lane + b.lane}; }
I32 operator*(I32 a, I32 b) { return {a.lane * b.lane}; }
I32 operator&(I32 a, I32 b) { return {a.lane & b.lane}; }
I32 operator^(I32 a, I32 b) { return {a.lane ^ b.lane}; }
template <int kBits>
I32 shift_left(I32 x) {
  return {x.lane << kBits};
}
template <int kBits>
I32 shift_right(I32 x) {
  return {x.lane >> kBits};
}

I32 bits(F32 x) { return std::bit_cast<I32>(x); }
F32 from_bits(I32 x) { return std::bit_cast<F32>(x); }
F32 to_float(I32 x) { return EACH(F32, float(int32_t(x.lane[i]))); }
I32 round_to_int(F32 x) {
  return EACH(I32, std::fabs(x.lane[i]) < 0x1p31f ? int32_t(std::rint(x.lane[i])) : INT32_MIN);
}

// A quad is four bytes in one lane.
static_assert(std::endian::native == std::endian::little);
I32 load_quads(const void* p) {
  I32 x;
  std::memcpy(&x, p, sizeof x);
  return x;
}
void store_quads(void* p, I32 x) { std::memcpy(p, &x, sizeof x); }
I32 splat_quad(const void* p) {
  int32_t quad;
  std::memcpy(&quad, p, sizeof quad);
  return splat(quad);
}
// Replaces each byte, which is below 16, with that entry of the table.
I32 look_up(const int8_t* table, I32 bytes) {
  int8_t each[sizeof bytes];
  store_quads(each, bytes);
  for (int8_t& byte : each) byte = table[byte];
  return load_quads(each);
}
I32 gather(const uint32_t* table, const auto* indices) { return EACH(I32, table[indices[i]]); }
// Together these three give the sum of (weight - 128) * value over a lane's quads. Here the weights
// stay unsigned and the values' offset centres them; an instruction set may centre them itself.
I32 dot_start(int32_t offset) { return splat(offset); }
I32 uncentred_start(int32_t) { return splat(0); }  // In its place, for the sum of weight * value.
I32 dot_weights(I32 bytes) { return bytes; }
I32 dot4(I32 sum, I32 weights, I32 values) {
  return each<I32>([&](int i) {
    uint32_t total = sum.lane[i];
    for (int shift = 0; shift < 32; shift += 8) {
      total += uint8_t(weights.lane[i] >> shift) * int8_t(values.lane[i] >> shift);
    }
    return total;
  });
}

// Two signed numbers for each lane, in whatever order `dot2` wants them.
I32 load_pairs(const int16_t* p) { return load_quads(p); }
// Adds their products with two words, which are the same in all lanes.
I32 dot2(I32 sum, I32 pairs, I32 words) {
  const auto product = [&](int i, int shift) {
    return uint32_t(int16_t(pairs.lane[i] >> shift) * int16_t(words.lane[i] >> shift));
  };
  return EACH(I32, sum.lane[i] + product(i, 0) + product(i, 16));
}

}  // namespace
}  // namespace rorqual

#include "kernels/table.h"

const rorqual::Kernels rorqual::kPortable = kTable;
