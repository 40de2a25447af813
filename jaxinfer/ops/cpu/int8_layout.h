// How int8 weights lie in memory. A group is 64 inputs of 16 columns, as bytes
// [16 steps][16 columns][4 inputs] that hold weight + 128, with a float16 scale for each column.
#pragma once

#include "simd.h"

namespace jaxinfer {

constexpr int kGroupInputs = 64;
constexpr int kGroupColumns = 16;
constexpr int kGroupVectors = kGroupColumns / kLanes;
constexpr int kStepBytes = 4 * kGroupColumns;
constexpr int kGroupBytes = kGroupInputs * kGroupColumns;

JAXINFER_INLINE void prefetch_ahead(const uint8_t* weights, int bytes) {
  constexpr int kDistance = 2048;
  JAXINFER_UNROLL
  for (int line = 0; line < bytes; line += kCacheLine) __builtin_prefetch(weights + kDistance + line);
}

// The largest magnitude, but never so small that dividing by it overflows. Compared as integers,
// NaN is the largest, and so reaches the result.
JAXINFER_INLINE float peak_of(const float* x, int64_t count) {
  int32_t peak = bit_cast<int32_t>(1e-25f);
  for (int64_t i = 0; i < count; ++i) peak = std::max(peak, bit_cast<int32_t>(x[i]) & 0x7FFFFFFF);
  return bit_cast<float>(peak);
}

}  // namespace jaxinfer
