// Paged attention. New keys go into the cache first and are read back from there, so a key
// is the same rounded value whether it was computed in this step or long ago.
#pragma once

#include <algorithm>
#include <numbers>

#include "ops/ops.h"

namespace rorqual::ops {

constexpr int kMaxHeadDim = 1024, kMaxGroup = 256;
constexpr int kLatestKeys = 32;  // A span with any of these is not distant.

// The work over the cache. A kind of attention says how its queries and keys come about.
struct Attend : Op {
  // Writes one head's query, times `scale`.
  virtual void query(const Kernels& kernels, int row, int head_index, float* out) const = 0;
  virtual void cache(const Kernels& kernels, int row, int kv_head, void* page, int slot) const = 0;
  // Readies the span's pages for the kernel, and may use `room_floats` for that.
  virtual void open(const Kernels&, Span&, float* /*room*/) const {}

  // Takes the fields that follow from the others, and joins the program.
  static void append(Program& program, std::shared_ptr<Attend> op, float scale, size_t bytes) {
    require(!op->caches || !program.reads_only, "attend: every token must reach the cache");
    op->scale = scale * std::numbers::log2e_v<float>;
    program.claim(op->slice, bytes);
    program.partial_floats =
        std::max(program.partial_floats, size_t(op->kv_heads) * op->group * op->stride());
    program.kv_heads = std::min(program.kv_heads, op->kv_heads);
    program.append(op);
  }

  void schedule(const Pass& pass) override {
    Step& step = pass.step;
    const Tiling& tiling = pass.tilings.at(slice.window);
    const int cached_heads = !caches ? 0 : head_pitch ? kv_heads : 1;
    const bool prepares = out && !tiling.split_tiles.empty();
    const int heads = prepares ? kv_heads : cached_heads;
    step.add(tiling.tiles.size() * heads, [=, this, &pass, &tiling](int task) {
      const int tiles = tiling.tiles.size(), kv_head = task / tiles;
      const Tile& tile = tiling.tiles[task % tiles];
      if (kv_head < cached_heads) cache_tile(pass, tiling, tile, kv_head);
      if (prepares && tile.is_split())
        encode_queries(pass, tile, kv_head, shared_queries(tiling, tile, kv_head));
    });
    if (!out) return;
    step.add(tiling.pieces.size() * kv_heads,
             [this, &pass, &tiling](int task) { attend(pass, tiling, task); });
    step.add(tiling.split_tiles.size() * kv_heads, [this, &pass, &tiling](int task) {
      merge(pass, tiling, *tiling.split_tiles[task / kv_heads], task % kv_heads);
    });
    schedule_padding(pass);
  }

  void schedule_padding(const Pass& pass) const {
    if (heads_are_blocks()) return;
    pass.for_rows([this, &pass](int row) {
      std::fill(out->floats(row) + out->width, out->floats(row) + out->stride, 0.0f);
      if (out->has_blocks) pass.kernels.quantize(out->floats(row), out->stride, out->blocks(row));
    });
  }

  bool heads_are_blocks() const { return dim % kBlock == 0; }
  HeadLayout layout(int kv_head) const {
    const size_t gap = (kv_heads - 1 - kv_head) * head_pitch + kv_head * residual_bytes(head);
    return {head.format, head.padded_dim, head_pitch ? gap : 0};
  }
  int stride() const { return head.padded_dim + kPartialTail; }

  std::byte* head_in(const Tiling& tiling, const Tile& tile, int page, int kv_head) const {
    return tiling.pages[tile.pages[page]] + slice.offset + kv_head * head_pitch;
  }

  // The nearest page in sight stands in for any that is not.
  void locate(const Tiling& tiling, const Tile& tile, int span, int kv_head,
              const void** pages) const {
    const int first = tile.begins[0] / kPageTokens;
    const int last = (tile.ends[tile.count - 1] - 1) / kPageTokens;
    for (int p = 0; p < kSpanPages; ++p) {
      pages[p] = head_in(tiling, tile, std::clamp(span * kSpanPages + p, first, last), kv_head);
    }
  }

  // One result for each of the tile's tokens and the KV head's queries.
  float* partials(const Tiling& tiling, const Tile& tile, int span, int kv_head) const {
    const size_t first = tile.first_partial + size_t(span - tile.first_span()) * tile.count;
    return &tiling.partials[(first * kv_heads + size_t(kv_head) * tile.count) * group * stride()];
  }

  // A split tile's queries are encoded once for all of its pieces.
  float* shared_queries(const Tiling& tiling, const Tile& tile, int kv_head) const {
    return partials(tiling, tile, tile.end_span(), kv_head);
  }

  void encode_queries(const Pass& pass, const Tile& tile, int kv_head, float* out) const {
    for (int t = 0; t < tile.count; ++t) {
      for (int g = 0; g < group; ++g, out += head.padded_dim) {
        query(pass.kernels, tile.rows[t], kv_head * group + g, out);
        pass.kernels.encode_query(head, out);
      }
    }
  }

