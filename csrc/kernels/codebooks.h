// The codecs of the IQ1, IQ2 and IQ3 formats, whose weights come from codebooks.
#pragma once

#include "kernels/codecs.h"

namespace rorqual {
namespace {

// What a nibble stands for: its top bit is the sign, and the others number a magnitude.
constexpr int8_t kIq3sLevels[16] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};
constexpr int8_t kIq3xxsLevels[16] = {4,  12,  20,  28,  36,  44,  52,  62,
                                      -4, -12, -20, -28, -36, -44, -52, -62};
constexpr int8_t kIq2Levels[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
constexpr int8_t kIq1Levels[16] = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};  // In eighths.

// Bits [kFrom, kFrom + kWidth) of every lane, moved to start at kTo.
template <int kFrom, int kWidth, int kTo = 0>
[[gnu::always_inline]] inline I32 field(I32 x) {
  if constexpr (kFrom < kTo) x = shift_left<kTo - kFrom>(x);
  if constexpr (kFrom > kTo) x = shift_right<kFrom - kTo>(x);
  return x & splat(((1 << kWidth) - 1) << kTo);
}

// Replaces the last nibble with the signs that give each eight weights even parity.
[[gnu::always_inline]] inline I32 with_parity(I32 signs) {
  I32 sum = signs ^ shift_left<16>(signs);
  sum = sum ^ shift_left<8>(sum);
  return signs ^ ((sum ^ shift_left<4>(sum)) & splat(int32_t(0xf0000000)));
}

// A block, looked up and signed once it is constructed. `Self` gives the parts that differ.
template <class Self, class Block, const int8_t (&kEntries)[16], int kBits, int kParts,
          int kDivisor>
struct CodebookView : View<CodebookGroup<Block>, kBits, kParts> {
  static constexpr int kDirectRows = lesser(1, kFewRows);

  [[gnu::noinline]] CodebookView(const void* panel, unsigned b) : CodebookView::View(panel, b) {
    const Block& block = this->block();
    constexpr int kIndices = kBlock / Block::kWeights;
    [[maybe_unused]] alignas(kLine) int32_t indices[kIndices][kPanel];
    if constexpr (Block::kEntries > 256) {
      unrolled<kHalves * kIndices>([&]<int i>() __attribute__((always_inline)) {
        constexpr int kIndex = i % kIndices, kHalf = i / kIndices;
        store_quads(indices[kIndex] + kHalf * kLanes,
                    lanes(block.low[kIndex], kHalf) ^ Self::template high<kIndex>(block, kHalf));
      });
      asm("" : "+m"(indices));  // Loads are cheaper than the extractions that would replace them.
    }
    unrolled<kHalves>([&]<int kHalf>() __attribute__((always_inline)) {
      const auto entries = [&]<int kIndex>() __attribute__((always_inline)) {
        if constexpr (Block::kEntries == 256) {
          return gather(Block::codebook, block.low[kIndex] + kHalf * kLanes);
        } else {
          return gather(Block::codebook, indices[kIndex] + kHalf * kLanes);
        }
      };
      const I32 signs = Self::signs(block, kHalf);
      unrolled<4>([&]<int k>() __attribute__((always_inline)) {
        I32& eight = nibbles[kHalf][k];
        if constexpr (Block::kWeights == 8) {
          eight = entries.template operator()<k>();
        } else {
          const I32 second = entries.template operator()<2 * k + 1>();
          eight = entries.template operator()<2 * k>() ^ shift_left<4>(second);
        }
        eight = eight ^ (shift_left<3 - k>(signs) & splat(int32_t(0x88888888)));
      });
    });
  }
  template <int kQuad, int kShift>
  [[gnu::always_inline]] I32 bytes(int half) const {
    return levels_of<kEntries, kBits, kShift>(
        move_bits<kQuad % 2 * 4, 0, 4>(nibbles[half][kQuad / 2]));
  }
  [[gnu::always_inline]] F32 scale(int half, int part) const {
    const F32 odd = fma(to_float(Self::step(this->block(), half, part)), splat(2.0f), splat(1.0f));
    return this->shrunk(lanes(this->unit.scales, half), 1.0f / kDivisor) * odd;
  }

