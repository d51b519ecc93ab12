// How weights, activations and the KV cache lie in memory. The layouts are the same on every CPU.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rorqual {

constexpr int kLanes = 16;       // Of a vector, whatever the registers: it fixes the order of sums.
constexpr int kBlock = 32;       // Inputs that share one scale. Widths are padded to it with zeros.
constexpr int kGroup = 256;      // Inputs whose blocks' scales share a scale, in the K formats.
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

// A float panel is Element[inputs][kPanel]. The others are arrays of the structures below.
enum class Format {
  kF32,
  kF16,
  kBF16,
  kFp8,      // Fp8Block. Like the formats above, it meets float activations.
  kQ8,       // ScaledBlock<8>. It holds GGUF's Q8_0 exactly, and so on.
  kQ6,       // ScaledBlock<6>
  kQ5,       // ScaledBlock<5>, Q5_0
  kQ4,       // ScaledBlock<4>, Q4_0
  kQ4Table,  // ScaledBlock<4>, IQ4_NL: weight = scale * kLevels[code].
  kMxfp4,    // Mxfp4Block
  kQ4K,      // ShiftedGroup<4>
  kQ5K,      // ShiftedGroup<5>
  kQ6K,      // SplitGroup
};

// weight = scale * value. A checkpoint's larger tiles repeat their scale.
// Values are E4M3, never NaN. Pair k has input 2k in its low byte and input 2k + 1 in its high one.
struct Fp8Block {
  int16_t pairs[kBlock / 2][kPanel];
  float scale;
};

// A block's unsigned codes. With 8 bits, vector q is quad q. With fewer, vector j holds the top
// four bits of quad 2j in its high nibbles and of quad 2j + 1 in its low ones; the bits that are
// left fill the further vectors' bytes from the bottom up, quad by quad.
template <int kBits>
struct Codes {
  uint8_t vectors[kHalves][kBits][kLanes * 4];
};

// weight = scale * (code - 2^(kBits - 1))
template <int kBits>
struct ScaledBlock {
  Codes<kBits> codes;
  Half scales[kPanel];
};

constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                1,    13,   25,  38,  53,  69,  89,  113};

// weight = 2^(exponent - 128) * kFp4Levels[code], but an exponent of 0 gives zero, not a subnormal.
struct Mxfp4Block {
  Codes<4> codes;
  int8_t exponents[kPanel];  // To be read as unsigned.
};

// Twice the values of E2M1, which makes them whole.
constexpr int8_t kFp4Levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// weight = scale * the block's scale * code - min * the block's min
template <int kBits>
struct ShiftedGroup {
  Half scales[kPanel], mins[kPanel];
  struct {
    Codes<kBits> codes;
    int8_t scales[kPanel], mins[kPanel];
  } blocks[kGroup / kBlock];
};

// weight = scale * the scale of that half of the block * (code - 32)
struct SplitGroup {
  Half scales[kPanel];
  struct {
    Codes<6> codes;
    int8_t scales[2][kPanel];
  } blocks[kGroup / kBlock];
};

// The scale is chosen so that values 2i and 2i + 1 add up to at most 128 in magnitude. Against
// unsigned weights their products then sum within 16 bits, so the saturating byte multiply of
// AVX2 and AVX-512 is exact, and gives the bits that VNNI does.
struct ActivationBlock {
  int8_t values[kBlock];
  float scale;
  int32_t offset;           // -128 * the sum of the values, which centres unsigned weights.
  int32_t part_offsets[2];  // The same for each half of the values.
};

// Keys and values lie in slabs of kBlock channels by kPageTokens tokens. A slab of keys is a panel
// over its channels, and a slab of values is a panel over its tokens.
enum class KvFormat { kF16, kQ8 };

struct HalfSlab {
  Half values[kBlock][kPanel];
};

struct ByteSlab {
  int8_t values[kBlock][kPanel];
  Half scales[kPageTokens];  // No scale spans tokens, so none changes as a page fills.
};

// One KV head of one layer in a page is its slabs of keys, then as many slabs of values.
struct HeadLayout {
  KvFormat format;
  int padded_dim;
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
