// One view of every integer format, so that all share an inner loop. A codec shows one block of a
// panel as unsigned bytes and float scales:
//
//   weight = scale * (byte - 128), or with kHasMin, scale * byte - min.
//
// Short codes move to the top of their byte and the scale shrinks to match, which is exact.
// A block has kParts scales for each output, each for an equal share of its quads.
#pragma once

#include "kernels/math.h"

namespace rorqual {
namespace {

// Bits [kFrom, kFrom + kWidth) of every byte, moved to start at kTo.
template <int kFrom, int kTo, int kWidth>
[[gnu::always_inline]] inline I32 move_bits(I32 x) {
  if constexpr (kFrom < kTo) x = shift_left<kTo - kFrom>(x);
  if constexpr (kFrom > kTo) x = shift_right<kFrom - kTo>(x);
  return x & splat(int32_t((((1u << kWidth) - 1) << kTo) * 0x01010101u));
}

template <int kQuad, int kBits>
[[gnu::always_inline]] inline I32 top_aligned(const Codes<kBits>& codes, int half) {
  const auto& vectors = codes.vectors[half];
  if constexpr (kBits == 8) {
    return load_quads(vectors[kQuad]);
  } else {
    I32 bytes = move_bits<kQuad % 2 ? 0 : 4, 4, 4>(load_quads(vectors[kQuad / 2]));
    if constexpr (constexpr int kRest = kBits - 4, kAt = kQuad * kRest; kRest > 0) {
      bytes = bytes ^ move_bits<kAt % 8, 4 - kRest, kRest>(load_quads(vectors[4 + kAt / 8]));
    }
    return bytes;
  }
}

template <int kBits>
inline F32 shrunk(const Half* scales) {
  return kBits == 8 ? load(scales) : load(scales) * splat(1.0f / (256 >> kBits));
}

template <int kCodeBits>
struct Scaled {
  static constexpr int kBits = kCodeBits, kParts = 1;
  static constexpr bool kHasMin = false;
  static constexpr size_t kBytes = sizeof(ScaledBlock<kBits>);  // For a block, on average.

  Scaled(const void* panel, int b) : block(static_cast<const ScaledBlock<kBits>*>(panel)[b]) {}
  template <int kQuad>
  [[gnu::always_inline]] I32 bytes(int half) const {
    return top_aligned<kQuad>(block.codes, half);
  }
  F32 scale(int half, int) const { return shrunk<kBits>(block.scales + half * kLanes); }

  const ScaledBlock<kBits>& block;
};

// Four-bit codes that stand for the entries of a table.
template <class Block, const int8_t (&kEntries)[16]>
struct LookedUp {
  static constexpr int kBits = 4, kParts = 1;
  static constexpr bool kHasMin = false;
  static constexpr size_t kBytes = sizeof(Block);

  struct Table {
    int8_t bytes[16];
  };
  static constexpr Table kTable = [] {
    Table table;
    for (int i = 0; i < 16; ++i) table.bytes[i] = kEntries[i] + 128;
    return table;
  }();

  LookedUp(const void* panel, int b) : block(static_cast<const Block*>(panel)[b]) {}
  template <int kQuad>
  [[gnu::always_inline]] I32 bytes(int half) const {
    const I32 codes = load_quads(block.codes.vectors[half][kQuad / 2]);
    return look_up(kTable.bytes, move_bits<kQuad % 2 ? 0 : 4, 0, 4>(codes));
  }

  const Block& block;
};

struct Tabled : LookedUp<ScaledBlock<4>, kLevels> {
  using LookedUp::LookedUp;
  F32 scale(int half, int) const { return load(block.scales + half * kLanes); }
};

struct Microscaled : LookedUp<Mxfp4Block, kFp4Levels> {
  using LookedUp::LookedUp;
  F32 scale(int half, int) const {
    const I32 exponents = shift_left<23>(load(block.exponents + half * kLanes));
    return abs(from_bits(exponents)) * splat(0.5f);
  }
};

template <class Group, int kCodeBits>
struct Grouped {
  static constexpr int kBits = kCodeBits;
  static constexpr unsigned kBlocks = kGroup / kBlock;
  static constexpr size_t kBytes = sizeof(Group) / kBlocks;

