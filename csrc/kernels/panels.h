// How weights lie in memory. A panel holds kPanel outputs' weights, as an array of units, each of
// which covers kBlocks blocks of inputs. The layouts are the same on every CPU.
#pragma once

#include "kernels/formats.h"

namespace rorqual {

constexpr int kGroup = 256;  // Inputs whose blocks' scales share a scale, in the K and IQ formats.

struct OneBlock {
  static constexpr int kBlocks = 1;
};
struct WholeGroup {
  static constexpr int kBlocks = kGroup / kBlock;
};

template <class T>
struct FloatBlock : OneBlock {
  using Element = T;
  Element values[kBlock][kPanel];
};

// weight = scale * value. A checkpoint's larger tiles repeat their scale.
// Values are E4M3, never NaN. Pair k has input 2k in its low byte and input 2k + 1 in its high one.
struct Fp8Block : OneBlock {
  int16_t pairs[kBlock / 2][kPanel];
  float scale;
};

// A block's unsigned codes. A vector holds four bytes of each of kLanes outputs.
template <int kBits>
struct Codes {
  uint8_t vectors[kHalves][kBits][kLanes * 4];
};

struct Field {
  int vector, shift, width;
};

// Where the bits of a quad's codes lie, from bit `from` on. Each vector holds as many quads whole
// as fit in its bytes. The other quads take the bits that are left at the top, vector by vector.
consteval Field field_of(int bits, int quad, int from) {
  const int each = 8 / bits, used = each * bits, spare = 8 - used;
  if (quad < used) return {quad / each, quad % each * bits, bits};
  const int at = (quad - used) * bits + from, room = spare - at % spare;
  return {at / spare, used + at % spare, room < bits - from ? room : bits - from};
}

// weight = scale * (code - 2^(kBits - 1))
template <int kBits>
struct ScaledBlock : OneBlock {
  Codes<kBits> codes;
  Half scales[kPanel];
};

// weight = the row's scale * kStepUnit * step * (code - 2^(kBits - 1)). Being whole numbers, steps
// cost nothing where a multiplication widens the sums anyway.
template <int kBits>
struct SteppedBlock : OneBlock {
  Codes<kBits> codes;
  int8_t steps[kPanel];
};
constexpr float kStepUnit = 256;  // A step is the high byte of a word.

// Each run of its signed codes has a norm within kWeightNorm.
struct BoundedBlock : SteppedBlock<8> {};

// weight = scale * code - min
template <int kBits>
struct OffsetBlock : OneBlock {
  Codes<kBits> codes;
  Half scales[kPanel], mins[kPanel];
};

constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                1,    13,   25,  38,  53,  69,  89,  113};

// weight = scale * kLevels[code]
struct TableBlock : ScaledBlock<4> {};

// The same, shrunk so that any run of them has a norm within kWeightNorm.
constexpr int8_t kBoundedLevels[16] = {-47, -38, -31, -24, -18, -13, -8, -4,
                                       0,   5,   9,   14,  20,  26,  33, 42};
static_assert(4 * -kBoundedLevels[0] <= kWeightNorm);

// Its codes stand for kBoundedLevels[code].
struct BoundedTableBlock : SteppedBlock<4> {};

// weight = scale * step * kLevels[code]
struct TableGroup : WholeGroup {
  Half scales[kPanel];
  struct {
    Codes<4> codes;
    int8_t steps[kPanel];
  } blocks[kBlocks];
};

// Twice the values of E2M1, which makes them whole.
constexpr int8_t kFp4Levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// weight = 2^(exponent - 128) * kFp4Levels[code], but an exponent of 0 gives zero, not a subnormal.
struct Mxfp4Block : OneBlock {
  Codes<4> codes;
  uint8_t exponents[kPanel];
};

// weight = the positive scale of that half of the block * kFp4Levels[code] / 2
struct Nvfp4Block : OneBlock {
  Codes<4> codes;
  uint8_t e4m3[2][kPanel];
};

// weight = scale * step * code - min * shift
template <int kBits>
struct ShiftedGroup : WholeGroup {
  Half scales[kPanel], mins[kPanel];
  struct {
    Codes<kBits> codes;
    int8_t steps[kPanel], shifts[kPanel];
  } blocks[kBlocks];
};

