// One vector of floats, as wide as the instruction set that this build is for.
//
// The library is compiled with -ffp-contract=off, so a multiply and an add fuse only through
// `mul_add`, and a value gets the same bits wherever it falls in a loop.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#if defined(JAXINFER_AVX512) || defined(JAXINFER_AVX2)
#include <immintrin.h>
#elif defined(JAXINFER_NEON)
#include <arm_neon.h>
#endif

#define JAXINFER_INLINE inline __attribute__((always_inline))
#define JAXINFER_UNROLL _Pragma("GCC unroll 16")

namespace jaxinfer {

#if defined(JAXINFER_AVX512)
constexpr int kLanes = 16;
#elif defined(JAXINFER_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(JAXINFER_AVX512) || defined(JAXINFER_NEON)
constexpr int kRegisters = 32;  // of vectors
#else
constexpr int kRegisters = 16;
#endif

constexpr int kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

constexpr int64_t ceil_div(int64_t n, int64_t d) { return (n + d - 1) / d; }
constexpr int64_t round_up(int64_t n, int64_t multiple) { return ceil_div(n, multiple) * multiple; }

// Cuts `size` items into as few parts of at most `largest` items as will do. The parts' sizes differ by at most one.
class EvenSplit {
 public:
  EvenSplit(int64_t size, int64_t largest) : size_(size), parts_(ceil_div(size, largest)) {}

  int64_t parts() const { return parts_; }
  int64_t start(int64_t part) const { return size_ * part / parts_; }
  int64_t size(int64_t part) const { return start(part + 1) - start(part); }
  int64_t part_of(int64_t item) const { return ((item + 1) * parts_ - 1) / size_; }

 private:
  const int64_t size_, parts_;
};

template <class T = Vec>
JAXINFER_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
JAXINFER_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
JAXINFER_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

JAXINFER_INLINE uint16_t bfloat16_bits(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x), nearest_even = bits + 0x7FFF + (bits >> 16 & 1);
  return x == x ? nearest_even >> 16 : 0x7FC0;
}

// Starts to read a line of a stream. On a Zen 4 with AVX-512, requests for the L1 cache come so fast that they stall
// the arithmetic, so the line goes no further than L2. A Zen 5 is faster with requests for L1.
JAXINFER_INLINE void fetch_ahead(const void* line) {
#if defined(JAXINFER_AVX512) && !defined(JAXINFER_ZEN5)
  __builtin_prefetch(line, 0, 2);
#else
  __builtin_prefetch(line, 0, 3);
#endif
}

// Stores a vector past the caches, so that its line need not be read first. `to` is aligned to the vector.
// `finish_streaming` must come before another thread reads it.
#if defined(JAXINFER_AVX512) && defined(__AVX512F__)
JAXINFER_INLINE void store_streaming(float* to, Vec value) { _mm512_stream_ps(to, value); }
JAXINFER_INLINE void finish_streaming() { _mm_sfence(); }
#elif defined(JAXINFER_AVX2) && defined(__AVX2__)
JAXINFER_INLINE void store_streaming(float* to, Vec value) { _mm256_stream_ps(to, value); }
JAXINFER_INLINE void finish_streaming() { _mm_sfence(); }
#else
JAXINFER_INLINE void store_streaming(float* to, Vec value) { store(to, value); }
JAXINFER_INLINE void finish_streaming() {}
#endif

JAXINFER_INLINE Vec splat(float x) { return x - Vec{}; }

// The first `count` floats at `from`; the other lanes hold `padding`.
JAXINFER_INLINE Vec load_some(const float* from, int64_t count, float padding) {
  if (count >= kLanes) return load(from);
  Vec value = splat(padding);
  std::memcpy(&value, from, count * sizeof(float));
  return value;
}

JAXINFER_INLINE void store_some(float* to, int64_t count, Vec value) {
  if (count >= kLanes) return store(to, value);
  std::memcpy(to, &value, count * sizeof(float));
}

