// One view of every integer format, so that all share an inner loop. A codec shows one block of a
// panel as unsigned codes of kBits bits, and float scales. With a code at the top of its byte,
//
//   weight = scale * (byte - 128), or with kHasMin, scale * byte - 128 * shift.
//
// So a short code's scale shrinks to match, which is exact. A block has kParts scales for each
// output, each for an equal share of its quads. `bytes` gives codes moved up by kShift bits.
#pragma once

#include "kernels/math.h"

namespace rorqual {
namespace {

// Bits [kFrom, kFrom + kWidth) of every byte, moved to start at kTo.
template <int kFrom, int kTo, int kWidth>
[[gnu::always_inline]] inline I32 move_bits(I32 x) {
  if constexpr (kFrom < kTo) x = shift_left<kTo - kFrom>(x);
  if constexpr (kFrom > kTo) x = shift_right<kFrom - kTo>(x);
  return kWidth == 8 ? x : x & splat(int32_t((((1u << kWidth) - 1) << kTo) * 0x01010101u));
}

template <int kQuad, int kShift, int kFrom = 0, int kBits>
[[gnu::always_inline]] inline I32 unpack(const Codes<kBits>& codes, int half) {
  constexpr Field kField = field_of(kBits, kQuad, kFrom);
  const I32 vector = load_quads(codes.vectors[half][kField.vector]);
  const I32 bits = move_bits<kField.shift, kShift + kFrom, kField.width>(vector);
  if constexpr (kFrom + kField.width == kBits) {
    return bits;
  } else {
    return bits ^ unpack<kQuad, kShift, kFrom + kField.width>(codes, half);
  }
}

// The codes of kBits bits for the signed levels that some nibbles stand for.
template <const int8_t (&kEntries)[16], int kBits, int kShift>
[[gnu::always_inline]] inline I32 levels_of(I32 nibbles) {
  struct Table {
    int8_t bytes[16];
  };
  static constexpr Table kTable = [] {
    Table table;
    for (int i = 0; i < 16; ++i) table.bytes[i] = (kEntries[i] + (1 << (kBits - 1))) << kShift;
    return table;
  }();
  return look_up(kTable.bytes, nibbles);
}

// One half's share of an array with a value for each output.
template <class T>
[[gnu::always_inline]] inline auto lanes(const T (&values)[kPanel], int half) {
  return load(values + half * kLanes);
}

inline F32 as_shift(F32 min) { return min * splat(1.0f / 128); }

// Up to so many rows, a codec is read directly. For more, its blocks are unpacked first. Each
// number of rows is a tile to compile, so only the formats that most files hold get many.
constexpr int kFewRows = kMostDotRows > 1 ? 2 : 0, kManyRows = kFewRows * kMostDotRows;
constexpr int kAnyRows = 1 << 30;

// What all codecs share: block b of a panel, which lies in `unit` at `index`.
template <class Unit, int kCodeBits, int kScaleParts = 1, bool kWithMin = false>
struct View {
  static constexpr int kBits = kCodeBits, kParts = kScaleParts;
  static constexpr bool kHasMin = kWithMin;
  static constexpr size_t kBytes = sizeof(Unit) / Unit::kBlocks;  // For a block, on average.
  static constexpr int kDirectRows = kFewRows;

  View(const void* panel, unsigned b)
      : unit(static_cast<const Unit*>(panel)[b / Unit::kBlocks]), index(b % Unit::kBlocks) {}
  static F32 shrunk(F32 scales, float factor = 1) {
    return kBits == 8 && factor == 1 ? scales : scales * splat(factor / (256 >> kBits));
  }
  auto& block() const {
    if constexpr (requires { unit.blocks; }) {
      return unit.blocks[index];
    } else {
      return unit;
    }
  }
  template <int kQuad, int kShift>
  [[gnu::always_inline]] I32 bytes(int half) const {
    return unpack<kQuad, kShift>(block().codes, half);
  }

