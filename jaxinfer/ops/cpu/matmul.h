// What all matmuls share: which rows to compute, and the small operations fused before and after.
#pragma once

#include "rowwise.h"

namespace jaxinfer {

struct Matmul {
  const float* x;         // [rows, inputs], or if gated, [rows, 2 * inputs]
  const bool* live;       // [rows]; the others are neither read nor written
  const float* gain;      // [inputs] of an RMS norm, or null
  const float* residual;  // like y, or null
  float epsilon;
  bool gated;
  float* y;  // [rows, outputs]
  int64_t rows, inputs, outputs;

  std::vector<int64_t> live_rows() const {
    std::vector<int64_t> wanted;
    for (int64_t row = 0; row < rows; ++row)
      if (live[row]) wanted.push_back(row);
    return wanted;
  }

  // Valid until the thread's next call.
  const float* input(int64_t row) const {
    static thread_local Scratch<float> scratch;
    const float* from = x + row * inputs * (gated ? 2 : 1);
    if (!gated && !gain) return from;
    float* to = scratch.reserve(inputs);
    if (gated) swiglu(from, from + inputs, inputs, to);
    else rms_norm(from, gain, inputs, epsilon, to);
    return to;
  }

  int64_t input_cost() const { return inputs * (gated ? 32 : 12); }

  JAXINFER_INLINE void output(int64_t row, int64_t column, const float* sums, int64_t count) const {
    const int64_t at = row * outputs + column;
    if (residual)
      for (int64_t i = 0; i < count; ++i) y[at + i] = residual[at + i] + sums[i];
    else
      for (int64_t i = 0; i < count; ++i) y[at + i] = sums[i];
  }
};

}  // namespace jaxinfer
