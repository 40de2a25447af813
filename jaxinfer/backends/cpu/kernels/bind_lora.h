// LoRA adapters as a custom call.
#pragma once

#include "bind_matmul.h"
#include "lora.h"

namespace jaxinfer {

// `y` is the buffer of `before`.
inline ffi::Error AddLora(ffi::ThreadPool pool, Floats before, Floats x, Floats gain, Floats gate, Ints indices,
                          Any a, Any b, Ints spans, Ints segment_ends, float epsilon, Out<Floats> y) {
  const int64_t rows = dim(x, 0), adapters = dim(a, 0), width = dim(a, 1), outputs = dim(b, 2);
  const int64_t segments = dim(segment_ends, 0);
  REQUIRE(before.typed_data() == y->typed_data() && has_shape(*y, {rows, outputs}));
  REQUIRE(has_shape(indices, {rows}) && all_within(indices, -1, adapters));
  REQUIRE(width > 0 && has_shape(b, {adapters, width, outputs}) && a.element_type() == b.element_type());
  REQUIRE(has_shape(spans, {adapters, segments, 2}) && all_within(spans, 0, width + 1));
  REQUIRE(segments > 0 && all_within(segment_ends, 0, outputs + 1));
  REQUIRE(segment_ends.typed_data()[segments - 1] == outputs);
  return with_inputs(x, gain, gate, epsilon, [&](const Inputs& in) {
    REQUIRE(has_shape(a, {adapters, width, in.width}));
    return with_float_type(a, [&](auto element) {
      using T = decltype(element);
      const auto* pairs = reinterpret_cast<const typename PackedFactors<T>::Span*>(spans.typed_data());
      const PackedFactors<T> factors{data_as<T>(a), data_as<T>(b), pairs, segment_ends.typed_data(), width, segments};
      add_lora(workers_of(pool), in, indices.typed_data(), rows, factors, y->typed_data());
    });
  });
}

}  // namespace jaxinfer
