// Activations for instruction sets that add byte products in 32 bits: a float scale for every 32.
#pragma once

#include "int8_layout.h"

namespace jaxinfer {

constexpr int kBlockInputs = 32;
constexpr int kBlocksPerGroup = kGroupInputs / kBlockInputs;

struct Block {
  int8_t values[kBlockInputs];
  int32_t offset;  // cancels the 128 that was added to the weights
  float scale;
};

struct RowSums {
  Vec total[kGroupVectors];
};

inline float row_scale(const float*, int64_t) { return 1; }

JAXINFER_INLINE void quantize_block(const float* __restrict x, float, Block& block) {
  const float peak = peak_of(x, kBlockInputs), inverse = 127 / peak;
  int32_t sum = 0;
  for (int i = 0; i < kBlockInputs; ++i) {
    const int32_t value = bit_cast<uint32_t>(x[i] * inverse + kRoundingShift) & 0xFF;
    sum += block.values[i] = int8_t(value);
  }
  block.offset = -128 * sum;
  block.scale = peak * (1.f / 127);
}

}  // namespace jaxinfer
