// How quantized weights lie in memory. A tile is 16 columns, and one stream: the first word of each
// column's codes, then the second of each, and so on. A word is four bytes, or two for FP8.
#pragma once

#include "planes.h"

namespace jaxinfer {

constexpr int kColumnVectors = kColumns / kLanes;
constexpr int kSpanInputs = 64;  // a tile is multiplied this many inputs at a time

enum class Element { kInt8, kInt4, kE2M1, kE4M3, kPlanes };

template <Element kElement_, int kGroup_, class Scale_, bool kHasMinimums_, int kBlock_, class Planes_>
struct Tile {
  using Scale = Scale_;
  using Planes = Planes_;  // only for kPlanes
  static constexpr Element kElement = kElement_;
  static constexpr int kGroup = kGroup_;  // inputs that share a scale
  static constexpr int kBlock = kBlock_;  // inputs whose scales share a scale, or 0
  static constexpr bool kHasMinimums = kHasMinimums_, kHasZeros = kElement == Element::kInt4 && !kHasMinimums;
  // Whether `unpack` adds 128 to each weight, to make it unsigned. Four bits with a minimum are so already.
  static constexpr bool kIsBiased = kElement == Element::kPlanes ? Planes::kIsBiased : kElement != Element::kInt4 || kHasZeros;
  static constexpr int kSpanGroup = std::min(kGroup, kSpanInputs);
  static constexpr bool kHasNibbles = kElement == Element::kInt4 || kElement == Element::kE2M1;
  static constexpr int kSpanBytes = kElement == Element::kPlanes ? Planes::kBytesPer64 : kHasNibbles ? 32 : 64;  // of a column
  static constexpr bool kHasBytes = kSpanBytes == kSpanInputs;
  // What the kernels' sums must be multiplied by, as they read FP4 doubled and FP8 too small.
  static constexpr float kUnit = kElement == Element::kE2M1 ? 0.5f : kElement == Element::kE4M3 ? kFloat8Shortfall : 1;

  const uint8_t* codes;
  const Scale* scales;   // [groups][kColumns]
  const uint8_t* zeros;  // [groups / 2][kColumns], an even group in the low nibble
  const Scale* minimums;                        // like the scales
  const Float16 *block_scales, *block_minimums;  // [blocks][kColumns]
  const uint8_t* table;

  static constexpr int64_t padded(int64_t inputs) { return round_up(inputs, std::max({kGroup, kBlock, kSpanInputs})); }
  static constexpr int64_t block_of(size_t input) { return input / std::max(kBlock, 1); }

  // The tile that many further on.
  Tile advanced(int64_t tiles, int64_t inputs) const {
    const int64_t groups = padded(inputs) / kGroup, blocks = block_of(padded(inputs)), columns = tiles * kColumns;
    return {codes + columns * padded(inputs) / kSpanInputs * kSpanBytes,
            scales + columns * groups,
            kHasZeros ? zeros + columns * ceil_div(groups, 2) : nullptr,
            kHasMinimums ? minimums + columns * groups : nullptr,
            kBlock ? block_scales + columns * blocks : nullptr,
            kBlock && kHasMinimums ? block_minimums + columns * blocks : nullptr,
            table};
  }

  JAXINFER_INLINE const uint8_t* codes_at(size_t input) const { return codes + input * (kColumns * kSpanBytes) / kSpanInputs; }

  // A lone row of bytes waits for nothing but memory. On Zen 3, asking far ahead then only gets in the way.
  template <bool kLoneRow = false>
  JAXINFER_INLINE void prefetch(size_t input, int inputs) const {
    constexpr int kDistance = kLanes == 16 ? 4096 : kLoneRow && kHasBytes ? 512 : 2048;
    JAXINFER_UNROLL
    for (int line = 0; line < inputs * kColumns * kSpanBytes / kSpanInputs; line += kCacheLine)
      fetch_ahead(codes_at(input) + kDistance + line);
  }

  JAXINFER_INLINE void prefetch_scales(size_t input) const {
    const size_t group = (input + 8 * kSpanInputs) / kGroup;
    __builtin_prefetch(scales + group * kColumns);
    if (kHasZeros) __builtin_prefetch(zeros + group / 2 * kColumns);
    if (kHasMinimums) __builtin_prefetch(minimums + group * kColumns);
  }

