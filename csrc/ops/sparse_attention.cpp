// Attention over a window and over chosen entries of a compressed cache, and the writing of both.
#include <numbers>

#include "ops/entries.h"
#include "ops/row_wise.h"

namespace rorqual::ops {
namespace {

void check_turning(const Rows& angles, int dim) {
  require(angles.width % 2 == 0 && angles.width <= dim, "the angles do not fit");
}

// The first token of a pair waits in its page, so a hit or a rejected draft finds it there.
struct Compress : Op {
  void schedule(const Pass& pass) override {
    pass.for_rows([this, &pass](int row) {
      if (pass.step.positions[row] % 2 == 0)
        std::copy_n(x->floats(row), x->width, first_of_pair(pass, row));
    });
    pass.for_rows([this, &pass](int row) { pool(pass, row); });
  }

  float* first_of_pair(const Pass& pass, int row) const {
    const int position = pass.step.positions[row];
    return reinterpret_cast<float*>(page_of(pass, pending, row, position)) +
           position % kPageTokens / 2 * x->width;
  }

  void pool(const Pass& pass, int row) const {
    const int dim = out->width, position = pass.step.positions[row];
    float* pooled = scratch(dim);
    std::fill_n(pooled, dim, 0.0f);
    if (position % 2 && position > pass.step.chunk_of[row]->attention_start) {
      const float *a = first_of_pair(pass, row), *b = x->floats(row);
      pass.kernels.add_scaled(b + dim, a + dim, -1, dim, pooled);
      pass.kernels.exponentiate(pooled, dim, 0, 1, pooled);
      for (int i = 0; i < dim; ++i) {
        const float share = 1 / (1 + pooled[i]);
        pooled[i] = a[i] * share + b[i] * (pooled[i] * share);
      }
    }
    out->write(pass.kernels, row, 0, pooled, dim);
  }

  RowsRef out, x;
  Slice pending;
};

struct CacheEntries : Op {
  void schedule(const Pass& pass) override {
    pass.for_rows([this, &pass](int row) {
      const int position = pass.step.positions[row];
      if ((position + 1) % entries.ratio == 0 && position >= pass.step.chunk_of[row]->kept) {
        write(pass, row, position / entries.ratio);
      }
    });
  }

  const float* turned(const Rows& x, int row) const {
    float* values = scratch(x.width);
    std::copy_n(x.floats(row), x.width, values);
    turn_tail(values, x.width, angles->floats(row), angles->width);
    return values;
  }

  void write(const Pass& pass, int row, int entry) const {
    write_entry(turned(*rows, row), entries.dim, entry_at(pass, entries, row, entry));
    const float* key = turned(*keys, row);
    IndexBlock* block = keys_at(pass, entries, row, entry);
    for (int at = 0, lane = entry % kLanes; at < entries.index_dim; at += kBlock, ++block) {
      uint8_t codes[kBlock];
      block->exponents[lane] = round_for_index(key + at, codes);
      for (int i = 0; i < kLanes; ++i)
        block->codes[i / 4][lane][i % 4] = codes[i] | codes[i + kLanes] << 4;
    }
  }

  RowsRef rows, keys, angles;
  Entries entries;
};

struct AttendSparse : Op {
  void schedule(const Pass& pass) override {
    pass.for_rows([this, &pass](int row) {
      float* key = scratch(dim());
      std::copy_n(kv->floats(row), dim(), key);
      turn_tail(key, dim(), angles->floats(row), angles->width);
      write_window_row(key, dim(), window_row(pass, row, pass.step.positions[row]));
    });
    if (!out || !pass.rows) return;
    // Each task widens all of a token's rows, so heads are divided only to keep the threads busy.
    const int heads = sinks.size(), parts = std::min(heads, divide_up(pass.threads, pass.rows));
    pass.step.add(pass.rows * parts, [this, &pass, heads, parts](int task) {
      const int part = task % parts;
      attend(pass, task / parts, heads * part / parts, heads * (part + 1) / parts);
    });
  }

  int dim() const { return kv->width; }

  uint8_t* window_row(const Pass& pass, int row, int position) const {
    return page_of(pass, window, row, position) + position % kPageTokens * window_row_bytes(dim());
  }

  Gathered gather(const Pass& pass, int row) const {
    thread_local std::vector<const uint8_t*> rows;
    const Chunk& chunk = *pass.step.chunk_of[row];
    const int position = pass.step.positions[row];
    const int begin = std::max(chunk.first_key(position, window.window),
                               late ? std::min(chunk.decoder_start, position) : 0);
    rows.clear();
    for (int key = begin; key < chunk.end_key(position, 0); ++key)
      rows.push_back(window_row(pass, row, key));
    const int window_rows = rows.size();
    for (int i = 0; selection && i < selection->width; ++i) {
      const float entry = selection->floats(row)[i];
      if (!(0 <= entry && entry < visible(pass, *entries, row))) break;
      rows.push_back(entry_at(pass, *entries, row, entry));
    }
    return {rows.data(), window_rows, int(rows.size()), dim()};
  }

