// The recurrence of the gated delta net and of Mamba-2, one token after another.
#pragma once

#include "kernels/math.h"

namespace rorqual {
namespace {

// Added at each update, so that a state decays to this and never into subnormals, which are slow.
constexpr float kStateFloor = 1e-30f;

// One pass over some slabs. It applies the update of the token before, and reads with this one.
// Each lane is one value channel, and adds its key channels in ascending order.
template <int kSlabs, bool kUpdates, bool kReads, bool kDelta>
[[gnu::always_inline]] inline void pass(const float* from, float* to, int depth, int column,
                                        const RecurrentToken& before, const RecurrentToken& token) {
  F32 added[kSlabs], recalled[kSlabs], read[kSlabs];
  for (int s = 0; s < kSlabs; ++s) {
    if (kUpdates) added[s] = load(before.value + column + s * kLanes);
    recalled[s] = read[s] = splat(0.0f);
  }
  const F32 decay = splat(before.decay), floor = splat(kStateFloor);
  const float *written_key = before.key, *key = token.key, *query = token.query;
  for (int i = 0; i < depth; ++i) {
    for (int s = 0; s < kSlabs; ++s) {
      const int at = (s * depth + i) * kLanes;
      F32 x = load(from + at);
      if (kUpdates) store(to + at, x = fma(x, decay, fma(splat(written_key[i]), added[s], floor)));
      if (kReads && kDelta) recalled[s] = fma(x, splat(key[i]), recalled[s]);
      if (kReads) read[s] = fma(x, splat(query[i]), read[s]);
    }
  }
  for (int s = 0; s < kSlabs && kReads; ++s) {
    const int at = column + s * kLanes;
    const F32 value = load(token.value + at);
    const F32 error = kDelta ? fma(splat(-token.decay), recalled[s], value) : value;
    const F32 update = error * splat(token.strength);
    store(token.value + at, update);
    store(token.out + at, fma(update, splat(token.overlap), read[s] * splat(token.decay)));
  }
}

template <bool kDelta>
void recur_as(const Recurrence& r) {
  // Without the delta rule there is one sum for each slab, and with it two. Four hide their
  // latency.
  constexpr int kSlabs = kDelta && kRegisterBytes < 64 ? 1 : 2;
  for (int column = 0; column < r.width; column += kSlabs * kLanes) {
    const float* from = r.from + column * r.depth;
    float* to = r.to + column * r.depth;
    const RecurrentToken* t = r.tokens;
    if (t->query) pass<kSlabs, false, true, kDelta>(from, to, r.depth, column, *t, *t);
    for (++t; t < r.tokens + r.count; ++t, from = to) {
      if (t->query) {
        pass<kSlabs, true, true, kDelta>(from, to, r.depth, column, t[-1], *t);
      } else {
        pass<kSlabs, true, false, false>(from, to, r.depth, column, t[-1], *t);
      }
    }
  }
}

void recur(const Recurrence& r) { r.delta ? recur_as<true>(r) : recur_as<false>(r); }

}  // namespace
}  // namespace rorqual
