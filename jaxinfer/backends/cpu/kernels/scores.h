// Dot products of queries with kLanes keys at a time.
//
// Heads are short, so adding up a whole vector's lanes would cost as much as filling them. Here a vector holds
// four elements each of several keys, and only those four lanes are ever added up.
#pragma once

#include "dot.h"

namespace jaxinfer {

constexpr int kQuads = kLanes / 4;  // runs of four lanes in a vector

// Swaps quad j of vector i with quad i of vector j.
JAXINFER_INLINE void transpose_quads([[maybe_unused]] Vec (&v)[kQuads]) {
#if defined(JAXINFER_AVX512)
  JAXINFER_UNROLL
  for (int round = 0; round < 2; ++round) {
    const Vec a = v[0], b = v[1], c = v[2], d = v[3];
    v[0] = _mm512_shuffle_f32x4(a, b, 0x88), v[1] = _mm512_shuffle_f32x4(c, d, 0x88);
    v[2] = _mm512_shuffle_f32x4(a, b, 0xDD), v[3] = _mm512_shuffle_f32x4(c, d, 0xDD);
  }
#elif defined(JAXINFER_AVX2)
  const Vec a = v[0], b = v[1];
  v[0] = _mm256_permute2f128_ps(a, b, 0x20), v[1] = _mm256_permute2f128_ps(a, b, 0x31);
#endif
}

JAXINFER_INLINE Vec repeat_quad(const float* from) {
#if defined(JAXINFER_AVX512)
  return _mm512_broadcast_f32x4(load<__m128>(from));
#elif defined(JAXINFER_AVX2)
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#else
  return load(from);
#endif
}

// In each quad: the sums of a's two pairs, then of b's.
JAXINFER_INLINE Vec add_pairs(Vec a, Vec b) {
#if defined(JAXINFER_AVX512)
  return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xDD);
#elif defined(JAXINFER_AVX2)
  return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
#else
  return Vec{a[0], a[2], b[0], b[2]} + Vec{a[1], a[3], b[1], b[3]};
#endif
}

// Keys as floats, for all the queries to share. Each pass over them prefetches `pace` bytes for four elements of a key.
template <class T>
class KeyPanel {
 public:
  static constexpr int kFullPace = 4 * kLanes * sizeof(T);  // at which one pass fetches as many keys again
  static constexpr int kMostRows = kRegisters == 32 ? 6 : 2;  // more would spill out of the registers

  // `room` holds kLanes * size floats.
  KeyPanel(float* room, int64_t size) : room_(room), size_(size) {}

  // The last of `count` keys stands in for any that are missing.
  JAXINFER_INLINE void fill(const T* first, int64_t count, int64_t stride, Prefetch& prefetch, int64_t pace) const {
    for (int v = 0; v < 4; ++v) {
      const T* keys[kQuads];
      for (int j = 0; j < kQuads; ++j) keys[j] = first + std::min<int64_t>(4 * j + v, count - 1) * stride;
      for (int64_t at = 0; at < size_; at += kChunk) {
        prefetch.advance<kFullPace * kChunk / 16>(ceil_div(pace * kChunk, 16));
        Vec quads[kQuads];
        JAXINFER_UNROLL
        for (int part = 0; part < 2; ++part) {
          constexpr bool kPairs = std::is_same_v<T, BFloat16>;  // both parts move at once, before they widen
          if (part == 0 || !kPairs) {
            JAXINFER_UNROLL
            for (int j = 0; j < kQuads; ++j) quads[j] = kPairs ? load(keys[j] + at) : load_part(keys[j] + at, part);
            transpose_quads(quads);
          }
          JAXINFER_UNROLL
          for (int j = 0; j < kQuads; ++j)
            store(vector(at + part * kLanes + 4 * j, v), kPairs ? widen_part(Bits(quads[j]), part) : quads[j]);
        }
      }
    }
  }

  // Writes kLanes scores for each of kRows arranged queries, `stride` floats apart.
  template <int kRows>
  JAXINFER_INLINE void score(const float* queries, float* scores, int64_t stride, Prefetch& prefetch, int64_t pace) const {
    Vec sums[kRows][4] = {};
    if (size_ == 0) __builtin_unreachable();
    for (int64_t at = 0; at < size_; at += 4) {
      prefetch.advance<kFullPace>(pace);
      Vec keys[4];
      JAXINFER_UNROLL
      for (int v = 0; v < 4; ++v) keys[v] = load(vector(at, v));
      JAXINFER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec query = repeat_quad(queries + r * size_ + at);
        JAXINFER_UNROLL
        for (int v = 0; v < 4; ++v) sums[r][v] = mul_add(query, keys[v], sums[r][v]);
      }
    }
    JAXINFER_UNROLL
    for (int r = 0; r < kRows; ++r)
      store(scores + r * stride, add_pairs(add_pairs(sums[r][0], sums[r][1]), add_pairs(sums[r][2], sums[r][3])));
  }

 private:
  // Its quad j holds four elements of key 4 * j + v.
  float* vector(int64_t element, int v) const { return room_ + (element + v) * kLanes; }

  float* const room_;
  const int64_t size_;
};

}  // namespace jaxinfer
