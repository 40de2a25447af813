// The inside of the int8 matmul for AVX-512 with VNNI.
#pragma once

#include "int8_blocks.h"

namespace jaxinfer {

// The weights wait in registers while the rows go by.
JAXINFER_INLINE void add_group(const uint8_t* weights, const uint16_t* scales, const Block* blocks, int64_t rows,
                               RowSums* sums) {
  constexpr int kSteps = kBlockInputs / 4;
  prefetch_ahead(weights, kGroupBytes);
  __m512i w[kBlocksPerGroup * kSteps];
  JAXINFER_UNROLL
  for (int i = 0; i < kBlocksPerGroup * kSteps; ++i) w[i] = load<__m512i>(weights + i * kStepBytes);
  const Vec scale = load_float16(scales);

  auto add_rows = [&](int64_t first, auto count) __attribute__((always_inline)) {
    __m512i dots[count][kBlocksPerGroup];
    JAXINFER_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      JAXINFER_UNROLL
      for (int chain = 0; chain < count * kBlocksPerGroup; ++chain) {
        const int r = chain / kBlocksPerGroup, b = chain % kBlocksPerGroup;
        const Block& block = blocks[b * rows + first + r];
        const __m512i inputs = _mm512_set1_epi32(load<int32_t>(block.values + 4 * step));
        const __m512i so_far = step == 0 ? _mm512_set1_epi32(block.offset) : dots[r][b];
        dots[r][b] = _mm512_dpbusd_epi32(so_far, w[b * kSteps + step], inputs);
      }
    }
    JAXINFER_UNROLL
    for (int r = 0; r < count; ++r) {
      Vec group = _mm512_cvtepi32_ps(dots[r][0]) * blocks[first + r].scale;
      group = mul_add(_mm512_cvtepi32_ps(dots[r][1]), splat(blocks[rows + first + r].scale), group);
      sums[first + r].total[0] = mul_add(group, scale, sums[first + r].total[0]);
    }
  };
  // Four rows at a time make eight independent chains, enough to hide vpdpbusd's latency.
  int64_t row = 0;
  for (; row + 4 <= rows; row += 4) add_rows(row, std::integral_constant<int, 4>{});
  if (row < rows) with_constant<3>(rows - row, [&](auto count) __attribute__((always_inline)) { add_rows(row, count); });
}

}  // namespace jaxinfer
