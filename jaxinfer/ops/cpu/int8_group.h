// The inside of the int8 matmul, once for each instruction set: how a block of activations is
// rounded to bytes, and how one group of weights meets every row.
//
// A group is 64 inputs of 16 columns, as bytes [16 steps][16 columns][4 inputs] that hold
// weight + 128, with a float16 scale for each column.
#pragma once

#include <cmath>

#include "simd.h"

namespace jaxinfer {

constexpr int kGroupInputs = 64;
constexpr int kGroupColumns = 16;
constexpr int kStepBytes = 4 * kGroupColumns;
constexpr int kGroupBytes = kGroupInputs * kGroupColumns;
constexpr int kPrefetchDistance = 2048;

#if defined(JAXINFER_AVX2)
constexpr int kBlockInputs = 16;
#else
constexpr int kBlockInputs = 32;
#endif
constexpr int kBlocksPerGroup = kGroupInputs / kBlockInputs;

// Activations have outliers, so each short run of them gets a scale of its own.
struct Block {
  int8_t values[kBlockInputs];
  int32_t offset;  // cancels the 128 that was added to the weights
  float scale;
};

// Keeps 127 / peak finite.
constexpr float kSmallestPeak = 1e-30f;

JAXINFER_INLINE void prefetch_ahead(const uint8_t* weights, int bytes) {
  JAXINFER_UNROLL
  for (int line = 0; line < bytes; line += kCacheLine) __builtin_prefetch(weights + kPrefetchDistance + line);
}

#if defined(JAXINFER_AVX2)

// AVX2 multiplies bytes into 16-bit lanes, and widening those costs as much as the multiply. So a
// lane adds up eight products before it is widened, and the scale is chosen so that none overflows:
//   two neighbours add up to at most 128, as vpmaddubsw saturates beyond 255 * 128;
//   a lane's eight magnitudes add up to at most 258, as 127 * 258 < 2^15.
// Rounding adds at most 1 and 4 to the 127 and 254 that are aimed for.
inline void quantize_block(const float* x, Block& block) {
  auto magnitude = [](Vec v) { return Vec(Bits(v) & 0x7FFFFFFFu); };
  auto plus_neighbour = [](Vec v) { return v + _mm256_permute_ps(v, 0xB1); };
  auto other_half = [](Vec v) { return _mm256_permute2f128_ps(v, v, 1); };
  // Compared as integers, NaN is the largest, and so reaches the scale.
  auto larger = [](Vec a, Vec b) { return Vec(_mm256_max_epu32(__m256i(a), __m256i(b))); };

  Vec low = load(x), high = load(x + kLanes);
  Vec four = plus_neighbour(magnitude(low) + magnitude(high));
  Vec peak = larger(0.5f * (four + other_half(four)), splat(kSmallestPeak));
  peak = larger(peak, larger(magnitude(low), magnitude(high)));
  peak = larger(peak, larger(magnitude(plus_neighbour(low)), magnitude(plus_neighbour(high))));
  peak = larger(peak, other_half(peak));
  peak = larger(peak, _mm256_permute_ps(peak, 0x4E));
  peak = larger(peak, _mm256_permute_ps(peak, 0xB1));

  Vec inverse = 127.f / peak;
  __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(low * inverse), _mm256_cvtps_epi32(high * inverse));
  words = _mm256_permute4x64_epi64(words, 0xD8);
  __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  __m128i offsets = _mm_maddubs_epi16(_mm_set1_epi8(-128), bytes);
  offsets = _mm_add_epi16(offsets, _mm_shuffle_epi32(offsets, 0x4E));
  offsets = _mm_add_epi16(offsets, _mm_shuffle_epi32(offsets, 0xB1));

  store(block.values, bytes);
  block.offset = _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), offsets));  // one for each 16-bit lane
  block.scale = peak[0] * (1.f / 127);
}

#else

inline void quantize_block(const float* x, Block& block) {
  // Compared as integers, NaN is the largest, and so reaches the scale.
  uint32_t peak = bit_cast<uint32_t>(kSmallestPeak);
  for (int i = 0; i < kBlockInputs; ++i) peak = std::max(peak, bit_cast<uint32_t>(x[i]) & 0x7FFFFFFFu);

  const float inverse = 127.f / bit_cast<float>(peak);
  int8_t values[kBlockInputs];
  int32_t sum = 0;
  for (int i = 0; i < kBlockInputs; ++i) sum += values[i] = int8_t(bit_cast<uint32_t>(x[i] * inverse + kRoundingShift));

  std::copy_n(values, kBlockInputs, block.values);
  block.offset = -128 * sum;
  block.scale = bit_cast<float>(peak) * (1.f / 127);
}

#endif

// A row's running results for 16 columns.
struct RowSums {
  Vec total[kGroupColumns / kLanes];
  Vec group[kGroupColumns / kLanes];  // of the current group, before its weight scales
};