// weight = scale * the step of that half of the block * (code - 2^(kBits - 1))
template <int kBits>
struct SplitGroup : WholeGroup {
  Half scales[kPanel];
  struct {
    Codes<kBits> codes;
    int8_t steps[2][kPanel];
  } blocks[kBlocks];
};

// As ShiftedGroup, but each half of a block has its step in a low nibble, and its shift above it.
struct ShiftedSplitGroup : WholeGroup {
  Half scales[kPanel], mins[kPanel];
  struct {
    Codes<2> codes;
    uint8_t steps[2][kPanel];
  } blocks[kBlocks];
};

// weight = scale * (code - zero)
template <int kBits, int kCount, class Scale>
struct ZeroPointGroup {
  static constexpr int kBlocks = kCount;
  Scale scales[kPanel];
  uint8_t zeros[kPanel];
  struct {
    Codes<kBits> codes;
  } blocks[kBlocks];
};

// weight = scale * (code - 2)
template <int kCount>
struct TwoBitGroup {
  static constexpr int kBlocks = kCount;
  Half scales[kPanel];
  struct {
    Codes<2> codes;
  } blocks[kBlocks];
};

// weight = scale * (2 * code - 1)
struct SignGroup {
  static constexpr int kBlocks = 4;
  Half scales[kPanel];
  struct {
    Codes<1> codes;
  } blocks[kBlocks];
};

// weight = scale * (1 - digit). A byte is a fraction of 256, with five digits in base 3.
struct TernaryGroup : WholeGroup {
  Half scales[kPanel];
  uint8_t vectors[kHalves][13][kLanes * 4];
};

// In the IQ1, IQ2 and IQ3 formats, an index picks 8 or 4 weights' magnitudes from a codebook.
//
//   weight = scale * (2 * step + 1) * sign * magnitude, times a constant
//
// An entry has a nibble for each weight, which numbers its magnitude: weight j in the low nibble of
// byte j, and weight 4 + j in the high one. `signs` has the same order, with the sign for the
// block's kth eight weights in bit k of each nibble. Where signs have even parity, the last nibble
// follows from the others, and its place holds something else.
//
// The codebooks are set at run time, before any matrix that needs one is made.
template <class Block>
struct CodebookGroup : WholeGroup {
  Half scales[kPanel];
  Block blocks[kBlocks];
};

// `low` holds the low 8 bits of the indices, and `high` the rest, the first index's at the bottom.
// Where there are two steps, each is a nibble, and serves one half of the block.
struct Iq3sBlock {
  static constexpr int kEntries = 512, kWeights = 4;
  static uint32_t codebook[kEntries];
  uint8_t low[8][kPanel];
  int32_t signs[kPanel];
  uint8_t high[kPanel], steps[kPanel];
};
struct Iq3xxsBlock {
  static constexpr int kEntries = 256, kWeights = 4;
  static uint32_t codebook[kEntries];
  uint8_t low[8][kPanel];
  int32_t signs_and_step[kPanel];
};
struct Iq2sBlock {
  static constexpr int kEntries = 1024, kWeights = 8;
  static uint32_t codebook[kEntries];
  uint8_t low[4][kPanel];
  int32_t signs[kPanel];
  uint8_t high[kPanel], steps[kPanel];
};
struct Iq2xsBlock {
  static constexpr int kEntries = 512, kWeights = 8;
  static uint32_t codebook[kEntries];
  uint8_t low[4][kPanel];
  int32_t signs_and_high[kPanel];
  uint8_t steps[kPanel];
};
struct Iq2xxsBlock {
  static constexpr int kEntries = 256, kWeights = 8;
  static uint32_t codebook[kEntries];
  uint8_t low[4][kPanel];
  int32_t signs_and_step[kPanel];
};
// In these two, entries hold -1, 0 or 1, and a sign says whether 1/8 is added to them or taken off.
struct Iq1mBlock {
  static constexpr int kEntries = 2048, kWeights = 8;
  static uint32_t codebook[kEntries];
  uint8_t low[4][kPanel];
  uint8_t high[2][kPanel];  // A nibble for each index, with a sign in its top bit.
  uint8_t steps[kPanel];
};
struct Iq1sBlock {
  static constexpr int kEntries = 2048, kWeights = 8;
  static uint32_t codebook[kEntries];
  uint8_t low[4][kPanel];
  uint8_t high[2][kPanel];  // Likewise, but the top bits are those of the step, then the one sign.
};

