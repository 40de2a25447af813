// Attention in which each node has its own list of keys.
//
// A node's keys and values are copied into one long page, and its last key stands in for a tree of one node.
// So the arithmetic is that of `attention.h`, and does not depend on where a key came from.
#pragma once

#include "attention.h"

namespace jaxinfer {

struct Selection {
  const int32_t* sources;  // [batch, nodes, most_keys]: an address in the pool, or ~(an index in the tree)
  const int32_t* counts;   // [batch, nodes]
  int64_t most_keys;
};

// `node` counts through all the rows. Of `a`, the mask, the page table and the lengths are not read.
template <class T>
void attend_to_selection(const Attention<T>& a, const Selection& selection, int64_t node, int64_t kv_head) {
  constexpr bool kScaled = sizeof(T) == 1;
  const int64_t group = a.heads / a.kv_heads, size = a.head_size, count = selection.counts[node];
  const int64_t first_head = node * a.heads + kv_head * group;
  if (count == 0) {
    std::fill_n(a.output + first_head * size, group * size, 0.f);
    return;
  }

  static thread_local Scratch<T> vector_scratch;
  static thread_local Scratch<float> scale_scratch;
  T* vectors = vector_scratch.reserve(2 * count * size);  // keys, then values
  float* scales = scale_scratch.reserve(2 * count);
  for (int64_t side = 0; side < 2; ++side) {
    const T* tree = side ? a.values : a.keys;
    const float* tree_scales = side ? a.value_scales : a.key_scales;
    for (int64_t key = 0; key < count; ++key) {
      const int64_t source = selection.sources[node * selection.most_keys + key];
      const bool is_new = source < 0;
      const int64_t from = is_new ? (node / a.nodes * a.tree_size + ~source) * a.kv_heads + kv_head
                                  : (side * a.kv_heads + kv_head) * a.pages * a.page_size + source;
      std::copy_n((is_new ? tree : a.pool) + from * size, size, vectors + (side * count + key) * size);
      if (kScaled) scales[side * count + key] = (is_new ? tree_scales : a.pool_scales)[from];
    }
  }

  const bool sees_last = true;
  const int32_t only_page = 0, last = count - 1;
  Attention<T> alone = a;
  alone.queries = a.queries + first_head * size;
  alone.output = a.output + first_head * size;
  alone.pool = vectors;
  alone.pool_scales = scales;
  alone.keys = vectors + last * size;
  alone.key_scales = scales + last;
  alone.values = alone.keys + count * size;
  alone.value_scales = alone.key_scales + count;
  alone.mask = &sees_last;
  alone.page_table = &only_page;
  alone.lengths = &last;
  alone.heads = group;
  alone.page_size = count;
  alone.batch = alone.nodes = alone.tree_size = alone.kv_heads = alone.pages = alone.table_width = 1;
  for (int64_t query = 0; query < group; query += QueryBlock<T>::kMaxQueries) QueryBlock<T>(alone, 0, 0, query).attend();
}

template <class T>
void sparse_attention(const Workers& workers, const Attention<T>& a, const Selection& selection) {
  const int64_t nodes = a.batch * a.nodes;
  const int64_t keys = *std::max_element(selection.counts, selection.counts + nodes);
  const int64_t cost = 4 * (keys + 1) * a.head_size * (a.heads / a.kv_heads);
  // Heads are outermost, so that every range holds live and dead nodes alike.
  parallel_for(workers, a.kv_heads * nodes, cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) attend_to_selection(a, selection, i % nodes, i / nodes);
  });
}

}  // namespace jaxinfer
