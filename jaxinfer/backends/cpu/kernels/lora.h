// y += x @ a.T @ b, with each row's own adapter. `PackedFactors` in backends/reference/lora.py gives the layout.
#pragma once

#include "linear.h"

namespace jaxinfer {

template <class T>
struct PackedFactors {
  struct Span {
    int32_t begin, end;
  };
  const T* a;               // [adapters, width, inputs]
  const T* b;               // [adapters, width, outputs]
  const Span* spans;        // [adapters, runs]
  const int32_t* run_ends;  // [runs]
  int64_t width, runs;

  int64_t outputs() const { return run_ends[runs - 1]; }

  // How much of the width is not padding.
  int64_t width_of(int64_t adapter) const {
    int32_t end = 0;
    for (int64_t run = 0; run < runs; ++run) end = std::max(end, spans[adapter * runs + run].end);
    return end;
  }
};

// Adds reduced[r] @ b to `count` outputs of y[r], which are at most a chunk. The rows of b are `stride` apart.
template <int kRows, class T>
JAXINFER_INLINE void expand_chunk(const float* const* reduced, const T* b, int64_t stride, int64_t rank, int64_t count,
                                  float* const* y, int64_t column) {
  Vec sums[kRows][2] = {};
  auto add = [&](int64_t k, const T* chunk) __attribute__((always_inline)) {
    const Vec first = load_part(chunk, 0), second = load_part(chunk, 1);
    JAXINFER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = splat(reduced[r][k]);
      sums[r][0] = mul_add(factor, first, sums[r][0]);
      sums[r][1] = mul_add(factor, second, sums[r][1]);
    }
  };
  if (count == kChunk) {
    for (int64_t k = 0; k < rank; ++k) {
      fetch_ahead(b + k * stride + column + 4 * kCacheLine / sizeof(T));
      add(k, b + k * stride + column);
    }
  } else {
    for (int64_t k = 0; k < rank; ++k) {
      T tail[kChunk] = {};
      std::copy_n(b + k * stride + column, count, tail);
      add(k, tail);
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
}

// `slots` is each row's adapter. A row whose slot is negative is left as it is.
template <class T>
void add_lora(const Workers& workers, const Inputs& in, std::vector<int32_t> slots, const PackedFactors<T>& factors,
              float* y) {
  constexpr int64_t kExpandRows = 4, kPanelColumns = 512;
  const int64_t width = factors.width, outputs = factors.outputs();
  for (int32_t& slot : slots)
    if (slot >= 0 && !factors.width_of(slot)) slot = -1;

  static thread_local Scratch<float> scratch;
  float* reduced = scratch.reserve(slots.size() * width);
  Matmul reduce{in, Groups::of_experts(slots.data(), slots.size(), width), 1, nullptr, reduced, width};
  for (Groups::Group& group : reduce.wanted.groups) group.columns = factors.width_of(group.first_column / width);
  linear<FastestProduct<T>>(workers, reduce, factors.a);

  // Some outputs of one run, for the rows of one adapter.
  struct Panel {
    const Groups::Group* group;
    typename PackedFactors<T>::Span span;
    int64_t begin, end;
  };
  std::vector<Panel> panels;
  for (const Groups::Group& group : reduce.wanted.groups) {
    for (int64_t run = 0; run < factors.runs; ++run) {
      const auto span = factors.spans[group.first_column / width * factors.runs + run];
      const int64_t begin = run ? factors.run_ends[run - 1] : 0, end = factors.run_ends[run];
      for (int64_t first = begin; span.begin < span.end && first < end; first += kPanelColumns)
        panels.push_back({&group, span, first, std::min(first + kPanelColumns, end)});
    }
  }

  const std::vector<int64_t>& rows = reduce.wanted.rows;
  parallel_for(workers, panels.size(), kPanelColumns * width * reduce.wanted.mean_size(), [&](int64_t begin, int64_t end) {
    for (const Panel* panel = panels.data() + begin; panel < panels.data() + end; ++panel) {
      const T* b = factors.b + (panel->group->first_column + panel->span.begin) * outputs;
      const int64_t rank = panel->span.end - panel->span.begin;
      for (int64_t row = panel->group->begin; row < panel->group->end; row += kExpandRows) {
        with_constant<kExpandRows>(panel->group->end - row, [&](auto count) {
          const float* from[count];
          float* to[count];
          for (int r = 0; r < count; ++r) {
            from[r] = reduced + rows[row + r] * width + panel->span.begin;
            to[r] = y + rows[row + r] * outputs;
          }
          for (int64_t column = panel->begin; column < panel->end; column += kChunk)
            expand_chunk<count>(from, b, outputs, rank, std::min<int64_t>(kChunk, panel->end - column), to, column);
        });
      }
    }
  });
}

}  // namespace jaxinfer
