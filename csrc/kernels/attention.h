// Attention over one span of keys, in the cache's format. A span's result uses its own highest
// score and spans merge in order, so prefill and decode agree whichever thread takes which span.
#pragma once

#include "kernels/float_attention.h"
#include "kernels/integer_attention.h"

namespace rorqual {
namespace {

template <class F>
void with_attention(HeadLayout head, F&& f) {
  if (head.format == KvFormat::kF16) return f(FloatAttention{head.padded_dim / kBlock});
  f(IntegerAttention{head});
}

void cache(HeadLayout head, void* page, int slot, const float* key, const float* value) {
  with_attention(head, [&](auto kind) { kind.cache(page, slot, key, value); });
}

void cache_once(HeadLayout head, void* page, int slot, const float* key) {
  with_attention(head, [&](auto kind) { kind.cache_once(page, slot, key); });
}

void expand(HeadLayout head, const void* page, int value_dim, void* out) {
  with_attention(head, [&](auto kind) { kind.expand(page, value_dim, out); });
}

void copy_slot(HeadLayout head, const void* page, int slot, void* out, int out_slot) {
  with_attention(head, [&](auto kind) { kind.copy_slot(page, slot, out, out_slot); });
}

void encode_query(HeadLayout head, float* query) {
  with_attention(head, [&](auto kind) { kind.encode_query(query); });
}

void attend(const Span& span, const float* queries, const Sight* sights, int count,
            float* partials) {
  with_attention(span.layout,
                 [&](auto kind) { kind.attend(span, queries, sights, count, partials); });
}

void decode_values(HeadLayout head, float* total) {
  with_attention(head, [&](auto kind) { kind.decode_values(total); });
}

}  // namespace
}  // namespace rorqual