  Grouped(const void* panel, unsigned b)
      : group(static_cast<const Group*>(panel)[b / kBlocks]), block(group.blocks[b % kBlocks]) {}
  template <int kQuad>
  [[gnu::always_inline]] I32 bytes(int half) const {
    return top_aligned<kQuad>(block.codes, half);
  }
  F32 scale_by(const int8_t* steps, int half) const {
    return shrunk<kBits>(group.scales + half * kLanes) * to_float(load(steps + half * kLanes));
  }

  const Group& group;
  decltype(group.blocks[0]) block;
};

template <int kBits>
struct Shifted : Grouped<ShiftedGroup<kBits>, kBits> {
  static constexpr int kParts = 1;
  static constexpr bool kHasMin = true;

  using Shifted::Grouped::Grouped;
  F32 scale(int half, int) const { return this->scale_by(this->block.scales, half); }
  F32 min(int half) const {
    return load(this->group.mins + half * kLanes) *
           to_float(load(this->block.mins + half * kLanes));
  }
};

struct Split : Grouped<SplitGroup, 6> {
  static constexpr int kParts = 2;
  static constexpr bool kHasMin = false;

  using Grouped::Grouped;
  F32 scale(int half, int part) const { return scale_by(block.scales[part], half); }
};

// What another codec shows, written out, so that many rows pay for its unpacking once.
template <int kScaleParts, bool kWithMin>
struct Unpacked {
  static constexpr int kBits = 8, kParts = kScaleParts;
  static constexpr bool kHasMin = kWithMin;

  struct alignas(kLine) Block {
    template <class Codec>
    void fill(const Codec& from) {
      for (int half = 0; half < kHalves; ++half) {
        unrolled<kQuads>([&]<int kQuad>() {
          store_quads(codes.vectors[half][kQuad], from.template bytes<kQuad>(half));
        });
        for (int p = 0; p < kParts; ++p) store(floats[p] + half * kLanes, from.scale(half, p));
        if constexpr (kHasMin) store(floats[kParts] + half * kLanes, from.min(half));
      }
    }

    Codes<8> codes;
    float floats[kParts + kHasMin][kPanel];
  };

  Unpacked(const void* blocks, int b) : block(static_cast<const Block*>(blocks)[b]) {}
  template <int kQuad>
  [[gnu::always_inline]] I32 bytes(int half) const {
    return top_aligned<kQuad>(block.codes, half);
  }
  F32 scale(int half, int part) const { return load(block.floats[part] + half * kLanes); }
  F32 min(int half) const { return load(block.floats[kParts] + half * kLanes); }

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

// Calls integers.operator()<Codec>(), floats.operator()<Codec>() or fp8(), as the format requires.
template <class Integers, class Floats, class Fp8>
void with_format(Format format, Integers&& integers, Floats&& floats, Fp8&& fp8) {
  switch (format) {
    case Format::kF32: return floats.template operator()<Plain<float>>();
    case Format::kF16: return floats.template operator()<Plain<Half>>();
    case Format::kBF16: return floats.template operator()<Plain<BFloat>>();
    case Format::kFp8: return fp8();
    case Format::kQ8: return integers.template operator()<Scaled<8>>();
    case Format::kQ6: return integers.template operator()<Scaled<6>>();
    case Format::kQ5: return integers.template operator()<Scaled<5>>();
    case Format::kQ4: return integers.template operator()<Scaled<4>>();
    case Format::kQ4Table: return integers.template operator()<Tabled>();
    case Format::kMxfp4: return integers.template operator()<Microscaled>();
    case Format::kQ4K: return integers.template operator()<Shifted<4>>();
    case Format::kQ5K: return integers.template operator()<Shifted<5>>();
    case Format::kQ6K: return integers.template operator()<Split>();
  }
}

}  // namespace
}  // namespace rorqual
