// The inside of the FP8 matmul. FP8 spans too many powers of two for an integer, so it is multiplied in float32.
#pragma once

#include "band.h"

namespace jaxinfer {

template <class Tile>
struct Float8Span {
  struct Block {
    static constexpr int kInputs = kSpanInputs;
    float values[kInputs];

    static float row_scale(const float*, int64_t) { return 1; }
    void fill(const float* x, float) { std::copy_n(x, kInputs, values); }
  };
  static constexpr int kTiles = 1;
  struct Sums {
    Vec total[kColumnVectors];
  };

  static JAXINFER_INLINE void add_span(const Tile* tiles, size_t span, const Block* blocks, int64_t rows, Sums* sums) {
    const Tile& tile = *tiles;
    tile.prefetch(span * kSpanInputs, kSpanInputs);
    if (rows <= kFewRows) {
      with_constant<kFewRows>(rows, [&](auto count) __attribute__((always_inline)) {
        auto unpacked = [&](int input, int v) __attribute__((always_inline)) { return unpack(tile, span, input, v); };
        add_rows<count>(tile, span, unpacked, blocks, sums);
      });
      return;
    }
    // Many rows share one unpacking, through the L1 cache.
    Vec weights[kSpanInputs][kColumnVectors];
    for (int pair = 0; pair < kSpanInputs; pair += 2) {
      JAXINFER_UNROLL
      for (int i = 0; i < 2 * kColumnVectors; ++i) weights[pair + i % 2][i / 2] = unpack(tile, span, pair + i % 2, i / 2);
    }
    for (int64_t row = 0; row < rows; row += kFewRows) {
      with_constant<kFewRows>(rows - row, [&](auto count) __attribute__((always_inline)) {
        add_rows<count>(tile, span, [&](int input, int v) { return weights[input][v]; }, blocks + row, sums + row);
      });
    }
  }

 private:
  static constexpr int kFewRows = kLanes == 4 && kRegisters == 32 ? 2 : kLanes / 4;

  // A word holds an even input in its low byte, and the next in its high byte.
  static JAXINFER_INLINE Vec unpack(const Tile& tile, size_t span, int input, int vector) {
    typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
    const Shorts words = load<Shorts>(tile.codes_at(span * kSpanInputs + (input & ~1)) + vector * sizeof(Shorts));
    const Shorts halves = float8_as_float16(input & 1 ? words : Shorts(words << 8));
    return load_float16(&halves);
  }

  // Even and odd inputs add up apart, to keep more multiplies in flight.
  template <int kRows, class Weights>
  static JAXINFER_INLINE void add_rows(const Tile& tile, size_t span, const Weights& weights, const Block* blocks,
                                       Sums* sums) {
    Vec dots[kRows][2][kColumnVectors] = {};
    for (int pair = 0; pair < kSpanInputs / 2; ++pair) {
      JAXINFER_UNROLL
      for (int i = 0; i < 2 * kColumnVectors; ++i) {
        const int odd = i / kColumnVectors, v = i % kColumnVectors;
        const Vec weight = weights(2 * pair + odd, v);
        JAXINFER_UNROLL
        for (int r = 0; r < kRows; ++r)
          dots[r][odd][v] = mul_add(splat(blocks[r].values[2 * pair + odd]), weight, dots[r][odd][v]);
      }
    }
    JAXINFER_UNROLL
    for (int i = 0; i < kRows * kColumnVectors; ++i) {
      const int r = i / kColumnVectors, v = i % kColumnVectors;
      sums[r].total[v] = mul_add(dots[r][0][v] + dots[r][1][v], tile.scale(span * kSpanInputs, v), sums[r].total[v]);
    }
  }
};

template <class Tile>
using Float8Product = SpanBySpan<Float8Span<Tile>>;

}  // namespace jaxinfer
