// Attention and its pages, as custom calls.
#pragma once

#include "attention.h"
#include "bind.h"
#include "rowwise.h"
#include "sparse_attention.h"

namespace jaxinfer {

// What dense and sparse attention both take. The scales are read only if the cache has 8 bits.
struct AttentionBuffers {
  Floats queries;
  Any keys;
  Floats key_scales;
  Any values;
  Floats value_scales;
  Any pool;
  Floats pool_scales;
  Ints layer_index;
  Floats output;

  bool is_scaled() const { return ffi::ByteWidth(pool.element_type()) == 1; }

  ffi::Error check_attention() const {
    const int64_t batch = dim(queries, 0), nodes = dim(queries, 1), heads = dim(queries, 2), size = dim(queries, 3);
    const int64_t sides = dim(pool, 1), kv_heads = dim(pool, 2), pages = dim(pool, 3), page_size = dim(pool, 4);
    const int64_t tree = dim(keys, 1);
    REQUIRE(has_shape(queries, {batch, nodes, heads, size}) && has_shape(output, {batch, nodes, heads, size}));
    REQUIRE(has_shape(keys, {batch, tree, kv_heads, size}) && has_shape(values, {batch, tree, kv_heads, size}));
    REQUIRE((sides == 1 || sides == 2) && has_shape(pool, {dim(pool, 0), sides, kv_heads, pages, page_size, size}));
    REQUIRE(keys.element_type() == pool.element_type() && values.element_type() == pool.element_type());
    REQUIRE(batch > 0 && tree > 0 && nodes <= tree && page_size > 0 && kv_heads > 0 && heads % kv_heads == 0 && size % kSlab == 0);
    if (is_scaled()) {
      REQUIRE(has_shape(key_scales, {batch, tree, kv_heads, 1}) && has_shape(value_scales, {batch, tree, kv_heads, 1}));
      REQUIRE(has_shape(pool_scales, {dim(pool, 0), sides, kv_heads, pages, page_size, 1}));
    }
    REQUIRE(has_shape(layer_index, {}) && all_within(layer_index, 0, dim(pool, 0)));
    return ffi::Error::Success();
  }

