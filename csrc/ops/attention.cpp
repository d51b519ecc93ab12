// Grouped-query attention, where each KV head caches its own keys and values.
#include "ops/attention.h"

#include "ops/entries.h"

namespace rorqual::ops {
namespace {

struct AttendHeads : Attend {
  void query(const Kernels& kernels, int row, int head_index, float* out) const override {
    const float factor = query_scales ? scale * *query_scales->floats(row) : scale;
    prepare(kernels, row, head_index, query_norm, factor, out);
  }

  void cache(const Kernels& kernels, int row, int kv_head, void* page, int slot) const override {
    const int key_head = kv_heads * group + kv_head;
    float key[kMaxHeadDim], value[kMaxHeadDim];
    prepare(kernels, row, key_head, key_norm, 1, key);
    copy(qkv->floats(row) + (key_head + (has_values ? kv_heads : 0)) * dim, value);
    if (value_norm) {
      kernels.rms_norm(value, value_norm->gain.data(), head.padded_dim, dim, value_norm->epsilon,
                       value);
    }
    kernels.cache(layout(kv_head), page, slot, key, value);
  }

  void copy(const float* x, float* out) const {
    std::fill(std::copy_n(x, dim, out), out + head.padded_dim, 0.0f);
  }

  // Applies the norm, RoPE and the scale to a query or a key.
  void prepare(const Kernels& kernels, int row, int head_index, const std::optional<RmsNorm>& norm,
               float factor, float* out) const {
    const float* x = qkv->floats(row) + head_index * dim;
    float normed[kMaxHeadDim];
    if (norm) {
      copy(x, normed);
      kernels.rms_norm(normed, norm->gain.data(), head.padded_dim, dim, norm->epsilon, normed);
      x = normed;
    }
    const int rotated = angles ? angles->width : 0;
    if (angles) kernels.rotate(x, angles->floats(row), rotated, factor, out);
    std::transform(x + rotated, x + dim, out + rotated, [factor](float v) { return v * factor; });
    std::fill(out + dim, out + head.padded_dim, 0.0f);
  }

  RowsRef qkv, angles, query_scales;
  std::optional<RmsNorm> query_norm, key_norm, value_norm;
  bool has_values;  // Otherwise the keys serve, as they are before their norm and RoPE.
};

// Each token's blocks are gathered into spans, as if they were all of its context.
struct AttendSelected : AttendHeads {
  void schedule(const Pass& pass) override {
    pass.step.add(pass.rows * kv_heads,
                  [this, &pass](int task) { attend_row(pass, task / kv_heads, task % kv_heads); });
    schedule_padding(pass);
  }

  void attend_row(const Pass& pass, int row, int kv_head) const {
    const int seen = pass.step.positions[row] + 1, whole = seen / size;
    const int chosen = std::min(whole, selection->width), keys = chosen * size + seen % size;
    const size_t pitch = head_bytes(head), span_floats = kSpanPages * pitch / sizeof(float);
    float* room = scratch(span_floats + size_t(group) * (2 * stride() + head.padded_dim));
    float *total = room + span_floats, *latest = total + group * stride();
    float* queries = latest + group * stride();
    for (int g = 0; g < group; ++g) {
      query(pass.kernels, row, kv_head * group + g, queries + g * head.padded_dim);
      pass.kernels.encode_query(head, queries + g * head.padded_dim);
    }
    std::byte* gathered = reinterpret_cast<std::byte*>(room);
    Span span{head, {}, {}};
    for (int p = 0; p < kSpanPages; ++p) span.pages[p] = span.next[p] = gathered + p * pitch;

    for (int first = 0; first < keys; first += kSpanTokens) {
      const int count = std::min(keys - first, kSpanTokens);
      for (int at = 0; at < count; at += size) {
        const int nth = (first + at) / size;
        const float block = nth < chosen ? selection->floats(row)[nth] : whole;
        const int source = (0 <= block && block < whole ? int(block) : (seen - 1) / size) * size;
        const uint8_t* page = page_of(pass, slice, row, source) + kv_head * head_pitch;
        for (int i = 0; i < size; ++i) {
          pass.kernels.copy_slot(layout(kv_head), page, source % kPageTokens + i,
                                 gathered + at / kPageTokens * pitch, at % kPageTokens + i);
        }
      }
      Sight sights[kMaxGroup];
      std::fill_n(sights, group, Sight{0, count, false});
      pass.kernels.attend(span, queries, sights, group, first ? latest : total);
      for (int g = 0; first && g < group; ++g) {
        pass.kernels.merge(total + g * stride(), latest + g * stride(), head.padded_dim);
      }
    }
    finish(pass, Tile{.count = 1, .rows = {row}}, kv_head, total);
  }

