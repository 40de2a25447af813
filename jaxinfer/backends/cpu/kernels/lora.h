// y += x @ a.T @ b, with each row's own adapter. `PackedFactors` in backends/reference/lora.py gives the layout.
#pragma once

#include "dot.h"
#include "matmul.h"
#include "parallel.h"

namespace jaxinfer {

template <class T>
struct PackedFactors {
  struct Span {
    int32_t begin, end;
  };
  const T* a;               // [adapters, width, inputs]
  const T* b;               // [adapters, width, outputs]
  const Span* spans;            // [adapters, segments]
  const int32_t* segment_ends;  // [segments]
  int64_t width, segments;

  int64_t outputs() const { return segment_ends[segments - 1]; }
};

// One adapter's factors for one segment, without their padding.
template <class T>
struct SegmentFactors {
  static constexpr int64_t kAhead = 4 * kCacheLine / sizeof(T);  // how far ahead each row of b is fetched

  const T* a;  // [rank, inputs]
  const T* b;  // [rank, outputs], with rows `stride` apart
  int64_t rank, outputs, stride;

  // Fetches what the loops over a and b read before their own prefetching takes effect.
  void fetch_starts(int64_t inputs) const {
    constexpr int64_t kLine = kCacheLine / sizeof(T);
    for (int64_t at = 0; at < std::min<int64_t>(rank, kTileColumns) * inputs; at += kLine) fetch_ahead(a + at);
    for (int64_t k = 0; k < rank; ++k)
      for (int64_t at = 0; at < std::min(kAhead, outputs); at += kLine) fetch_ahead(b + k * stride + at);
  }
};

// reduced = left @ a.T, for `count` rows from `arrange_left`. Its rows are `stride` apart, which leaves room for whole tiles.
template <class Product, class T>
void reduce(const typename Product::Left* left, int64_t count, int64_t inputs, const SegmentFactors<T>& segment, float* reduced,
            int64_t stride) {
  for (int64_t column = 0; column < segment.rank; column += kTileColumns) {
    auto keep = [&](int64_t row, const float* sums) { std::copy_n(sums, kTileColumns, reduced + row * stride + column); };
    const T* a = segment.a + column * inputs;
    dot_columns<Product>(left, count, a, segment.rank - column, inputs, Prefetch(a + kTileColumns * inputs), 1, keep);
  }
}

// y[r] += reduced[r] @ b, for kRows rows of `reduced` that are `stride` apart.
template <int kRows, class T>
void expand(const float* reduced, int64_t stride, const SegmentFactors<T> segment, float* const* y) {
  auto add_chunk = [&](int64_t column, int64_t count, auto chunk_of_row) __attribute__((always_inline)) {
    Vec sums[kRows][2] = {};
    for (int64_t k = 0; k < segment.rank; ++k) {
      const T* chunk = chunk_of_row(k);
      const Vec first = load_part(chunk, 0), second = load_part(chunk, 1);
      JAXINFER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec factor = splat(reduced[r * stride + k]);
        sums[r][0] = mul_add(factor, first, sums[r][0]);
        sums[r][1] = mul_add(factor, second, sums[r][1]);
      }
    }
    JAXINFER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JAXINFER_UNROLL
      for (int part = 0; part < 2; ++part) {
        float* to = y[r] + column + part * kLanes;
        if (const int64_t left = count - part * kLanes; left > 0)
          store_some(to, left, load_some(to, left, 0) + in_memory_order<T>(sums[r], part));
      }
    }
  };

  const int64_t whole = segment.outputs / kChunk * kChunk;
  for (int64_t column = 0; column < whole; column += kChunk) {
    const int64_t ahead = std::min(column + segment.kAhead, segment.outputs - 1);
    for (int r = 0; r < kRows; ++r) fetch_ahead(y[r] + ahead);  // another thread may have written it
    add_chunk(column, kChunk, [&](int64_t k) {
      fetch_ahead(segment.b + k * segment.stride + ahead);
      return segment.b + k * segment.stride + column;
    });
  }
  if (T tail[kChunk] = {}; whole < segment.outputs) {
    add_chunk(whole, segment.outputs - whole, [&](int64_t k) {
      std::copy_n(segment.b + k * segment.stride + whole, segment.outputs - whole, tail);
      return &tail[0];
    });
  }
}

// `indices` is each row's adapter. A row whose index is negative is left as it is.
//
// The products are so small that waiting for each other would cost the threads more than an uneven share does. So one
// thread takes some rows of one adapter through both factors of one segment.
template <class T>
void add_lora(const Workers& workers, const Inputs& in, const int32_t* indices, int64_t count,
              const PackedFactors<T>& factors, float* y) {
  using Product = FastestProduct<T>;
  constexpr int64_t kBlockRows = 12, kExpandRows = 4;
  struct Task {
    SegmentFactors<T> segment;
    float* y;  // at the segment's first output
    const int64_t* rows;
    int64_t count;
  };

  const Groups wanted = Groups::of_experts(indices, count, 1);
  const int64_t outputs = factors.outputs(), left_stride = round_up(in.width, kChunk);
  std::vector<Task> tasks;
  for (const auto [adapter, first, last] : wanted.groups) {
    for (int64_t row = first; row < last; row += kBlockRows) {
      for (int64_t index = 0; index < factors.segments; ++index) {
        const auto span = factors.spans[adapter * factors.segments + index];
        const int64_t begin = index ? factors.segment_ends[index - 1] : 0, end = factors.segment_ends[index];
        if (span.begin >= span.end || begin >= end) continue;
        const int64_t at = adapter * factors.width + span.begin;
        const SegmentFactors<T> segment{factors.a + at * in.width, factors.b + at * outputs + begin, span.end - span.begin,
                                end - begin, outputs};
        tasks.push_back({segment, y + begin, &wanted.rows[row], std::min(kBlockRows, last - row)});
      }
    }
  }

  parallel_for(workers, tasks.size(), factors.width * (in.width + outputs) * 4, [&](int64_t begin, int64_t end) {
    static thread_local Scratch<typename Product::Left> left_scratch;
    static thread_local Scratch<float> reduced_scratch;
    const int64_t stride = round_up(factors.width, kTileColumns);
    auto* left = left_scratch.reserve(kBlockRows * left_stride);
    float* reduced = reduced_scratch.reserve(kBlockRows * stride);
    for (const Task* task = tasks.data() + begin; task < tasks.data() + end; ++task) {
      task->segment.fetch_starts(in.width);
      const bool is_arranged = task > tasks.data() + begin && task[-1].rows == task->rows;
      for (int64_t r = 0; !is_arranged && r < task->count; ++r)
        arrange_left<Product>(in.row(task->rows[r]), in.width, r, task->count, left);
      reduce<Product>(left, task->count, in.width, task->segment, reduced, stride);
      for (int64_t row = 0; row < task->count; row += kExpandRows) {
        with_constant<kExpandRows>(task->count - row, [&](auto rows) {
          float* to[rows];
          for (int r = 0; r < rows; ++r) to[r] = task->y + task->rows[row + r] * outputs;
          expand<rows>(reduced + row * stride, stride, task->segment, to);
        });
      }
    }
  });
}

}  // namespace jaxinfer
