#include "runtime/packing.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <mutex>
#include <utility>

#include "runtime/memory.h"

namespace rorqual {

uint32_t Iq3sBlock::codebook[];
uint32_t Iq3xxsBlock::codebook[];
uint32_t Iq2sBlock::codebook[];
uint32_t Iq2xsBlock::codebook[];
uint32_t Iq2xxsBlock::codebook[];
uint32_t Iq1mBlock::codebook[];
uint32_t Iq1sBlock::codebook[];

namespace {

constexpr uint32_t kOnes = 0x01010101;

// Some bytes of a stored block.
struct Source {
  const uint8_t* bytes;

  Source operator+(int offset) const { return {bytes + offset}; }
  uint8_t operator[](int i) const { return bytes[i]; }
  template <class T>
  T as() const {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
  }
  Half half() const { return as<Half>(); }
  Half negated() const { return {uint16_t(half().bits ^ 0x8000)}; }
  uint32_t word(int i = 0) const { return (*this + 4 * i).as<uint32_t>(); }
  // The same field of the four bytes of word i.
  uint32_t fields(int i, int shift, int width) const {
    return word(i) >> shift & ((1 << width) - 1) * kOnes;
  }
  // Quad q, where 16 bytes hold the first 16 codes in their low nibbles.
  uint32_t nibbles(int q) const { return fields(q % 4, q / 4 * 4, 4); }
  // Quad q, where codes of kBits bits follow each other from the lowest bits up.
  template <int kBits>
  uint32_t consecutive(int q) const {
    uint32_t x = kBits == 4 ? (*this + 2 * q).as<uint16_t>() : bytes[q * kBits / 2];
    if constexpr (kBits == 1) x = x >> q % 2 * 4 & 15;
    x = (x | x << (16 - 2 * kBits)) & ((1 << 2 * kBits) - 1) * 0x10001;
    return (x | x << (8 - kBits)) & ((1 << kBits) - 1) * kOnes;
  }
};

template <int kBits, int kQuad, int kFrom = 0>
[[gnu::always_inline]] inline void place(uint32_t quad, uint32_t (&words)[kBits]) {
  constexpr Field kField = field_of(kBits, kQuad, kFrom);
  words[kField.vector] |= (quad >> kFrom & ((1 << kField.width) - 1) * kOnes) << kField.shift;
  if constexpr (kFrom + kField.width < kBits)
    place<kBits, kQuad, kFrom + kField.width>(quad, words);
}

template <size_t kVectors>
void put_word(uint8_t (&vectors)[kHalves][kVectors][kLanes * 4], int row, int v, uint32_t word) {
  std::memcpy(&vectors[row / kLanes][v][row % kLanes * 4], &word, sizeof word);
}

// Writes one output's codes. quad(q) gives four of them, a byte each.
template <int kBits, class F>
[[gnu::always_inline]] inline void put(Codes<kBits>& codes, unsigned row, F quad) {
  uint32_t words[kBits] = {};
  [&]<int... kQuad>(std::integer_sequence<int, kQuad...>) __attribute__((always_inline)) {
    (place<kBits, kQuad>(quad(kQuad), words), ...);
  }(std::make_integer_sequence<int, kQuads>());
  for (int v = 0; v < kBits; ++v) put_word(codes.vectors, row, v, words[v]);
}

// Each function below reads one stored block into one row of `out`.

void q8_0(Source s, ScaledBlock<8>* out, int row) {
  out->scales[row] = s.half();
  put(out->codes, row, [&](int q) { return (s + 2).word(q) ^ 0x80 * kOnes; });
}

template <int kBits>
void put_nibbles_and_tops(Source s, Codes<kBits>& codes, int row) {
  put(codes, row, [&](int q) {
    return kBits == 4 ? s.nibbles(q) : (s + 4).nibbles(q) | s.consecutive<1>(q) << 4;
  });
}

template <class Block>
void scaled(Source s, Block* out, int row) {
  out->scales[row] = s.half();
  put_nibbles_and_tops(s + 2, out->codes, row);
}

template <int kBits>
void offset(Source s, OffsetBlock<kBits>* out, int row) {
  out->scales[row] = s.half(), out->mins[row] = (s + 2).negated();
  put_nibbles_and_tops(s + 4, out->codes, row);
}

// scale * (code - 1) is -scale * ((3 - code) - 2), here and in TQ2_0.
void q2_0(Source s, TwoBitGroup<2>* out, int row) {
  out->scales[row] = s.negated();
  for (int b = 0; b < 2; ++b) {
    put(out->blocks[b].codes, row, [&](int q) { return ~(s + 2 + 8 * b).consecutive<2>(q); });
  }
}

void q1_0(Source s, SignGroup* out, int row) {
  out->scales[row] = s.half();
  for (int b = 0; b < 4; ++b) {
    put(out->blocks[b].codes, row, [&](int q) { return (s + 2 + 4 * b).consecutive<1>(q); });
  }
}

// Quad q of block b, where each 32 bytes hold the two-bit codes of four blocks.
uint32_t two_bits(Source s, int b, int q) { return (s + b / 4 * 32).fields(q, b % 4 * 2, 2); }

void tq2_0(Source s, TwoBitGroup<8>* out, int row) {
  out->scales[row] = (s + 64).negated();
  for (int b = 0; b < 8; ++b) {
    put(out->blocks[b].codes, row, [&](int q) { return ~two_bits(s, b, q); });
  }
}

void tq1_0(Source s, TernaryGroup* out, int row) {
  out->scales[row] = (s + 52).negated();
  for (int v = 0; v < 13; ++v) put_word(out->vectors, row, v, s.word(v));
}

void q6_k(Source s, SplitGroup<6>* out, int row) {
  out->scales[row] = (s + 208).half();
  for (int b = 0; b < 8; ++b) {
    const Source low = s + b / 4 * 64 + b % 2 * 32;
    put(out->blocks[b].codes, row,
        [&](int q) { return low.fields(q, b / 2 % 2 * 4, 4) | two_bits(s + 128, b, q) << 4; });
    for (int part : {0, 1}) out->blocks[b].steps[part][row] = s[192 + 2 * b + part];
  }
}

template <int kBits>
void shifted(Source s, ShiftedGroup<kBits>* out, int row) {
  out->scales[row] = s.half(), out->mins[row] = (s + 2).half();
  const Source steps = s + 4, high = s + 16, low = s + (kBits == 4 ? 16 : 48);
  for (int b = 0; b < 8; ++b) {
    put(out->blocks[b].codes, row, [&](int q) {
      const uint32_t top = kBits == 4 ? 0 : high.fields(q, b, 1);
      return (low + b / 2 * 32).fields(q, b % 2 * 4, 4) | top << 4;
    });
    // Eight bytes hold the first four steps and shifts, and in their spare bits the tops of the
    // last four, whose nibbles follow.
    const auto six_bits = [&](int kind) {
      const int first = steps[4 * kind + b % 4];
      return b < 4 ? first & 63 : (steps[4 + b] >> 4 * kind & 15) | first >> 6 << 4;
    };
    out->blocks[b].steps[row] = six_bits(0), out->blocks[b].shifts[row] = six_bits(1);
  }
}

void q3_k(Source s, SplitGroup<3>* out, int row) {
  out->scales[row] = (s + 108).half();
  for (int b = 0; b < 8; ++b) {
    put(out->blocks[b].codes, row,
        [&](int q) { return two_bits(s + 32, b, q) | s.fields(q, b, 1) << 2; });
    for (int i : {2 * b, 2 * b + 1}) {
      const int low = s[96 + i % 8] >> i / 8 * 4 & 15, high = s[104 + i % 4] >> i / 4 * 2 & 3;
      out->blocks[b].steps[i % 2][row] = (low | high << 4) - 32;
    }
  }
}

void q2_k(Source s, ShiftedSplitGroup* out, int row) {
  out->scales[row] = (s + 80).half(), out->mins[row] = (s + 82).half();
  for (int b = 0; b < 8; ++b) {
    put(out->blocks[b].codes, row, [&](int q) { return two_bits(s + 16, b, q); });
    for (int part : {0, 1}) out->blocks[b].steps[part][row] = s[2 * b + part];
  }
}

void iq4_xs(Source s, TableGroup* out, int row) {
  out->scales[row] = s.half();
  for (int b = 0; b < 8; ++b) {
    put_nibbles_and_tops(s + 8 + 16 * b, out->blocks[b].codes, row);
    const int low = (s + 4).word() >> 4 * b & 15, high = (s + 2).word() >> 2 * b & 3;
    out->blocks[b].steps[row] = (low | high << 4) - 32;
  }
}

// From the signs of four times eight weights, each `pitch` bits on, to the order of the panels.
// With a pitch of 7, the last nibble is left empty.
uint32_t sign_nibbles(uint32_t signs, int pitch) {
  static constexpr auto kSpread = [] {
    std::array<uint32_t, 256> spread{};
    for (int byte = 0; byte < 256; ++byte) {
      for (int j = 0; j < 8; ++j) spread[byte] |= (byte >> j & 1) << (j % 4 * 8 + j / 4 * 4);
    }
    return spread;
  }();
  uint32_t nibbles = 0;
  for (int k = 0; k < 4; ++k) nibbles |= kSpread[signs >> pitch * k & ((1 << pitch) - 1)] << k;
  return nibbles;
}

uint32_t signs_and_step(uint32_t stored) { return sign_nibbles(stored, 7) | stored >> 28 << 28; }

// Writes the low bytes of the indices, which lie `pitch` apart for each block, and calls
// rest(block, b) for each.
template <class Block, class F>
void put_indices(Half scale, Source low, int pitch, CodebookGroup<Block>* out, int row, F rest) {
  out->scales[row] = scale;
  for (int b = 0; b < 8; ++b) {
    Block& block = out->blocks[b];
    for (int k = 0; k < kBlock / Block::kWeights; ++k) block.low[k][row] = low[pitch * b + k];
    rest(block, b);
  }
}

void iq3_s(Source s, CodebookGroup<Iq3sBlock>* out, int row) {
  put_indices(s.half(), s + 2, 8, out, row, [&](Iq3sBlock& block, int b) {
    block.high[row] = s[66 + b];
    block.signs[row] = sign_nibbles((s + 74).word(b), 8);
    block.steps[row] = (s + 106).word() >> 4 * b & 15;
  });
}

void iq3_xxs(Source s, CodebookGroup<Iq3xxsBlock>* out, int row) {
  put_indices(s.half(), s + 2, 8, out, row, [&](Iq3xxsBlock& block, int b) {
    block.signs_and_step[row] = signs_and_step((s + 66).word(b));
  });
}

void iq2_s(Source s, CodebookGroup<Iq2sBlock>* out, int row) {
  put_indices(s.half(), s + 2, 4, out, row, [&](Iq2sBlock& block, int b) {
    block.signs[row] = sign_nibbles((s + 34).word(b), 8);
    block.high[row] = s[66 + b], block.steps[row] = s[74 + b];
  });
}

void iq2_xs(Source s, CodebookGroup<Iq2xsBlock>* out, int row) {
  out->scales[row] = s.half();
  for (int b = 0; b < 8; ++b) {
    uint32_t rest = 0;
    for (int k = 0; k < 4; ++k) {  // Nine bits of an index, then seven signs.
      const Source pair = s + 2 + 8 * b + 2 * k;
      out->blocks[b].low[k][row] = pair[0];
      rest |= uint32_t(pair[1] >> 1) << 7 * k | uint32_t(pair[1] & 1) << (28 + k);
    }
    out->blocks[b].signs_and_high[row] = signs_and_step(rest);
    out->blocks[b].steps[row] = s[66 + b];
  }
}

void iq2_xxs(Source s, CodebookGroup<Iq2xxsBlock>* out, int row) {
  put_indices(s.half(), s + 2, 8, out, row, [&](Iq2xxsBlock& block, int b) {
    block.signs_and_step[row] = signs_and_step((s + 6).word(2 * b));
  });
}

void iq1_m(Source s, CodebookGroup<Iq1mBlock>* out, int row) {
  Half scale = {};  // A nibble of it tops each four steps.
  for (int i = 0; i < 4; ++i) scale.bits |= s[49 + 2 * i] >> 4 << 4 * i;
  put_indices(scale, s, 4, out, row, [&](Iq1mBlock& block, int b) {
    for (int i : {0, 1}) block.high[i][row] = s[32 + 2 * b + i];
    const int steps = (s + 48 + b / 2 * 2).as<uint16_t>() >> b % 2 * 6;
    block.steps[row] = (steps & 7) | (steps >> 3 & 7) << 4;
  });
}

void iq1_s(Source s, CodebookGroup<Iq1sBlock>* out, int row) {
  put_indices(s.half(), s + 2, 4, out, row, [&](Iq1sBlock& block, int b) {
    const int stored = (s + 34 + 2 * b).as<uint16_t>();  // Four times three bits, step and sign.
    const auto nibble = [&](int k) {
      return (stored >> 3 * k & 7) | (stored >> (12 + k) & 1) << 3;
    };
    for (int i : {0, 1}) block.high[i][row] = nibble(2 * i) | nibble(2 * i + 1) << 4;
  });
}

template <bool kIsGgml>
void mxfp4(Source s, Mxfp4Block* out, int row) {
  out->exponents[row] = s[0];
  put(out->codes, row,
      [&](int q) { return kIsGgml ? (s + 1).nibbles(q) : (s + 1).consecutive<4>(q); });
}

void ggml_nvfp4(Source s, Nvfp4Block* out, int row) {
  for (int b = 0; b < 2; ++b) {
    for (int part : {0, 1}) out[b].e4m3[part][row] = s[2 * b + part] & 127;
    put(out[b].codes, row,
        [&](int q) { return (s + 4 + 16 * b + q / 4 * 8).fields(q % 2, q / 2 % 2 * 4, 4); });
  }
}

void nvfp4(Source s, Nvfp4Block* out, int row) {
  for (int b = 0; b < 2; ++b) {
    const Source scales = s + 4 + 2 * b;  // The sign of one moves to its codes.
    for (int part : {0, 1}) out[b].e4m3[part][row] = scales[part] & 127;
    put(out[b].codes, row, [&](int q) {
      return (s + 8 + 16 * b).consecutive<4>(q) ^ (scales[q / 4] >> 7) * 8 * kOnes;
    });
  }
}

template <bool kByRows>
void fp8(Source s, Fp8Block* out, int row) {
  if (row == 0) out->scale = kByRows ? 1 : s.as<float>();
  for (int k = 0; k < kBlock / 2; ++k) out->pairs[k][row] = (s + 4 + 2 * k).as<int16_t>();
}

template <int kBits, int kBlocks, class Scale>
void integers(Source s, ZeroPointGroup<kBits, kBlocks, Scale>* out, int row) {
  out->scales[row] = s.as<Scale>(), out->zeros[row] = s[sizeof(Scale)];
  for (int b = 0; b < kBlocks; ++b) {
    const Source codes = s + sizeof(Scale) + 1 + 4 * kBits * b;
    put(out->blocks[b].codes, row,
        [&](int q) { return kBits == 8 ? codes.word(q) : codes.consecutive<4>(q); });
  }
}

template <class Unit>
Unit* unit_of(void (*)(Source, Unit*, int));

// With kOwnScale, a row's scale is the float that its blocks begin with.
template <auto kRead, Format kFormat, int kWeights, int kBytes, bool kOwnScale = false>
constexpr BlockType type(std::string_view name) {
  const auto pack = [](const uint8_t* rows, int blocks, void* panel) {
    auto* out = static_cast<decltype(unit_of(kRead))>(panel);
    const size_t pitch = size_t(blocks) * kBytes;
    for (size_t at = 0; at < pitch; at += kBytes, out += kWeights / kBlock / out->kBlocks) {
      // The CPU cannot follow so many rows at once, so the next panel's are fetched in order.
      const uint8_t* ahead = rows + kPanel * (pitch + at);
      for (int row = 0; row < kPanel; ++row, ahead += kBytes) {
        for (int i = 0; i < kBytes; i += 64) __builtin_prefetch(ahead + i, 0, 2);
        kRead({rows + row * pitch + at}, out, row);
      }
    }
    for (int row = 0; row < kPanel && has_row_scales(kFormat); ++row) {
      reinterpret_cast<float*>(out)[row] = kOwnScale ? Source{rows + row * pitch}.as<float>() : 1;
    }
  };
  return {name, kFormat, kWeights, kBytes, pack};
}

using enum Format;
constexpr BlockType kBlockTypes[] = {
    type<q8_0, kQ8, 32, 34>("Q8_0"),
    type<offset<5>, kQ5Offset, 32, 24>("Q5_1"),
    type<scaled<ScaledBlock<5>>, kQ5, 32, 22>("Q5_0"),
    type<offset<4>, kQ4Offset, 32, 20>("Q4_1"),
    type<scaled<ScaledBlock<4>>, kQ4, 32, 18>("Q4_0"),
    type<q2_0, kQ2, 64, 18>("Q2_0"),
    type<q1_0, kQ1, 128, 18>("Q1_0"),
    type<q6_k, kQ6K, 256, 210>("Q6_K"),
    type<shifted<5>, kQ5K, 256, 176>("Q5_K"),
    type<shifted<4>, kQ4K, 256, 144>("Q4_K"),
    type<q3_k, kQ3K, 256, 110>("Q3_K"),
    type<q2_k, kQ2K, 256, 84>("Q2_K"),
    type<scaled<TableBlock>, kQ4Table, 32, 18>("IQ4_NL"),
    type<iq4_xs, kIq4xs, 256, 136>("IQ4_XS"),
    type<iq3_s, kIq3s, 256, 110>("IQ3_S"),
    type<iq3_xxs, kIq3xxs, 256, 98>("IQ3_XXS"),
    type<iq2_s, kIq2s, 256, 82>("IQ2_S"),
    type<iq2_xs, kIq2xs, 256, 74>("IQ2_XS"),
    type<iq2_xxs, kIq2xxs, 256, 66>("IQ2_XXS"),
    type<iq1_m, kIq1m, 256, 56>("IQ1_M"),
    type<iq1_s, kIq1s, 256, 50>("IQ1_S"),
    type<tq2_0, kTq2, 256, 66>("TQ2_0"),
    type<tq1_0, kTq1, 256, 54>("TQ1_0"),
    type<mxfp4<true>, kMxfp4, 32, 17>("GGML_MXFP4"),
    type<ggml_nvfp4, kNvfp4, 64, 36>("GGML_NVFP4"),
    type<fp8<false>, kFp8, 32, 36>("FP8"),
    type<fp8<true>, kFp8Rows, 32, 36, true>("FP8_ROWS"),
    type<mxfp4<false>, kMxfp4, 32, 17>("MXFP4"),
    type<nvfp4, kNvfp4, 64, 40, true>("NVFP4"),
    type<integers<4, 1, float>, kInt4By32, 32, 21>("INT4_32"),
    type<integers<4, 1, BFloat>, kInt4By32Bf16, 32, 19>("INT4_32_BF16"),
    type<integers<4, 4, float>, kInt4By128, 128, 69>("INT4_128"),
    type<integers<8, 1, float>, kInt8By32, 32, 37>("INT8_32"),
    type<integers<8, 4, float>, kInt8By128, 128, 133>("INT8_128"),
};

// For a whole number that a byte holds.
int8_t to_byte(Half x) {
  const int exponent = x.bits >> 10 & 31,
            size = exponent ? (x.bits % 1024 + 1024) >> (25 - exponent) : 0;
  return x.bits >> 15 ? -size : size;
}

template <class Block>
void narrow(const ScaledBlock<8>* blocks, int count, const float* row_scales, void* panel) {
  auto* out = static_cast<Block*>(panel);
  if (requires { out->steps; })
    std::memcpy(static_cast<void*>(out + count), row_scales, sizeof(float[kPanel]));
  for (int b = 0; b < count; ++b) {
    if constexpr (requires { out->steps; }) {
      std::ranges::transform(blocks[b].scales, out[b].steps, to_byte);
    } else {
      std::ranges::copy(blocks[b].scales, out[b].scales);
    }
    for (int row = 0; row < kPanel; ++row) {
      const Source lane{&blocks[b].codes.vectors[row / kLanes][0][0]};
      put(out[b].codes, row, [&](int q) { return lane.word(q * kLanes + row % kLanes); });
    }
  }
}

template <class Block>
std::atomic<bool> is_set;

// Calls f.operator()<Block>() if the format has a codebook.
template <class F>
void with_codebook(Format format, F f) {
  with_unit(format, [&]<class Unit>() {
    if constexpr (requires(Unit unit) { unit.blocks->kEntries; }) {
      f.template operator()<std::remove_extent_t<decltype(Unit::blocks)>>();
    }
  });
}

}  // namespace

std::span<const BlockType> block_types() { return kBlockTypes; }

const BlockType& block_type(std::string_view name) {
  const auto* found = std::ranges::find(kBlockTypes, name, &BlockType::name);
  require(found != std::end(kBlockTypes), "there is no such type of block");
  return *found;
}

void quantize_panel(const Kernels& kernels, Format from, const void* panel, int inputs, Format to,
                    void* out) {
  std::vector<ScaledBlock<8>> blocks(inputs / kBlock);
  float row_scales[kPanel];
  kernels.quantize_panel(from, panel, inputs, to, blocks.data(), row_scales);
  (to == kQ4Bounded   ? narrow<BoundedTableBlock>
   : to == kQ8Bounded ? narrow<BoundedBlock>
   : to == kQ6        ? narrow<ScaledBlock<6>>
                      : narrow<ScaledBlock<8>>)(blocks.data(), blocks.size(), row_scales, out);
}

void set_codebook(Format format, std::span<const uint8_t> numbers) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  with_codebook(format, [&]<class Block>() {
    require(std::ssize(numbers) == codebook_size(format) && std::ranges::max(numbers) < 8,
            "the codebook does not fit the format");
    if (is_set<Block>) return;  // Kernels may be reading it.
    for (int i = 0; i < Block::kEntries; ++i) {
      const Source entry{&numbers[i * Block::kWeights]};
      Block::codebook[i] = entry.word(0) | (Block::kWeights == 8 ? entry.word(1) << 4 : 0);
    }
    is_set<Block> = true;
  });
}

int codebook_size(Format format) {
  int size = 0;
  with_codebook(format, [&]<class Block>() { size = Block::kEntries * Block::kWeights; });
  return size;
}

bool lacks_codebook(Format format) {
  bool lacks = false;
  with_codebook(format, [&]<class Block>() { lacks = !is_set<Block>; });
  return lacks;
}

}  // namespace rorqual
