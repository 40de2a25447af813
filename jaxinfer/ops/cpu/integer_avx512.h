// The inside of the integer matmul for AVX-512 with VNNI.
#pragma once

#include "integer_blocks.h"

namespace jaxinfer {

template <class Tile>
struct IntegerProduct {
  using Block = ScaledBlock<Tile::kGroup>;
  struct Sums {
    Vec total[1];
  };

  // The weights wait in registers while the rows go by.
  static JAXINFER_INLINE void add_span(const Tile& tile, size_t span, const Block* blocks, int64_t rows, Sums* sums) {
    constexpr int kSteps = Block::kInputs / 4, kBlocks = kSpanInputs / Block::kInputs;
    constexpr int kBlocksPerScale = Tile::kSpanGroup / Block::kInputs;
    constexpr int kRows = 8 / kBlocks;  // eight independent chains are enough to hide vpdpbusd's latency
    tile.prefetch(span * kSpanInputs, kSpanInputs);
    Bits w[kBlocks][kSteps];
    Vec scales[kBlocks];
    JAXINFER_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      tile.unpack(span * kSpanInputs + b * Block::kInputs, 0, w[b]);
      scales[b] = tile.scale(span * kSpanInputs + b * Block::kInputs, 0);
    }

    auto add_rows = [&](int64_t first, auto count) __attribute__((always_inline)) {
      __m512i dots[count][kBlocks];
      JAXINFER_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        JAXINFER_UNROLL
        for (int chain = 0; chain < count * kBlocks; ++chain) {
          const int r = chain / kBlocks, b = chain % kBlocks;
          const Block& block = blocks[b * rows + first + r];
          const __m512i inputs = _mm512_set1_epi32(load<int32_t>(block.values + 4 * step));
          const __m512i so_far = step == 0 ? _mm512_set1_epi32(block.offset) : dots[r][b];
          dots[r][b] = _mm512_dpbusd_epi32(so_far, __m512i(w[b][step]), inputs);
        }
      }
      JAXINFER_UNROLL
      for (int r = 0; r < count; ++r) {
        Vec group = {}, &total = sums[first + r].total[0];
        JAXINFER_UNROLL
        for (int b = 0; b < kBlocks; ++b) {
          const Vec dot = _mm512_cvtepi32_ps(dots[r][b]), scale = splat(blocks[b * rows + first + r].scale);
          group = b % kBlocksPerScale == 0 ? dot * scale : mul_add(dot, scale, group);
          if ((b + 1) % kBlocksPerScale == 0) total = mul_add(group, scales[b], total);
        }
      }
    };
    int64_t row = 0;
    for (; row + kRows <= rows; row += kRows) add_rows(row, std::integral_constant<int, kRows>{});
    if (row < rows)
      with_constant<kRows - 1>(rows - row, [&](auto count) __attribute__((always_inline)) { add_rows(row, count); });
  }
};

}  // namespace jaxinfer
