// The small operations between matmuls, a row at a time. XLA could run them, but does not promise a
// row the same bits when the number of rows changes.
#pragma once

#include <cmath>

#include "simd.h"

namespace jaxinfer {

inline void rms_norm(const float* x, const float* gain, int64_t width, float epsilon, float* y) {
  Vec squares = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec next = load_some(x + i, width - i, 0);
    squares = mul_add(next, next, squares);
  }
  const float inverse = 1 / std::sqrt(sum_lanes(squares) / width + epsilon);
  for (int64_t i = 0; i < width; ++i) y[i] = x[i] * inverse * gain[i];
}

// y = silu(gate) * up
inline void swiglu(const float* gate, const float* up, int64_t width, float* y) {
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec g = load_some(gate + i, width - i, 0);
    Vec decay = exp_nonpositive(Vec(Bits(g) | 0x80000000u));
    Vec sigmoid = where(g < 0.f, decay, splat(1)) / (1.f + decay);
    store_some(y + i, width - i, g * sigmoid * load_some(up + i, width - i, 0));
  }
}

// Turns each head's dimensions i and i + half by position * frequencies[i].
inline void rope(const float* x, int64_t heads, int64_t half, int32_t position, const float* frequencies, float* y) {
  static thread_local Scratch<float> scratch;
  float *cosines = scratch.reserve(2 * half), *sines = cosines + half;
  for (int64_t i = 0; i < half; ++i) {
    cosines[i] = std::cos(position * frequencies[i]);
    sines[i] = std::sin(position * frequencies[i]);
  }
  for (int64_t head = 0; head < heads; ++head, x += 2 * half, y += 2 * half) {
    for (int64_t i = 0; i < half; ++i) y[i] = x[i] * cosines[i] - x[half + i] * sines[i];
    for (int64_t i = 0; i < half; ++i) y[half + i] = x[half + i] * cosines[i] + x[i] * sines[i];
  }
}

}  // namespace jaxinfer
