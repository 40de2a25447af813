// y = x @ weight.T, for quantized weights in tiles. Each tile is read from memory once, however many rows there are.
#pragma once

#include <string_view>

#include "float8_product.h"
#include "matmul.h"
#include "parallel.h"

#if defined(JAXINFER_VNNI)
#include "integer_vnni.h"
#elif defined(JAXINFER_AVX512) || defined(JAXINFER_AVX2)
#include "integer_avx.h"
#elif defined(JAXINFER_I8MM)
#include "integer_i8mm.h"
#elif defined(JAXINFER_NEON)
#include "integer_neon.h"
#else
#include "integer_portable.h"
#endif

namespace jaxinfer {

// By the names of formats.py.
namespace element {
constexpr auto int8 = Element::kInt8, int4 = Element::kInt4, e2m1 = Element::kE2M1, e4m3 = Element::kE4M3;
constexpr auto planes = Element::kPlanes;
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
#define LAYOUT(name, e, group, s, has_minimums, block, ...) \
  if (layout == name) return body(Tile<element::e, group, scale::s, has_minimums, block, Planes<__VA_ARGS__>>{}), true;
  JAXINFER_LAYOUTS
#undef LAYOUT
  return false;
}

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
template <int kTiles, class Tile, class Sums>
JAXINFER_INLINE void add_minimums(const Tile* tiles, const float* sums_of_groups, int64_t groups, int64_t rows, Sums* sums) {
  constexpr int kVectors = kTiles * kColumnVectors, kMostGroups = 8;
  auto add = [&](int64_t first, auto count) __attribute__((always_inline)) {
    constexpr int kGroups = count;
    JAXINFER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Vec minimums[kGroups];
      JAXINFER_UNROLL
      for (int at = 0; at < kGroups; ++at)
        minimums[at] = tiles[v / kColumnVectors].minimum((first + at) * Tile::kGroup, v % kColumnVectors);
      for (int64_t row = 0; row < rows; ++row) {
        const float* own = sums_of_groups + row * groups + first;
        Vec part = minimums[0] * own[0];
        JAXINFER_UNROLL
        for (int at = 1; at < kGroups; ++at) part = mul_add(minimums[at], splat(own[at]), part);
        sums[row].total[v] += part;
      }
    }
  };
  int64_t first = 0;
  for (; first + kMostGroups <= groups; first += kMostGroups) add(first, std::integral_constant<int, kMostGroups>{});
  for (; first < groups; ++first) add(first, std::integral_constant<int, 1>{});
}

template <class Tile>
class TiledMatmul {
 public:
  // column_scales: [tiles * kColumns].
  TiledMatmul(const Matmul& m, const Tile& first_tile, const float* column_scales)
      : m_(m),
        first_tile_(first_tile),
        column_scales_(column_scales),
        spans_(ceil_div(m.in.width, kSpanInputs)),
        row_blocks_(spans_ * kSpanInputs / Block::kInputs),
        row_groups_(Tile::kHasMinimums ? spans_ * kSpanInputs / Tile::kGroup : 0),
        // An expert's first and last tiles may reach into its neighbours.
        items_(ceil_div(ceil_div(m.outputs, kColumns) + (m.outputs % kColumns != 0), kTiles)),
        row_scales_(m.wanted.rows.size()),
        sums_of_groups_(m.wanted.rows.size() * row_groups_) {
    static thread_local Scratch<Block> scratch;
    blocks_ = scratch.reserve(m.wanted.rows.size() * row_blocks_);
  }

