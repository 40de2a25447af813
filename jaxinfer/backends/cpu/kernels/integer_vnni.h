// The inside of the integer matmul for AVX-512 with VNNI.
#pragma once

#include "integer_blocks.h"

namespace jaxinfer {

template <class Tile>
struct IntegerProduct {
  using Block = ScaledBlock<Tile::kGroup>;
  static constexpr int kTiles = 2;  // they share each load of an input
  struct Sums {
    Vec total[kTiles];
  };

  // The weights wait in registers while the rows go by.
  static JAXINFER_INLINE void add_span(const Tile* tiles, size_t span, const Block* blocks, int64_t rows, Sums* sums) {
    constexpr int kSteps = Block::kInputs / 4;
    for (size_t input = span * kSpanInputs; input < (span + 1) * kSpanInputs; input += Block::kInputs, blocks += rows) {
      Bits w[kTiles][kSteps];
      Vec scales[kTiles];
      JAXINFER_UNROLL
      for (int t = 0; t < kTiles; ++t) {
        tiles[t].prefetch(input, Block::kInputs);
        tiles[t].unpack(input, 0, w[t]);
        scales[t] = tiles[t].scale(input, 0);
      }

      auto add_rows = [&](int64_t first, auto count) __attribute__((always_inline)) {
        constexpr int kChains = count * kTiles;  // independent, which hides vpdpbusd's latency
        __m512i dots[kChains];
        JAXINFER_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          JAXINFER_UNROLL
          for (int chain = 0; chain < kChains; ++chain) {
            const Block& block = blocks[first + chain / kTiles];
            const __m512i inputs = _mm512_set1_epi32(load<int32_t>(block.values + 4 * step));
            const __m512i so_far = step == 0 ? _mm512_set1_epi32(Tile::kIsBiased ? block.offset : 0) : dots[chain];
            dots[chain] = _mm512_dpbusd_epi32(so_far, __m512i(w[chain % kTiles][step]), inputs);
          }
        }
        JAXINFER_UNROLL
        for (int chain = 0; chain < kChains; ++chain) {
          const int64_t row = first + chain / kTiles, t = chain % kTiles;
          sums[row].total[t] = mul_add(_mm512_cvtepi32_ps(dots[chain]) * blocks[row].scale, scales[t], sums[row].total[t]);
        }
      };
      constexpr int kRows = 2;
      int64_t row = 0;
      for (; row + kRows <= rows; row += kRows) add_rows(row, std::integral_constant<int, kRows>{});
      if (row < rows)
        with_constant<kRows - 1>(rows - row, [&](auto count) __attribute__((always_inline)) { add_rows(row, count); });
    }
  }
};

}  // namespace jaxinfer