  void attend(const Pass& pass, int row, int first_head, int end_head) const {
    constexpr float kBase = std::numbers::log2e_v<float>;
    const int heads = end_head - first_head, dim = this->dim(), stride = dim + kPartialTail;
    float* scaled = scratch(size_t(heads) * (dim + stride) + kLanes * (dim + kLanes));
    float* partials = scaled + heads * dim;
    pass.kernels.add_scaled(nullptr, queries->floats(row) + first_head * dim, scale * kBase,
                            heads * dim, scaled);
    std::fill_n(partials, heads * stride, 0.0f);
    for (int h = 0; h < heads; ++h) {
      turn_tail(scaled + h * dim, dim, angles->floats(row), angles->width);
      partials[h * stride + dim] = sinks[first_head + h] * kBase;  // One key so far, of value zero.
      partials[h * stride + dim + 1] = 1;
    }
    pass.kernels.attend_sparse(gather(pass, row), scaled, heads, partials,
                               partials + heads * stride);
    for (int h = first_head; h < end_head; ++h, partials += stride) {
      pass.kernels.add_scaled(nullptr, partials, 1 / partials[dim + 1], dim, partials);
      turn_tail(partials, dim, angles->floats(row), angles->width, -1);  // Values had RoPE too.
      out->write(pass.kernels, row, h * dim, partials, dim);
    }
  }

  RowsRef out, queries, kv, angles, selection;
  Slice window;
  bool late;
  float scale;
  std::vector<float> sinks;
  std::optional<Entries> entries;
};

}  // namespace

size_t window_bytes(int dim) {
  require(0 < dim && dim <= 1 << 14 && dim % kBlock == 0, "a head's size does not fit its blocks");
  return kPageTokens * window_row_bytes(dim);
}

size_t pending_bytes(int dim) {
  window_bytes(dim);
  return kPageTokens / 2 * 2 * dim * sizeof(float);
}

size_t entries_bytes(int ratio, int dim, int index_dim) {
  window_bytes(dim);
  require((ratio == 1 || ratio == 2) && 0 < index_dim && index_dim % kBlock == 0 &&
              index_dim <= kMostIndexBlocks * kBlock,
          "the entries' shape is out of range");
  const size_t count = kPageTokens / ratio;
  return count * entry_bytes(dim) + count / kLanes * index_dim / kBlock * sizeof(IndexBlock);
}

void compress(Program& program, RowsRef out, RowsRef x, Slice pending) {
  check_floats(program, {x});
  program.check_capacity(*out);
  require(x->width == 2 * out->width && pending.window, "compress: the shapes differ");
  program.claim(pending, pending_bytes(out->width));
  const auto op = std::make_shared<Compress>();
  op->out = out;
  op->x = x;
  op->pending = pending;
  program.append(op);
}

void cache_entries(Program& program, RowsRef rows, RowsRef keys, RowsRef angles, Entries entries) {
  check_floats(program, {rows, keys, angles});
  check_turning(*angles, std::min(entries.dim, entries.index_dim));
  require(rows->width == entries.dim && keys->width == entries.index_dim,
          "cache_entries: the shapes differ");
  claim(program, entries);
  const auto op = std::make_shared<CacheEntries>();
  op->rows = rows;
  op->keys = keys;
  op->angles = angles;
  op->entries = entries;
  program.append(op);
}

void attend_sparse(Program& program, RowsRef out, RowsRef queries, RowsRef kv, RowsRef angles,
                   Slice window, float scale, std::vector<float> sinks,
                   std::optional<Entries> entries, RowsRef selection) {
  check_floats(program, {queries, kv, angles, selection});
  check_turning(*angles, kv->width);
  require(window.window && bool(out) == bool(queries) && bool(entries) == bool(selection) &&
              (!out ||
               (out->width == queries->width && size_t(out->width) == sinks.size() * kv->width)) &&
              (!entries || entries->dim == kv->width),
          "attend_sparse: the shapes differ");
  if (out) program.check_capacity(*out);
  if (entries) claim(program, *entries);
  program.claim(window, window_bytes(kv->width));
  const auto op = std::make_shared<AttendSparse>();
  op->out = out;
  op->queries = queries;
  op->kv = kv;
  op->angles = angles;
  op->selection = selection;
  op->window = window;
  op->late = program.late_only;
  op->scale = scale;
  op->sinks = std::move(sinks);
  op->entries = entries;
  program.append(op);
}

}  // namespace rorqual::ops
