// The inside of the integer matmul for AVX2, and for AVX-512 without VNNI.
//
// They multiply bytes into 16-bit lanes, and widening those costs as much as the multiply. So a
// lane adds up eight products first, and its eight activations are scaled so that nothing overflows:
//   two neighbours add up to at most 128, as vpmaddubsw saturates beyond 255 * 128;
//   the eight magnitudes add up to at most 255, as 128 * 255 < 2^15.
// Rounding adds at most 1 and 4 to the 127 and 251 that are aimed for. A lane's scale is a whole
// multiple of its row's, so the widening multiply applies it for nothing.
#pragma once

#include "band.h"

namespace jaxinfer {

// Inputs 0 and 1 of every four go to lane 0, inputs 2 and 3 to lane 1.
struct LaneBlock {
  static constexpr int kInputs = 16;

  int8_t values[kInputs];
  int16_t offsets[2];  // cancel the 128 that was added to the weights
  int16_t multipliers[2];

  // Of the activations as they are rounded, in units of the row's scale.
  float sum() const { return offsets[0] / -128 * multipliers[0] + offsets[1] / -128 * multipliers[1]; }

  static float row_scale(const float* x, int64_t width) {
    // A span's eight lanes must add up within 32 bits, and a lane's bound is about four peaks at most.
    constexpr float kLargestMultiplier = 8000;
    return peak_of(x, width) * (4 / kLargestMultiplier / 127);
  }

  JAXINFER_INLINE void fill(const float* x, float scale) {
    auto magnitude = [](__m256 v) { return _mm256_andnot_ps(_mm256_set1_ps(-0.f), v); };
    auto neighbour = [](__m256 v) { return _mm256_permute_ps(v, 0xB1); };
    auto other_half = [](__m256 v) { return _mm256_permute2f128_ps(v, v, 1); };
    auto pair_bound = [&](__m256 v) { return _mm256_max_ps(magnitude(v), magnitude(v + neighbour(v))); };

    const __m256 low = load<__m256>(x), high = load<__m256>(x + 8);
    __m256 sum = magnitude(low) + magnitude(high), bound = _mm256_max_ps(pair_bound(low), pair_bound(high));
    sum += neighbour(sum);
    bound = _mm256_max_ps(bound, neighbour(bound));
    bound = _mm256_max_ps(_mm256_max_ps(bound, other_half(bound)), 127.f / 251 * (sum + other_half(sum)));
    const __m256 multiples = _mm256_max_ps(_mm256_ceil_ps(bound * (1 / (127 * scale))), _mm256_set1_ps(1));

    const __m256 inverse = 1.f / (multiples * scale);
    __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(low * inverse), _mm256_cvtps_epi32(high * inverse));
    words = _mm256_permute4x64_epi64(words, 0xD8);
    const __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    typedef uint16_t Sums __attribute__((vector_size(16)));  // unsigned, as a row of NaN makes them wrap around
    Sums excess = Sums(_mm_maddubs_epi16(_mm_set1_epi8(-128), bytes));
    excess += Sums(_mm_shuffle_epi32(__m128i(excess), 0x4E));
    excess += Sums(_mm_shuffle_epi32(__m128i(excess), 0xB1));
    const __m128i whole = _mm256_castsi256_si128(_mm256_cvtps_epi32(multiples));

    store(values, bytes);
    store(offsets, _mm_cvtsi128_si32(__m128i(-excess)));
    store(multipliers, _mm_cvtsi128_si32(_mm_shufflelo_epi16(_mm_shuffle_epi32(whole, 0x08), 0x08)));
  }
};

typedef uint16_t Pairs __attribute__((vector_size(4 * kLanes)));  // unsigned, as their sums may wrap around

// Each multiplies neighbouring elements, and adds the two products into a lane twice as wide.
#if defined(JAXINFER_AVX512)
JAXINFER_INLINE Pairs multiply_bytes(Bits a, Bits b) { return Pairs(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
JAXINFER_INLINE Words multiply_pairs(Pairs a, Bits b) { return Words(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
#else
JAXINFER_INLINE Pairs multiply_bytes(Bits a, Bits b) { return Pairs(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
JAXINFER_INLINE Words multiply_pairs(Pairs a, Bits b) { return Words(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
#endif

// Stops the compiler from reordering sums, which would make it run out of registers.
JAXINFER_INLINE void pin(Pairs& one, Pairs& other) {
#if defined(__AVX2__)
  Pairs a = one, b = other;  // given the references themselves, g++ keeps the sums on the stack
  asm("" : "+v"(a), "+v"(b));
  one = a, other = b;
#endif
}

template <class Tile>
struct IntegerSpan {
  using Block = LaneBlock;
  static constexpr int kVectors = 2;  // of columns; they share each load of an input
  static constexpr int kTiles = kVectors / kColumnVectors;
  struct Sums {
    Vec total[kVectors];
    Words group[kVectors];  // of the current group, before its weight scales
  };

  // The weights wait in registers while the rows go by.
  template <class Rows>
  static JAXINFER_INLINE void add_span(const Tile* tiles, size_t span, const Block* block, Rows rows, Sums* sums) {
    constexpr int kSteps = Block::kInputs / 4;
    auto broadcast = [](const void* four_bytes) { return load<uint32_t>(four_bytes) + Bits{}; };
    JAXINFER_UNROLL
    for (int at = 0; at < kSpanInputs; at += Block::kInputs) {
      const size_t input = span * kSpanInputs + at;
      const bool starts_group = at % Tile::kSpanGroup == 0, ends_group = (at + Block::kInputs) % Tile::kSpanGroup == 0;
      Bits w[kVectors][kSteps];
      Vec scales[kVectors];
      JAXINFER_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Tile& tile = tiles[v / kColumnVectors];
        if (v % kColumnVectors == 0) tile.template prefetch<!std::is_integral_v<Rows>>(input, Block::kInputs);
        tile.unpack(input, v % kColumnVectors, w[v]);
        scales[v] = tile.scale(input, v % kColumnVectors);
      }

      auto add_row = [&](Sums& row) __attribute__((always_inline)) {
        const Pairs offsets = Tile::kIsBiased ? Pairs(broadcast(block->offsets)) : Pairs{};
        Pairs dots[kVectors] = {offsets, offsets};
        JAXINFER_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          const Bits inputs = broadcast(block->values + 4 * step);
          for (int v : {0, 1}) dots[v] += multiply_bytes(w[v][step], inputs);
          pin(dots[0], dots[1]);
        }
        const Bits multipliers = broadcast(block++->multipliers);
        for (int v : {0, 1}) {
          Words group = multiply_pairs(dots[v], multipliers);
          if (!starts_group) group += row.group[v];
          if (!ends_group) row.group[v] = group;
          else row.total[v] = mul_add(__builtin_convertvector(group, Vec), scales[v], row.total[v]);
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

template <class Tile>
using IntegerProduct = SpanBySpan<IntegerSpan<Tile>>;

}  // namespace jaxinfer
