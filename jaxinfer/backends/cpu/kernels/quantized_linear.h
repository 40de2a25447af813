// y = x @ weight.T, for quantized weights in tiles. Each tile is read once however many rows there are.
//
// A product defines how activations are held (Block), and add_span(tiles, span, blocks[][rows], rows, sums),
// which adds 64 inputs' products with its kTiles tiles to every row's total.
#pragma once

#include <string_view>

#include "float8_product.h"
#include "matmul.h"
#include "parallel.h"

#if defined(JAXINFER_AVX512_VNNI)
#include "integer_vnni.h"
#elif defined(JAXINFER_AVX512) || defined(JAXINFER_AVX2)
#include "integer_avx.h"
#elif defined(JAXINFER_NEON)
#include "integer_neon.h"
#else
#include "integer_portable.h"
#endif

namespace jaxinfer {

// By the names of formats.py.
namespace element {
constexpr auto int8 = Element::kInt8, int4 = Element::kInt4, e2m1 = Element::kE2M1, e4m3 = Element::kE4M3;
}
namespace scale {
using float16 = Float16;
using uint8 = uint8_t;
using int8 = int8_t;
using e4m3 = E4M3;
using e8m0 = E8M0;
}  // namespace scale

// Calls `body` with an empty tile of that layout. False if there is none. build.py lists them in JAXINFER_LAYOUTS.
template <class Body>
bool with_format(std::string_view layout, const Body& body) {
#define LAYOUT(name, e, group, s, has_minimums, block) \
  if (layout == name) return body(Tile<element::e, group, scale::s, has_minimums, block>{}), true;
  JAXINFER_LAYOUTS
#undef LAYOUT
  return false;
}

// Rows go through the weights in bands, whose running sums fit the L1 cache.
constexpr int64_t kBandRows = 32;

// Writes a row's blocks, `stride` blocks apart, padded with zeros to whole spans. Returns its scale.
template <class Tile, class Block>
float fill_blocks(const float* x, int64_t width, Block* to, int64_t stride) {
  const float scale = Block::row_scale(x, width);
  auto fill = [&](const float* inputs) __attribute__((always_inline)) {
    float ordered[Block::kInputs];
    for (int i = 0; i < Block::kInputs; ++i) ordered[i] = inputs[Tile::input_order(i)];
    to->fill(ordered, scale);
  };
  for (int64_t at = 0; at < round_up(width, kSpanInputs); at += Block::kInputs, to += stride) {
    if (at + Block::kInputs <= width) {
      fill(x + at);
    } else {
      float tail[Block::kInputs] = {};
      std::copy(x + std::min(at, width), x + width, tail);
      fill(tail);
    }
  }
  return scale;
}

// Writes the sum of each group of a row's rounded activations. With sums of the exact ones, the codes' mean would
// multiply the rounding errors, and no minimum would cancel that.
template <class Tile, class Block>
void sum_groups(const Block* blocks, int64_t stride, int64_t groups, float* to) {
  for (int64_t group = 0; group < groups; ++group) {
    to[group] = 0;
    for (int part = 0; part < Tile::kGroup / Block::kInputs; ++part, blocks += stride) to[group] += blocks->sum();
  }
}

// Adds each group's minimum, times the group's sum, to every row's total. sums_of_groups: [rows][groups].
template <int kTiles, class Tile, class Rows, class Sums>
JAXINFER_INLINE void add_minimums(const Tile* tiles, const float* sums_of_groups, int64_t groups, Rows rows, Sums* sums) {
  constexpr int kVectors = kTiles * kColumnVectors, kMostGroups = 8;
  auto add = [&](int64_t first, auto count) __attribute__((always_inline)) {
    JAXINFER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Vec minimums[count];
      JAXINFER_UNROLL
      for (int at = 0; at < count; ++at)
        minimums[at] = tiles[v / kColumnVectors].minimum((first + at) * Tile::kGroup, v % kColumnVectors);
      for (int64_t row = 0; row < rows; ++row) {
        const float* own = sums_of_groups + row * groups + first;
        Vec part = minimums[0] * own[0];
        JAXINFER_UNROLL
        for (int at = 1; at < count; ++at) part = mul_add(minimums[at], Vec{} + own[at], part);
        sums[row].total[v] += part;
      }
    }
  };
  int64_t first = 0;
  for (; first + kMostGroups <= groups; first += kMostGroups) add(first, std::integral_constant<int, kMostGroups>{});
  for (; first < groups; ++first) add(first, std::integral_constant<int, 1>{});
}