  void run(const Workers& workers) {
    const std::vector<Groups::Group>& groups = m_.wanted.groups;
    if (m_.wanted.rows.empty()) return;
    parallel_for(workers, m_.wanted.rows.size(), m_.in.cost(), [&](int64_t begin, int64_t end) {
      auto group = groups.begin();
      for (int64_t row = begin; row < end; ++row) {
        while (group->end <= row) ++group;
        quantize_row(*group, row);
      }
    });
    // A narrow weight has too few items for many threads, so its bands are cut into parts too.
    const int64_t items = groups.size() * items_;
    const int64_t parts = parts_for_threads(workers, items, m_.wanted.mean_size() / Product::kBandRows);
    const int64_t part_cost = kTiles * kColumns * m_.in.width * m_.wanted.mean_size() / parts;
    parallel_for(workers, items * parts, part_cost, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) multiply(groups[i / parts / items_], i / parts % items_, i % parts, parts);
      finish_streaming();
    });
  }

 private:
  using Product = std::conditional_t<Tile::kElement == Element::kE4M3, Float8Product<Tile>, IntegerProduct<Tile>>;
  using Block = typename Product::Block;
  using Sums = typename Product::Sums;
  static constexpr int kTiles = Product::kTiles;

  // `row` indexes the wanted rows.
  void quantize_row(const Groups::Group& group, int64_t row) {
    const EvenSplit bands(group.end - group.begin, Product::kBandRows);
    const int64_t band = bands.part_of(row - group.begin);
    const int64_t first = Product::kIsRowMajor ? row : group.begin + bands.start(band);
    const int64_t stride = Product::kIsRowMajor ? 1 : bands.size(band);
    Block* to = blocks_ + first * row_blocks_ + row - first;
    if constexpr (Product::kPairsRows) {
      const int64_t place = row - first;
      if (place % 2 == 1) return;  // its partner's thread does both
      if (place + 1 < bands.size(band)) {
        fill_row(row, to, stride);
        fill_row(row + 1, to + 1, stride);
        for (int64_t block = 0; block < row_blocks_; ++block) Product::interleave(to + block * stride);
        return;
      }
    }
    fill_row(row, to, stride);
  }

  void fill_row(int64_t row, Block* to, int64_t stride) {
    row_scales_[row] = Tile::kUnit * fill_blocks<Tile>(m_.input(m_.wanted.rows[row]), m_.in.width, to, stride);
    if constexpr (Tile::kHasMinimums) sum_groups<Tile>(to, stride, row_groups_, &sums_of_groups_[row * row_groups_]);
  }

  // Multiplies one of `parts` parts of a group's rows by kTiles tiles.
  void multiply(const Groups::Group& group, int64_t item, int64_t part, int64_t parts) const {
    // Tiles that go together lie far apart, so that each follows the one before it in a long stream of memory.
    const int64_t last_index = (group.first_column + m_.outputs - 1) / kColumns;
    int64_t indices[kTiles];
    Tile tiles[kTiles];
    int real_tiles = 0;  // the last tile stands in for any that lie past it
    for (int t = 0; t < kTiles; ++t) {
      indices[t] = group.first_column / kColumns + item + t * items_;
      tiles[t] = first_tile_.advanced(std::min(indices[t], last_index), m_.in.width);
      real_tiles += indices[t] <= last_index;
      __builtin_prefetch(column_scales_ + indices[t] * kColumns);
    }
    if (real_tiles == 0) return;

    const EvenSplit bands(group.end - group.begin, Product::kBandRows);
    const int64_t first_band = bands.parts() * part / parts;
    const int64_t passes = bands.parts() * (part + 1) / parts - first_band;
    for (int64_t pass = 0, first = group.begin + bands.start(first_band); pass < passes; ++pass) {
      const int64_t rows = group.begin + bands.start(first_band + pass + 1) - first;
      for (int t = 0; t < real_tiles; ++t) {
        const int64_t column = std::max<int64_t>(indices[t] * kColumns - group.first_column, 0);
        for (int64_t r = 0; r < rows; ++r) m_.prefetch_output(m_.wanted.rows[first + r], column);
      }

      Sums sums[Product::kBandRows];
      Product::multiply(tiles, Band<Block>{blocks_ + first * row_blocks_, rows, spans_, pass, passes}, sums);
      if constexpr (Tile::kHasMinimums)
        add_minimums<kTiles>(tiles, &sums_of_groups_[first * row_groups_], row_groups_, rows, sums);
      for (int t = 0; t < real_tiles; ++t) write_tile(group, indices[t], first, rows, sums, t);
      first += rows;
    }
  }

  // Scales and writes the band's totals for its tile `t`, which is tile `index` of the weight.
  JAXINFER_INLINE void write_tile(const Groups::Group& group, int64_t index, int64_t first, int64_t rows, const Sums* sums,
                                  int t) const {
    const int64_t column = index * kColumns - group.first_column;
    const int64_t from = std::max<int64_t>(column, 0);
    const int64_t to = std::min(column + kColumns, m_.outputs);
    for (int64_t r = 0; r < rows; ++r) {
      float scaled[kColumns];
      JAXINFER_UNROLL
      for (int v = 0; v < kColumnVectors; ++v) {
        const Vec scales = load(column_scales_ + index * kColumns + v * kLanes);
        store(scaled + v * kLanes, sums[r].total[t * kColumnVectors + v] * row_scales_[first + r] * scales);
      }
      m_.output(m_.wanted.rows[first + r], from, scaled + from - column, to - from);
    }
  }

  const Matmul& m_;
  const Tile first_tile_;
  const float* const column_scales_;
  const int64_t spans_, row_blocks_, row_groups_;
  const int64_t items_;  // of a group; an item is kTiles tiles
  Block* blocks_;        // the bands in turn
  std::vector<float> row_scales_;
  std::vector<float> sums_of_groups_;  // [rows][groups], if the format has minimums
};

template <class Tile>
void quantized_linear(const Workers& workers, const Matmul& m, const Tile& first_tile, const float* column_scales) {
  TiledMatmul<Tile>(m, first_tile, column_scales).run(workers);
}

}  // namespace jaxinfer
