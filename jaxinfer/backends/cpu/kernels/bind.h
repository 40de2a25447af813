// What the custom calls share.
#pragma once

#include "elements.h"
#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace jaxinfer {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using Bools = ffi::Buffer<ffi::PRED>;
using Bytes = ffi::Buffer<ffi::U8>;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
template <class Buffer>
using Out = ffi::Result<Buffer>;

#define REQUIRE(condition) \
  if (!(condition)) return ffi::Error::InvalidArgument(std::string("jaxinfer's ") + __func__ + " needs " #condition)

template <class Buffer>
int64_t dim(const Buffer& buffer, size_t axis) {
  return axis < buffer.dimensions().size() ? buffer.dimensions()[axis] : -1;
}

template <class Buffer>
bool has_shape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  auto actual = buffer.dimensions();
  return std::equal(actual.begin(), actual.end(), shape.begin(), shape.end());
}

// Calls `body` with a value of the buffer's element type.
template <class Body>
ffi::Error with_float_type(const Any& buffer, const Body& body) {
  switch (buffer.element_type()) {
    case ffi::F32: body(float{}); break;
    case ffi::BF16: body(BFloat16{}); break;
    case ffi::F16: body(Float16{}); break;
    default: return ffi::Error::InvalidArgument("jaxinfer's kernels need float32, bfloat16 or float16");
  }
  return ffi::Error::Success();
}

// The same for a cache, in which unsigned integers are the bits of FP8 or bfloat16.
template <class Body>
ffi::Error with_cache_type(const Any& buffer, const Body& body) {
  switch (buffer.element_type()) {
    case ffi::S8: body(int8_t{}); break;
    case ffi::U8: body(E4M3{}); break;
    case ffi::U16: body(BFloat16{}); break;
    default: return with_float_type(buffer, body);
  }
  return ffi::Error::Success();
}

template <class T>
T* data_as(const Any& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

// XLA sizes its pool by the host. Under a container's CPU quota, that many threads would only hold each other up.
inline std::atomic<int64_t> most_threads{INT64_MAX};

inline Workers workers_of(ffi::ThreadPool& pool) {
  return {std::min<int64_t>(pool.num_threads(), most_threads), [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

template <class Body>
ffi::Error for_each_row(ffi::ThreadPool& pool, int64_t rows, int64_t row_cost, const Body& body) {
  parallel_for(workers_of(pool), rows, row_cost, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
  return ffi::Error::Success();
}

// An empty buffer stands for none.
inline float* optional(Floats buffer) { return buffer.element_count() ? buffer.typed_data() : nullptr; }

inline bool all_within(Ints indices, int64_t lowest, int64_t end) {
  const int32_t* first = indices.typed_data();
  return std::all_of(first, first + indices.element_count(), [=](int64_t i) { return lowest <= i && i < end; });
}

template <class First, class... Rest, class Binding>
auto with_arguments(Binding&& binding) {
  if constexpr (sizeof...(Rest) == 0) return std::move(binding).template Arg<First>();
  else return with_arguments<Rest...>(std::move(binding).template Arg<First>());
}

// The start of a handler's signature: the thread pool, then these arguments.
template <class... Arguments>
auto taking() {
  return with_arguments<Arguments...>(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>());
}

}  // namespace jaxinfer
