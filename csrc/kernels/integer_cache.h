// A cache of integers: how keys, values and queries are rounded.
//
// All three are rotated by a Hadamard matrix first, which spreads an outlying channel over its
// slab. No scale is shared between queries, nor by a key with any that follows it.
#pragma once

#include "kernels/rows.h"

namespace rorqual {
namespace {

// Keys and queries have two forms. As bytes they are bounded like weights and activations. As words
// they are so many times finer, and a slab's products add up in 32 bits by those same bounds.
constexpr int kKeySteps = 256, kQuerySteps = 128;
static_assert(2.0 * kKeySteps * kQuerySteps * 32767 < 0x1p31);

// The bound on a run of keys. Without residuals they take more, and leave less to the queries.
constexpr int key_norm(KvFormat format) { return format == KvFormat::kQ8 ? 254 : kWeightNorm; }

// A slab's channels. Rotating them twice multiplies them by kBlock.
struct Rotated {
  Rotated(F32 low, F32 high) : halves{low + high, low - high} {
    unrolled<4>([&]<int kBit>() {
      const F32 sign =
          from_bits(shift_left<31>(shift_right<kBit>(lane_indices())) ^ bits(splat(1.0f)));
      for (F32& x : halves) x = fma(x, sign, swap<1 << kBit>(x));
    });
  }
  explicit Rotated(const float* x) : Rotated(load(x), load(x + kLanes)) {}
  // As with halves, what is cached is finite.
  static Rotated saturated(const float* x) {
    return {saturate(load(x)), saturate(load(x + kLanes))};
  }

  F32 peaks() const { return max(abs(halves[0]), abs(halves[1])); }
  void round(F32 inverse, int32_t* out) const {
    for (int h = 0; h < kHalves; ++h)
      store_quads(out + h * kLanes, round_to_int(halves[h] * inverse));
  }

  F32 halves[kHalves];
};

// The least BFloats by which these magnitudes are within a byte's reach.
inline F32 scales_for(F32 peaks) {
  return from_bits((bits(peaks / splat(127.0f)) + splat(0xffff)) & splat(int32_t(0xffff0000)));
}

inline BFloat as_bfloat(float x) { return {uint16_t(__builtin_bit_cast(uint32_t, x) >> 16)}; }

// It takes the place of a slab of a query's floats.
struct [[gnu::may_alias]] QuerySlab {
  ActivationBlock bytes;  // All slabs are rounded alike, and only the first's scale counts.
  int16_t words[kBlock];  // In the order of `KeyWords`.
  int32_t word_offset;    // Cancels the excess of the keys' words.
  int32_t unused[2];
};
static_assert(sizeof(QuerySlab) == sizeof(float[kBlock]));

// A slab of keys as words, each kKeySteps / 2 in excess. Pair 2i is the even channels of quad i,
// and pair 2i + 1 the odd ones.
struct KeyWords {
  void fill(const KeySlab& bytes, const KeySlab* residuals) {
    const I32 odd = splat(int32_t(0xff00ff00)), even = splat(0x00ff00ff);
    const I32 middle = splat(int32_t(0x80808080));
    for (int quad = 0; quad < kQuads; ++quad) {
      for (int slot = 0; slot < kPageTokens; slot += kLanes) {
        const I32 high = load_quads(bytes.quads[quad][slot]) ^ middle;
        const I32 low = residuals ? load_quads(residuals->quads[quad][slot]) : middle;
        store_quads(pairs[2 * quad][slot], (shift_left<8>(high) & odd) ^ (low & even));
        store_quads(pairs[2 * quad + 1][slot], (high & odd) ^ (shift_right<8>(low) & even));
      }
    }
  }
  static constexpr int place(int channel) {
    return channel / 4 * 4 + channel % 2 * 2 + channel / 2 % 2;
  }

  alignas(kLine) int16_t pairs[kBlock / 2][kPageTokens][2];
};

// One KV head in one page. See HeadLayout.
struct IntegerHead {
  using Scales = BFloat[kPageTokens];