  // Of the columns in one vector.
  JAXINFER_INLINE Vec scale(size_t input, int vector) const { return factor(scales, block_scales, input, vector); }
  JAXINFER_INLINE Vec minimum(size_t input, int vector) const { return factor(minimums, block_minimums, input, vector); }

  JAXINFER_INLINE Vec factor(const Scale* of_groups, const Float16* of_blocks, size_t input, int vector) const {
    const Vec own = load_floats(of_groups + input / kGroup * kColumns + vector * kLanes);
    if constexpr (kBlock > 0) return own * load_floats(of_blocks + block_of(input) * kColumns + vector * kLanes);
    else return own;
  }

  // What `unpack_step` adds to each byte of a group's codes: 128 less the zero point, for the columns in one vector.
  JAXINFER_INLINE Bits biases(size_t input, int vector) const {
    if constexpr (!kHasZeros) return Bits{};
    const size_t group = input / kGroup;
    const Bits shifted = Bits(widen(zeros + group / 2 * kColumns + vector * kLanes)) >> group % 2 * 4;
#if defined(JAXINFER_AVX512)
    constexpr Bits kZeroPoints = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return Bits(_mm512_permutexvar_epi32(__m512i(shifted), __m512i((128 - kZeroPoints) * kEveryByte)));
#elif defined(JAXINFER_AVX2)
    constexpr Bits kLowestByte = Bits{0, 4, 8, 12, 0, 4, 8, 12} * kEveryByte;
    return Bits(_mm256_shuffle_epi8(__m256i(128 - (shifted & 15)), __m256i(kLowestByte)));
#else
    return (128 - (shifted & 15)) * kEveryByte;
#endif
  }

  // Unpacks the `step`-th four inputs from `input` on, for the columns in one vector: four bytes a column, that hold
  // weight + 128 if kIsBiased. Nibbles come out in the order of `input_order`.
  JAXINFER_INLINE Bits unpack_step(size_t input, int vector, int step, Bits group_biases) const {
    if constexpr (kElement == Element::kPlanes) return Planes::unpack(codes + 4 * vector * kLanes, table, input + 4 * step);
    static constexpr uint8_t kTwiceE2M1[16] = {128, 129, 130, 131, 132, 134, 136, 140,
                                               128, 127, 126, 125, 124, 122, 120, 116};
    const Bits word = load<Bits>(codes_at(input) + 4 * ((kHasNibbles ? step / 2 : step) * kColumns + vector * kLanes));
    const Bits nibbles = word >> step % 2 * 4 & 15 * kEveryByte;
    if constexpr (kElement == Element::kInt8) return word;
    else if constexpr (kElement == Element::kInt4) return nibbles + group_biases;
    else return look_up(kTwiceE2M1, nibbles);
  }

  // Unpacks 4 * kSteps inputs of one group.
  template <int kSteps>
  JAXINFER_INLINE void unpack(size_t input, int vector, Bits (&steps)[kSteps]) const {
    const Bits group_biases = biases(input, vector);
    JAXINFER_UNROLL
    for (int step = 0; step < kSteps; ++step) steps[step] = unpack_step(input, vector, step, group_biases);
  }

  // The input that comes i-th out of `unpack`: a word's low nibbles are its even inputs.
  static constexpr int input_order(int i) { return kHasNibbles ? i / 8 * 8 + i % 4 * 2 + i % 8 / 4 : i; }
};

constexpr float kSmallestPeak = 1e-25f;  // dividing by it does not overflow

// The largest magnitude, or kSmallestPeak. Compared as integers, NaN is the largest, and so reaches the result.
JAXINFER_INLINE float peak_of(const float* x, int64_t count) {
  int32_t peak = bit_cast<int32_t>(kSmallestPeak);
  for (int64_t i = 0; i < count; ++i) peak = std::max(peak, bit_cast<int32_t>(x[i]) & 0x7FFFFFFF);
  return bit_cast<float>(peak);
}

}  // namespace jaxinfer