  void cache_tile(const Pass& pass, const Tiling& tiling, const Tile& tile, int kv_head) const {
    for (int t = 0; t < tile.count; ++t) {
      if (const int position = tile.start + t; position >= tile.kept) {
        cache(pass.kernels, tile.rows[t], kv_head,
              head_in(tiling, tile, position / kPageTokens, kv_head), position % kPageTokens);
      }
    }
  }

  // It is empty if the span lies before the token's window, or after the token.
  static Sight sight(const Tile& tile, int token, int span) {
    const int origin = span * kSpanTokens;
    return {std::max(tile.begins[token] - origin, 0),
            std::min(tile.ends[token] - origin, kSpanTokens),
            tile.ends[token] - origin > kSpanTokens + kLatestKeys};
  }

  void attend(const Pass& pass, const Tiling& tiling, int task) const {
    const auto [piece, kv_head] = tiling.task(task, kv_heads);
    const Tile& lead = *piece.tiles[0];
    const int most = Tile::kTokens * group;
    float* total = scratch(size_t(most) * (2 * stride() + head.padded_dim) + room_floats);
    float* latest = total + most * stride();
    float* queries = latest + most * stride();
    float* next_query = queries;
    for (const Tile* tile : piece.members()) {
      const int floats = tile->count * group * head.padded_dim;
      if (tile->is_split()) {
        std::copy_n(shared_queries(tiling, *tile, kv_head), floats, next_query);
      } else {
        encode_queries(pass, *tile, kv_head, next_query);
      }
      next_query += floats;
    }

    for (int s = piece.first_span; s < piece.end_span; ++s) {
      Span span{layout(kv_head), {}, {}};
      locate(tiling, lead, s, kv_head, span.pages);
      if (s + 1 < piece.end_span) {
        locate(tiling, lead, s + 1, kv_head, span.next);
      } else {  // This thread's next task is most likely the following one.
        const auto [next, its_head] = tiling.task(task + 1, kv_heads);
        locate(tiling, *next.tiles[0], next.first_span, its_head, span.next);
      }
      open(pass.kernels, span, queries + most * head.padded_dim);
      Sight sights[Tile::kTokens * kMaxGroup];
      int first = 0, count = 0;  // Of the queries that see any of the span.
      for (const Tile* tile : piece.members()) {
        for (int t = 0; t < tile->count; ++t) {
          const Sight seen = sight(*tile, t, s);
          if (seen.end <= 0) first += group;
          if (seen.begin < seen.end) count = std::fill_n(sights + count, group, seen) - sights;
        }
      }
      float* results = s == piece.first_span ? total : latest;
      pass.kernels.attend(span, queries + first * head.padded_dim, sights, count,
                          results + first * stride());
      if (results == latest) fold(pass, lead, s, latest, total);
    }

    if (!lead.is_split()) return finish(pass, lead, kv_head, total);
    for (const Tile* tile : piece.members()) {
      const int floats = tile->count * group * stride();
      std::copy_n(total, floats, partials(tiling, *tile, piece.first_span, kv_head));
      total += floats;
    }
  }

  void merge(const Pass& pass, const Tiling& tiling, const Tile& tile, int kv_head) const {
    float* total = partials(tiling, tile, tile.first_span(), kv_head);
    for (int s = tile.first_span() + 1; s < tile.end_span(); ++s) {
      fold(pass, tile, s, partials(tiling, tile, s, kv_head), total);
    }
    finish(pass, tile, kv_head, total);
  }

  void fold(const Pass& pass, const Tile& tile, int span, const float* part, float* total) const {
    for (int t = 0; t < tile.count; ++t) {
      if (const Sight seen = sight(tile, t, span); seen.begin >= seen.end) continue;
      for (int at = t * group * stride(); at < (t + 1) * group * stride(); at += stride()) {
        if (tile.begins[t] / kSpanTokens == span) {
          std::copy_n(part + at, stride(), total + at);
        } else {
          pass.kernels.merge(total + at, part + at, head.padded_dim);
        }
      }
    }
  }

  void finish(const Pass& pass, const Tile& tile, int kv_head, float* total) const {
    for (int t = 0; t < tile.count; ++t) {
      for (int g = 0; g < group; ++g, total += stride()) {
        const int column = (kv_head * group + g) * dim;
        if (!sinks.empty()) {
          pass.kernels.merge(total, &sinks[(kv_head * group + g) * stride()], head.padded_dim);
        }
        pass.kernels.decode_values(head, total);
        const float inverse = 1 / total[head.padded_dim + 1];
        pass.kernels.add_scaled(nullptr, total, inverse, head.padded_dim, total);
        if (heads_are_blocks()) {
          out->write(pass.kernels, tile.rows[t], column, total, dim);
        } else {
          std::copy_n(total, dim, out->floats(tile.rows[t]) + column);
        }
      }
    }
  }

  RowsRef out;
  bool caches = true;   // Otherwise it attends over what an earlier layer has cached.
  int kv_heads, group;  // A group of query heads shares each KV head.
  int dim;              // Of a head of `out`.
  HeadLayout head;      // As it would lie alone.
  size_t head_pitch;    // From one KV head to the next in a page. 0 if all read the same.
  size_t room_floats = 0;
  float scale;
  Slice slice;
  std::vector<float> sinks;  // Empty, or for each head the result of one more key, without a value.
};

}  // namespace rorqual::ops
