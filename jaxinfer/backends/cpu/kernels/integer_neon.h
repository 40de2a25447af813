// The inside of the integer matmul for Arm's dot-product instructions.
#pragma once

#include "band.h"
#include "integer_blocks.h"

namespace jaxinfer {

// One block of inputs for half of a tile's columns. They take 18 of the 32 registers, and wait there while the rows go by.
template <class Tile>
struct HalfTile {
  using Block = ScaledBlock<Tile::kGroup>;
  static constexpr int kSteps = Block::kInputs / 4;
  static constexpr int kVectors = kColumnVectors / 2;

  int8x16_t weights[kVectors][kSteps];
  Vec scales[kVectors];

  JAXINFER_INLINE HalfTile(const Tile& tile, size_t input, int first_vector) {
    constexpr uint32_t kBias = Tile::kIsBiased ? 0x80808080u : 0;  // both sides are signed here
    JAXINFER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Bits steps[kSteps];
      tile.unpack(input, first_vector + v, steps);
      JAXINFER_UNROLL
      for (int step = 0; step < kSteps; ++step) weights[v][step] = bit_cast<int8x16_t>(steps[step] ^ kBias);
      scales[v] = tile.scale(input, first_vector + v);
    }
  }

  JAXINFER_INLINE void add_row(const Block& block, Vec* totals) const {
    int32x4_t dots[kVectors] = {};
    JAXINFER_UNROLL
    for (int step = 0; step < kSteps; step += 4) {
      const int8x16_t inputs = vld1q_s8(block.values + 4 * step);
      for (int v : {0, 1}) dots[v] = vdotq_laneq_s32(dots[v], weights[v][step], inputs, 0);
      for (int v : {0, 1}) dots[v] = vdotq_laneq_s32(dots[v], weights[v][step + 1], inputs, 1);
      for (int v : {0, 1}) dots[v] = vdotq_laneq_s32(dots[v], weights[v][step + 2], inputs, 2);
      for (int v : {0, 1}) dots[v] = vdotq_laneq_s32(dots[v], weights[v][step + 3], inputs, 3);
    }
    const float scale = block.scale;
    for (int v : {0, 1}) totals[v] = mul_add(bit_cast<Vec>(vcvtq_f32_s32(dots[v])) * scale, scales[v], totals[v]);
  }
};

template <class Tile>
struct DotSpan {
  using Block = ScaledBlock<Tile::kGroup>;
  static constexpr int kTiles = 1;
  struct Sums {
    Vec total[kColumnVectors];
  };

  static JAXINFER_INLINE void add_span(const Tile* tile, size_t span, const Block* blocks, int64_t rows, Sums* sums) {
    tile->prefetch(span * kSpanInputs, kSpanInputs);
    JAXINFER_UNROLL
    for (int at = 0; at < kSpanInputs; at += Block::kInputs, blocks += rows) {
      JAXINFER_UNROLL
      for (int first = 0; first < kColumnVectors; first += HalfTile<Tile>::kVectors) {
        const HalfTile<Tile> half(*tile, span * kSpanInputs + at, first);
        for (int64_t row = 0; row < rows; ++row) half.add_row(blocks[row], sums[row].total + first);
      }
    }
  }
};

#if !defined(JAXINFER_I8MM)
template <class Tile>
using IntegerProduct = SpanBySpan<DotSpan<Tile>>;
#endif

}  // namespace jaxinfer
