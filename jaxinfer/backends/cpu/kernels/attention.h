// Attention of a tree of new tokens over their sequence's pages and over their own ancestors.
//
// Every sum runs over keys in position order, and a key is treated alike in a page and in the tree.
// So a token gets the same bits in prefill, alone, and at any place in any tree.
#pragma once

#include <cmath>

#include "parallel.h"
#include "scores.h"

namespace jaxinfer {

// Values are summed this many dimensions at a time. The head size is a multiple of it.
constexpr int kSlab = 32;

template <class T>
struct Attention {
  const float* queries;       // [batch, nodes, heads, head_size]
  const T *keys, *values;     // [batch, tree_size, kv_heads, head_size]
  const bool* mask;           // [batch, nodes, tree_size]; a node that sees nothing is dead
  const T* pool;              // [sides, kv_heads, pages, page_size, head_size], of this layer
  // Of 8-bit keys and values: one for each vector of `head_size`.
  const float *key_scales, *value_scales, *pool_scales;
  const int32_t* page_table;  // [batch, table_width]; positions wrap around
  const int32_t* lengths;     // [batch]
  const float* sinks;         // [heads], or null
  float* output;              // like the queries
  float scale;
  int64_t window;  // the most keys that a query sees, its own included
  int64_t batch, nodes, tree_size, heads, kv_heads, head_size, pages, page_size, table_width;
  int64_t sides;  // 2 for keys and values, or 1 if the keys are the values too
};

// Up to kMaxQueries queries that share a sequence and a KV head.
template <class T>
class QueryBlock {
 public:
  static constexpr int64_t kMaxQueries = 24;

  // Queries are numbered node by node, and by head within a node.
  QueryBlock(const Attention<T>& a, int64_t row, int64_t kv_head, int64_t first_query, int64_t size = kMaxQueries)
      : a_(a),
        row_(row),
        kv_head_(kv_head),
        base_(first_visible(a, a.lengths[row] + 1) / kLanes * kLanes),
        oldest_(first_visible(a, a.lengths[row] + 1) - base_),
        cached_(a.lengths[row] - base_) {
    const int64_t group = a.heads / a.kv_heads;
    for (int64_t query = first_query; query < std::min(first_query + size, a.nodes * group); ++query) {
      const int64_t node = query / group, head = kv_head * group + query % group;
      const int64_t offset = ((row * a.nodes + node) * a.heads + head) * a.head_size;
      const bool* sees = a.mask + (row * a.nodes + node) * a.tree_size;
      int64_t end = a.tree_size;
      while (end > 0 && !sees[end - 1]) --end;
      if (end > 0) {
        queries_[count_++] = {offset, sees, a.sinks ? a.sinks[head] / a.scale : -kInfinity};
        tree_keys_ = std::max(tree_keys_, end);
      } else {
        std::fill_n(a.output + offset, a.head_size, 0.f);
      }
    }
    stride_ = round_up(cached_ + tree_keys_ + kLanes, kCacheLine / sizeof(float));
  }

  void attend() {
    if (count_ == 0) return;
    static thread_local Scratch<float> scratch;
    panel_ = scratch.reserve(kLanes * a_.head_size + count_ * (2 * a_.head_size + stride_));
    arranged_ = panel_ + kLanes * a_.head_size;
    sums_ = arranged_ + count_ * a_.head_size;
    weights_ = sums_ + count_ * a_.head_size;
    std::fill_n(sums_, count_ * a_.head_size, 0.f);
    for (int64_t q = 0; q < count_; ++q)
      arrange_row<Product>(a_.queries + queries_[q].offset, a_.head_size, arranged_ + q * a_.head_size);

    for_each_page_run(kKeys, [&](const Run& run) { score(run); });
    for_each_tree_run(a_.keys, a_.key_scales, [&](const Run& run) { score(run); });
    float totals[kMaxQueries];
    for (int64_t q = 0; q < count_; ++q) totals[q] = exponentiate(weights_ + q * stride_, queries_[q]);
    for_each_page_run(kValues, [&](const Run& run) { add_values<false>(run); });
    for_each_tree_run(a_.values, a_.value_scales, [&](const Run& run) { add_values<true>(run); });

    for (int64_t q = 0; q < count_; ++q)
      for (int64_t d = 0; d < a_.head_size; ++d)
        a_.output[queries_[q].offset + d] = sums_[q * a_.head_size + loaded_index<T>(d)] / totals[q];
  }

 private:
  using Product = FloatProduct<T>;
  static constexpr bool kScaled = sizeof(T) == 1;
  enum Side { kKeys, kValues };
  struct Query {
    int64_t offset;
    const bool* sees;
    float sink;  // a score that has no value
  };
  // Consecutive keys or values, `stride` apart, and the page to fetch while they are read.
  struct Run {
    const T *start, *ahead;
    int64_t first, count, stride;
    const float* scales;
  };