  // With `keys_only`, it ends before the values' scales.
  IntegerHead(HeadLayout layout, const void* page, bool keys_only = false)
      : slabs(layout.padded_dim / kBlock),
        key_scales(static_cast<Scales*>(const_cast<void*>(page))),
        keys(reinterpret_cast<KeySlab*>(key_scales + slabs)),
        value_scales(reinterpret_cast<BFloat*>(keys + slabs)),
        values(reinterpret_cast<ValueSlab*>(value_scales + kPageTokens)),
        end(keys_only ? reinterpret_cast<char*>(value_scales)
                      : reinterpret_cast<char*>(values + slabs)),
        residuals_(layout.format == KvFormat::kK16V8 ? reinterpret_cast<KeySlab*>(end + layout.gap)
                                                     : nullptr) {}

  KeySlab* residuals(int slab) const { return residuals_ ? residuals_ + slab : nullptr; }

  static void write_bytes(KeySlab& slab, int slot, I32 low, I32 high) {
    uint8_t bytes[kBlock];
    store(bytes, low, high);
    for (int quad = 0; quad < kQuads; ++quad)
      __builtin_memcpy(slab.quads[quad][slot], bytes + 4 * quad, 4);
  }

  void write_key(int slot, const float* key, int norm) const {
    for (int s = 0; s < slabs; ++s) {
      const Rotated x = Rotated::saturated(key + s * kBlock);
      const F32 scale = scales_for(splat(bounded_peak(x.halves[0], x.halves[1], x.peaks(), norm)));
      const F32 inverse = reciprocal_or_zero(scale) * splat(float(kKeySteps));
      key_scales[s][slot] = as_bfloat(first(scale));
      I32 codes[kHalves];  // The excess rounds their high bytes.
      for (int h = 0; h < kHalves; ++h)
        codes[h] = round_to_int(x.halves[h] * inverse) + splat(128 * kKeySteps + kKeySteps / 2);
      write_bytes(keys[s], slot, shift_right<8>(codes[0]), shift_right<8>(codes[1]));
      if (residuals_)
        write_bytes(residuals_[s], slot, codes[0] & splat(255), codes[1] & splat(255));
    }
  }

  void write_value(int slot, const float* value) const {
    F32 peaks = splat(0.0f);
    for (int s = 0; s < slabs; ++s)
      peaks = max(Rotated::saturated(value + s * kBlock).peaks(), peaks);
    const F32 scale = scales_for(splat(reduce_max(peaks))), inverse = reciprocal_or_zero(scale);
    value_scales[slot] = as_bfloat(first(scale));
    for (int s = 0; s < slabs; ++s) {
      int32_t codes[kBlock];
      Rotated::saturated(value + s * kBlock).round(inverse, codes);
      for (int c = 0; c < kBlock; ++c) values[s].quads[slot / 4][c][slot % 4] = codes[c];
    }
  }

  // Makes values of the keys' first slabs, rounded again. Here a lane is a token.
  void derive_values(int value_slabs) const {
    __builtin_memset(values + value_slabs, 0, (slabs - value_slabs) * sizeof(ValueSlab));
    F32 inverses[kHalves];
    for (int slot = 0; slot < kPageTokens; slot += kLanes) {
      F32 scale = splat(0.0f);
      for (int s = 0; s < value_slabs; ++s) scale = max(load(key_scales[s] + slot), scale);
      inverses[slot / kLanes] = reciprocal_or_zero(scale) * splat(1.0f / kKeySteps);
      float floats[kLanes];
      store(floats, scale);
      for (int i = 0; i < kLanes; ++i) value_scales[slot + i] = as_bfloat(floats[i]);
    }
    for (int s = 0; s < value_slabs; ++s) {
      KeyWords words;
      words.fill(keys[s], residuals(s));
      for (int slot = 0; slot < kPageTokens; slot += kLanes) {
        const F32 factor = load(key_scales[s] + slot) * inverses[slot / kLanes];
        for (int c = 0; c < kBlock; ++c) {
          const int at = KeyWords::place(c);
          const I32 word = dot2(splat(-kKeySteps / 2), load_pairs(words.pairs[at / 2][slot]),
                                splat(1 << at % 2 * 16));
          int8_t bytes[kLanes];
          store(bytes, round_to_int(to_float(word) * factor));
          for (int i = 0; i < kLanes; i += 4) {
            __builtin_memcpy(values[s].quads[(slot + i) / 4][c], bytes + i, 4);
          }
        }
      }
    }
  }

