// Latent attention: a token caches one row, which is the key and the value of every head.
#include "ops/attention.h"

namespace rorqual::ops {
namespace {

// Heads that go over the cache together. More would spare expansions, but make fewer tasks.
constexpr int kLatentGroup = 32;

struct AttendLatent : Attend {
  void query(const Kernels& kernels, int row, int head_index, float* out) const override {
    kernels.add_scaled(nullptr, queries->floats(row) + head_index * dim, scale, dim, out);
    turn(kernels, row, turning->floats(row) + head_index * angles->width, scale, out);
  }

  void cache(const Kernels& kernels, int row, int, void* page, int slot) const override {
    float key[kMaxHeadDim];
    kernels.rms_norm(kv->floats(row), norm.gain.data(), dim, dim, norm.epsilon, key);
    turn(kernels, row, kv->floats(row) + dim, 1, key);
    kernels.cache_once(head, page, slot, key);
  }

  // Scores need a page by channel and values need it by token, so the second form is made here.
  void open(const Kernels& kernels, Span& span, float* room) const override {
    const void* latest = nullptr;
    for (int p = 0; p < kSpanPages; ++p) {
      const bool repeats = span.pages[p] == latest;
      latest = span.pages[p];
      float* expanded = room + p * room_floats / kSpanPages;
      if (!repeats) kernels.expand(head, latest, dim, expanded);
      span.pages[p] = repeats ? span.pages[p - 1] : expanded;
    }
  }

  // Fills a query's or key's last channels. Both are reordered alike, so their product is the same.
  void turn(const Kernels& kernels, int row, const float* x, float factor, float* out) const {
    const int width = angles->width;
    float apart[kMaxHeadDim];
    for (int i = 0; i < width && interleaved; ++i) apart[i % 2 * width / 2 + i / 2] = x[i];
    kernels.rotate(interleaved ? apart : x, angles->floats(row), width, factor, out + dim);
    std::fill(out + dim + width, out + head.padded_dim, 0.0f);
  }

  RowsRef queries, turning, kv, angles;
  RmsNorm norm;
  bool interleaved;
};

}  // namespace

size_t latent_bytes(int width, KvFormat format) {
  require(0 < width && width <= kMaxHeadDim && width % 2 == 0,
          "attend_latent: a row's size must be even and at most 1024");
  return key_bytes({format, padded(width)});
}

void attend_latent(Program& program, RowsRef out, RowsRef queries, RowsRef turning, RowsRef kv,
                   RowsRef angles, int heads, float scale, KvFormat format, Slice slice,
                   RmsNorm norm, bool interleaved) {
  const size_t bytes = latent_bytes(kv->width, format);
  const int rank = kv->width - angles->width;
  require(0 <= heads && heads <= 4096, "attend_latent: the head count is out of range");
  require(rank > 0 && rank % kBlock == 0, "attend_latent: the rank must be a multiple of 32");
  const auto width = [](const RowsRef& rows) { return rows ? rows->width : 0; };
  require(width(out) == heads * rank && width(queries) == heads * rank &&
              width(turning) == heads * angles->width && norm.gain.size() == size_t(rank),
          "attend_latent: the shapes differ");
  for (const RowsRef& rows : {out, queries, turning, kv, angles}) {
    if (!rows) continue;
    require(rows == out || rows->has_floats, "attend_latent: a buffer holds no floats");
    program.check_capacity(*rows);
  }

  const auto op = std::make_shared<AttendLatent>();
  op->out = out;
  op->queries = queries;
  op->turning = turning;
  op->kv = kv;
  op->angles = angles;
  op->norm = norm;
  op->interleaved = interleaved;
  op->group = kLatentGroup;
  while (heads % op->group) --op->group;
  op->kv_heads = heads / op->group;
  op->dim = rank;
  op->head = {format, kv->stride};
  op->head_pitch = 0;
  op->room_floats = kSpanPages * head_bytes(op->head) / sizeof(float);
  op->slice = slice;
  Attend::append(program, op, scale, bytes);
}

}  // namespace rorqual::ops
