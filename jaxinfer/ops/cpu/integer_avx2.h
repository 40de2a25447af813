// The inside of the integer matmul for AVX2.
//
// AVX2 multiplies bytes into 16-bit lanes, and widening those costs as much as the multiply. So a
// lane adds up eight products first, and its eight activations are scaled so that nothing overflows:
//   two neighbours add up to at most 128, as vpmaddubsw saturates beyond 255 * 128;
//   the eight magnitudes add up to at most 255, as 128 * 255 < 2^15.
// Rounding adds at most 1 and 4 to the 127 and 251 that are aimed for. A lane's scale is a whole
// multiple of its row's, so the widening multiply applies it for nothing.
#pragma once

#include "tile.h"

namespace jaxinfer {

// Inputs 0 and 1 of every four go to lane 0, inputs 2 and 3 to lane 1.
struct LaneBlock {
  static constexpr int kInputs = 16;

  int8_t values[kInputs];
  int16_t offsets[2];  // cancel the 128 that was added to the weights
  int16_t multipliers[2];

  static float row_scale(const float* x, int64_t width) {
    // A span's eight lanes must add up within 32 bits, and a lane's bound is about four peaks at most.
    constexpr float kLargestMultiplier = 8000;
    return peak_of(x, width) * (4 / kLargestMultiplier / 127);
  }

  JAXINFER_INLINE void fill(const float* x, float scale) {
    auto magnitude = [](Vec v) { return Vec(Bits(v) & 0x7FFFFFFFu); };
    auto neighbour = [](Vec v) { return _mm256_permute_ps(v, 0xB1); };
    auto other_half = [](Vec v) { return _mm256_permute2f128_ps(v, v, 1); };
    auto pair_bound = [&](Vec v) { return _mm256_max_ps(magnitude(v), magnitude(v + neighbour(v))); };

    const Vec low = load(x), high = load(x + kLanes);
    Vec sum = magnitude(low) + magnitude(high), bound = _mm256_max_ps(pair_bound(low), pair_bound(high));
    sum += neighbour(sum);
    bound = _mm256_max_ps(bound, neighbour(bound));
    bound = _mm256_max_ps(_mm256_max_ps(bound, other_half(bound)), 127.f / 251 * (sum + other_half(sum)));
    const Vec multiples = _mm256_max_ps(_mm256_ceil_ps(bound * (1 / (127 * scale))), splat(1));

    const Vec inverse = 1.f / (multiples * scale);
    __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(low * inverse), _mm256_cvtps_epi32(high * inverse));
    words = _mm256_permute4x64_epi64(words, 0xD8);
    const __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    __m128i excess = _mm_maddubs_epi16(_mm_set1_epi8(-128), bytes);
    excess = _mm_add_epi16(excess, _mm_shuffle_epi32(excess, 0x4E));
    excess = _mm_add_epi16(excess, _mm_shuffle_epi32(excess, 0xB1));
    const __m128i whole = _mm256_castsi256_si128(_mm256_cvtps_epi32(multiples));

    store(values, bytes);
    store(offsets, _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), excess)));
    store(multipliers, _mm_cvtsi128_si32(_mm_shufflelo_epi16(_mm_shuffle_epi32(whole, 0x08), 0x08)));
  }
};

template <class Tile>
struct IntegerProduct {
  using Block = LaneBlock;
  static constexpr int kTiles = 1;
  struct Sums {
    Vec total[kColumnVectors];
    __m256i group[kColumnVectors];  // of the current group, before its weight scales
  };

  // The weights wait in registers while the rows go by.
  template <class Rows>
  static JAXINFER_INLINE void add_span(const Tile* tiles, size_t span, const Block* block, Rows rows, Sums* sums) {
    const Tile& tile = *tiles;
    constexpr int kSteps = Block::kInputs / 4;
    auto broadcast = [](const void* four_bytes) { return _mm256_set1_epi32(load<int32_t>(four_bytes)); };
    JAXINFER_UNROLL
    for (int at = 0; at < kSpanInputs; at += Block::kInputs) {
      const size_t input = span * kSpanInputs + at;
      const bool starts_group = at % Tile::kSpanGroup == 0, ends_group = (at + Block::kInputs) % Tile::kSpanGroup == 0;
      tile.prefetch(input, Block::kInputs);
      Bits w[2][kSteps];
      tile.unpack(input, 0, w[0]);
      tile.unpack(input, 1, w[1]);
      const Vec scale[2] = {tile.scale(input, 0), tile.scale(input, 1)};

      auto add_row = [&](Sums& row) __attribute__((always_inline)) {
        __m256i dots[2] = {broadcast(block->offsets), broadcast(block->offsets)};
        JAXINFER_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          const __m256i inputs = broadcast(block->values + 4 * step);
          for (int half : {0, 1})
            dots[half] = _mm256_add_epi16(dots[half], _mm256_maddubs_epi16(__m256i(w[half][step]), inputs));
          asm("" : "+x"(dots[0]), "+x"(dots[1]));  // or the compiler reorders the sums, and runs out of registers
        }
        const __m256i multipliers = broadcast(block++->multipliers);
        for (int half : {0, 1}) {
          __m256i group = _mm256_madd_epi16(dots[half], multipliers);
          if (!starts_group) group = _mm256_add_epi32(group, row.group[half]);
          if (!ends_group) row.group[half] = group;
          else row.total[half] = mul_add(_mm256_cvtepi32_ps(group), scale[half], row.total[half]);
        }
      };
      int64_t row = 0;
      if (rows % 2) add_row(sums[row++]);
      for (; row < rows; row += 2) {
        add_row(sums[row]);
        add_row(sums[row + 1]);
      }
    }
  }
};

}  // namespace jaxinfer