// Each format's name in C++ and in Python, and its unit. Those before kQ8 meet float activations.
#define RORQUAL_FORMATS(X)                                     \
  X(kF32, F32, FloatBlock<float>)                              \
  X(kF16, F16, FloatBlock<Half>)                               \
  X(kBF16, BF16, FloatBlock<BFloat>)                           \
  X(kFp8, FP8, Fp8Block)                                       \
  X(kFp8Rows, FP8_ROWS, Fp8Block)                              \
  X(kQ8, Q8, ScaledBlock<8>)                                   \
  X(kQ6, Q6, ScaledBlock<6>)                                   \
  X(kQ5, Q5, ScaledBlock<5>)                                   \
  X(kQ4, Q4, ScaledBlock<4>)                                   \
  X(kQ5Offset, Q5_1, OffsetBlock<5>)                           \
  X(kQ4Offset, Q4_1, OffsetBlock<4>)                           \
  X(kQ4Table, Q4_TABLE, TableBlock)                            \
  X(kMxfp4, MXFP4, Mxfp4Block)                                 \
  X(kNvfp4, NVFP4, Nvfp4Block)                                 \
  X(kQ6K, Q6_K, SplitGroup<6>)                                 \
  X(kQ5K, Q5_K, ShiftedGroup<5>)                               \
  X(kQ4K, Q4_K, ShiftedGroup<4>)                               \
  X(kQ3K, Q3_K, SplitGroup<3>)                                 \
  X(kQ2K, Q2_K, ShiftedSplitGroup)                             \
  X(kIq4xs, IQ4_XS, TableGroup)                                \
  X(kIq3s, IQ3_S, CodebookGroup<Iq3sBlock>)                    \
  X(kIq3xxs, IQ3_XXS, CodebookGroup<Iq3xxsBlock>)              \
  X(kIq2s, IQ2_S, CodebookGroup<Iq2sBlock>)                    \
  X(kIq2xs, IQ2_XS, CodebookGroup<Iq2xsBlock>)                 \
  X(kIq2xxs, IQ2_XXS, CodebookGroup<Iq2xxsBlock>)              \
  X(kIq1m, IQ1_M, CodebookGroup<Iq1mBlock>)                    \
  X(kIq1s, IQ1_S, CodebookGroup<Iq1sBlock>)                    \
  X(kTq2, TQ2_0, TwoBitGroup<8>)                               \
  X(kTq1, TQ1_0, TernaryGroup)                                 \
  X(kQ2, Q2_0, TwoBitGroup<2>)                                 \
  X(kQ1, Q1_0, SignGroup)                                      \
  X(kInt8By32, INT8_32, ZeroPointGroup<8, 1, float>)           \
  X(kInt8By128, INT8_128, ZeroPointGroup<8, 4, float>)         \
  X(kInt4By32, INT4_32, ZeroPointGroup<4, 1, float>)           \
  X(kInt4By32Bf16, INT4_32_BF16, ZeroPointGroup<4, 1, BFloat>) \
  X(kInt4By128, INT4_128, ZeroPointGroup<4, 4, float>)         \
  X(kQ8Bounded, Q8_BOUNDED, BoundedBlock)                      \
  X(kQ4Bounded, Q4_BOUNDED, BoundedTableBlock)

enum class Format {
#define X(name, ...) name,
  RORQUAL_FORMATS(X)
#undef X
};

// Calls f.operator()<Unit>() with the format's unit.
template <class F>
void with_unit(Format format, F&& f) {
  switch (format) {
#define X(name, label, ...) \
  case Format::name: return f.template operator()<__VA_ARGS__>();
    RORQUAL_FORMATS(X)
#undef X
  }
}

static constexpr bool is_bounded(Format format) {
  return format == Format::kQ8Bounded || format == Format::kQ4Bounded;
}

// Such a panel ends in a float for each output, by which all of its weights are multiplied.
static constexpr bool has_row_scales(Format format) {
  return format == Format::kFp8Rows || format == Format::kNvfp4 || is_bounded(format);
}

}  // namespace rorqual
