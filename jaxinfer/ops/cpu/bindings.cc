// The kernels as XLA custom calls. Shapes, types and indices are checked here, and only here.

#include "attention.h"
#include "linear.h"
#include "quantized_linear.h"
#include "rowwise.h"
#include "sampling.h"
#include "xla/ffi/api/ffi.h"

namespace jaxinfer {
namespace {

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

// The same for a cache, in which unsigned bytes are FP8.
template <class Body>
ffi::Error with_cache_type(const Any& buffer, const Body& body) {
  switch (buffer.element_type()) {
    case ffi::S8: body(int8_t{}); break;
    case ffi::U8: body(E4M3{}); break;
    default: return with_float_type(buffer, body);
  }
  return ffi::Error::Success();
}

template <class T>
T* data_as(const Any& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

Workers workers_of(ffi::ThreadPool& pool) {
  return {pool.num_threads(), [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

template <class Body>
ffi::Error for_each_row(ffi::ThreadPool& pool, int64_t rows, int64_t row_cost, const Body& body) {
  parallel_for(workers_of(pool), rows, row_cost, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
  return ffi::Error::Success();
}

// An empty gain or residual is none.
template <class Body>
ffi::Error with_matmul(Floats x, Bools live, Floats gain, Floats residual, float epsilon, bool gated, Floats y,
                       const Body& body) {
  auto optional = [](Floats buffer) { return buffer.element_count() ? buffer.typed_data() : nullptr; };
  const Matmul m{x.typed_data(), live.typed_data(), optional(gain), optional(residual),      epsilon,
                 gated,          y.typed_data(),    dim(x, 0),      dim(x, 1) / (1 + gated), dim(y, 1)};
  REQUIRE(has_shape(x, {m.rows, m.inputs * (1 + gated)}) && has_shape(y, {m.rows, m.outputs}));
  REQUIRE(has_shape(live, {m.rows}) && (!m.residual || has_shape(residual, {m.rows, m.outputs})));
  REQUIRE(!m.gain || (!gated && has_shape(gain, {m.inputs})));
  return body(m);
}

ffi::Error Linear(ffi::ThreadPool pool, Floats x, Bools live, Floats gain, Floats residual, Any weight, float epsilon,
                  bool gated, Out<Floats> y) {
  return with_matmul(x, live, gain, residual, epsilon, gated, *y, [&](const Matmul& m) {
    REQUIRE(has_shape(weight, {m.outputs, m.inputs}));
    return with_float_type(weight, [&](auto element) {
      using T = decltype(element);
      linear<FastestProduct<T>>(workers_of(pool), m, data_as<T>(weight));
    });
  });
}

template <class Tile>
ffi::Error tiled_linear(ffi::ThreadPool& pool, const Matmul& m, Bytes codes, Any scales, Bytes zeros, Floats row_scales) {
  using Scale = typename Tile::Scale;
  const int64_t tiles = ceil_div(m.outputs, kColumns), inputs = Tile::padded(m.inputs), groups = inputs / Tile::kGroup;
  const int64_t word = Tile::kElement == Element::kE4M3 ? 2 : 4;
  REQUIRE(has_shape(codes, {tiles, inputs * Tile::kBits / 8 / word, kColumns, word}));
  REQUIRE(has_shape(scales, {tiles, groups, kColumns}) && ffi::ByteWidth(scales.element_type()) == sizeof(Scale));
  REQUIRE(Tile::kElement != Element::kInt4 || has_shape(zeros, {tiles, ceil_div(groups, 2), kColumns}));
  REQUIRE(has_shape(row_scales, {tiles, kColumns}));
  const Tile first{codes.typed_data(), data_as<Scale>(scales), zeros.typed_data()};
  quantized_linear(workers_of(pool), m, first, row_scales.typed_data());
  return ffi::Error::Success();
}

ffi::Error QuantizedLinear(ffi::ThreadPool pool, Floats x, Bools live, Floats gain, Floats residual, Bytes codes,
                           Any scales, Bytes zeros, Floats row_scales, float epsilon, bool gated,
                           std::string_view layout, Out<Floats> y) {
  return with_matmul(x, live, gain, residual, epsilon, gated, *y, [&](const Matmul& m) {
    ffi::Error result;
    auto multiply = [&](auto tile) { result = tiled_linear<decltype(tile)>(pool, m, codes, scales, zeros, row_scales); };
    REQUIRE(with_format(layout, multiply));
    return result;
  });
}

// The scales are read only if the cache has 8 bits.
ffi::Error PagedAttention(ffi::ThreadPool threads, Floats queries, Bools mask, Any keys, Floats key_scales, Any values,
                          Floats value_scales, Any pool, Floats pool_scales, Ints layer_index, Ints page_table,
                          Ints lengths, float scale, Out<Floats> output) {
  const int64_t batch = dim(queries, 0), nodes = dim(queries, 1), heads = dim(queries, 2), size = dim(queries, 3);
  const int64_t kv_heads = dim(pool, 2), pages = dim(pool, 3), page_size = dim(pool, 4), width = dim(page_table, 1);
  REQUIRE(has_shape(queries, {batch, nodes, heads, size}) && has_shape(*output, {batch, nodes, heads, size}));
  const int64_t tree = dim(keys, 1);
  REQUIRE(has_shape(keys, {batch, tree, kv_heads, size}) && has_shape(values, {batch, tree, kv_heads, size}));
  REQUIRE(has_shape(pool, {dim(pool, 0), 2, kv_heads, pages, page_size, size}));
  REQUIRE(nodes <= tree && has_shape(mask, {batch, nodes, tree}) && has_shape(page_table, {batch, width}));
  REQUIRE(has_shape(lengths, {batch}) && has_shape(layer_index, {}));
  REQUIRE(keys.element_type() == pool.element_type() && values.element_type() == pool.element_type());
  REQUIRE(batch > 0 && page_size > 0 && kv_heads > 0 && heads % kv_heads == 0 && size % kSlab == 0);
  const bool scaled = ffi::ByteWidth(pool.element_type()) == 1;
  if (scaled) {
    REQUIRE(has_shape(key_scales, {batch, tree, kv_heads, 1}) && has_shape(value_scales, {batch, tree, kv_heads, 1}));
    REQUIRE(has_shape(pool_scales, {dim(pool, 0), 2, kv_heads, pages, page_size, 1}));
  }

  const int64_t layer = *layer_index.typed_data();
  REQUIRE(0 <= layer && layer < dim(pool, 0));
  for (int64_t row = 0; row < batch; ++row) {
    const int64_t length = lengths.typed_data()[row];
    REQUIRE(0 <= length && length <= width * page_size);
    for (int64_t i = 0; i < ceil_div(length, page_size); ++i) {
      const int64_t page = page_table.typed_data()[row * width + i];
      REQUIRE(0 <= page && page < pages);
    }
  }

  const int64_t earlier_vectors = layer * 2 * kv_heads * pages * page_size;
  return with_cache_type(pool, [&](auto element) {
    using T = decltype(element);
    attention<T>(workers_of(threads),
                 {queries.typed_data(), data_as<T>(keys), data_as<T>(values), mask.typed_data(),
                  data_as<T>(pool) + earlier_vectors * size, key_scales.typed_data(), value_scales.typed_data(),
                  scaled ? pool_scales.typed_data() + earlier_vectors : nullptr, page_table.typed_data(),
                  lengths.typed_data(), output->typed_data(), scale, batch, nodes, tree, heads, kv_heads, size, pages,
                  page_size, width});
  });
}

// entries: [layers, 2, tokens, kv_heads, head_size]. A negative slot skips its token.
ffi::Error WritePages(ffi::ThreadPool threads, Any pool, Any entries, Ints slots, Out<Any> written) {
  const int64_t layers = dim(pool, 0), kv_heads = dim(pool, 2), size = dim(pool, 5), tokens = dim(slots, 0);
  const int64_t capacity = dim(pool, 3) * dim(pool, 4), bytes = size * ffi::ByteWidth(pool.element_type());
  const int32_t* slot = slots.typed_data();
  REQUIRE(has_shape(pool, {layers, 2, kv_heads, dim(pool, 3), dim(pool, 4), size}) && has_shape(slots, {tokens}));
  REQUIRE(has_shape(entries, {layers, 2, tokens, kv_heads, size}) && entries.element_type() == pool.element_type());
  REQUIRE(written->untyped_data() == pool.untyped_data());
  for (int64_t token = 0; token < tokens; ++token) REQUIRE(slot[token] < capacity);

  return for_each_row(threads, 2 * layers, tokens * kv_heads * bytes, [&](int64_t side) {
    for (int64_t head = 0; head < kv_heads; ++head)
      for (int64_t token = 0; token < tokens; ++token)
        if (slot[token] >= 0)
          std::memcpy(data_as<char>(pool) + ((side * kv_heads + head) * capacity + slot[token]) * bytes,
                      data_as<char>(entries) + ((side * tokens + token) * kv_heads + head) * bytes, bytes);
  });
}

// An index outside the table reads its nearest row, as XLA's gather does.
ffi::Error TakeRows(ffi::ThreadPool pool, Any table, Ints indices, Out<Any> taken) {
  const int64_t size = dim(table, 0), width = dim(table, 1), rows = dim(indices, 0);
  REQUIRE(size > 0 && has_shape(table, {size, width}) && has_shape(indices, {rows}));
  REQUIRE(has_shape(*taken, {rows, width}) && taken->element_type() == table.element_type());
  const int64_t bytes = table.size_bytes() / size;
  return for_each_row(pool, rows, bytes, [&](int64_t row) {
    const int64_t index = std::clamp<int64_t>(indices.typed_data()[row], 0, size - 1);
    std::memcpy(data_as<char>(*taken) + row * bytes, data_as<char>(table) + index * bytes, bytes);
  });
}

// x: [rows, heads + 2 * kv_heads, head_size]. Splits it, and turns the queries and the keys.
ffi::Error SplitHeads(ffi::ThreadPool pool, Floats x, Bools live, Ints positions, Floats frequencies,
                      Out<Floats> queries, Out<Floats> keys, Out<Floats> values) {
  const int64_t rows = dim(x, 0), heads = dim(*queries, 1), kv_heads = dim(*keys, 1), half = dim(frequencies, 0);
  const int64_t query_width = heads * 2 * half, key_width = kv_heads * 2 * half, width = query_width + 2 * key_width;
  REQUIRE(has_shape(x, {rows, heads + 2 * kv_heads, 2 * half}) && has_shape(*queries, {rows, heads, 2 * half}));
  REQUIRE(has_shape(*keys, {rows, kv_heads, 2 * half}) && has_shape(*values, {rows, kv_heads, 2 * half}));
  REQUIRE(has_shape(live, {rows}) && has_shape(positions, {rows}) && has_shape(frequencies, {half}));
  return for_each_row(pool, rows, width / 4, [&](int64_t row) {
    if (!live.typed_data()[row]) return;
    const float* from = x.typed_data() + row * width;
    const Rotation rotation(positions.typed_data()[row], frequencies.typed_data(), half);
    rotation.turn(from, heads, queries->typed_data() + row * query_width);
    rotation.turn(from + query_width, kv_heads, keys->typed_data() + row * key_width);
    std::copy_n(from + query_width + key_width, key_width, values->typed_data() + row * key_width);
  });
}

ffi::Error Sample(ffi::ThreadPool pool, Floats logits, Bools live, Ints positions, Floats temperature, Ints top_k,
                  Floats top_p, Floats min_p, ffi::Buffer<ffi::U32> seed, Out<Ints> tokens) {
  const int64_t batch = dim(logits, 0), nodes = dim(logits, 1), size = dim(logits, 2);
  REQUIRE(has_shape(logits, {batch, nodes, size}) && has_shape(*tokens, {batch, nodes}));
  REQUIRE(has_shape(live, {batch, nodes}) && has_shape(positions, {batch, nodes}) && has_shape(seed, {batch, 2}));
  REQUIRE(has_shape(temperature, {batch}) && has_shape(top_k, {batch}));
  REQUIRE(has_shape(top_p, {batch}) && has_shape(min_p, {batch}));
  return for_each_row(pool, batch * nodes, size, [&](int64_t i) {
    const int64_t row = i / nodes;
    const SamplingRule rule{temperature.typed_data()[row], top_k.typed_data()[row], top_p.typed_data()[row],
                            min_p.typed_data()[row], {seed.typed_data()[2 * row], seed.typed_data()[2 * row + 1]}};
    tokens->typed_data()[i] =
        live.typed_data()[i] ? sample(logits.typed_data() + i * size, size, rule, positions.typed_data()[i]) : 0;
  });
}

ffi::Error Summarize(ffi::ThreadPool pool, Floats logits, Bools live, Out<Floats> log_total, Out<Ints> tokens) {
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

template <class... Weight>
auto matmul_taking() {
  auto arguments = taking<Floats, Bools, Floats, Floats, Weight...>();
  return std::move(arguments).template Attr<float>("epsilon").template Attr<bool>("gated");
}

}  // namespace

#define EXPORT(name, function, ...) XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_##name, function, (__VA_ARGS__))

#pragma GCC visibility push(default)
EXPORT(linear, Linear, matmul_taking<Any>().Ret<Floats>());
EXPORT(quantized_linear, QuantizedLinear,
       matmul_taking<Bytes, Any, Bytes, Floats>().Attr<std::string_view>("layout").Ret<Floats>());
EXPORT(attention, PagedAttention,
       taking<Floats, Bools, Any, Floats, Any, Floats, Any, Floats, Ints, Ints, Ints>().Attr<float>("scale").Ret<Floats>());
EXPORT(write_pages, WritePages, taking<Any, Any, Ints>().Ret<Any>());
EXPORT(take_rows, TakeRows, taking<Any, Ints>().Ret<Any>());
EXPORT(split_heads, SplitHeads, taking<Floats, Bools, Ints, Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>());
EXPORT(sample, Sample, taking<Floats, Bools, Ints, Floats, Ints, Floats, Floats, ffi::Buffer<ffi::U32>>().Ret<Ints>());
EXPORT(summarize, Summarize, taking<Floats, Bools>().Ret<Floats>().Ret<Ints>());
#pragma GCC visibility pop

}  // namespace jaxinfer
