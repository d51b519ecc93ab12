// 64-bit Arm with i8mm, whose instruction multiplies two rows by two outputs over eight inputs. It
// takes over the products of many rows, and leaves all else to neon.cpp.
#include "isa/neon.h"

#include "kernels/matmul.h"

namespace rorqual {
namespace {

constexpr int kLeastRows = 8;  // Fewer would not pay for rearranging the weights.

// Unpacked blocks whose codes are signed, and lie in registers of two outputs by eight inputs.
template <int kParts, bool kHasMin>
struct Paired {
  using Bytes = Unpacked<8, kParts, kHasMin>;
  static constexpr int kBestRows = 4, kMostRows = 4, kPrefetches = kHalves * kQuads / 2;

  struct Block : Bytes::Block {
    void fill(const auto& from) {
      Bytes::Block::fill(from);
      for (auto& quads : this->codes.vectors) {
        for (int quad = 0; quad < kQuads; quad += 2) {
          const I32 a = dot_weights(load_quads(quads[quad])),
                    b = dot_weights(load_quads(quads[quad + 1]));
          store_quads(quads[quad], EACH(I32, vzip1q_s32(a.q[i], b.q[i])));
          store_quads(quads[quad + 1], EACH(I32, vzip2q_s32(a.q[i], b.q[i])));
        }
      }
    }
  };

  // As `integer_tile`. An odd row is paired with itself.
  template <int kRows>
  [[gnu::noinline]] static void add(const void* blocks, int first, int count,
                                    const void* const* rows, int skip, float* out,
                                    Prefetcher& prefetcher) {
    constexpr int kPairs = (kRows + 1) / 2, kPartQuads = kQuads / kParts;
    for (int half = 0; half < kHalves; ++half) {
      Sums<kRows, 1> sums(skip ? out + half * kLanes : nullptr, kPanel);
      for (int b = 0; b < count; ++b) {
        const Block& block = static_cast<const Block*>(blocks)[first + b];
        const Bytes w(&block, 0);
        const auto row = [&](int r) -> const ActivationBlock& {
          return static_cast<const ActivationBlock*>(rows[lesser(r, kRows - 1)])[skip + b];
        };
        unrolled<kParts>([&]<int kPart>() __attribute__((always_inline)) {
          I32 dots[kPairs][2] = {};  // Of each four outputs, the first two and the last two.
          unrolled<kPartQuads>([&]<int kStep>() __attribute__((always_inline)) {
            constexpr int kQuad = kPart * kPartQuads + kStep;
            const I32 codes = load_quads(block.codes.vectors[half][kQuad]);
            if (kStep % 2) prefetcher.advance();
            for (int p = 0; p < kPairs; ++p) {
              const auto eight = [&](int r) { return vld1_s8(row(r).values + kQuad / 2 * 8); };
              const int8x16_t x = vcombine_s8(eight(2 * p), eight(2 * p + 1));
              I32& dot = dots[p][kStep % 2];
              dot = EACH(I32, vmmlaq_s32(dot.q[i], x, as_bytes(codes.q[i])));
            }
          });
          sums.each([&](int r, int) __attribute__((always_inline)) {
            const auto own = [&](int32x4_t x) {
              return r % 2 ? vget_high_s32(x) : vget_low_s32(x);
            };
            const I32 dot =
                EACH(I32, vcombine_s32(own(dots[r / 2][0].q[i]), own(dots[r / 2][1].q[i])));
            const int32_t offset = part_offset<Bytes>(row(r), kPart);
            sums.at[r][0] =
                add_part<Bytes>(sums.at[r][0], kHasMin ? dot + uncentred_start(offset) : dot,
                                w.scale(half, kPart), shift_of(w, half, kPart), row(r), kPart);
          });
        });
      }
      sums.write(out + half * kLanes, kPanel);
    }
  }
};

void multiply(const PanelProduct& p) {
  const auto as_neon = [&]<class = void>() { kNeon.multiply(p); };
  if (p.count < kLeastRows) return as_neon();
  const auto integers = [&]<class Codec>() {
    using Blocks = Paired<Codec::kParts, Codec::kHasMin>;
    multiply_unpacked<Codec, Blocks, Blocks>(p);
    scale_rows(p);
  };
  with_format(p.format, integers, as_neon, as_neon);
}

}  // namespace

const Kernels& i8mm_kernels() {
  static const Kernels kernels = [] {
    Kernels all = kNeon;
    all.multiply = multiply;
    return all;
  }();
  return kernels;
}

}  // namespace rorqual
