// Queries' scores for a span of integer keys: in bytes where that is exact enough, else in words.
#pragma once

#include "kernels/integer_cache.h"
#include "kernels/softmax.h"

namespace rorqual {
namespace {

// Rounding to bytes moves a score by about kNoise times the query's scale times the key's, which is
// the Euclidean norm of its slabs' scales. Real models' usual errors are half of what is allowed.
constexpr float kNoise = 100, kMostScoreError = 0.25f;

// Prefetches the same stretch of each of a span's next pages, at an even pace.
struct Lookahead {
  [[gnu::always_inline]] void touch(int page, int steps) const {
    for (int i = 0; i < steps; ++i)
      __builtin_prefetch(static_cast<const char*>(pages[page]) + offset + i * stride);
  }
  [[gnu::always_inline]] void pass(int steps) { offset += steps * stride; }

  const void* const* pages;
  size_t offset, stride;
};

// Queries that are scored together, and in the same form.
struct QueryList {
  static constexpr int kMost = 2 * kFloatRows;
  void add(const float* query, float* out) {
    queries[count] = reinterpret_cast<const QuerySlab*>(query);
    scores[count++] = out;
  }

  const QuerySlab* queries[kMost];
  float* scores[kMost];
  int count = 0;
};

// The keys of a span.
class SpanKeys {
 public:
  explicit SpanKeys(const Span& span) : span_(span) {
    for (int p = 0; p < kSpanPages; ++p) {
      const IntegerHead head(span.layout, span.pages[p]);
      for (int slot = 0; slot < kPageTokens; slot += kLanes) {
        F32 squares = splat(0.0f);
        for (int s = 0; s < head.slabs; ++s) {
          const F32 scale = load(head.key_scales[s] + slot);
          squares = fma(scale, scale, squares);
        }
        store(squared_scales_ + p * kPageTokens + slot, squares);
      }
    }
  }

  // It goes only by the query and the keys that it sees, so no batch changes it.
  bool bytes_suffice(float query_scale, Sight sight) {
    if (!sight.is_distant) return false;
    if (sight.begin != sight_.begin || sight.end != sight_.end) {
      sight_ = sight;
      largest_scale_ = __builtin_sqrtf(peak_in_sight(squared_scales_, sight));
    }
    return kNoise * query_scale * largest_scale_ <= kMostScoreError;
  }

  // Writes the scores for these pages, but for each query's own scale. It goes from page to page
  // within each slab, since memory serves many streams faster than one.
  void score(const QueryList& in_bytes, const QueryList& in_words, PageRange pages,
             Lookahead& ahead) const {
    for (int s = 0; s < span_.layout.padded_dim / kBlock; ++s) {
      const auto bytes = [&](const IntegerHead& head, int) -> auto& { return head.keys[s]; };
      for_tiles<kFloatRows>(in_bytes.count, kFloatRows, [&]<int kRows>(int row) {
        add_slab<kRows>(bytes, in_bytes, row, s, pages, ahead);
      });
      if (in_words.count == 0) continue;
      KeyWords unpacked[kSpanPages];
      const auto words = [&](const IntegerHead&, int page) -> auto& { return unpacked[page]; };
      for (int p = pages.first; p < pages.end; ++p) {
        const IntegerHead head(span_.layout, span_.pages[p]);
        unpacked[p].fill(head.keys[s], head.residuals(s));
      }
      for_tiles<kFloatRows>(in_words.count, kFloatRows, [&]<int kRows>(int row) {
        add_slab<kRows>(words, in_words, row, s, pages, ahead);
      });
    }
  }

