// Paged causal attention. New keys go into the cache first and are read back from there, so a key
// is the same rounded value whether it was computed in this step or long ago.
#include <algorithm>

#include "ops/ops.h"

namespace rorqual::ops {
namespace {

constexpr int kMaxHeadDim = 1024, kMaxGroup = 256;

struct Attend : Op {
  void schedule(const Pass& pass) override {
    Step& step = pass.step;
    step.add(step.tiles.size() * kv_heads, [this, &pass](int task) {
      const int tiles = pass.step.tiles.size();
      cache(pass, pass.step.tiles[task % tiles], task / tiles);
    });
    step.add(step.pieces.size() * kv_heads, [this, &pass](int task) {
      const int pieces = pass.step.pieces.size();
      attend(pass, pass.step.pieces[task % pieces], task / pieces);
    });
    step.add(step.split_tiles.size() * kv_heads, [this, &pass](int task) {
      merge(pass, pass.step.tiles[pass.step.split_tiles[task / kv_heads]], task % kv_heads);
    });
    pass.for_rows([this, &pass](int row) {
      std::fill(out->floats(row) + out->width, out->floats(row) + out->stride, 0.0f);
      if (out->has_blocks) pass.kernels.quantize(out->floats(row), out->stride, out->blocks(row));
    });
  }

  int stride() const { return head.padded_dim + kPartialTail; }

  Half* slice(const Step& step, const Tile& tile, int page, int kv_head) const {
    return step.pages[tile.pages[page]] + page_offset + size_t(kv_head) * head.size;
  }

  // One result for each of the tile's tokens and the KV head's queries.
  float* partials(const Step& step, const Tile& tile, int span, int kv_head) const {
    const size_t index =
        (tile.first_partial + size_t(span) * tile.count) * kv_heads + size_t(kv_head) * tile.count;
    return &step.partials[index * group * stride()];
  }

  void rotate(int row, int head_index, float factor, float* rotated) const {
    const int half = head.dim / 2;
    const float* x = qkv->floats(row) + head_index * head.dim;
    const float *cosine = angles->floats(row), *sine = cosine + half;
    for (int i = 0; i < half; ++i) {
      rotated[i] = (x[i] * cosine[i] - x[half + i] * sine[i]) * factor;
      rotated[half + i] = (x[half + i] * cosine[i] + x[i] * sine[i]) * factor;
    }
  }

  void cache(const Pass& pass, const Tile& tile, int kv_head) const {
    const int key_head = kv_heads * group + kv_head, value_head = key_head + kv_heads;
    float values[kMaxHeadDim];
    Half key[kMaxHeadDim];
    std::fill(values + head.dim, values + head.padded_dim, 0.0f);
    for (int t = 0; t < tile.count; ++t) {
      const int row = tile.rows[t], slot = (tile.start + t) % kPageTokens;
      Half* page = slice(pass.step, tile, (tile.start + t) / kPageTokens, kv_head);
      rotate(row, key_head, 1, values);
      pass.kernels.narrow(values, head.padded_dim, key);
      for (int i = 0; i < head.dim; ++i) page[i * kPageTokens + slot] = key[i];
      std::copy_n(qkv->floats(row) + value_head * head.dim, head.dim, values);
      for (int i = 0; i < head.padded_dim; i += kPanel) {
        pass.kernels.narrow(values + i, kPanel,
                            page + head.values + i * kPageTokens + slot * kPanel);
      }
    }
  }

  // The tile's earlier queries may lie before a span. This is the first that does not.
  int first_query(const Tile& tile, int span) const {
    return std::max(0, span * kSpanTokens - tile.start) * group;
  }