JAXINFER_INLINE Vec mul_add(Vec a, Vec b, Vec c) {
#if defined(JAXINFER_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(JAXINFER_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(JAXINFER_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// `mul_add`, for loops that need nearly all the registers of AVX2 or NEON. Left to itself, a compiler loads an operand
// anew for each use, or too early, and spills a sum. That costs a quarter of the speed.
JAXINFER_INLINE Vec mul_add_in_registers(Vec a, Vec b, Vec sum) {
#if defined(JAXINFER_AVX2) && defined(__FMA__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#elif defined(JAXINFER_NEON) && defined(__aarch64__)
  asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
#else
  return mul_add(a, b, sum);
#endif
}

// The same with one float for every lane, which NEON need not broadcast.
JAXINFER_INLINE Vec mul_add_in_registers(float a, Vec b, Vec sum) {
#if defined(JAXINFER_NEON) && defined(__aarch64__)
  asm volatile("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
#else
  return mul_add_in_registers(splat(a), b, sum);
#endif
}

// Clears the low half of each lane. With AVX2 the mask stays in memory, as those loops have no register for it.
JAXINFER_INLINE Bits high_halves(Bits pairs) {
  constexpr uint32_t kHigh = 0xFFFF0000u;
#if defined(JAXINFER_AVX2) && defined(__FMA__)
  alignas(32) static constexpr uint32_t kMask[] = {kHigh, kHigh, kHigh, kHigh, kHigh, kHigh, kHigh, kHigh};
  Bits halves;
  asm("vpand %2, %1, %0" : "=x"(halves) : "x"(pairs), "m"(kMask));
  return halves;
#else
  return pairs & kHigh;
#endif
}

template <class Mask>
JAXINFER_INLINE Vec where(Mask mask, Vec yes, Vec no) {
  return Vec((Bits(mask) & Bits(yes)) | (~Bits(mask) & Bits(no)));
}

JAXINFER_INLINE Vec load_float16(const void* from) {
#if defined(JAXINFER_AVX512)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(JAXINFER_AVX2)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(JAXINFER_NEON)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
  const Bits bits = __builtin_convertvector(load<Halves>(from), Bits), magnitude = bits & 0x7FFF;
  const Bits shifted = (magnitude << 13) + ((127 - 15) << 23);
  const Vec subnormal = __builtin_convertvector(magnitude, Vec) * 0x1p-24f;
  const Vec value = where(magnitude < 0x400, subnormal, Vec(shifted | (Bits(magnitude >= 0x7C00) & 0x7F800000u)));
  return Vec(Bits(value) | (bits & 0x8000) << 16);
#endif
}

JAXINFER_INLINE float sum_lanes(Vec v) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += v[lane];
  return sum;
}

// The lane sums of four vectors. All four add up in the same order.
JAXINFER_INLINE void sum_lanes_of_four(const Vec (&v)[4], float* sums) {
#if defined(JAXINFER_AVX512) || defined(JAXINFER_AVX2)
#if defined(JAXINFER_AVX512)
  auto fold = [](Vec x) { return _mm256_add_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1)); };
#else
  auto fold = [](Vec x) { return x; };
#endif
  __m256 all = _mm256_hadd_ps(_mm256_hadd_ps(fold(v[0]), fold(v[1])), _mm256_hadd_ps(fold(v[2]), fold(v[3])));
  _mm_storeu_ps(sums, _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps(all, 1)));
#else
  for (int i = 0; i < 4; ++i) sums[i] = sum_lanes(v[i]);
#endif
}

// Skips NaN.
inline float largest(const float* x, int64_t count) {
  auto larger = [](Vec next, Vec best) { return where(next > best, next, best); };
  Vec best = splat(-kInfinity), other = best;  // two chains, as a comparison is slow to finish
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes)
    best = larger(load(x + i), best), other = larger(load(x + i + kLanes), other);
  for (best = larger(other, best); i < count; i += kLanes) best = larger(load_some(x + i, count - i, -kInfinity), best);
  float result = -kInfinity;
  for (int lane = 0; lane < kLanes; ++lane) result = std::max(result, float(best[lane]));
  return result;
}

// Adding this leaves a float's nearest integer in its low bits.
constexpr float kRoundingShift = 0x1.8p23f;

// e^x for x <= 0, within two units in the last place. Gives zero on underflow, and keeps NaN.
JAXINFER_INLINE Vec exp_nonpositive(Vec x) {
  Vec shifted = mul_add(x, splat(1.44269504f), splat(kRoundingShift));
  Vec twos = shifted - kRoundingShift;
  // ln 2 in two parts, the first so short that its product with `twos` is exact.
  Vec rest = mul_add(twos, splat(-0x1.7f7d1cp-20f), mul_add(twos, splat(-0x1.62e4p-1f), x));
  Vec series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = mul_add(series, rest, splat(term));
  return where(x < -87.f, Vec{}, series * Vec((Bits(shifted) + 127) << 23));
}

// Calls `body` with `count` as a compile-time constant, for 1 <= count <= kMax.
template <int kMax, class Body>
JAXINFER_INLINE void with_constant(int64_t count, Body&& body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_constant<kMax - 1>(count, body);
  }
  body(std::integral_constant<int, kMax>{});
}

// Working memory that starts on a cache line. It only grows, so steady use allocates nothing.
template <class T>
class Scratch {
 public:
  T* reserve(int64_t count) {
    lines_.resize(std::max<size_t>(lines_.size(), ceil_div(count * sizeof(T), kCacheLine)));
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

}  // namespace jaxinfer
