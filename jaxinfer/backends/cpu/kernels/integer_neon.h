// The inside of the integer matmul for Arm's dot-product instructions.
#pragma once

#include "band.h"
#include "integer_blocks.h"

namespace jaxinfer {

template <class Tile>
struct IntegerSpan {
  using Block = ScaledBlock<Tile::kGroup>;
  static constexpr int kTiles = 1;
  struct Sums {
    Vec total[kColumnVectors];
  };

  // Half of a tile's columns wait in registers while the rows go by.
  static JAXINFER_INLINE void add_span(const Tile* tiles, size_t span, const Block* blocks, int64_t rows, Sums* sums) {
    const Tile& tile = *tiles;
    constexpr int kSteps = Block::kInputs / 4, kVectors = kColumnVectors / 2;
    tile.prefetch(span * kSpanInputs, kSpanInputs);
    for (size_t input = span * kSpanInputs; input < (span + 1) * kSpanInputs; input += Block::kInputs, blocks += rows) {
      for (int first = 0; first < kColumnVectors; first += kVectors) {
        Bits w[kVectors][kSteps];
        Vec scales[kVectors];
        JAXINFER_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          tile.unpack(input, first + v, w[v]);
          JAXINFER_UNROLL
          for (Bits& step : w[v]) step ^= Tile::kIsBiased ? 0x80808080u : 0;  // both sides are signed here
          scales[v] = tile.scale(input, first + v);
        }

        for (int64_t row = 0; row < rows; ++row) {
          JAXINFER_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            Vec& total = sums[row].total[first + v];
            total = mul_add(dot(w[v], blocks[row].values) * blocks[row].scale, scales[v], total);
          }
        }
      }
    }
  }

 private:
  template <int kSteps>
  static JAXINFER_INLINE Vec dot(const Bits (&w)[kSteps], const int8_t* values) {
    int32x4_t sum = vdupq_n_s32(0);
    JAXINFER_UNROLL
    for (int step = 0; step < kSteps; step += 4) {
      const int8x16_t inputs = vld1q_s8(values + 4 * step);
      sum = vdotq_laneq_s32(sum, bit_cast<int8x16_t>(w[step]), inputs, 0);
      sum = vdotq_laneq_s32(sum, bit_cast<int8x16_t>(w[step + 1]), inputs, 1);
      sum = vdotq_laneq_s32(sum, bit_cast<int8x16_t>(w[step + 2]), inputs, 2);
      sum = vdotq_laneq_s32(sum, bit_cast<int8x16_t>(w[step + 3]), inputs, 3);
    }
    return bit_cast<Vec>(vcvtq_f32_s32(sum));
  }
};

template <class Tile>
using IntegerProduct = SpanBySpan<IntegerSpan<Tile>>;

}  // namespace jaxinfer