  static I32 signs(const Block& block, int half) { return lanes(block.signs, half); }
  static I32 step(const Block& block, int half, int part) {
    const I32 steps = lanes(block.steps, half);
    return kParts == 1 ? steps : part ? shift_right<4>(steps) : steps & splat(15);
  }

  I32 nibbles[kHalves][4];
};

template <class Block>
using CodecOf = Codec<CodebookGroup<Block>>;

template <>
struct Codec<CodebookGroup<Iq3sBlock>>
    : CodebookView<CodecOf<Iq3sBlock>, Iq3sBlock, kIq3sLevels, 5, 1, 1> {
  using CodebookView::CodebookView;
  template <int kIndex>
  static I32 high(const Iq3sBlock& block, int half) {
    return field<kIndex, 1, 8>(lanes(block.high, half));
  }
};

template <class Block, const int8_t (&kEntries)[16], int kDivisor>
struct XxsView : CodebookView<CodecOf<Block>, Block, kEntries, 7, 1, kDivisor> {
  using XxsView::CodebookView::CodebookView;
  static I32 signs(const Block& block, int half) {
    return with_parity(lanes(block.signs_and_step, half));
  }
  static I32 step(const Block& block, int half, int) {
    return shift_right<28>(lanes(block.signs_and_step, half));
  }
};

template <>
struct Codec<CodebookGroup<Iq3xxsBlock>> : XxsView<Iq3xxsBlock, kIq3xxsLevels, 4> {
  using XxsView::XxsView;
};

template <>
struct Codec<CodebookGroup<Iq2xxsBlock>> : XxsView<Iq2xxsBlock, kIq2Levels, 8> {
  using XxsView::XxsView;
};

template <>
struct Codec<CodebookGroup<Iq2sBlock>>
    : CodebookView<CodecOf<Iq2sBlock>, Iq2sBlock, kIq2Levels, 7, 2, 8> {
  using CodebookView::CodebookView;
  template <int kIndex>
  static I32 high(const Iq2sBlock& block, int half) {
    return field<2 * kIndex, 2, 8>(lanes(block.high, half));
  }
};

template <>
struct Codec<CodebookGroup<Iq2xsBlock>>
    : CodebookView<CodecOf<Iq2xsBlock>, Iq2xsBlock, kIq2Levels, 7, 2, 8> {
  using CodebookView::CodebookView;
  template <int kIndex>
  static I32 high(const Iq2xsBlock& block, int half) {
    return field<28 + kIndex, 1, 8>(lanes(block.signs_and_high, half));
  }
  static I32 signs(const Iq2xsBlock& block, int half) {
    return with_parity(lanes(block.signs_and_high, half));
  }
};

template <class Block, int kParts>
struct Iq1View : CodebookView<CodecOf<Block>, Block, kIq1Levels, 5, kParts, 8> {
  using Iq1View::CodebookView::CodebookView;
  template <int kIndex>
  static I32 high(const Block& block, int half) {
    return field<kIndex % 2 * 4, 3, 8>(lanes(block.high[kIndex / 2], half));
  }
  // The top bits of the four nibbles of `high`, side by side.
  static I32 tops(const Block& block, int half) {
    const I32 first = lanes(block.high[0], half), second = lanes(block.high[1], half);
    const I32 apart = shift_right<2>(first & splat(0x88)) ^ (second & splat(0x88));  // 1, 5, 3, 7
    return (shift_right<1>(apart) ^ shift_right<4>(apart)) & splat(15);
  }
};

template <>
struct Codec<CodebookGroup<Iq1mBlock>> : Iq1View<Iq1mBlock, 2> {
  using Iq1View::Iq1View;
  static I32 signs(const Iq1mBlock& block, int half) {
    return tops(block, half) * splat(0x11111111);
  }
};

template <>
struct Codec<CodebookGroup<Iq1sBlock>> : Iq1View<Iq1sBlock, 1> {
  using Iq1View::Iq1View;
  static I32 signs(const Iq1sBlock& block, int half) {
    return shift_right<7>(lanes(block.high[1], half)) * splat(-1);
  }
  static I32 step(const Iq1sBlock& block, int half, int) { return tops(block, half) & splat(7); }
};

}  // namespace
}  // namespace rorqual