  static int64_t first_visible(const Attention<T>& a, int64_t length) { return std::max<int64_t>(length - a.window, 0); }

  // Counted in vectors of `head_size`.
  int64_t place_of(Side side, int64_t key) const {
    const uint32_t position = base_ + key, size = a_.page_size, width = a_.table_width;  // 32 bits divide sooner
    const int64_t page = a_.page_table[row_ * width + position / size % width];
    return ((side * (a_.sides - 1) * a_.kv_heads + kv_head_) * a_.pages + page) * size + position % size;
  }

  template <class Body>
  void for_each_page_run(Side side, const Body& body) const {
    if (oldest_ == cached_) return;
    int64_t next = round_up(base_ + oldest_ + 1, a_.page_size) - base_;
    const int64_t second = std::min(next, cached_ - 1);
    for (int64_t first = oldest_; first < cached_; first = next, next += a_.page_size) {
      // Two pages on, where the first values follow the last keys.
      const int64_t here = place_of(side, first), later = next + a_.page_size;
      const int64_t ahead = later < cached_ ? place_of(side, later) : place_of(kValues, next < cached_ ? oldest_ : second);
      if (kScaled) __builtin_prefetch(a_.pool_scales + ahead);
      body(Run{a_.pool + here * a_.head_size, a_.pool + ahead * a_.head_size, first, std::min(next, cached_) - first,
               a_.head_size, kScaled ? a_.pool_scales + here : nullptr});
    }
  }

  // Skips the nodes that no query sees.
  template <class Body>
  void for_each_tree_run(const T* tree, const float* scales, const Body& body) const {
    auto seen = [&](int64_t node) {
      return std::any_of(queries_, queries_ + count_, [=](const Query& query) { return query.sees[node]; });
    };
    for (int64_t first = 0, end = 0; first < tree_keys_; first = ++end) {
      while (end < tree_keys_ && seen(end)) ++end;
      const int64_t at = (row_ * a_.tree_size + first) * a_.kv_heads + kv_head_;
      const T* start = tree + at * a_.head_size;
      if (end > first)
        body(Run{start, start, cached_ + first, end - first, a_.kv_heads * a_.head_size, kScaled ? scales + at : nullptr});
    }
  }

  // A key's scale multiplies its scores, and a value's its softmax weights.
  void apply_scales(const Run& run) {
    const int64_t stride = run.stride / a_.head_size;
    for (int64_t q = 0; q < count_; ++q)
      for (int64_t key = 0; key < run.count; ++key) weights_[q * stride_ + run.first + key] *= run.scales[key * stride];
  }

  // Calls body(first query, count) for as few tiles as will do, of nearly equal size.
  template <int kMaxRows, class Body>
  JAXINFER_INLINE void for_each_tile(const Body& body) const {
    const int rows = shared_among(count_, ceil_div(count_, kMaxRows));
    for (int64_t q = 0; q < count_; q += rows) {
      auto tile = [&](auto count) __attribute__((always_inline)) { body(q, count); };
      with_constant<kMaxRows>(std::min<int64_t>(rows, count_ - q), tile);
    }
  }

  // Rounded up, and in 32 bits for speed.
  static int shared_among(int total, int parts) { return (total + parts - 1) / parts; }

  void score(const Run& run) {
    constexpr int kFillCost = 2;  // in queries
    const KeyPanel<T> panel(panel_, a_.head_size);
    const int pace = shared_among(panel.kFullPace, kFillCost + count_);
    for (int64_t key = 0; key < run.count; key += kLanes) {
      Prefetch ahead(run.ahead + key * run.stride);
      panel.fill(run.start + key * run.stride, run.count - key, run.stride, ahead, kFillCost * pace);
      for_each_tile<KeyPanel<T>::kMostRows>([&](int64_t q, auto rows) __attribute__((always_inline)) {
        // What spills past the run is overwritten by the next one, or never read.
        float* scores = weights_ + q * stride_ + run.first + key;
        panel.template score<rows>(arranged_ + q * a_.head_size, scores, stride_, ahead, rows * pace);
      });
    }
    if (kScaled) apply_scales(run);
  }

