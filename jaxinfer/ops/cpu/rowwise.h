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

// RoPE: turns each head's dimensions i and i + half by position * frequencies[i].
class Rotation {
 public:
  Rotation(int32_t position, const float* frequencies, int64_t half) : half_(half), cosines_(half), sines_(half) {
    for (int64_t i = 0; i < half; ++i) {
      cosines_[i] = std::cos(position * frequencies[i]);
      sines_[i] = std::sin(position * frequencies[i]);
    }
  }

  void turn(const float* x, int64_t heads, float* y) const {
    for (int64_t head = 0; head < heads; ++head, x += 2 * half_, y += 2 * half_) {
      for (int64_t i = 0; i < half_; ++i) y[i] = x[i] * cosines_[i] - x[half_ + i] * sines_[i];
      for (int64_t i = 0; i < half_; ++i) y[half_ + i] = x[half_ + i] * cosines_[i] + x[i] * sines_[i];
    }
  }

 private:
  const int64_t half_;
  std::vector<float> cosines_, sines_;
};

}  // namespace jaxinfer
