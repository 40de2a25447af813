// Activations for instruction sets that add byte products in 32 bits: a float scale for every 32,
// or for every group of weights if that is smaller.
#pragma once

#include "tile.h"

namespace jaxinfer {

template <int kGroup>
struct ScaledBlock {
  static constexpr int kInputs = std::min(32, kGroup);

  int8_t values[kInputs];
  int32_t offset;  // cancels the 128 that was added to the weights
  float scale;

  // Of the activations as they are rounded.
  float sum() const { return offset / -128 * scale; }

  static float row_scale(const float*, int64_t) { return 1; }

  JAXINFER_INLINE void fill(const float* __restrict x, float) {
    const float peak = peak_of(x, kInputs), inverse = 127 / peak;
    int32_t sum = 0;
    for (int i = 0; i < kInputs; ++i) {
      const int32_t value = bit_cast<uint32_t>(x[i] * inverse + kRoundingShift) & 0xFF;
      sum += values[i] = int8_t(value);
    }
    offset = -128 * sum;
    scale = peak * (1.f / 127);
  }
};

}  // namespace jaxinfer