 private:
  template <int kRows, int kWide, class Vector>
  [[gnu::always_inline]] static void multiply(const KeySlab& keys, int slot,
                                              const QuerySlab* const (&queries)[kRows],
                                              Vector (&dots)[kRows][kWide],
                                              const Lookahead& ahead) {
    unrolled<kQuads>([&]<int kQuad>() __attribute__((always_inline)) {
      Vector codes[kWide];
      for (int h = 0; h < kWide; ++h)
        codes[h] = dot_weights(load_quads(keys.quads[kQuad][slot + h * kLanes]));
      ahead.touch(kQuad, kWide);
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        const ActivationBlock& query = queries[r]->bytes;
        const Vector x = splat_quad(query.values + 4 * kQuad);
        for (int h = 0; h < kWide; ++h) {
          if constexpr (kSumsInWords) {
            add_to_runs<kQuad>(dots[r][h], codes[h], x, query);
            if (kQuad + 1 == kQuads) dots[r][h] = pair_sums(dots[r][h]);
          } else {
            dots[r][h] = dot4(kQuad ? dots[r][h] : dot_start(query.offset), codes[h], x);
          }
        }
      }
    });
  }

  template <int kRows, int kWide>
  [[gnu::always_inline]] static void multiply(const KeyWords& keys, int slot,
                                              const QuerySlab* const (&queries)[kRows],
                                              I32 (&dots)[kRows][kWide], const Lookahead& ahead) {
    Sums<kRows, kWide>::each([&](int r, int h) { dots[r][h] = splat(queries[r]->word_offset); });
#pragma GCC unroll 1
    for (int quad = 0; quad < kQuads; ++quad) {
      ahead.touch(quad, kWide);
      unrolled<2>([&]<int kPair>() __attribute__((always_inline)) {
        I32 pairs[kWide];
        for (int h = 0; h < kWide; ++h)
          pairs[h] = load_pairs(keys.pairs[2 * quad + kPair][slot + h * kLanes]);
#pragma GCC unroll 16
        for (int r = 0; r < kRows; ++r) {
          const I32 x = splat_quad(queries[r]->words + 4 * quad + 2 * kPair);
          for (int h = 0; h < kWide; ++h) dots[r][h] = dot2(dots[r][h], pairs[h], x);
        }
      });
    }
  }

  // Adds one slab's share to a tile of queries' scores.
  template <int kRows, class Keys>
  [[gnu::noinline]] void add_slab(const Keys keys_of, const QueryList& list, int row, int slab,
                                  PageRange pages, Lookahead& shared_ahead) const {
    static_assert(kSpanPages == kQuads, "each quad's turn prefetches from one page");
    constexpr int kWide = kFloatWide<kRows>;
    Lookahead ahead = shared_ahead;  // A copy stays in registers.
    const QuerySlab* queries[kRows];
    for (int r = 0; r < kRows; ++r) queries[r] = list.queries[row + r] + slab;
    for (int p = pages.first; p < pages.end; ++p) {
      const IntegerHead head(span_.layout, span_.pages[p]);
#pragma GCC unroll 1
      for (int slot = 0; slot < kPageTokens; slot += kWide * kLanes) {
        I32 dots[kRows][kWide];
        multiply(keys_of(head, p), slot, queries, dots, ahead);
        ahead.pass(kWide);
        F32 scales[kWide];
        for (int h = 0; h < kWide; ++h) scales[h] = load(head.key_scales[slab] + slot + h * kLanes);
        const auto write = [&](auto f) __attribute__((always_inline)) {
          Sums<kRows, kWide>::each([&](int r, int h) __attribute__((always_inline)) {
            float* out = list.scores[row + r] + p * kPageTokens + slot + h * kLanes;
            store(out, f(to_float(dots[r][h]), scales[h], out));
          });
        };
        if (slab == 0) {
          write([](F32 dot, F32 scale, float*) { return dot * scale; });
        } else {
          write([](F32 dot, F32 scale, float* sum) { return fma(dot, scale, load(sum)); });
        }
      }
    }
    shared_ahead = ahead;
  }

  const Span& span_;
  alignas(kLine) float squared_scales_[kSpanTokens];
  Sight sight_ = {};         // The latest one,
  float largest_scale_ = 0;  // and the largest of its keys' scales.
};

}  // namespace
}  // namespace rorqual
