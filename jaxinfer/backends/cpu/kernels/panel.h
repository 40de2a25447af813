// Products of many rows with a panel, [depth][kPanelWidth]. Each sum runs over the depth in order, in a lane of its own.
//
// That is faster than `dot.h`, which must add up lanes at the end, once enough rows repay the copy into the panel.
#pragma once

#include "elements.h"

namespace jaxinfer {

constexpr int64_t kPanelWidth = 2 * kLanes;
constexpr int kPanelTileRows = kRegisters == 32 ? 12 : 6;

JAXINFER_INLINE float as_float(float x) { return x; }
JAXINFER_INLINE float as_float(BFloat16 x) { return bit_cast<float>(uint32_t(x.bits) << 16); }

// Row c of `from` becomes column c of the panel. The last of `count` rows stands in for any that are missing.
template <class T>
void fill_panel(const T* from, int64_t count, int64_t stride, int64_t depth, float* __restrict panel) {
  const T* rows[kPanelWidth];
  for (int64_t c = 0; c < kPanelWidth; ++c) rows[c] = from + std::min(c, count - 1) * stride;
  for (int64_t k = 0; k < depth; ++k) {
    JAXINFER_UNROLL
    for (int64_t c = 0; c < kPanelWidth; ++c) panel[k * kPanelWidth + c] = as_float(rows[c][k]);
  }
}

// product[r][c] = the sum over k of left[r][k] * panel[k][c]. Inlined, it would lose registers to its caller.
template <int kRows>
[[gnu::noinline]] void multiply_tile_by_panel(const float* left, int64_t left_stride, const float* panel, int64_t depth,
                                              float* product, int64_t product_stride) {
  Vec sums[kRows][2] = {};
  if (depth <= 0) __builtin_unreachable();
  for (int64_t k = 0; k < depth; ++k) {
    const Vec right[] = {load(panel + k * kPanelWidth), load(panel + k * kPanelWidth + kLanes)};
    JAXINFER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float factor = left[r * left_stride + k];
      for (int v : {0, 1}) sums[r][v] = mul_add_in_registers(factor, right[v], sums[r][v]);
    }
  }
  JAXINFER_UNROLL
  for (int r = 0; r < kRows; ++r)
    for (int v : {0, 1}) store(product + r * product_stride + v * kLanes, sums[r][v]);
}

// The depth is at least 1.
inline void multiply_by_panel(const float* left, int64_t left_stride, int64_t rows, const float* panel, int64_t depth,
                              float* product, int64_t product_stride) {
  for (int64_t r = 0; r < rows; r += kPanelTileRows)
    with_constant<kPanelTileRows>(rows - r, [&](auto count) {
      multiply_tile_by_panel<count>(left + r * left_stride, left_stride, panel, depth, product + r * product_stride,
                                    product_stride);
    });
}

}  // namespace jaxinfer
