// The inside of the int8 matmul in plain C++.
#pragma once

#include "int8_blocks.h"

namespace jaxinfer {

inline void add_group(const uint8_t* weights, const uint16_t* scales, const Block* blocks, int64_t rows,
                      RowSums* sums) {
  prefetch_ahead(weights, kGroupBytes);
  // Column by column and 16 bits wide, the form in which compilers vectorize a dot product.
  int16_t w[kGroupColumns][kGroupInputs];
  for (int column = 0; column < kGroupColumns; ++column) {
    uint8_t bytes[kGroupInputs];
    for (int step = 0; step < kGroupInputs / 4; ++step)
      std::memcpy(bytes + 4 * step, weights + step * kStepBytes + 4 * column, 4);
    std::copy_n(bytes, kGroupInputs, w[column]);
  }

  for (int64_t row = 0; row < rows; ++row) {
    float group[kGroupColumns] = {};
    for (int b = 0; b < kBlocksPerGroup; ++b) {
      const Block& block = blocks[b * rows + row];
      int16_t inputs[kBlockInputs];
      std::copy_n(block.values, kBlockInputs, inputs);
      for (int column = 0; column < kGroupColumns; ++column) {
        int32_t dot = block.offset;
        for (int i = 0; i < kBlockInputs; ++i) dot += w[column][b * kBlockInputs + i] * inputs[i];
        group[column] += dot * block.scale;
      }
    }
    for (int v = 0; v < kGroupVectors; ++v)
      sums[row].total[v] += load(group + v * kLanes) * load_float16(scales + v * kLanes);
  }
}

}  // namespace jaxinfer