  // Turns a query's scores into softmax numerators, and returns the denominator.
  float exponentiate(float* scores, const Query& query) const {
    const bool* sees = query.sees;
    const int64_t size = cached_ + tree_keys_, padded = round_up(size, kLanes);
    const int64_t length = base_ + cached_ + std::count(sees, sees + tree_keys_, true);
    const int64_t too_old = first_visible(a_, length) - base_;
    std::fill_n(scores, std::min(too_old, cached_), -kInfinity);
    for (int64_t node = 0, key = cached_; node < tree_keys_; ++node)
      if (!sees[node] || key++ < too_old) scores[cached_ + node] = -kInfinity;
    std::fill(scores + size, scores + padded, -kInfinity);
    const float peak = std::max(largest(scores, padded), query.sink), scale = a_.scale;

    // Position p always adds to lane p % kLanes.
    Vec whole = {};
    int64_t position = cached_ / kLanes * kLanes;
    for (int64_t i = 0; i < padded; i += kLanes) {
      const Vec weights = exp_nonpositive((load(scores + i) - peak) * scale);
      store(scores + i, weights);
      if (i < position) whole += weights;
    }
    float lanes[kLanes];
    store(lanes, whole);
    for (int64_t i = position; i < size; ++i)
      if (i < cached_ || sees[i - cached_]) lanes[position++ % kLanes] += scores[i];
    return sum_lanes(load(lanes)) + std::exp((query.sink - peak) * scale);
  }

  template <bool kMasked>
  void add_values(const Run& run) {
    constexpr int kMaxRows = kRegisters == 32 ? 8 : 5;
    if (kScaled) apply_scales(run);
    const int64_t size = a_.head_size, stride = stride_;
    const int slab_pace = shared_among(kSlab * sizeof(T), count_);
    Prefetch ahead(run.ahead);
    for_each_tile<kMaxRows>([&](int64_t q, auto count) __attribute__((always_inline)) {
      constexpr int kRows = count, kVectors = kRows * kSlab <= 8 * kLanes ? kSlab / kLanes : 2;
      const int64_t pace = ceil_div(kRows * slab_pace * kVectors * kLanes, kSlab);
      for (int64_t slab = 0; slab < size; slab += kVectors * kLanes) {
        float* stored = sums_ + q * size + slab;
        Vec sums[kRows][kVectors];
        JAXINFER_UNROLL
        for (int r = 0; r < kRows; ++r)
          for (int v = 0; v < kVectors; ++v) sums[r][v] = load(stored + r * size + v * kLanes);

        const float* weights = weights_ + q * stride + run.first;
        const T* value = run.start + slab;
        for (int64_t key = 0; key < run.count; ++key, value += run.stride) {
          ahead.advance<kVectors * kLanes * sizeof(T)>(pace);
          Vec parts[kVectors];
          JAXINFER_UNROLL
          for (int v = 0; v < kVectors; ++v) parts[v] = load_part(value + v / 2 * kChunk, v % 2);
          JAXINFER_UNROLL
          for (int r = 0; r < kRows; ++r) {
            if (kMasked && !queries_[q + r].sees[run.first - cached_ + key]) continue;
            const Vec weight = splat(weights[r * stride + key]);
            JAXINFER_UNROLL
            for (int v = 0; v < kVectors; ++v) sums[r][v] = mul_add(weight, parts[v], sums[r][v]);
          }
        }
        JAXINFER_UNROLL
        for (int r = 0; r < kRows; ++r)
          for (int v = 0; v < kVectors; ++v) store(stored + r * size + v * kLanes, sums[r][v]);
      }
    });
  }

  const Attention<T> a_;
  const int64_t row_, kv_head_;
  const int64_t base_, oldest_, cached_;  // keys are counted from the position `base_`, just before the window
  Query queries_[kMaxQueries];
  int64_t count_ = 0, tree_keys_ = 0, stride_;
  float* panel_;             // for a KeyPanel
  float *arranged_, *sums_;  // [count, head_size], in the order of `load_part`
  float* weights_;           // [count, stride]: the cached keys, then the tree's
};

template <class T>
void attention(const Workers& workers, const Attention<T>& a) {
  constexpr int64_t kMaxQueries = QueryBlock<T>::kMaxQueries;
  const int64_t queries = a.nodes * (a.heads / a.kv_heads);
  // Each block reads all of its head's keys, so blocks shrink only if threads would be idle.
  const int64_t size = kMaxQueries / parts_for_threads(workers, a.kv_heads * a.batch * ceil_div(queries, kMaxQueries), 4);
  const int64_t blocks = ceil_div(queries, size);
  const int64_t keys = *std::max_element(a.lengths, a.lengths + a.batch) + a.nodes;
  const int64_t block_cost = 4 * std::min(keys, a.window) * a.head_size * std::min(queries, size);
  // Heads are outermost, so that every range holds long and short sequences alike.
  parallel_for(workers, a.kv_heads * a.batch * blocks, block_cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      QueryBlock<T>(a, i / blocks % a.batch, i / blocks / a.batch, i % blocks * size, size).attend();
  });
}

}  // namespace jaxinfer
