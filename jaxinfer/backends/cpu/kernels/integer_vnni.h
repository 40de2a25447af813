// The inside of the integer matmul for VNNI, with AVX-512 or with AVX2 (AVX-VNNI).
//
// A band's sums stay in registers from the first input to the last; with AVX2 only its integer sums do. The first band
// brings the tiles into the L2 cache, and the other bands read them there.
#pragma once

#include "band.h"
#include "integer_blocks.h"

namespace jaxinfer {

// Adds the products of four unsigned bytes with four signed bytes to each lane. As assembly, it keeps its place among
// its neighbours; g++ would otherwise finish one sum after another, and wait for each instruction's latency.
JAXINFER_INLINE Words add_byte_products(Words sums, Bits unsigned_bytes, Words signed_bytes) {
#if defined(JAXINFER_AVX512) && defined(__AVX512VNNI__)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
#elif defined(JAXINFER_AVX512)
  return Words(_mm512_dpbusd_epi32(__m512i(sums), __m512i(unsigned_bytes), __m512i(signed_bytes)));
#elif defined(__AVXVNNI__)
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(unsigned_bytes), "x"(signed_bytes));
  return sums;
#else
  return Words(_mm256_dpbusd_epi32(__m256i(sums), __m256i(unsigned_bytes), __m256i(signed_bytes)));
#endif
}

// Combines all the lanes, and leaves the result in each.
template <class Combine>
JAXINFER_INLINE Words fold_into_every_lane(Words x, const Combine& combine) {
#if defined(JAXINFER_AVX512)
  x = combine(x, Words(_mm512_shuffle_i32x4(__m512i(x), __m512i(x), 0x4E)));
  x = combine(x, Words(_mm512_shuffle_i32x4(__m512i(x), __m512i(x), 0xB1)));
  x = combine(x, Words(_mm512_shuffle_ps(Vec(x), Vec(x), 0x4E)));
  return combine(x, Words(_mm512_shuffle_ps(Vec(x), Vec(x), 0xB1)));
#else
  x = combine(x, Words(_mm256_permute2f128_ps(Vec(x), Vec(x), 1)));
  x = combine(x, Words(_mm256_permute_ps(Vec(x), 0x4E)));
  return combine(x, Words(_mm256_permute_ps(Vec(x), 0xB1)));
#endif
}

// Each lane is within the range of a byte.
JAXINFER_INLINE void store_as_bytes(int8_t* to, Words x) {
#if defined(JAXINFER_AVX512)
  store(to, _mm512_cvtepi32_epi8(__m512i(x)));
#else
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#endif
}

// `ScaledBlock`, filled without leaving the vector registers. The bits are the same.
template <int kGroup>
struct VnniBlock : ScaledBlock<kGroup> {
  JAXINFER_INLINE void fill(const float* x, float) {
    constexpr int kVectors = ScaledBlock<kGroup>::kInputs / kLanes;
    auto larger = [](Words a, Words b) { return a > b ? a : b; };
    auto added = [](Words a, Words b) { return a + b; };

    Words peak = Words(splat(kSmallestPeak));
    for (int v = 0; v < kVectors; ++v) peak = larger(peak, load<Words>(x + v * kLanes) & 0x7FFFFFFF);
    const Vec peaks = Vec(fold_into_every_lane(peak, larger));
    const Vec inverse = 127 / peaks;

    Words sums = {};
    for (int v = 0; v < kVectors; ++v) {
      const Words rounded = Words(Bits(load(x + v * kLanes) * inverse + kRoundingShift) << 24) >> 24;
      store_as_bytes(this->values + v * kLanes, rounded);
      sums += rounded;
    }
    this->offset = -128 * fold_into_every_lane(sums, added)[0];
    this->scale = peaks[0] * (1.f / 127);
  }
};

template <class Tile>
struct IntegerProduct {
  using Block = VnniBlock<Tile::kGroup>;
  static constexpr int kVectors = 2;  // of columns; they share each load of an input
  static constexpr int kTiles = kVectors / kColumnVectors;
  // Six rows fill the registers. Narrower weights are unpacked for each band, which costs more than a few spills.
  static constexpr int kBandRows = Tile::kHasBytes || kRegisters == 16 ? 6 : 8;
  static constexpr bool kIsRowMajor = true;
  static constexpr bool kPairsRows = false;
  struct Sums {
    Vec total[kVectors];
  };

  static JAXINFER_INLINE void multiply(const Tile* tiles, const Band<Block>& band, Sums* sums) {
    with_constant<kBandRows>(band.rows, [&](auto rows) { multiply_rows<rows>(tiles, band, sums); });
  }

 private:
  static constexpr int kSteps = Block::kInputs / 4;
  static constexpr int kStepsPerLine = Tile::kSpanBytes > 32 ? 1 : 2;  // between two prefetches

  template <int kRows>
  [[gnu::noinline]] static void multiply_rows(const Tile* given, const Band<Block>& band, Sums* sums) {
    Tile tiles[kTiles];  // a copy, which no store can alias
    std::copy_n(given, kTiles, tiles);
    const size_t inputs = band.spans * kSpanInputs;
    const int64_t row_stride = inputs / Block::kInputs;

    // Each band prefetches an equal part of what follows these tiles, so memory is read at a steady rate.
    constexpr int64_t kLeadBytes = 4096;
    const int64_t tile_bytes = tiles[0].codes_at(inputs) - tiles[0].codes;
    const int64_t pace = ceil_div(kStepsPerLine * Tile::kSpanBytes, band.passes);
    int64_t ahead = kLeadBytes + tile_bytes * (band.passes - 1 + band.pass) / band.passes;

    Vec totals[kRows][kVectors] = {};
    const Block* blocks = band.blocks;
    for (size_t input = 0; input < inputs; input += Block::kInputs, ++blocks) {
      for (const Tile& tile : tiles) tile.prefetch_scales(input);
      Words dots[kRows][kVectors];
      Bits biases[kVectors];
      JAXINFER_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        biases[v] = tiles[v / kColumnVectors].biases(input, v % kColumnVectors);
        JAXINFER_UNROLL
        for (int r = 0; r < kRows; ++r) dots[r][v] = Words{} + (Tile::kIsBiased ? blocks[r * row_stride].offset : 0);
      }

      JAXINFER_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (step % kStepsPerLine == 0) {
          for (const Tile& tile : tiles) fetch_ahead(tile.codes + ahead);
          ahead += pace;
          asm("" : "+r"(ahead));  // or g++ keeps a counter for each step, on the stack
        }
        Bits weights[kVectors];
        JAXINFER_UNROLL
        for (int v = 0; v < kVectors; ++v)
          weights[v] = tiles[v / kColumnVectors].unpack_step(input, v % kColumnVectors, step, biases[v]);
        JAXINFER_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Words values = Words{} + load<int32_t>(blocks[r * row_stride].values + 4 * step);
          JAXINFER_UNROLL
          for (int v = 0; v < kVectors; ++v) dots[r][v] = add_byte_products(dots[r][v], weights[v], values);
        }
      }

      Vec scales[kVectors];
      JAXINFER_UNROLL
      for (int v = 0; v < kVectors; ++v) scales[v] = tiles[v / kColumnVectors].scale(input, v % kColumnVectors);
      JAXINFER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        JAXINFER_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Vec product = __builtin_convertvector(dots[r][v], Vec) * blocks[r * row_stride].scale;
          totals[r][v] = mul_add(product, scales[v], totals[r][v]);
        }
      }
    }
    JAXINFER_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r] = {totals[r][0], totals[r][1]};
  }
};

}  // namespace jaxinfer