  RowsRef selection;
  int size;  // Of a block.
};

}  // namespace

size_t slice_bytes(int kv_heads, int head_dim, KvFormat format) {
  require(0 < kv_heads && kv_heads <= 4096, "attend: the head counts are out of range");
  require(0 < head_dim && head_dim <= kMaxHeadDim && head_dim % 2 == 0,
          "attend: the head size must be even and at most 1024");
  return kv_heads * head_bytes({format, padded(head_dim)});
}

static void append_heads(std::shared_ptr<AttendHeads> op, Program& program, RowsRef out,
                         RowsRef qkv, RowsRef angles, int heads, int kv_heads, int head_dim,
                         float scale, KvFormat format, Slice slice,
                         std::optional<RmsNorm> query_norm, std::optional<RmsNorm> key_norm,
                         std::optional<std::vector<float>> sinks,
                         std::optional<float> value_epsilon, RowsRef query_scales) {
  const size_t bytes = slice_bytes(kv_heads, head_dim, format);
  require(0 <= heads && heads <= 4096 && heads % kv_heads == 0 && heads / kv_heads <= kMaxGroup,
          "attend: the head counts are out of range");
  const int kv_size = kv_heads * head_dim, beyond_queries = qkv->width - heads * head_dim;
  require((beyond_queries == 0 || beyond_queries == kv_size || beyond_queries == 2 * kv_size) &&
              (out ? out->width : 0) == heads * head_dim &&
              (!angles || (angles->width <= head_dim && angles->width % 2 == 0)),
          "attend: the shapes differ");
  require(!sinks || sinks->size() == size_t(heads), "attend: the sinks do not fit the heads");
  require(qkv->has_floats && (!angles || angles->has_floats) &&
              (!query_scales || query_scales->has_floats) &&
              (!out || out->has_floats || head_dim % kBlock == 0),
          "attend: a buffer holds no floats");
  for (const RowsRef& rows : {out, qkv, angles, query_scales}) {
    if (rows) program.check_capacity(*rows);
  }

  for (std::optional<RmsNorm>* norm : {&query_norm, &key_norm}) {
    if (!*norm) continue;
    require((*norm)->gain.size() == size_t(head_dim), "attend: a norm does not fit the heads");
    (*norm)->gain.resize(padded(head_dim));
  }

  op->out = out;
  op->qkv = qkv;
  op->angles = angles;
  op->query_norm = query_norm;
  op->key_norm = key_norm;
  op->query_scales = query_scales;
  if (value_epsilon) op->value_norm = {std::vector(padded(head_dim), 1.0f), *value_epsilon};
  op->caches = beyond_queries > 0;
  op->has_values = beyond_queries > kv_size;
  op->kv_heads = kv_heads;
  op->group = heads / kv_heads;
  op->dim = head_dim;
  op->head = {format, padded(head_dim)};
  op->head_pitch = head_bytes(op->head) - residual_bytes(op->head);
  op->slice = slice;
  op->sinks.resize(sinks ? heads * op->stride() : 0);
  for (int h = 0; sinks && h < heads; ++h) {
    float* tail = &op->sinks[h * op->stride() + op->head.padded_dim];
    tail[0] = (*sinks)[h] * std::numbers::log2e_v<float>;
    tail[1] = 1;
  }
  Attend::append(program, op, scale, bytes);
}

void attend(Program& program, RowsRef out, RowsRef qkv, RowsRef angles, int heads, int kv_heads,
            int head_dim, float scale, KvFormat format, Slice slice,
            std::optional<RmsNorm> query_norm, std::optional<RmsNorm> key_norm,
            std::optional<std::vector<float>> sinks, std::optional<float> value_epsilon,
            RowsRef query_scales) {
  append_heads(std::make_shared<AttendHeads>(), program, out, qkv, angles, heads, kv_heads,
               head_dim, scale, format, slice, query_norm, key_norm, sinks, value_epsilon,
               query_scales);
}

void attend_selected(Program& program, RowsRef out, RowsRef queries, RowsRef angles, int heads,
                     int kv_heads, int head_dim, float scale, KvFormat format, Slice slice,
                     std::optional<RmsNorm> query_norm, RowsRef selection, int block_size) {
  require(queries->width == out->width && !slice.window && selection->has_floats &&
              block_size > 0 && kPageTokens % block_size == 0,
          "attend_selected: the shapes differ");
  program.check_capacity(*selection);
  const auto op = std::make_shared<AttendSelected>();
  op->selection = selection;
  op->size = block_size;
  append_heads(op, program, out, queries, angles, heads, kv_heads, head_dim, scale, format, slice,
               query_norm, {}, {}, {}, nullptr);
}

}  // namespace rorqual::ops
