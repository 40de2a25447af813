// The small operations between matmuls, a row at a time. XLA could run them, but does not promise a
// row the same bits when the number of rows changes.
#pragma once

#include <cmath>

#include "simd.h"

namespace jaxinfer {

inline float sum_of_squares(const float* x, int64_t width) {
  Vec squares = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec next = load_some(x + i, width - i, 0);
    squares = mul_add(next, next, squares);
  }
  return sum_lanes(squares);
}

inline void rms_norm(const float* x, const float* gain, int64_t width, float epsilon, float* y) {
  const float inverse = 1 / std::sqrt(sum_of_squares(x, width) / width + epsilon);
  for (int64_t i = 0; i < width; ++i) y[i] = x[i] * inverse * gain[i];
}

JAXINFER_INLINE Vec sigmoid(Vec x) {
  const Vec decay = exp_nonpositive(Vec(Bits(x) | 0x80000000u));
  return where(x < 0.f, decay, splat(1)) / (1.f + decay);
}

// `GatedActivation` in backends/reference/layers.py states the formula.
struct Gate {
  float slope, cubic, limit, offset, bare;
};

inline void apply_gate(const Gate gate, const float* gates, const float* ups, int64_t width, float* y) {
  const Vec limit = splat(gate.limit);
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec g = load_some(gates + i, width - i, 0), up = load_some(ups + i, width - i, 0);
    g = where(g > limit, limit, g);
    up = where(up > limit, limit, where(up < -limit, -limit, up));
    const Vec opening = sigmoid(g * (gate.slope + gate.cubic * g * g));
    store_some(y + i, width - i, (gate.bare ? opening : g * opening) * (up + gate.offset));
  }
}

// RoPE: turns a head's dimensions i and i + half by position * frequencies[i], and leaves any after those.
class Rotation {
 public:
  Rotation(int32_t position, const float* frequencies, int64_t half, float magnitude)
      : half_(half), cosines_(half), sines_(half) {
    for (int64_t i = 0; i < half; ++i) {
      cosines_[i] = std::cos(position * frequencies[i]) * magnitude;
      sines_[i] = std::sin(position * frequencies[i]) * magnitude;
    }
  }

  void turn(float* __restrict head) const {
    for (int64_t i = 0; i < half_; ++i) {
      const float low = head[i], high = head[half_ + i];
      head[i] = low * cosines_[i] - high * sines_[i];
      head[half_ + i] = high * cosines_[i] + low * sines_[i];
    }
  }

 private:
  const int64_t half_;
  std::vector<float> cosines_, sines_;
};

}  // namespace jaxinfer