// column_scales: [tiles * kColumns].
template <class Tile>
void quantized_linear(const Workers& workers, const Matmul& m, const Tile& first_tile, const float* column_scales) {
  using Product = std::conditional_t<Tile::kElement == Element::kE4M3, Float8Product<Tile>, IntegerProduct<Tile>>;
  using Block = typename Product::Block;
  using Sums = typename Product::Sums;
  constexpr int64_t kBlocksPerSpan = kSpanInputs / Block::kInputs;

  const std::vector<int64_t>& rows = m.wanted.rows;
  const std::vector<Groups::Group>& groups = m.wanted.groups;
  const int64_t inputs = m.in.width, spans = ceil_div(inputs, kSpanInputs), row_blocks = spans * kBlocksPerSpan;

  std::vector<float> row_scales(rows.size());
  static thread_local Scratch<Block> scratch;
  Block* blocks = scratch.reserve(rows.size() * row_blocks);  // [band][block][row of the band]
  const int64_t row_groups = Tile::kHasMinimums ? spans * kSpanInputs / Tile::kGroup : 0;
  std::vector<float> sums_of_groups(rows.size() * row_groups);
  parallel_for(workers, rows.size(), m.in.cost(), [&](int64_t begin, int64_t end) {
    auto group = groups.begin();
    for (int64_t r = begin; r < end; ++r) {
      while (group->end <= r) ++group;
      const int64_t first = r - (r - group->begin) % kBandRows, band_rows = std::min(kBandRows, group->end - first);
      Block* to = blocks + first * row_blocks + r - first;
      row_scales[r] = Tile::kUnit * fill_blocks<Tile>(m.input(rows[r]), inputs, to, band_rows);
      if constexpr (Tile::kHasMinimums) sum_groups<Tile>(to, band_rows, row_groups, &sums_of_groups[r * row_groups]);
    }
  });

  // An expert's first and last tiles may reach into its neighbours.
  constexpr int kTiles = Product::kTiles;
  const int64_t items = ceil_div(ceil_div(m.outputs, kColumns) + (m.outputs % kColumns != 0), kTiles);

  // Tiles that go together lie far apart, so that each follows the one before it in a long stream of memory.
  auto multiply = [&](const Groups::Group& group, int64_t item, int64_t first, auto count,
                      Sums* sums) __attribute__((always_inline)) {
    const int64_t start = group.first_column / kColumns + item, last = (group.first_column + m.outputs - 1) / kColumns;
    if (start > last) return;
    Tile tiles[kTiles];
    for (int t = 0; t < kTiles; ++t) tiles[t] = first_tile.advanced(std::min(start + t * items, last), inputs);
    const Block* band = blocks + first * row_blocks;
    for (int64_t r = 0; r < count; ++r) sums[r] = {};
    for (int64_t span = 0; span < spans; ++span, band += kBlocksPerSpan * count) {
      for (const Tile& tile : tiles) tile.prefetch_scales(span * kSpanInputs);
      Product::add_span(tiles, span, band, count, sums);
    }
    if constexpr (Tile::kHasMinimums)
      add_minimums<kTiles>(tiles, &sums_of_groups[first * row_groups], row_groups, count, sums);
    for (int64_t t = 0, index = start; t < kTiles && index <= last; ++t, index += items) {
      const int64_t column = index * kColumns - group.first_column;
      const int64_t from = std::max<int64_t>(column, 0), to = std::min(column + kColumns, m.outputs);
      for (int64_t r = 0; r < count; ++r) {
        float scaled[kColumns];
        for (int v = 0; v < kColumnVectors; ++v) {
          const Vec scales = load(column_scales + index * kColumns + v * kLanes);
          store(scaled + v * kLanes, sums[r].total[t * kColumnVectors + v] * row_scales[first + r] * scales);
        }
        if (to - from == kColumns) m.output(rows[first + r], column, scaled, kColumns);
        else m.output(rows[first + r], from, scaled + from - column, to - from);
      }
    }
  };

  const int64_t item_cost = kTiles * kColumns * inputs * m.wanted.mean_size();
  parallel_for(workers, groups.size() * items, item_cost, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const Groups::Group& group = groups[item / items];
      if (kLanes >= 8 && group.end - group.begin == 1) {  // its sums stay in registers, which leaves time to unpack
        Sums sums;
        multiply(group, item % items, group.begin, std::integral_constant<int64_t, 1>{}, &sums);
      } else {
        Sums sums[kBandRows];
        for (int64_t first = group.begin; first < group.end; first += kBandRows)
          multiply(group, item % items, first, std::min(kBandRows, group.end - first), sums);
      }
    }
  });
}

}  // namespace jaxinfer
