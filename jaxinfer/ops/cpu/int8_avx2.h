// The inside of the int8 matmul for AVX2.
//
// AVX2 multiplies bytes into 16-bit lanes, and widening those costs as much as the multiply. So a
// lane adds up eight products first, and its eight activations are scaled so that nothing overflows:
//   two neighbours add up to at most 128, as vpmaddubsw saturates beyond 255 * 128;
//   the eight magnitudes add up to at most 258, as 127 * 258 < 2^15.
// Rounding adds at most 1 and 4 to the 127 and 254 that are aimed for. A lane's scale is a whole
// multiple of its row's, so the widening multiply applies it for nothing.
#pragma once

#include "int8_layout.h"

namespace jaxinfer {

constexpr int kBlockInputs = 16;
constexpr int kBlocksPerGroup = kGroupInputs / kBlockInputs;

// Inputs 0 and 1 of every four go to lane 0, inputs 2 and 3 to lane 1.
struct Block {
  int8_t values[kBlockInputs];
  int16_t offsets[2];  // cancel the 128 that was added to the weights
  int16_t multipliers[2];
};

struct RowSums {
  Vec total[kGroupVectors];
  __m256i group[kGroupVectors];  // of the current group, before its weight scales
};

// A group's eight lanes must add up within 32 bits, and a lane's bound is at most four peaks.
constexpr float kLargestMultiplier = 8000;
inline float row_scale(const float* x, int64_t width) { return peak_of(x, width) * (4 / kLargestMultiplier / 127); }

JAXINFER_INLINE void quantize_block(const float* x, float scale, Block& block) {
  auto magnitude = [](Vec v) { return Vec(Bits(v) & 0x7FFFFFFFu); };
  auto neighbour = [](Vec v) { return _mm256_permute_ps(v, 0xB1); };
  auto other_half = [](Vec v) { return _mm256_permute2f128_ps(v, v, 1); };
  auto pair_bound = [&](Vec v) { return _mm256_max_ps(magnitude(v), magnitude(v + neighbour(v))); };

  const Vec low = load(x), high = load(x + kLanes);
  Vec sum = magnitude(low) + magnitude(high), bound = _mm256_max_ps(pair_bound(low), pair_bound(high));
  sum += neighbour(sum);
  bound = _mm256_max_ps(bound, neighbour(bound));
  bound = _mm256_max_ps(_mm256_max_ps(bound, other_half(bound)), 0.5f * (sum + other_half(sum)));
  const Vec multipliers = _mm256_max_ps(_mm256_ceil_ps(bound * (1 / (127 * scale))), splat(1));

  const Vec inverse = 1.f / (multipliers * scale);
  __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(low * inverse), _mm256_cvtps_epi32(high * inverse));
  words = _mm256_permute4x64_epi64(words, 0xD8);
  const __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  __m128i offsets = _mm_maddubs_epi16(_mm_set1_epi8(-128), bytes);
  offsets = _mm_add_epi16(offsets, _mm_shuffle_epi32(offsets, 0x4E));
  offsets = _mm_add_epi16(offsets, _mm_shuffle_epi32(offsets, 0xB1));
  const __m128i whole = _mm256_castsi256_si128(_mm256_cvtps_epi32(multipliers));

  store(block.values, bytes);
  store(block.offsets, _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), offsets)));
  store(block.multipliers, _mm_cvtsi128_si32(_mm_shufflelo_epi16(_mm_shuffle_epi32(whole, 0x08), 0x08)));
}

// The weights wait in registers while the rows go by.
JAXINFER_INLINE void add_group(const uint8_t* weights, const uint16_t* scales, const Block* block, int64_t rows,
                               RowSums* sums) {
  constexpr int kSteps = kBlockInputs / 4;
  auto broadcast = [](const void* four_bytes) { return _mm256_set1_epi32(load<int32_t>(four_bytes)); };
  JAXINFER_UNROLL
  for (int b = 0; b < kBlocksPerGroup; ++b, weights += kSteps * kStepBytes) {
    prefetch_ahead(weights, kSteps * kStepBytes);
    __m256i w[kSteps][2];
    JAXINFER_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i) w[i / 2][i % 2] = load<__m256i>(weights + i * sizeof(__m256i));
    const Vec scale[2] = {load_float16(scales), load_float16(scales + kLanes)};

    auto add_row = [&](RowSums& row) __attribute__((always_inline)) {
      __m256i dots[2] = {broadcast(block->offsets), broadcast(block->offsets)};
      JAXINFER_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const __m256i inputs = broadcast(block->values + 4 * step);
        for (int half : {0, 1}) dots[half] = _mm256_add_epi16(dots[half], _mm256_maddubs_epi16(w[step][half], inputs));
        asm("" : "+x"(dots[0]), "+x"(dots[1]));  // or the compiler reorders the sums, and runs out of registers
      }
      const __m256i multipliers = broadcast(block++->multipliers);
      for (int half : {0, 1}) {
        __m256i group = _mm256_madd_epi16(dots[half], multipliers);
        if (b > 0) group = _mm256_add_epi32(group, row.group[half]);
        if (b + 1 < kBlocksPerGroup) row.group[half] = group;
        else row.total[half] = mul_add(_mm256_cvtepi32_ps(group), scale[half], row.total[half]);
      }
    };
    RowSums* row = sums;
    if (rows % 2) add_row(*row++);
    for (; row != sums + rows; row += 2) {
      add_row(row[0]);
      add_row(row[1]);
    }
  }
}

}  // namespace jaxinfer
