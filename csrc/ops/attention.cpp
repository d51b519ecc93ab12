// Paged causal attention. New keys go into the cache first and are read back from there, so a key
// is the same rounded value whether it was computed in this step or long ago.
#include <algorithm>
#include <numbers>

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
    step.add(step.pieces.size() * kv_heads, [this, &pass](int task) { attend(pass, task); });
    step.add(step.split_tiles.size() * kv_heads, [this, &pass](int task) {
      merge(pass, *pass.step.split_tiles[task / kv_heads], task % kv_heads);
    });
    if (heads_are_blocks()) return;
    pass.for_rows([this, &pass](int row) {
      std::fill(out->floats(row) + out->width, out->floats(row) + out->stride, 0.0f);
      if (out->has_blocks) pass.kernels.quantize(out->floats(row), out->stride, out->blocks(row));
    });
  }

  bool heads_are_blocks() const { return dim == head.padded_dim; }
  int stride() const { return head.padded_dim + kPartialTail; }

  std::byte* slice(const Step& step, const Tile& tile, int page, int kv_head) const {
    return step.pages[tile.pages[page]] + page_offset + kv_head * head_bytes(head);
  }

  // A short span repeats its last page.
  void locate(const Step& step, const Tile& tile, int span, int kv_head, const void** pages) const {
    const int last_page = (tile.start + tile.count - 1) / kPageTokens;
    for (int p = 0; p < kSpanPages; ++p) {
      pages[p] = slice(step, tile, std::min(span * kSpanPages + p, last_page), kv_head);
    }
  }

  // One result for each of the tile's tokens and the KV head's queries.
  float* partials(const Step& step, const Tile& tile, int span, int kv_head) const {
    const size_t index =
        (tile.first_partial + size_t(span) * tile.count) * kv_heads + size_t(kv_head) * tile.count;
    return &step.partials[index * group * stride()];
  }

  void rotate(const Kernels& kernels, int row, int head_index, float factor, float* rotated) const {
    kernels.rotate(qkv->floats(row) + head_index * dim, angles->floats(row), dim, factor, rotated);
    std::fill(rotated + dim, rotated + head.padded_dim, 0.0f);
  }

  void cache(const Pass& pass, const Tile& tile, int kv_head) const {
    const int key_head = kv_heads * group + kv_head, value_head = key_head + kv_heads;
    float key[kMaxHeadDim], value[kMaxHeadDim];
    std::fill(value + dim, value + head.padded_dim, 0.0f);
    for (int t = 0; t < tile.count; ++t) {
      const int row = tile.rows[t], position = tile.start + t;
      rotate(pass.kernels, row, key_head, 1, key);
      std::copy_n(qkv->floats(row) + value_head * dim, dim, value);
      pass.kernels.cache(head, slice(pass.step, tile, position / kPageTokens, kv_head),
                         position % kPageTokens, key, value);
    }
  }

  void attend(const Pass& pass, int task) const {
    const Step& step = pass.step;
    const int pieces = step.pieces.size(), kv_head = task / pieces;
    const Piece& piece = step.pieces[task % pieces];
    const Tile& lead = *piece.tiles[0];
    const int count = piece.tokens * group, most = Tile::kTokens * group;
    float* total = scratch(size_t(most) * (2 * stride() + head.padded_dim));
    float* latest = total + most * stride();
    float* queries = latest + most * stride();
    int positions[Tile::kTokens], tokens = 0;
    for (const Tile* tile : piece.members()) {
      for (int t = 0; t < tile->count; ++t, ++tokens) {
        positions[tokens] = tile->start + t;
        for (int g = 0; g < group; ++g) {
          rotate(pass.kernels, tile->rows[t], kv_head * group + g, scale,
                 queries + (tokens * group + g) * head.padded_dim);
        }
      }
    }

    for (int s = piece.first_span; s < piece.end_span; ++s) {
      Span span{head, {}, {}};
      locate(step, lead, s, kv_head, span.pages);
      if (s + 1 < piece.end_span) {
        locate(step, lead, s + 1, kv_head, span.next);
      } else {  // This thread's next task is most likely the following one.
        const Piece& next = step.pieces[(task + 1) % pieces];
        locate(step, *next.tiles[0], next.first_span, (task + 1) / pieces % kv_heads, span.next);
      }
      const int first = first_query(lead, s);
      int visible[Tile::kTokens * kMaxGroup];
      for (int t = first / group; t < tokens; ++t) {
        std::fill_n(visible + t * group, group,
                    std::min(kSpanTokens, positions[t] + 1 - s * kSpanTokens));
      }
      float* results = s == piece.first_span ? total : latest;
      pass.kernels.attend(span, queries + first * head.padded_dim, visible + first, count - first,
                          results + first * stride());
      if (results == latest) fold(pass, lead, s, latest, total);
    }

    if (!lead.is_split()) return finish(pass, lead, kv_head, total);
    for (const Tile* tile : piece.members()) {
      const int floats = tile->count * group * stride();
      std::copy_n(total, floats, partials(step, *tile, piece.first_span, kv_head));
      total += floats;
    }
  }

  // The tile's earlier queries may lie before a span. This is the first that does not.
  int first_query(const Tile& tile, int span) const {
    return std::max(0, span * kSpanTokens - tile.start) * group;
  }

  void merge(const Pass& pass, const Tile& tile, int kv_head) const {
    float* total = partials(pass.step, tile, 0, kv_head);
    for (int s = 1; s < tile.spans(); ++s) {
      fold(pass, tile, s, partials(pass.step, tile, s, kv_head), total);
    }
    finish(pass, tile, kv_head, total);
  }

  void fold(const Pass& pass, const Tile& tile, int span, const float* part, float* total) const {
    for (int q = first_query(tile, span); q < tile.count * group; ++q) {
      pass.kernels.merge(total + q * stride(), part + q * stride(), head.padded_dim);
    }
  }

  void finish(const Pass& pass, const Tile& tile, int kv_head, float* total) const {
    for (int t = 0; t < tile.count; ++t) {
      for (int g = 0; g < group; ++g, total += stride()) {
        const int column = (kv_head * group + g) * dim;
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

  RowsRef out, qkv, angles;
  int kv_heads, group;  // A group of query heads shares each KV head.
  int dim;
  HeadLayout head;
  float scale;
  size_t page_offset;
};

}  // namespace

void attend(Program& program, RowsRef out, RowsRef qkv, RowsRef angles, int heads, int kv_heads,
            int head_dim, float scale, KvFormat format) {
  require(0 < kv_heads && kv_heads <= heads && heads <= 4096 && heads % kv_heads == 0 &&
              heads / kv_heads <= kMaxGroup,
          "attend: the head counts are out of range");
  require(0 < head_dim && head_dim <= kMaxHeadDim && head_dim % 2 == 0,
          "attend: the head size must be even and at most 1024");
  require(qkv->width == (heads + 2 * kv_heads) * head_dim && out->width == heads * head_dim &&
              angles->width == head_dim,
          "attend: the shapes differ");
  require(!program.reads_only, "attend: every token must reach the cache");
  require(qkv->has_floats && angles->has_floats && (out->has_floats || head_dim % kBlock == 0),
          "attend: a buffer holds no floats");
  for (const RowsRef& rows : {out, qkv, angles}) program.check_capacity(*rows);

  const auto op = std::make_shared<Attend>();
  op->out = out;
  op->qkv = qkv;
  op->angles = angles;
  op->kv_heads = kv_heads;
  op->group = heads / kv_heads;
  op->dim = head_dim;
  op->head = {format, padded(head_dim)};
  op->scale = scale * std::numbers::log2e_v<float>;
  op->page_offset = program.used_bytes();
  program.layer_bytes.push_back(kv_heads * head_bytes(op->head));
  program.partial_floats = std::max(program.partial_floats, size_t(heads) * op->stride());
  program.append(op);
}

}  // namespace rorqual::ops
