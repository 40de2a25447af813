// y = x @ weight.T, for float weights in plain row-major order.
#pragma once

#include "dot.h"
#include "matmul.h"
#include "parallel.h"

namespace jaxinfer {

template <class Product>
void linear(const Workers& workers, const Matmul& m, const typename Product::Right* weight) {
  // A panel of weights and a block of rows stay in the L2 cache together.
  constexpr int64_t kPanelColumns = 16, kBlockRows = 24;

  const std::vector<int64_t>& rows = m.wanted.rows;
  const int64_t inputs = m.in.width, stride = round_up(inputs, kChunk);
  static thread_local Scratch<typename Product::Left> scratch;
  auto* left = scratch.reserve(rows.size() * stride);
  parallel_for(workers, rows.size(), m.in.cost(), [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) arrange_row<Product>(m.input(rows[r]), inputs, left + r * stride);
  });

  auto multiply = [&](const Groups::Group& group, int64_t first_row, int64_t column) {
    const int64_t columns = std::min<int64_t>(kTileColumns, m.outputs - column);
    dot_columns<Product>(left + first_row * stride, std::min(kBlockRows, group.end - first_row),
                         weight + (group.first_column + column) * inputs, columns, inputs,
                         [&](int64_t r, const float* sums) { m.output(rows[first_row + r], column, sums, columns); });
  };

  const int64_t panels = ceil_div(m.outputs, kPanelColumns), panel_cost = kPanelColumns * inputs * m.wanted.mean_size();
  parallel_for(workers, m.wanted.groups.size() * panels, panel_cost, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      const Groups::Group& group = m.wanted.groups[panel / panels];
      const int64_t first = panel % panels * kPanelColumns;
      for (int64_t row = group.begin; row < group.end; row += kBlockRows)
        for (int64_t column = first; column < std::min(first + kPanelColumns, m.outputs); column += kTileColumns)
          multiply(group, row, column);
    }
  });
}

}  // namespace jaxinfer