  const Unit& unit;
  const unsigned index;
};

// A view of four-bit codes that stand for the entries of a table.
template <class Unit, const int8_t (&kEntries)[16], int kBits, int kParts = 1>
struct TableView : View<Unit, kBits, kParts> {
  static constexpr int kDirectRows = kParts == 1 ? kManyRows : kFewRows;

  using TableView::View::View;
  template <int kQuad, int kShift>
  [[gnu::always_inline]] I32 bytes(int half) const {
    return levels_of<kEntries, kBits, kShift>(unpack<kQuad, 0>(this->block().codes, half));
  }
};

template <class Unit>
struct Codec;

template <int kBits>
struct Codec<ScaledBlock<kBits>> : View<ScaledBlock<kBits>, kBits> {
  static constexpr int kDirectRows = kBits == 8 ? kAnyRows : kBits == 5 ? kFewRows : kManyRows;

  using Codec::View::View;
  F32 scale(int half, int) const { return this->shrunk(lanes(this->unit.scales, half)); }
};

// A view of a SteppedBlock.
template <class Base>
struct BoundedView : Base {
  static constexpr bool kBounded = true;

  using Base::Base;
  const int8_t* steps(int half) const { return this->unit.steps + half * kLanes; }
  F32 scale(int half, int) const { return to_float(shift_left<8>(load(steps(half)))); }
};

template <>
struct Codec<BoundedBlock> : BoundedView<View<BoundedBlock, 8>> {
  static constexpr int kDirectRows = kAnyRows;
  // As with `Unpacked`, from another bounded format.
  struct Block : BoundedBlock {
    void fill(const auto& from) {
      for (int half = 0; half < kHalves; ++half) {
        unrolled<kQuads>([&]<int kQuad>() __attribute__((always_inline)) {
          store_quads(codes.vectors[half][kQuad], from.template bytes<kQuad, 0>(half));
        });
      }
      __builtin_memcpy(steps, from.unit.steps, sizeof steps);
    }
  };

  using BoundedView::BoundedView;
};

template <int kBits>
struct Codec<OffsetBlock<kBits>> : View<OffsetBlock<kBits>, kBits, 1, true> {
  using Codec::View::View;
  F32 scale(int half, int) const { return this->shrunk(lanes(this->unit.scales, half)); }
  F32 shift(int half, int) const { return as_shift(lanes(this->unit.mins, half)); }
};

template <>
struct Codec<TableBlock> : TableView<TableBlock, kLevels, 8> {
  using TableView::TableView;
  F32 scale(int half, int) const { return lanes(unit.scales, half); }
};

template <>
struct Codec<BoundedTableBlock> : BoundedView<TableView<BoundedTableBlock, kBoundedLevels, 8>> {
  using BoundedView::BoundedView;
};

template <>
struct Codec<TableGroup> : TableView<TableGroup, kLevels, 8> {
  using TableView::TableView;
  F32 scale(int half, int) const {
    return lanes(unit.scales, half) * to_float(lanes(block().steps, half));
  }
};

template <>
struct Codec<Mxfp4Block> : TableView<Mxfp4Block, kFp4Levels, 5> {
  using TableView::TableView;
  F32 scale(int half, int) const {
    return shrunk(from_bits(shift_left<23>(lanes(unit.exponents, half))), 0.5f);
  }
};

template <>
struct Codec<Nvfp4Block> : TableView<Nvfp4Block, kFp4Levels, 5, 2> {
  using TableView::TableView;
  F32 scale(int half, int part) const {
    const F32 normal = from_bits(shift_left<20>(lanes(unit.e4m3[part], half)) + splat(120 << 23));
    return shrunk(min(normal, fma(normal, splat(2.0f), splat(-0x1p-6f))), 0.5f);  // Or subnormal.
  }
};

template <int kBits>
struct Codec<ShiftedGroup<kBits>> : View<ShiftedGroup<kBits>, kBits, 1, true> {
  static constexpr int kDirectRows = kBits == 4 ? kManyRows : kFewRows;

