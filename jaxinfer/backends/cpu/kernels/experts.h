// The two ends of a mixture of experts, for one row. The matmuls between them are grouped; see matmul.h.
#pragma once

#include "sampling.h"

namespace jaxinfer {

// The weights are a softmax over the picks if `normalized`, or else over all the experts.
inline void pick_experts(const float* logits, int64_t size, int64_t picks, bool normalized, int32_t* experts,
                         float* weights) {
  const float log_total = summarize(logits, size, picks, experts);
  float total = 0;
  for (int64_t i = 0; i < picks; ++i) total += weights[i] = std::exp(logits[experts[i]] - log_total);
  if (normalized)
    for (int64_t i = 0; i < picks; ++i) weights[i] /= total;
}

// Adds [picks, width] to y. A negative expert adds nothing.
inline void mix_experts(const float* outputs, const int32_t* experts, const float* weights, int64_t picks, int64_t width,
                        float* __restrict y) {
  for (int64_t pick = 0; pick < picks; ++pick)
    if (experts[pick] >= 0)
      for (int64_t i = 0; i < width; ++i) y[i] += weights[pick] * outputs[pick * width + i];
}

}  // namespace jaxinfer