  void attend(const Pass& pass, const Step::Piece& piece, int kv_head) const {
    const Tile& tile = pass.step.tiles[piece.tile];
    const int count = tile.count * group;
    const bool split = tile.first_partial >= 0;
    float* total = scratch(size_t(count) * (2 * stride() + head.dim));
    float* latest = total + count * stride();
    float* queries = latest + count * stride();
    for (int q = 0; q < count; ++q) {
      rotate(tile.rows[q / group], kv_head * group + q % group, scale, queries + q * head.dim);
    }

    const int last_page = (tile.start + tile.count - 1) / kPageTokens;
    for (int s = piece.first_span; s < piece.end_span; ++s) {
      Span span{head, {}};
      for (int p = 0; p <= kSpanPages; ++p) {
        span.pages[p] = slice(pass.step, tile, std::min(s * kSpanPages + p, last_page), kv_head);
      }
      const int first = first_query(tile, s);
      int visible[Tile::kTokens * kMaxGroup];
      for (int q = first; q < count; ++q) {
        visible[q] = std::min(kSpanTokens, tile.start + q / group + 1 - s * kSpanTokens);
      }
      float* results = split ? partials(pass.step, tile, s, kv_head) : s == 0 ? total : latest;
      pass.kernels.attend(span, queries + first * head.dim, visible + first, count - first,
                          results + first * stride());
      if (results == latest) fold(pass, tile, s, latest, total);
    }
    if (!split) finish(tile, kv_head, total);
  }

  void merge(const Pass& pass, const Tile& tile, int kv_head) const {
    float* total = partials(pass.step, tile, 0, kv_head);
    for (int s = 1; s < tile.spans(); ++s) {
      fold(pass, tile, s, partials(pass.step, tile, s, kv_head), total);
    }
    finish(tile, kv_head, total);
  }

  void fold(const Pass& pass, const Tile& tile, int span, const float* part, float* total) const {
    for (int q = first_query(tile, span); q < tile.count * group; ++q) {
      pass.kernels.merge(total + q * stride(), part + q * stride(), head.padded_dim);
    }
  }

  void finish(const Tile& tile, int kv_head, const float* total) const {
    for (int q = 0; q < tile.count * group; ++q, total += stride()) {
      float* mixed = out->floats(tile.rows[q / group]) + (kv_head * group + q % group) * head.dim;
      const float inverse = 1 / total[head.padded_dim + 1];
      for (int i = 0; i < head.dim; ++i) mixed[i] = total[i] * inverse;
    }
  }

  RowsRef out, qkv, angles;
  int kv_heads, group;  // A group of query heads shares each KV head.
  HeadLayout head;
  float scale;
  size_t page_offset;
};

}  // namespace

void attend(Program& program, RowsRef out, RowsRef qkv, RowsRef angles, int heads, int kv_heads,
            int head_dim, float scale) {
  require(0 < kv_heads && kv_heads <= heads && heads <= 4096 && heads % kv_heads == 0 &&
              heads / kv_heads <= kMaxGroup,
          "attend: the head counts are out of range");
  require(0 < head_dim && head_dim <= kMaxHeadDim && head_dim % 2 == 0,
          "attend: the head size must be even and at most 1024");
  require(qkv->width == (heads + 2 * kv_heads) * head_dim && out->width == heads * head_dim &&
              angles->width == head_dim,
          "attend: the shapes differ");
  require(!program.reads_only, "attend: every token must reach the cache");
  for (const RowsRef& rows : {out, qkv, angles}) {
    require(rows->has_floats, "attend: a buffer holds no floats");
    program.check_capacity(*rows);
  }

  const auto op = std::make_shared<Attend>();
  op->out = out;
  op->qkv = qkv;
  op->angles = angles;
  op->kv_heads = kv_heads;
  op->group = heads / kv_heads;
  op->head = {.dim = head_dim,
              .padded_dim = padded(head_dim),
              .values = head_dim * kPageTokens,
              .size = (head_dim + padded(head_dim)) * kPageTokens};
  op->scale = scale;
  op->page_offset = program.used_bytes() / sizeof(Half);
  program.layer_bytes.push_back(sizeof(Half) * kv_heads * op->head.size);
  program.partial_floats = std::max(program.partial_floats, size_t(heads) * op->stride());
  program.append(op);
}

}  // namespace rorqual::ops