// add_group(weights, scales, blocks, rows, sums) adds one group's products to each row's total.
// `blocks` is [kBlocksPerGroup][rows]. The weights wait in registers while the rows go by.

#if defined(JAXINFER_AVX512)

JAXINFER_INLINE void add_group(const uint8_t* weights, const uint16_t* scales, const Block* blocks, int64_t rows,
                               RowSums* sums) {
  constexpr int kSteps = kBlockInputs / 4;
  prefetch_ahead(weights, kGroupBytes);
  __m512i w[kBlocksPerGroup][kSteps];
  JAXINFER_UNROLL
  for (int i = 0; i < kBlocksPerGroup * kSteps; ++i) w[i / kSteps][i % kSteps] = load<__m512i>(weights + i * kStepBytes);
  const Vec scale = load_float16(scales);

  auto add_rows = [&](int64_t first, auto count) __attribute__((always_inline)) {
    __m512i dots[count][kBlocksPerGroup];
    JAXINFER_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      JAXINFER_UNROLL
      for (int chain = 0; chain < count * kBlocksPerGroup; ++chain) {
        const int r = chain / kBlocksPerGroup, b = chain % kBlocksPerGroup;
        const Block& block = blocks[b * rows + first + r];
        __m512i inputs = _mm512_set1_epi32(load<int32_t>(block.values + 4 * step));
        dots[r][b] = _mm512_dpbusd_epi32(step == 0 ? _mm512_set1_epi32(block.offset) : dots[r][b], w[b][step], inputs);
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
  for (; row < rows; ++row) add_rows(row, std::integral_constant<int, 1>{});
}

#elif defined(JAXINFER_AVX2)

JAXINFER_INLINE void add_group(const uint8_t* weights, const uint16_t* scales, const Block* blocks, int64_t rows,
                               RowSums* sums) {
  constexpr int kSteps = kBlockInputs / 4;
  const __m256i ones = _mm256_set1_epi16(1);
  JAXINFER_UNROLL
  for (int b = 0; b < kBlocksPerGroup; ++b, weights += kSteps * kStepBytes) {
    prefetch_ahead(weights, kSteps * kStepBytes);
    __m256i w[kSteps][2];
    JAXINFER_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i) w[i / 2][i % 2] = load<__m256i>(weights + i * sizeof(__m256i));

    for (RowSums* row = sums; row < sums + rows; ++row, ++blocks) {
      __m256i dots[2] = {_mm256_set1_epi32(blocks->offset), _mm256_set1_epi32(blocks->offset)};
      JAXINFER_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        __m256i inputs = _mm256_set1_epi32(load<int32_t>(blocks->values + 4 * step));
        for (int half : {0, 1}) dots[half] = _mm256_add_epi16(dots[half], _mm256_maddubs_epi16(w[step][half], inputs));
      }
      for (int half : {0, 1}) {
        Vec dot = _mm256_cvtepi32_ps(_mm256_madd_epi16(dots[half], ones));
        Vec group = b == 0 ? dot * blocks->scale : mul_add(dot, splat(blocks->scale), row->group[half]);
        if (b + 1 < kBlocksPerGroup) row->group[half] = group;
        else row->total[half] = mul_add(group, load_float16(scales + half * kLanes), row->total[half]);
      }
    }
  }
}

#else

inline void add_group(const uint8_t* weights, const uint16_t* scales, const Block* blocks, int64_t rows,
                      RowSums* sums) {
  prefetch_ahead(weights, kGroupBytes);
  // Column by column and 16 bits wide, the form in which compilers vectorize a dot product.
  int16_t w[kGroupColumns][kGroupInputs];
  for (int column = 0; column < kGroupColumns; ++column) {
    uint8_t bytes[kGroupInputs];
    for (int step = 0; step < kGroupInputs / 4; ++step)
      std::memcpy(bytes + 4 * step, weights + step * kStepBytes + 4 * column, 4);
    std::copy_n(bytes, kGroupInputs, w[column]);
  }

  for (int64_t row = 0; row < rows; ++row) {
    float group[kGroupColumns] = {};
    for (int b = 0; b < kBlocksPerGroup; ++b) {
      const Block& block = blocks[b * rows + row];
      int16_t inputs[kBlockInputs];
      std::copy_n(block.values, kBlockInputs, inputs);
      for (int column = 0; column < kGroupColumns; ++column) {
        int32_t dot = block.offset;
        for (int i = 0; i < kBlockInputs; ++i) dot += w[column][b * kBlockInputs + i] * inputs[i];
        group[column] += dot * block.scale;
      }
    }
    for (int v = 0; v < kGroupColumns / kLanes; ++v)
      sums[row].total[v] += load(group + v * kLanes) * load_float16(scales + v * kLanes);
  }
}

#endif

}  // namespace jaxinfer
