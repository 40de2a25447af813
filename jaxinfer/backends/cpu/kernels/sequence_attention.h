// Attention within whole sequences that lie one after another, with no cache.
//
// Tiles start at a sequence's first token, and every sum runs in position order.
// So a sequence gets the same bits alone and at any place among others.
#pragma once

#include <cmath>

#include "panel.h"
#include "parallel.h"

namespace jaxinfer {

struct Sequence {
  int64_t start, length;  // in rows
};

struct SequenceAttention {
  const float* queries;        // [rows, heads, head_size]
  const float *keys, *values;  // [rows, kv_heads, head_size]
  const float* sinks;          // [heads], or null
  float* output;               // like the queries
  float scale;
  int64_t window;  // a query sees the keys that are nearer than this
  bool causal;
  int64_t heads, kv_heads, head_size;
  int64_t query_stride, kv_stride;  // from one row to the next
};

// One KV head of one sequence. Its keys and values are copied to panels, [depth][kPanelWidth], which all queries then read.
class SequenceHead {
 public:
  SequenceHead(const SequenceAttention& a, Sequence sequence, int64_t kv_head)
      : a_(a),
        sequence_(sequence),
        kv_head_(kv_head),
        padded_length_(round_up(sequence.length, kPanelWidth)),
        padded_size_(round_up(a.head_size, kPanelWidth)),
        // Rows of scores a power of two apart would all fall in one set of the cache.
        score_stride_(padded_length_ | kCacheLine / sizeof(float)) {
    static thread_local Scratch<float> scratch;
    const int64_t panel_floats = padded_length_ * padded_size_;
    key_panels_ = scratch.reserve(2 * panel_floats + kBlockRows * (score_stride_ + padded_size_));
    value_panels_ = key_panels_ + panel_floats;
    scores_ = value_panels_ + panel_floats;
    sums_ = scores_ + kBlockRows * score_stride_;
  }

  // The blocks of queries are dealt out to the parts in turn.
  void attend(int64_t part, int64_t parts) {
    fill_panels();
    const int64_t group = a_.heads / a_.kv_heads;
    for (int64_t head = kv_head_ * group; head < (kv_head_ + 1) * group; ++head)
      for (int64_t first = part * kBlockRows; first < sequence_.length; first += parts * kBlockRows)
        attend_block(head, first, std::min(kBlockRows, sequence_.length - first));
  }

 private:
  static constexpr int64_t kBlockRows = 24;

  // A panel of keys is [head_size][kPanelWidth positions]. A panel of values is [length][kPanelWidth dimensions].
  void fill_panels() {
    const int64_t size = a_.head_size;
    const int64_t stride = a_.kv_stride;
    const int64_t first = sequence_.start * stride + kv_head_ * size;
    for (int64_t key = 0; key < sequence_.length; key += kPanelWidth)
      fill_panel(a_.keys + first + key * stride, sequence_.length - key, stride, size, key_panels_ + key * size);
    for (int64_t position = 0; position < sequence_.length; ++position) {
      const float* value = a_.values + first + position * stride;
      for (int64_t d = 0; d < padded_size_; d += kLanes) {
        const Vec part = d < size ? load_some(value + d, size - d, 0) : Vec{};
        store(value_panel(d) + position * kPanelWidth + d % kPanelWidth, part);
      }
    }
  }

  float* value_panel(int64_t dimension) const { return value_panels_ + dimension / kPanelWidth * kPanelWidth * sequence_.length; }
  int64_t first_key(int64_t query) const { return std::max<int64_t>(query + 1 - a_.window, 0); }
  int64_t end_key(int64_t query) const { return std::min(query + (a_.causal ? 1 : a_.window), sequence_.length); }

  void attend_block(int64_t head, int64_t first, int64_t rows) {
    const int64_t size = a_.head_size;
    const int64_t row_stride = a_.heads * size;
    const int64_t offset = (sequence_.start + first) * row_stride + head * size;
    const float* queries = a_.queries + (sequence_.start + first) * a_.query_stride + head * size;
    const int64_t begin = first_key(first) / kPanelWidth * kPanelWidth;
    const int64_t end = end_key(first + rows - 1);

    for (int64_t key = begin; key < end; key += kPanelWidth)
      multiply_by_panel(queries, a_.query_stride, rows, key_panels_ + key * size, size, scores_ + key, score_stride_);
    const float sink = a_.sinks ? a_.sinks[head] / a_.scale : -kInfinity;
    float totals[kBlockRows];
    for (int64_t r = 0; r < rows; ++r)
      totals[r] = exponentiate(scores_ + r * score_stride_, first + r, begin, round_up(end, kLanes), sink);
    for (int64_t d = 0; d < size; d += kPanelWidth)
      multiply_by_panel(scores_ + begin, score_stride_, rows, value_panel(d) + begin * kPanelWidth, end - begin, sums_ + d, padded_size_);

    for (int64_t r = 0; r < rows; ++r)
      for (int64_t d = 0; d < size; d += kLanes)
        store_some(a_.output + offset + r * row_stride + d, size - d, load(sums_ + r * padded_size_ + d) / totals[r]);
  }

  // Turns a query's scores from `begin` to `end` into softmax numerators, and returns the denominator.
  float exponentiate(float* scores, int64_t query, int64_t begin, int64_t end, float sink) const {
    std::fill(scores + begin, scores + first_key(query), -kInfinity);
    std::fill(scores + end_key(query), scores + end, -kInfinity);
    const float peak = std::max(largest(scores + begin, end - begin), sink);
    const float scale = a_.scale;
    Vec total = {};
    for (int64_t key = begin; key < end; key += kLanes) {
      const Vec weights = exp_nonpositive((load(scores + key) - peak) * scale);
      store(scores + key, weights);
      total += weights;
    }
    return sum_lanes(total) + (a_.sinks ? std::exp((sink - peak) * scale) : 0);
  }

  const SequenceAttention& a_;
  const Sequence sequence_;
  const int64_t kv_head_, padded_length_, padded_size_, score_stride_;
  float *key_panels_, *value_panels_;
  float* scores_;  // [kBlockRows][score_stride_]
  float* sums_;    // [kBlockRows][padded_size_]
};

inline void sequence_attention(const Workers& workers, const SequenceAttention& a, const std::vector<Sequence>& sequences) {
  const int64_t count = sequences.size();
  int64_t longest = 0;
  for (const Sequence& sequence : sequences) longest = std::max(longest, sequence.length);
  constexpr int64_t kFewestQueries = 64;  // in a part, as each part copies all of its head's keys
  const int64_t parts = parts_for_threads(workers, a.kv_heads * count, longest / kFewestQueries);
  const int64_t part_cost = 4 * longest * longest * a.head_size / parts;
  // Heads are outermost, so that every range holds long and short sequences alike.
  parallel_for(workers, a.kv_heads * count * parts, part_cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      SequenceHead(a, sequences[i / parts % count], i / parts / count).attend(i % parts, parts);
  });
}

}  // namespace jaxinfer
