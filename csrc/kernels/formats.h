// How weights, activations and the KV cache lie in memory. The layouts are the same on every CPU.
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

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

// A float panel is Element[inputs][kPanel]. A q8 panel is one WeightBlock for every kBlock inputs.
enum class Format { kF32, kF16, kBF16, kQ8 };

// Each lane holds four consecutive inputs of one output, as weight / scale + 128.
struct WeightBlock {
  static constexpr int kQuads = kBlock / 4;
  uint8_t values[kPanel / kLanes][kQuads][kLanes][4];
  Half scales[kPanel];
};

// The scale is chosen so that values 2i and 2i + 1 add up to at most 128 in magnitude. Against
// unsigned weights their products then sum within 16 bits, so the saturating byte multiply of
// AVX2 and AVX-512 is exact, and gives the bits that VNNI does.
struct ActivationBlock {
  int8_t values[kBlock];
  float scale;
  int32_t offset;  // -128 * the sum of the values, which cancels the weights' + 128.
};

// One KV head of one layer in a page: keys as a float panel over their channels, then values as
// panels over the page's tokens.
struct HeadLayout {
  int dim;
  int padded_dim;
  int values;  // Where they start, in elements.
  int size;
};

// Attention of one query over some keys is float[padded_dim + kPartialTail]: the weighted sum of
// values, the highest score, and the sum of weights relative to that score.
constexpr int kPartialTail = kLanes;

}  // namespace rorqual
