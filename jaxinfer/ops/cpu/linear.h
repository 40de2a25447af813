// y = x @ weight.T, for float weights in plain row-major order.
#pragma once

#include "dot.h"
#include "matmul.h"
#include "parallel.h"

namespace jaxinfer {

template <class Product>
void linear(const Workers& workers, const Matmul& m, const typename Product::Right* weight) {
  using Right = typename Product::Right;
  // A panel of weights and a block of rows stay in the L2 cache together.
  constexpr int64_t kPanelColumns = 16, kBlockRows = 4 * kTileRows;

  const std::vector<int64_t> rows = m.live_rows();
  const int64_t row_count = rows.size(), stride = round_up(m.inputs, kChunk);
  static thread_local Scratch<typename Product::Left> scratch;
  auto* left = scratch.reserve(row_count * stride);
  parallel_for(workers, row_count, m.input_cost(), [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) arrange_row<Product>(m.input(rows[r]), m.inputs, left + r * stride);
  });

  auto multiply = [&](int64_t first_row, int64_t column) {
    const int64_t block_rows = std::min(kBlockRows, row_count - first_row), tiles = ceil_div(block_rows, kTileRows);
    const int64_t columns = std::min<int64_t>(kTileColumns, m.outputs - column);
    const Right* right[kTileColumns];
    for (int64_t c = 0; c < kTileColumns; ++c) right[c] = weight + (column + std::min(c, columns - 1)) * m.inputs;

    for (int64_t tile = 0; tile < tiles; ++tile) {
      // Each tile fetches its share of the next four columns, so memory stays busy throughout.
      const Prefetch next{right[0] + kTileColumns * m.inputs + kTileColumns * m.inputs * tile / tiles,
                          ceil_div(kTileColumns * kChunk * sizeof(Right), tiles)};
      const int64_t row = first_row + tile * kTileRows;
      with_constant<kTileRows>(row_count - row, [&](auto count) {
        float sums[count][kTileColumns];
        dot_tile<Product, count>(left + row * stride, right, m.inputs, next, sums);
        for (int r = 0; r < count; ++r) m.output(rows[row + r], column, sums[r], columns);
      });
    }
  };

  const int64_t panel_cost = kPanelColumns * m.inputs * row_count;
  parallel_for(workers, ceil_div(m.outputs, kPanelColumns), panel_cost, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kPanelColumns; first < end * kPanelColumns; first += kPanelColumns)
      for (int64_t row = 0; row < row_count; row += kBlockRows)
        for (int64_t column = first; column < std::min(first + kPanelColumns, m.outputs); column += kTileColumns)
          multiply(row, column);
  });
}

}  // namespace jaxinfer
