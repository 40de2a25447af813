// y = x @ weight.T, for int8 weights in tiles of 16 columns. Each tile is one stream of memory,
// read once however many rows there are.
#pragma once

#include "matmul.h"
#include "parallel.h"

// Each of these defines how activations become bytes (Block, row_scale, quantize_block), and
// add_group(weights, scales, blocks[kBlocksPerGroup][rows], rows, sums), which adds one group's
// products to every row's total.
#if defined(JAXINFER_AVX512)
#include "int8_avx512.h"
#elif defined(JAXINFER_AVX2)
#include "int8_avx2.h"
#else
#include "int8_portable.h"
#endif

namespace jaxinfer {

// Rows go through the weights in bands, whose running sums fit the L1 cache.
constexpr int64_t kBandRows = 32;

// Writes a row's blocks, `stride` blocks apart, padded with zeros to whole groups. Returns its scale.
inline float quantize_row(const float* x, int64_t width, Block* to, int64_t stride) {
  const float scale = row_scale(x, width);
  for (int64_t at = 0; at < round_up(width, kGroupInputs); at += kBlockInputs, to += stride) {
    if (at + kBlockInputs <= width) {
      quantize_block(x + at, scale, *to);
    } else {
      float tail[kBlockInputs] = {};
      std::copy(x + std::min(at, width), x + width, tail);
      quantize_block(tail, scale, *to);
    }
  }
  return scale;
}

// weights: [tiles][groups][kGroupBytes]; scales: float16 [tiles][groups][kGroupColumns].
inline void int8_linear(const Workers& workers, const Matmul& m, const uint8_t* weights, const uint16_t* scales) {
  const std::vector<int64_t> rows = m.live_rows();
  const int64_t row_count = rows.size(), groups = ceil_div(m.inputs, kGroupInputs);
  const int64_t blocks_per_row = groups * kBlocksPerGroup;
  auto band_rows = [&](int64_t first) { return std::min(kBandRows, row_count - first); };

  std::vector<float> row_scales(row_count);
  static thread_local Scratch<Block> scratch;
  Block* blocks = scratch.reserve(row_count * blocks_per_row);  // [band][block][row of the band]
  parallel_for(workers, row_count, m.input_cost(), [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const int64_t first = r / kBandRows * kBandRows;
      row_scales[r] = quantize_row(m.input(rows[r]), m.inputs, blocks + first * blocks_per_row + r - first, band_rows(first));
    }
  });

  auto multiply = [&](int64_t tile, int64_t first) {
    const int64_t count = band_rows(first), column = tile * kGroupColumns;
    const Block* band = blocks + first * blocks_per_row;
    RowSums sums[kBandRows];
    std::fill_n(sums, count, RowSums{});
    for (int64_t group = tile * groups; group < (tile + 1) * groups; ++group, band += kBlocksPerGroup * count) {
      __builtin_prefetch(scales + (group + 8) * kGroupColumns);
      add_group(weights + group * kGroupBytes, scales + group * kGroupColumns, band, count, sums);
    }
    for (int64_t r = 0; r < count; ++r) {
      float scaled[kGroupColumns];
      for (int v = 0; v < kGroupVectors; ++v) store(scaled + v * kLanes, sums[r].total[v] * row_scales[first + r]);
      if (column + kGroupColumns <= m.outputs) m.output(rows[first + r], column, scaled, kGroupColumns);
      else m.output(rows[first + r], column, scaled, m.outputs - column);
    }
  };

  const int64_t tile_cost = kGroupColumns * m.inputs * row_count;
  parallel_for(workers, ceil_div(m.outputs, kGroupColumns), tile_cost, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile)
      for (int64_t first = 0; first < row_count; first += kBandRows) multiply(tile, first);
  });
}

}  // namespace jaxinfer
