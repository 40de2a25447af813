// The inside of the integer matmul for Arm's i8mm, whose `smmla` multiplies two rows by two columns, over eight inputs.
//
// A band's rows go in pairs, and an odd last row takes the dot products. The integer sums are exact and the scales are
// applied in the same order, so a row gets the same bits either way.
#pragma once

#include "integer_neon.h"

namespace jaxinfer {

// Two rows' blocks as `smmla` takes them, in the room that they had.
template <class Block>
struct BlockPair {
  int8_t values[Block::kInputs / 8][2][8];
  float scales[4];  // the first row's twice, then the second's twice
};

template <class Tile>
struct PairSpan : DotSpan<Tile> {
  using typename DotSpan<Tile>::Block;
  using typename DotSpan<Tile>::Sums;
  using Pair = BlockPair<Block>;
  using Half = HalfTile<Tile>;
  static_assert(sizeof(Pair) == 2 * sizeof(Block));

  static JAXINFER_INLINE void interleave(Block* blocks) {
    Pair pair;
    for (int row : {0, 1}) {
      for (int i = 0; i < Block::kInputs / 8; ++i) std::copy_n(blocks[row].values + 8 * i, 8, pair.values[i][row]);
      std::fill_n(pair.scales + 2 * row, 2, blocks[row].scale);
    }
    store(blocks, pair);
  }

  // A pair's totals are 2 by 2 squares until `separate`. The first row's `Sums` has the squares of each vector's first
  // two columns, and the second row's those of its last two.
  static JAXINFER_INLINE void add_span(const Tile* tile, size_t span, const Block* blocks, int64_t rows, Sums* sums) {
    tile->prefetch(span * kSpanInputs, kSpanInputs);
    JAXINFER_UNROLL
    for (int at = 0; at < kSpanInputs; at += Block::kInputs, blocks += rows) {
      JAXINFER_UNROLL
      for (int first = 0; first < kColumnVectors; first += Half::kVectors) {
        const Half half(*tile, span * kSpanInputs + at, first);
        if (rows % 2) half.add_row(blocks[rows - 1], sums[rows - 1].total + first);
        add_pairs(half, blocks, rows, sums, first);
      }
    }
  }

  static JAXINFER_INLINE void separate(Sums& upper, Sums& lower) {
    for (int v = 0; v < kColumnVectors; ++v) {
      const Vec left = upper.total[v];
      const Vec right = lower.total[v];
      upper.total[v] = Vec{left[0], left[1], right[0], right[1]};
      lower.total[v] = Vec{left[2], left[3], right[2], right[3]};
    }
  }

 private:
  static constexpr int kEights = Block::kInputs / 8;

  static JAXINFER_INLINE void add_pairs(const Half& half, const Block* blocks, int64_t rows, Sums* sums, int first) {
    constexpr int kSquares = 2 * Half::kVectors;
    int8x16_t weights[kSquares][kEights];  // two columns of eight inputs each
    Vec scales[kSquares];
    JAXINFER_UNROLL
    for (int v = 0; v < Half::kVectors; ++v) {
      JAXINFER_UNROLL
      for (int i = 0; i < kEights; ++i) {
        const int32x4_t early = vreinterpretq_s32_s8(half.weights[v][2 * i]);
        const int32x4_t late = vreinterpretq_s32_s8(half.weights[v][2 * i + 1]);
        weights[2 * v][i] = vreinterpretq_s8_s32(vzip1q_s32(early, late));
        weights[2 * v + 1][i] = vreinterpretq_s8_s32(vzip2q_s32(early, late));
      }
      const Vec four = half.scales[v];
      scales[2 * v] = Vec{four[0], four[1], four[0], four[1]};
      scales[2 * v + 1] = Vec{four[2], four[3], four[2], four[3]};
    }

    for (int64_t row = 0; row + 1 < rows; row += 2) {
      const auto* pair = reinterpret_cast<const int8_t*>(blocks + row);
      int32x4_t dots[kSquares] = {};
      JAXINFER_UNROLL
      for (int i = 0; i < kEights; ++i) {
        const int8x16_t inputs = vld1q_s8(pair + 16 * i);
        JAXINFER_UNROLL
        for (int s = 0; s < kSquares; ++s) dots[s] = vmmlaq_s32(dots[s], inputs, weights[s][i]);
      }
      const Vec row_scales = load(pair + offsetof(Pair, scales));
      JAXINFER_UNROLL
      for (int s = 0; s < kSquares; ++s) {
        Vec& total = sums[row + s % 2].total[first + s / 2];
        total = mul_add(bit_cast<Vec>(vcvtq_f32_s32(dots[s])) * row_scales, scales[s], total);
      }
    }
  }
};

template <class Tile>
struct IntegerProduct : SpanBySpan<PairSpan<Tile>> {
  using Block = typename PairSpan<Tile>::Block;
  using Sums = typename PairSpan<Tile>::Sums;
  static constexpr bool kPairsRows = true;

  static JAXINFER_INLINE void multiply(const Tile* tiles, const Band<Block>& band, Sums* sums) {
    if (band.rows == 1) return SpanBySpan<DotSpan<Tile>>::multiply(tiles, band, sums);
    SpanBySpan<PairSpan<Tile>>::multiply(tiles, band, sums);
    for (int64_t row = 0; row + 1 < band.rows; row += 2) PairSpan<Tile>::separate(sums[row], sums[row + 1]);
  }
};

}  // namespace jaxinfer