  using Codec::View::View;
  F32 scale(int half, int) const {
    return this->shrunk(lanes(this->unit.scales, half)) *
           to_float(lanes(this->block().steps, half));
  }
  F32 shift(int half, int) const {
    return as_shift(lanes(this->unit.mins, half)) * to_float(lanes(this->block().shifts, half));
  }
};

template <int kBits>
struct Codec<SplitGroup<kBits>> : View<SplitGroup<kBits>, kBits, 2> {
  static constexpr int kDirectRows = kBits == 6 ? kManyRows : kFewRows;

  using Codec::View::View;
  F32 scale(int half, int part) const {
    const F32 steps = to_float(lanes(this->block().steps[part], half));
    return this->shrunk(lanes(this->unit.scales, half)) * steps;
  }
};

template <>
struct Codec<ShiftedSplitGroup> : View<ShiftedSplitGroup, 2, 2, true> {
  using View::View;
  F32 scale(int half, int part) const {
    const I32 steps = lanes(block().steps[part], half) & splat(15);
    return shrunk(lanes(unit.scales, half)) * to_float(steps);
  }
  F32 shift(int half, int part) const {
    return as_shift(lanes(unit.mins, half)) *
           to_float(shift_right<4>(lanes(block().steps[part], half)));
  }
};

template <int kBits, int kBlocks, class Scale>
struct Codec<ZeroPointGroup<kBits, kBlocks, Scale>>
    : View<ZeroPointGroup<kBits, kBlocks, Scale>, kBits, 1, true> {
  using Codec::View::View;
  F32 scale(int half, int) const { return this->shrunk(lanes(this->unit.scales, half)); }
  F32 shift(int half, int) const {
    return as_shift(lanes(this->unit.scales, half)) * to_float(lanes(this->unit.zeros, half));
  }
};

// The rare formats of about two bits.
template <class Unit>
struct ShortView : View<Unit, 2> {
  static constexpr int kDirectRows = lesser(1, kFewRows);

  using ShortView::View::View;
  F32 scale(int half, int) const { return this->shrunk(lanes(this->unit.scales, half)); }
};

template <int kBlocks>
struct Codec<TwoBitGroup<kBlocks>> : ShortView<TwoBitGroup<kBlocks>> {
  using Codec::ShortView::ShortView;
};

template <>
struct Codec<SignGroup> : ShortView<SignGroup> {
  using ShortView::ShortView;
  template <int kQuad, int kShift>
  [[gnu::always_inline]] I32 bytes(int half) const {
    return unpack<kQuad, kShift + 1>(block().codes, half) ^ splat(0x01010101 << kShift);
  }
};

template <>
struct Codec<TernaryGroup> : ShortView<TernaryGroup> {
  using ShortView::ShortView;
  template <int kQuad, int kShift>
  [[gnu::always_inline]] I32 bytes(int half) const {
    static constexpr int32_t kPowers[] = {1, 3, 9, 27, 81};
    // The first 8 vectors hold 40 quads, the next 4 hold 20, and the last holds 4.
    const unsigned quad = index * kQuads + kQuad;
    const unsigned vector = quad < 40 ? kQuad : quad < 60 ? 8 + kQuad % 4 : 12;
    const I32 power = splat(kPowers[quad < 40 ? index : quad < 60 ? quad / 4 - 10 : kQuad % 4]);
    const I32 fractions = load_quads(unit.vectors[half][vector]), even = splat(0x00ff00ff);
    const auto digits = [&](I32 x) {  // They come out in the odd bytes.
      x = ((x & even) * power) & even;
      return (x + x + x) & splat(0x03000300);
    };
    const I32 all = shift_right<8>(digits(fractions)) ^ digits(shift_right<8>(fractions));
    return shift_left<kShift>(all ^ splat(0x03030303));
  }
};

// What another codec shows, written out, so that many rows pay for its unpacking once.
template <int kCodeBits, int kScaleParts, bool kWithMin>
struct Unpacked {
  static constexpr int kBits = kCodeBits, kParts = kScaleParts, kDirectRows = kAnyRows;
  static constexpr bool kHasMin = kWithMin;
  static constexpr size_t kBytes = sizeof(ScaledBlock<4>);  // About what it stands for.

