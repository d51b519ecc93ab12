// How activations and the KV cache lie in memory. The layouts are the same on every CPU.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rorqual {

constexpr int kLanes = 16;       // Of a vector, whatever the registers: it fixes the order of sums.
constexpr int kBlock = 32;       // Inputs that share one scale. Widths are padded to it with zeros.
constexpr int kPanel = 32;       // Outputs whose weights are interleaved, one to a lane.
constexpr int kPageTokens = 32;  // So that a page's keys form one panel.
constexpr int kSpanPages = 8;    // Keys share a softmax in spans at fixed positions.
constexpr int kSpanTokens = kSpanPages * kPageTokens;
constexpr int kHalves = kPanel / kLanes;
constexpr int kQuads = kBlock / 4;  // A quad is four consecutive inputs, a byte each, in one lane.

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

// A CPU without VNNI multiplies bytes in pairs, and adds up the pairs in 16 bits as far as it may.
// A *run* is what one such sum takes of a block: the first pair of each quad, or else the second.
// If the Euclidean norms of a run's weights and activations are within these bounds, their dot
// product fits, by the Cauchy-Schwarz inequality. The sum may wrap on the way.
constexpr int kWeightNorm = 190, kActivationNorm = 32767 / kWeightNorm;
constexpr float kRoundingNorm = 2.01f;  // The most that rounding adds to a run's norm.

// The scale keeps each run within its bound, and values 2i and 2i + 1 add up to at most 128 in
// magnitude. Against unsigned weights their products then sum within 16 bits, so the saturating
// byte multiply of AVX2 and AVX-512 is exact, and gives the bits that VNNI does.
struct ActivationBlock {
  int8_t values[kBlock];
  float scale;
  int32_t offset;           // -128 * the sum of the values, which centres unsigned weights.
  int32_t part_offsets[2];  // The same for each half of the values.
  uint16_t run_offsets[2];  // And for each run, modulo 2^16.
};

// Keys and values lie in slabs of kBlock channels by kPageTokens tokens. A slab of keys is a panel
// over its channels, and a slab of values is a panel over its tokens.
enum class KvFormat { kF16, kK16V8, kQ8 };

struct HalfSlab {
  Half values[kBlock][kPanel];
};

// One byte of each key, plus 128. No scale spans tokens, so none changes as a page fills.
struct KeySlab {
  uint8_t quads[kQuads][kPageTokens][4];
};

struct ValueSlab {
  int8_t quads[kPageTokens / 4][kBlock][4];
};

// One KV head of one layer in a page is its slabs of keys, then as many slabs of values. With
// integers, the keys follow a BFloat scale for each slab and token, and the values one for each
// token. Keys of 16 bits have their low bytes, the *residuals*, in slabs of their own. Most scores
// do without those, so they lie behind all of the layer's heads.
struct HeadLayout {
  KvFormat format;
  int padded_dim;
  size_t gap = 0;  // From the head's end to its residuals.
};

// kBlock channels of the index keys of kLanes entries, as E2M1 codes. A lane holds a quad of
// channels in its low nibbles, and the quad 16 channels on in its high ones.
struct IndexBlock {
  uint8_t codes[4][kLanes][4];
  uint8_t exponents[kLanes];  // E8M0
};
constexpr int kMostIndexBlocks = 16;

// Attention of one query over some keys is float[padded_dim + kPartialTail]: the weighted sum of
// values, the highest score, and the sum of weights relative to that score.
constexpr int kPartialTail = kLanes;

}  // namespace rorqual
