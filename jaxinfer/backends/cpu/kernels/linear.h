// y = x @ weight.T, for float weights in plain row-major order.
#pragma once

#include "dot.h"
#include "matmul.h"
#include "panel.h"
#include "parallel.h"

namespace jaxinfer {

template <class Product>
void linear(const Workers& workers, const Matmul& m, const typename Product::Right* weight) {
  // A panel of weights and a block of rows stay in the L2 cache together.
  constexpr int64_t kPanelColumns = kLineFloats;
  constexpr int64_t kBlockRows = 24;

  const std::vector<int64_t>& rows = m.wanted.rows;
  const std::vector<Groups::Group>& groups = m.wanted.groups;
  const int64_t inputs = m.in.width;
  const int64_t stride = round_up(inputs, kChunk);
  static thread_local Scratch<typename Product::Left> scratch;
  auto* left = scratch.reserve(rows.size() * stride);
  parallel_for(workers, rows.size(), m.in.cost(), [&](int64_t begin, int64_t end) {
    auto group = groups.begin();
    for (int64_t r = begin; r < end; ++r) {
      while (group->end <= r) ++group;
      const EvenSplit blocks(group->end - group->begin, kBlockRows);
      const int64_t block = blocks.part_of(r - group->begin);
      const int64_t first = group->begin + blocks.start(block);
      arrange_left<Product>(m.input(rows[r]), inputs, r - first, blocks.size(block), left + first * stride);
    }
  });

  const int64_t panels = ceil_div(m.outputs, kPanelColumns);
  const int64_t parts = parts_for_threads(workers, groups.size() * panels, m.wanted.mean_size() / kBlockRows);

  auto multiply_panel = [&](const Groups::Group& group, int64_t first_column, int64_t part) {
    const int64_t columns = std::min(kPanelColumns, m.outputs - first_column);
    const auto* panel = weight + (group.first_column + first_column) * inputs;
    const EvenSplit blocks(group.end - group.begin, kBlockRows);
    for (int64_t block = part; block < blocks.parts(); block += parts) {
      const int64_t first = group.begin + blocks.start(block);
      const int64_t count = blocks.size(block);
      float sums[kBlockRows][kPanelColumns];
      for (int64_t column = 0; column < columns; column += kTileColumns) {
        // Each block prefetches an equal part of what follows, so memory is read at a steady rate.
        const int64_t ahead = ((blocks.parts() - 1 + block) * columns + column) * inputs / blocks.parts();
        const Prefetch prefetch(panel + kTileColumns * inputs + ahead);
        auto keep = [&](int64_t r, const float* four) { std::copy_n(four, kTileColumns, &sums[r][column]); };
        dot_columns<Product>(left + first * stride, count, panel + column * inputs, columns - column, inputs, prefetch,
                             blocks.parts(), keep);
      }
      for (int64_t r = 0; r < count; ++r) m.output(rows[first + r], first_column, sums[r], columns);
    }
  };

  const int64_t part_cost = kPanelColumns * inputs * m.wanted.mean_size() / parts;
  parallel_for(workers, groups.size() * panels * parts, part_cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t panel = i / parts;
      multiply_panel(groups[panel / panels], panel % panels * kPanelColumns, i % parts);
    }
    finish_streaming();
  });
}

// The same product for an encoder, whose passes have many rows. It takes no norm, gate or experts.
template <class T>
void linear_by_panels(const Workers& workers, const Matmul& m, const T* weight) {
  // A block of panels stays in the L2 cache, and a tile of rows in L1 while it meets each of them.
  constexpr int64_t kBlockBytes = 200'000;
  constexpr int64_t kMostColumns = 64;
  const std::vector<int64_t>& rows = m.wanted.rows;
  const int64_t count = rows.size();
  const int64_t inputs = m.in.width;
  const int64_t fitting_columns = kBlockBytes / (inputs * sizeof(float)) / kPanelWidth * kPanelWidth;
  const int64_t block_columns = std::clamp(fitting_columns, kPanelWidth, kMostColumns);

  auto multiply_block = [&](int64_t first_column, int64_t first_row, int64_t end_row) {
    const int64_t columns = std::min(block_columns, m.outputs - first_column);
    static thread_local Scratch<float> scratch;
    float* panels = scratch.reserve(block_columns * inputs);
    for (int64_t c = 0; c < columns; c += kPanelWidth)
      fill_panel(weight + (first_column + c) * inputs, columns - c, inputs, inputs, panels + c * inputs);

    for (int64_t first = first_row, tile_rows; first < end_row; first += tile_rows) {
      tile_rows = 1;
      while (tile_rows < kPanelTileRows && first + tile_rows < end_row && rows[first + tile_rows] == rows[first] + tile_rows)
        ++tile_rows;
      for (int64_t r = 0; r < tile_rows; ++r)
        for (int64_t c = 0; c < columns; c += kLineFloats) m.prefetch_output(rows[first + r], first_column + c);
      float sums[kPanelTileRows][kMostColumns];
      for (int64_t c = 0; c < columns; c += kPanelWidth)
        multiply_by_panel(m.input(rows[first]), inputs, tile_rows, panels + c * inputs, inputs, &sums[0][c], kMostColumns);
      for (int64_t r = 0; r < tile_rows; ++r)
        for (int64_t c = 0; c < columns; c += kLineFloats)
          m.output(rows[first + r], first_column + c, &sums[r][c], std::min<int64_t>(kLineFloats, columns - c));
    }
  };

  // A narrow weight has too few blocks for many threads, so its rows are cut into parts too.
  constexpr int64_t kFewestRows = 48;  // that repay filling the panels
  const int64_t blocks = ceil_div(m.outputs, block_columns);
  const int64_t parts = parts_for_threads(workers, blocks, count / kFewestRows);
  parallel_for(workers, blocks * parts, block_columns * inputs * count / parts, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t part = item % parts;
      multiply_block(item / parts * block_columns, count * part / parts, count * (part + 1) / parts);
    }
  });
}

}  // namespace jaxinfer