  struct alignas(kLine) Block {
    template <class Codec>
    void fill(const Codec& from) {
#pragma GCC unroll 1
      for (int half = 0; half < kHalves; ++half) {
        unrolled<kQuads>([&]<int kQuad>() __attribute__((always_inline)) {
          const I32 bytes = from.template bytes<kQuad, kBits - Codec::kBits>(half);
          store_quads(codes.vectors[half][kQuad], bytes);
        });
        for (int p = 0; p < kParts; ++p) {
          store(floats[p] + half * kLanes, from.scale(half, p));
          if constexpr (kHasMin) store(floats[kParts + p] + half * kLanes, from.shift(half, p));
        }
      }
    }

    Codes<8> codes;
    float floats[kParts * (1 + kHasMin)][kPanel];
  };

  Unpacked(const void* blocks, int b) : block(static_cast<const Block*>(blocks)[b]) {}
  template <int kQuad, int kShift>
  [[gnu::always_inline]] I32 bytes(int half) const {
    static_assert(kShift == 0);
    return unpack<kQuad, 0>(block.codes, half);
  }
  F32 scale(int half, int part) const { return lanes(block.floats[part], half); }
  F32 shift(int half, int part) const { return lanes(block.floats[kParts + part], half); }

  const Block& block;
};

// A float format without scales. It shows weights(input, lane), with inputs counted from block b.
template <class Element>
struct Plain {
  static constexpr size_t kBytes = sizeof(Element) * kBlock * kPanel;

  static auto at(const void* panel, int b) {
    const Element* start = static_cast<const Element*>(panel) + b * kBlock * kPanel;
    return [start](int k, int lane) { return load(start + k * kPanel + lane); };
  }
};

// An Fp8Block as halves. They pass through memory: from registers, Zen 3 took 60% longer.
struct alignas(kLine) WideFp8 {
  // Takes the block's inputs 2k and 2k + 1.
  [[gnu::always_inline]] void fill(const Fp8Block& block, int k) {
    using Signed = int16_t __attribute__((vector_size(kRegisterBytes)));
    using Unsigned = uint16_t __attribute__((vector_size(kRegisterBytes)));
    for (int lane = 0; lane < kPanel; lane += kRegisterBytes / sizeof(Half)) {
      Unsigned pairs;
      __builtin_memcpy(&pairs, block.pairs[k] + lane, sizeof pairs);
      for (int i = 0; i < 2; ++i) {
        // The exponent gains a leading zero.
        const Signed wide = Signed(i ? pairs : pairs << 8) >> 1 & int16_t(0xbf80);
        __builtin_memcpy(halves[2 * k + i] + lane, &wide, sizeof wide);
      }
    }
  }
  void fill(const Fp8Block& block) {
    for (int k = 0; k < kBlock / 2; ++k) fill(block, k);
    take_scale(block);
  }
  void take_scale(const Fp8Block& block) { scale = block.scale * 256; }  // A Half's bias is larger.
  auto from(int first) const {
    return [start = halves + first](int k, int lane) { return load(start[k] + lane); };
  }

  Half halves[kBlock][kPanel];
  float scale;
};

inline const float* row_scales(Format format, const void* panel, int inputs) {
  size_t block = 0;
  with_unit(format, [&]<class Unit>() { block = sizeof(Unit); });
  return static_cast<const float*>(panel) + inputs / kBlock * block / sizeof(float);
}

// Calls integers.operator()<Codec>(), floats.operator()<Codec>() or fp8(), as the format requires.
template <class Integers, class Floats, class Fp8>
void with_format(Format format, Integers&& integers, Floats&& floats, Fp8&& fp8) {
  with_unit(format, [&]<class Unit>() {
    if constexpr (requires { typename Unit::Element; }) {
      floats.template operator()<Plain<typename Unit::Element>>();
    } else if constexpr (requires { Unit::pairs; }) {
      fp8();
    } else {
      integers.template operator()<Codec<Unit>>();
    }
  });
}

}  // namespace
}  // namespace rorqual
