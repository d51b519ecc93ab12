// Finds the highest of many scores without sorting them. Ties go to the earlier.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/kernels.h"

namespace rorqual::ops {

// Floats in order, as the numbers around the middle of the unsigned ones.
inline float from_order(uint32_t order) {
  return std::bit_cast<float>(order >> 31 ? order ^ 1u << 31 : ~order);
}

// Writes index(i) for the `wanted` highest scores above -infinity, in order of i, and then -1.
// It bisects on a floor, so it needs only passes that count.
template <class Index>
void keep_highest(const Kernels& k, const float* scores, int length, int wanted, Index index,
                  float* out) {
  uint32_t low = 0x00800000, high = 0xff800000;  // The lowest finite float, and infinity.
  int reaching = k.count_from(scores, length, from_order(low)), above = 0;
  while (reaching > wanted && low < high) {
    const uint32_t middle = low + (high - low + 1) / 2;
    if (const int count = k.count_from(scores, length, from_order(middle)); count >= wanted) {
      low = middle;
      reaching = count;
    } else {
      high = middle - 1;
      above = count;
    }
  }
  const float floor = from_order(low);
  int ties = reaching > wanted ? wanted - above : wanted, kept = 0;
  for (int i = 0; i < length && kept < wanted; ++i) {
    if (scores[i] > floor || (scores[i] == floor && ties-- > 0)) out[kept++] = index(i);
  }
  std::fill(out + kept, out + wanted, -1.0f);
}

}  // namespace rorqual::ops