  int slabs;
  Scales* key_scales;  // For each slab.
  KeySlab* keys;
  BFloat* value_scales;
  ValueSlab* values;
  char* end;

 private:
  KeySlab* residuals_;  // Null for keys of one byte.
};

// The kernels that write the cache, and that encode and decode around attention.
struct IntegerCache {
  void cache(void* page, int slot, const float* key, const float* value) const {
    const IntegerHead head(layout, page);
    head.write_key(slot, key, key_norm(layout.format));
    head.write_value(slot, value);
  }

  void cache_once(void* page, int slot, const float* key) const {
    IntegerHead(layout, page, true).write_key(slot, key, key_norm(layout.format));
  }

  void expand(const void* page, int value_dim, void* out) const {
    const IntegerHead from(layout, page, true), to(alone(), out);
    __builtin_memcpy(out, page, from.end - static_cast<const char*>(page));
    if (to.residuals(0))
      __builtin_memcpy(to.residuals(0), from.residuals(0), to.slabs * sizeof(KeySlab));
    to.derive_values(value_dim / kBlock);
  }

  void copy_slot(const void* page, int slot, void* out, int out_slot) const {
    const IntegerHead from(layout, page), to(alone(), out);
    const auto copy_key = [&](const KeySlab* source, KeySlab* target) {
      for (int quad = 0; source && quad < kQuads; ++quad)
        __builtin_memcpy(target->quads[quad][out_slot], source->quads[quad][slot], 4);
    };
    to.value_scales[out_slot] = from.value_scales[slot];
    for (int s = 0; s < from.slabs; ++s) {
      to.key_scales[s][out_slot] = from.key_scales[s][slot];
      copy_key(from.keys + s, to.keys + s);
      copy_key(from.residuals(s), to.residuals(s));
      for (int c = 0; c < kBlock; ++c)
        to.values[s].quads[out_slot / 4][c][out_slot % 4] =
            from.values[s].quads[slot / 4][c][slot % 4];
    }
  }

  void encode_query(float* query) const {
    float peak = 0;
    for (float* slab = query; slab < query + layout.padded_dim; slab += kBlock) {
      const Rotated x(slab);
      const float own = activation_peak(x.halves[0], x.halves[1], 32767 / key_norm(layout.format));
      peak = own > peak ? own : peak;
      for (int h = 0; h < kHalves; ++h) store(slab + h * kLanes, x.halves[h]);
    }
    float poison = 0;
    for (float* slab = query; slab < query + layout.padded_dim; slab += kBlock) {
      const F32 low = load(slab), high = load(slab + kLanes);
      QuerySlab& out = *reinterpret_cast<QuerySlab*>(slab);
      const F32 inverse = round_activations(low, high, peak, out.bytes) * splat(float(kQuerySteps));
      poison += out.bytes.scale - out.bytes.scale;
      const I32 halves[] = {round_to_int(low * inverse), round_to_int(high * inverse)};
      int32_t words[kBlock];
      for (int h = 0; h < kHalves; ++h) store_quads(words + h * kLanes, halves[h]);
#pragma GCC unroll 32
      for (int c = 0; c < kBlock; ++c) out.words[KeyWords::place(c)] = words[c];
      uint32_t sum = 0;
      for (const int32_t word : words) sum += word;
      out.word_offset = sum * (-kKeySteps / 2);
    }
    reinterpret_cast<QuerySlab*>(query)->bytes.scale = peak * (1.0f / 127 / kBlock) + poison;
  }

  void decode_values(float* total) const {
    for (float* x = total; x < total + layout.padded_dim; x += kBlock) {
      const Rotated back(x);
      for (int h = 0; h < kHalves; ++h)
        store(x + h * kLanes, back.halves[h] * splat(1.0f / kBlock));
    }
  }

  HeadLayout alone() const { return {layout.format, layout.padded_dim}; }

  HeadLayout layout;
};

}  // namespace
}  // namespace rorqual