  // With no mask, page table or lengths yet, no sinks, and no window.
  template <class T>
  Attention<T> arguments(float scale) const {
    const int64_t sides = dim(pool, 1), kv_heads = dim(pool, 2), pages = dim(pool, 3), page_size = dim(pool, 4);
    const int64_t size = dim(queries, 3), earlier_vectors = *layer_index.typed_data() * sides * kv_heads * pages * page_size;
    return {queries.typed_data(), data_as<T>(keys), data_as<T>(values), nullptr, data_as<T>(pool) + earlier_vectors * size,
            key_scales.typed_data(), value_scales.typed_data(), is_scaled() ? pool_scales.typed_data() + earlier_vectors : nullptr,
            nullptr, nullptr, nullptr, output.typed_data(), scale, INT32_MAX, dim(queries, 0), dim(queries, 1), dim(keys, 1),
            dim(queries, 2), kv_heads, size, pages, page_size, 0, sides};
  }
};

inline ffi::Error PagedAttention(ffi::ThreadPool threads, Floats queries, Bools mask, Any keys, Floats key_scales,
                                 Any values, Floats value_scales, Any pool, Floats pool_scales, Ints layer_index,
                                 Ints page_table, Ints lengths, Floats sinks, float scale, int64_t window,
                                 Out<Floats> output) {
  const AttentionBuffers buffers{queries, keys, key_scales, values, value_scales, pool, pool_scales, layer_index, *output};
  if (ffi::Error error = buffers.check_attention(); error.failure()) return error;
  const int64_t batch = dim(queries, 0), tree = dim(keys, 1), page_size = dim(pool, 4), width = dim(page_table, 1);
  REQUIRE(has_shape(mask, {batch, dim(queries, 1), tree}) && has_shape(page_table, {batch, width}) && window > 0);
  REQUIRE(has_shape(lengths, {batch}) && (!optional(sinks) || has_shape(sinks, {dim(queries, 2)})));
  for (int64_t row = 0; row < batch; ++row) {
    const int64_t length = lengths.typed_data()[row];
    REQUIRE(0 <= length && length + tree <= INT32_MAX && std::min(length, window - 1) <= width * page_size);
    for (int64_t i = 0; i < std::min(width, ceil_div(length, page_size)); ++i) {
      const int64_t page = page_table.typed_data()[row * width + i];
      REQUIRE(0 <= page && page < dim(pool, 3));
    }
  }

  return with_cache_type(pool, [&](auto element) {
    auto a = buffers.arguments<decltype(element)>(scale);
    a.mask = mask.typed_data();
    a.page_table = page_table.typed_data();
    a.table_width = width;
    a.lengths = lengths.typed_data();
    a.sinks = optional(sinks);
    a.window = window;
    attention(workers_of(threads), a);
  });
}

inline ffi::Error SparseAttention(ffi::ThreadPool threads, Floats queries, Any keys, Floats key_scales, Any values,
                                  Floats value_scales, Any pool, Floats pool_scales, Ints layer_index, Ints sources,
                                  Ints counts, float scale, Out<Floats> output) {
  const AttentionBuffers buffers{queries, keys, key_scales, values, value_scales, pool, pool_scales, layer_index, *output};
  if (ffi::Error error = buffers.check_attention(); error.failure()) return error;
  const int64_t batch = dim(queries, 0), nodes = dim(queries, 1), most_keys = dim(sources, 2);
  REQUIRE(nodes > 0 && dim(pool, 1) == 2 && has_shape(sources, {batch, nodes, most_keys}) && has_shape(counts, {batch, nodes}));
  REQUIRE(all_within(counts, 0, most_keys + 1) && all_within(sources, -dim(keys, 1), dim(pool, 3) * dim(pool, 4)));

  const Selection selection{sources.typed_data(), counts.typed_data(), most_keys};
  return with_cache_type(pool, [&](auto element) {
    sparse_attention(workers_of(threads), buffers.arguments<decltype(element)>(scale), selection);
  });
}

// entries: [layers, sides, tokens, kv_heads, head_size]. A negative address skips its token.
inline ffi::Error WritePages(ffi::ThreadPool threads, Any pool, Any entries, Ints addresses, Out<Any> written) {
  const int64_t layers = dim(pool, 0), kv_heads = dim(pool, 2), size = dim(pool, 5), tokens = dim(addresses, 0);
  const int64_t capacity = dim(pool, 3) * dim(pool, 4), bytes = size * ffi::ByteWidth(pool.element_type());
  const int64_t sides = dim(pool, 1);
  const int32_t* address = addresses.typed_data();
  REQUIRE(has_shape(pool, {layers, sides, kv_heads, dim(pool, 3), dim(pool, 4), size}) && has_shape(addresses, {tokens}));
  REQUIRE(has_shape(entries, {layers, sides, tokens, kv_heads, size}) && entries.element_type() == pool.element_type());
  REQUIRE(written->untyped_data() == pool.untyped_data());
  for (int64_t token = 0; token < tokens; ++token) REQUIRE(address[token] < capacity);

  return for_each_row(threads, sides * layers, tokens * kv_heads * bytes, [&](int64_t side) {
    for (int64_t head = 0; head < kv_heads; ++head)
      for (int64_t token = 0; token < tokens; ++token)
        if (address[token] >= 0)
          std::memcpy(data_as<char>(pool) + ((side * kv_heads + head) * capacity + address[token]) * bytes,
                      data_as<char>(entries) + ((side * tokens + token) * kv_heads + head) * bytes, bytes);
  });
}

// x: [rows, heads + 2 * kv_heads, head_size]. Splits it, and norms and turns the queries and the keys.
// Keys and values come out in float32, or as the bits of bfloat16.
inline ffi::Error SplitHeads(ffi::ThreadPool pool, Floats x, Bools live, Ints positions, Floats frequencies,
                             Floats query_gain, Floats key_gain, float magnitude, float epsilon, Out<Floats> queries,
                             Out<Any> keys, Out<Any> values) {
  const int64_t rows = dim(x, 0), size = dim(x, 2), half = dim(frequencies, 0);
  const int64_t heads = dim(*queries, 1), kv_heads = dim(*keys, 1), width = (heads + 2 * kv_heads) * size;
  REQUIRE(has_shape(x, {rows, heads + 2 * kv_heads, size}) && has_shape(*queries, {rows, heads, size}));
  REQUIRE(has_shape(*keys, {rows, kv_heads, size}) && has_shape(*values, {rows, kv_heads, size}));
  REQUIRE(has_shape(live, {rows}) && has_shape(frequencies, {half}) && 2 * half <= size);
  const bool by_pair = has_shape(positions, {rows, half});
  REQUIRE(by_pair || has_shape(positions, {rows}));
  for (Floats gain : {query_gain, key_gain}) REQUIRE(!optional(gain) || has_shape(gain, {size}));
  const bool narrow = keys->element_type() == ffi::U16;
  REQUIRE((narrow || keys->element_type() == ffi::F32) && values->element_type() == keys->element_type());
  return for_each_row(pool, rows, width / 4, [&](int64_t row) {
    if (!live.typed_data()[row]) return;
    const float* from = x.typed_data() + row * width;
    const Rotation rotation(positions.typed_data() + row * (by_pair ? half : 1), by_pair,
                            frequencies.typed_data(), half, magnitude);
    auto turn = [&](int64_t count, const float* gain, float* to) {
      for (; count--; from += size, to += size) {
        if (gain) rms_norm(from, gain, size, epsilon, to);
        else std::copy_n(from, size, to);
        rotation.turn(to);
      }
    };
    auto keep = [&, count = kv_heads * size](const float* heads, const Any& to) {
      if (narrow) std::transform(heads, heads + count, data_as<uint16_t>(to) + row * count, bfloat16_bits);
      else std::copy_n(heads, count, data_as<float>(to) + row * count);
    };
    static thread_local Scratch<float> scratch;
    float* turned = scratch.reserve(kv_heads * size);
    turn(heads, optional(query_gain), queries->typed_data() + row * heads * size);
    turn(kv_heads, optional(key_gain), turned);
    keep(turned, *keys);
    keep(from, *values);
  });
}

}  // namespace jaxinfer
