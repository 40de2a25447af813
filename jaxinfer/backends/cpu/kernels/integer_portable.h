// The inside of the integer matmul in plain C++.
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

  static void add_span(const Tile* tiles, size_t span, const Block* block, int64_t rows, Sums* sums) {
    const Tile& tile = *tiles;
    tile.prefetch(span * kSpanInputs, kSpanInputs);
    for (size_t input = span * kSpanInputs; input < (span + 1) * kSpanInputs; input += Block::kInputs) {
      // Column by column and 16 bits wide, the form in which compilers vectorize a dot product.
      int16_t w[kColumns][Block::kInputs];
      Vec scales[kColumnVectors];
      for (int v = 0; v < kColumnVectors; ++v) {
        Bits steps[Block::kInputs / 4];
        tile.unpack(input, v, steps);
        scales[v] = tile.scale(input, v);
        for (int lane = 0; lane < kLanes; ++lane) {
          uint8_t bytes[Block::kInputs];
          for (int step = 0; step < Block::kInputs / 4; ++step) store<uint32_t>(bytes + 4 * step, steps[step][lane]);
          std::copy_n(bytes, Block::kInputs, w[v * kLanes + lane]);
        }
      }

      for (int64_t row = 0; row < rows; ++row, ++block) {
        int16_t inputs[Block::kInputs];
        std::copy_n(block->values, Block::kInputs, inputs);
        float dots[kColumns];
        for (int column = 0; column < kColumns; ++column) {
          int32_t dot = Tile::kIsBiased ? block->offset : 0;
          for (int i = 0; i < Block::kInputs; ++i) dot += w[column][i] * inputs[i];
          dots[column] = dot * block->scale;
        }
        for (int v = 0; v < kColumnVectors; ++v) sums[row].total[v] += load(dots + v * kLanes) * scales[v];
      }
    }
  }
};

template <class Tile>
using IntegerProduct = SpanBySpan<IntegerSpan<Tile>>;

}  // namespace jaxinfer
