// From tokens to rows, and from logits to tokens, as custom calls.
#pragma once

#include "bind.h"
#include "sampling.h"

namespace jaxinfer {

// An index outside the table reads its nearest row, as XLA's gather does.
inline ffi::Error TakeRows(ffi::ThreadPool pool, Any table, Ints indices, Out<Any> taken) {
  const int64_t size = dim(table, 0), width = dim(table, 1), rows = dim(indices, 0);
  REQUIRE(size > 0 && has_shape(table, {size, width}) && has_shape(indices, {rows}));
  REQUIRE(has_shape(*taken, {rows, width}) && taken->element_type() == table.element_type());
  const int64_t bytes = table.size_bytes() / size;
  return for_each_row(pool, rows, bytes, [&](int64_t row) {
    const int64_t index = std::clamp<int64_t>(indices.typed_data()[row], 0, size - 1);
    std::memcpy(data_as<char>(*taken) + row * bytes, data_as<char>(table) + index * bytes, bytes);
  });
}

// Masks of no words allow every token.
inline ffi::Error Sample(ffi::ThreadPool pool, Floats logits, Bools live, Ints positions, Floats temperature, Ints top_k,
                         Floats top_p, Floats min_p, ffi::Buffer<ffi::U32> seed, ffi::Buffer<ffi::U32> masks,
                         Out<Ints> tokens) {
  const int64_t batch = dim(logits, 0), nodes = dim(logits, 1), size = dim(logits, 2);
  REQUIRE(size > 0 && has_shape(logits, {batch, nodes, size}) && has_shape(*tokens, {batch, nodes}));
  REQUIRE(has_shape(live, {batch, nodes}) && has_shape(positions, {batch, nodes}) && has_shape(seed, {batch, 2}));
  REQUIRE(has_shape(temperature, {batch}) && has_shape(top_k, {batch}));
  REQUIRE(has_shape(top_p, {batch}) && has_shape(min_p, {batch}));
  const int64_t words = dim(masks, 2);
  REQUIRE(has_shape(masks, {batch, nodes, words}) && (words == 0 || 32 * words >= size));
  return for_each_row(pool, batch * nodes, size, [&](int64_t i) {
    tokens->typed_data()[i] = 0;
    if (!live.typed_data()[i]) return;
    const int64_t row = i / nodes;
    const SamplingRule rule{temperature.typed_data()[row], top_k.typed_data()[row], top_p.typed_data()[row],
                            min_p.typed_data()[row], {seed.typed_data()[2 * row], seed.typed_data()[2 * row + 1]}};
    const float* scores = logits.typed_data() + i * size;
    if (words) scores = with_mask(scores, size, masks.typed_data() + i * words);
    tokens->typed_data()[i] = sample(scores, size, rule, positions.typed_data()[i]);
  });
}

inline ffi::Error Summarize(ffi::ThreadPool pool, Floats logits, Bools live, Out<Floats> log_total, Out<Ints> tokens) {
  const int64_t rows = dim(logits, 0), size = dim(logits, 1), count = dim(*tokens, 1);
  REQUIRE(has_shape(logits, {rows, size}) && has_shape(live, {rows}) && has_shape(*log_total, {rows}));
  REQUIRE(has_shape(*tokens, {rows, count}) && 0 < count && count <= size);
  return for_each_row(pool, rows, size, [&](int64_t row) {
    int32_t* best = tokens->typed_data() + row * count;
    std::fill_n(best, count, 0);
    log_total->typed_data()[row] =
        live.typed_data()[row] ? summarize(logits.typed_data() + row * size, size, count, best) : 0;
  });
}

}  // namespace jaxinfer
