// The one-byte types, and how they widen.
#pragma once

#include "simd.h"

namespace jaxinfer {

struct E4M3 {  // FP8
  uint8_t bits;
};
struct E8M0 {  // a power of two
  uint8_t bits;
};

typedef int32_t Words __attribute__((vector_size(4 * kLanes)));

JAXINFER_INLINE Words widen(const int8_t* from) {
#if defined(JAXINFER_AVX512)
  return Words(_mm512_cvtepi8_epi32(load<__m128i>(from)));
#elif defined(JAXINFER_AVX2)
  return Words(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#elif defined(JAXINFER_NEON)
  return bit_cast<Words>(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))));
#else
  return Words{from[0], from[1], from[2], from[3]};
#endif
}

JAXINFER_INLINE Words widen(const uint8_t* from) {
#if defined(JAXINFER_AVX512)
  return Words(_mm512_cvtepu8_epi32(load<__m128i>(from)));
#elif defined(JAXINFER_AVX2)
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  return widen(reinterpret_cast<const int8_t*>(from)) & 0xFF;
#endif
}

// An FP8 in the high byte becomes the float16 of its value / kFloat8Shortfall. Subnormals come out right too.
constexpr float kFloat8Shortfall = 256;
template <class Shorts>
JAXINFER_INLINE Shorts float8_as_float16(Shorts high_bytes) {
  return high_bytes >> 1 & int16_t(0xBF80);
}

// kLanes elements as floats.
JAXINFER_INLINE Vec load_floats(const Float16* from) { return load_float16(from); }
JAXINFER_INLINE Vec load_floats(const int8_t* from) { return __builtin_convertvector(widen(from), Vec); }
JAXINFER_INLINE Vec load_floats(const uint8_t* from) { return __builtin_convertvector(widen(from), Vec); }
JAXINFER_INLINE Vec load_floats(const E8M0* from) { return Vec(Bits(widen(&from->bits)) << 23); }
JAXINFER_INLINE Vec load_floats(const E4M3* from) {
  typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
#if defined(JAXINFER_AVX512)
  const Shorts bytes = Shorts(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#elif defined(JAXINFER_AVX2)
  const Shorts bytes = Shorts(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  const Shorts bytes = {from[0].bits, from[1].bits, from[2].bits, from[3].bits};
#endif
  const Shorts halves = float8_as_float16(Shorts(bytes << 8));
  return load_float16(&halves) * kFloat8Shortfall;
}

// For each byte below 16, that byte of a table of 16.
JAXINFER_INLINE Bits look_up(const uint8_t* table, Bits indices) {
#if defined(JAXINFER_AVX512)
  return Bits(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indices)));
#elif defined(JAXINFER_AVX2)
  return Bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
#elif defined(JAXINFER_NEON)
  return bit_cast<Bits>(vqtbl1q_u8(vld1q_u8(table), bit_cast<uint8x16_t>(indices)));
#else
  uint8_t bytes[sizeof indices];
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Bits>(bytes);
#endif
}

// For each lane, the four bytes at table + kStride * index.
template <int kStride>
JAXINFER_INLINE Bits gather_words(const uint8_t* table, Bits indices) {
#if defined(JAXINFER_AVX512) && defined(__AVX512F__)
  return Bits(_mm512_i32gather_epi32(__m512i(indices), table, kStride));
#elif defined(JAXINFER_AVX2) && defined(__AVX2__)
  return Bits(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(indices), kStride));
#else
  Bits words;
  for (int lane = 0; lane < kLanes; ++lane) words[lane] = load<uint32_t>(table + kStride * indices[lane]);
  return words;
#endif
}

}  // namespace jaxinfer
