// Choosing a token from one row of logits. backends/reference/sampling.py states the rule.
#pragma once

#include <cmath>
#include <functional>

#include "simd.h"

namespace jaxinfer {

struct SamplingRule {
  float temperature;
  int32_t top_k;
  float top_p, min_p;
  uint32_t seed[2];
};

// The first word of Threefry-2x32 with 20 rounds (Salmon et al., 2011), as JAX computes it.
inline uint32_t threefry(const uint32_t (&key)[2], uint32_t a, uint32_t b) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t schedule[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA};
  a += schedule[0];
  b += schedule[1];
  JAXINFER_UNROLL
  for (uint32_t round = 1; round <= 5; ++round) {
    for (int bits : kRotations[(round - 1) % 2]) {
      a += b;
      b = (b << bits | b >> (32 - bits)) ^ a;
    }
    a += schedule[round % 3];
    b += schedule[(round + 1) % 3] + round;
  }
  return a;
}

// The noise comes from 23 random bits, so it never exceeds -log(-log(1 - 2^-24)).
constexpr float kLargestNoise = 16.7f;

inline float gumbel_noise(const SamplingRule& rule, int32_t position, int32_t token) {
  float uniform = ((threefry(rule.seed, position, token) >> 9) + 0.5f) * 0x1p-23f;
  return -std::log(-std::log(uniform));
}

// The sum of exp((logit - peak) / temperature).
inline float total_weight(const float* logits, int64_t size, float peak, float temperature) {
  Vec sum = {};
  for (int64_t i = 0; i < size; i += kLanes)
    sum += exp_nonpositive((load_some(logits + i, size - i, -kInfinity) - peak) / temperature);
  return sum_lanes(sum);
}

// The lowest logit that top-k, and then top-p, let through.
inline float lowest_kept(const float* logits, int64_t size, float peak, const SamplingRule& rule) {
  const bool limit_count = rule.top_k > 0 && rule.top_k < size;
  if (!limit_count && rule.top_p >= 1) return -kInfinity;

  static thread_local std::vector<float> kept;
  kept.assign(logits, logits + size);
  auto drop_below = [](float floor) {
    kept.erase(std::remove_if(kept.begin(), kept.end(), [=](float logit) { return logit < floor; }), kept.end());
  };
  if (limit_count) {
    std::nth_element(kept.begin(), kept.begin() + rule.top_k - 1, kept.end(), std::greater<>());
    const float floor = kept[rule.top_k - 1];
    if (rule.top_p >= 1) return floor;
    drop_below(floor);
  }

  // Tokens so light that all of them together would fit outside the nucleus need no sorting.
  const float total = total_weight(kept.data(), kept.size(), peak, rule.temperature);
  drop_below(std::min(peak, peak + rule.temperature * std::log(total * (1 - rule.top_p) / kept.size())));
  std::sort(kept.begin(), kept.end(), std::greater<>());
  double mass = 0;
  for (float logit : kept) {
    mass += std::exp((logit - peak) / rule.temperature);
    if (mass >= rule.top_p * total) return logit;
  }
  return kept.back();
}

inline int32_t sample(const float* logits, int64_t size, const SamplingRule& rule, int32_t position) {
  const float peak = largest(logits, size);
  // The caller finds broken logits by their log-probabilities; they only must not be sorted here.
  if (!std::isfinite(peak)) return 0;
  const int32_t likeliest = std::find(logits, logits + size, peak) - logits;
  if (rule.temperature == 0 || std::isnan(total_weight(logits, size, peak, 1))) return likeliest;

  const float floor = std::max(lowest_kept(logits, size, peak, rule), peak + rule.temperature * std::log(rule.min_p));
  int32_t best = likeliest;
  float best_score = gumbel_noise(rule, position, best);
  for (int32_t token = 0; token < size; ++token) {
    const float score = (logits[token] - peak) / rule.temperature;
    if (logits[token] < floor || score + kLargestNoise < best_score) continue;
    const float noisy = score + gumbel_noise(rule, position, token);
    if (noisy > best_score) {
      best = token;
      best_score = noisy;
    }
  }
  return best;
}

// Returns the logits with -inf for each token whose bit is 0. A copy is made only if there is such a token.
inline const float* with_mask(const float* logits, int64_t size, const uint32_t* mask) {
  const int64_t words = (size + 31) / 32;
  if (std::all_of(mask, mask + words, [](uint32_t word) { return word == ~0u; })) return logits;
  static thread_local std::vector<float> masked;
  masked.resize(size);
  float* copy = masked.data();
  for (int64_t token = 0; token < size; ++token)
    copy[token] = mask[token / 32] >> token % 32 & 1 ? logits[token] : -kInfinity;
  return copy;
}

// Writes the `count` largest logits' tokens, best first, and returns log(sum(exp(logits))).
inline float summarize(const float* logits, int64_t size, int64_t count, int32_t* tokens) {
  constexpr int64_t kSpan = 128;
  int64_t found = 0;
  for (int64_t first = 0; first < size; first += kSpan) {
    const int64_t end = std::min(first + kSpan, size);
    if (found == count && largest(logits + first, end - first) <= logits[tokens[count - 1]]) continue;
    for (int64_t token = first; token < end; ++token) {
      if (found == count && !(logits[token] > logits[tokens[count - 1]])) continue;
      int64_t rank = found < count ? found++ : count - 1;
      for (; rank > 0 && logits[token] > logits[tokens[rank - 1]]; --rank) tokens[rank] = tokens[rank - 1];
      tokens[rank] = token;
    }
  }
  const float peak = logits[tokens[0]];
  return peak + std::log(total_weight(logits, size, peak, 1));
}

}  // namespace jaxinfer
