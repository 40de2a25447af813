// Loops spread over XLA's thread pool. A pool of our own would fight XLA's for the cores.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "simd.h"

namespace jaxinfer {

struct Workers {
  int64_t count;
  std::function<void(std::function<void()>)> schedule;
};

// Hands out ranges that shrink towards the end: long ones stream well, short ones finish together.
class RangeQueue {
 public:
  RangeQueue(int64_t size, int64_t threads) : size_(size), threads_(threads) {}

  template <class Body>
  void drain(const Body* body) {
    for (int64_t begin = claimed_.load(); begin < size_;) {
      int64_t end = begin + ceil_div(size_ - begin, 2 * threads_);
      if (!claimed_.compare_exchange_weak(begin, end)) continue;
      (*body)(begin, end);
      finished_ += end - begin;
      begin = claimed_.load();
    }
  }

  void wait() const {
    constexpr int kSpinsBeforeYielding = 1 << 16;
    for (int64_t spins = 0; finished_.load() < size_; ++spins)
      if (spins > kSpinsBeforeYielding) std::this_thread::yield();
  }

 private:
  const int64_t size_, threads_;
  std::atomic<int64_t> claimed_{0}, finished_{0};
};

// Runs body(begin, end) over ranges that cover [0, size). `item_cost` is an item's rough number of
// operations: a loop too small to repay waking a thread stays on the caller's.
template <class Body>
void parallel_for(const Workers& workers, int64_t size, int64_t item_cost, const Body& body) {
  constexpr int64_t kCostPerThread = 1 << 16;
  int64_t threads = std::min({workers.count, size, size * item_cost / kCostPerThread});
  if (threads <= 1) return body(0, size);

  // The caller works too, and waits only for claimed ranges. A helper that starts late finds the
  // queue empty and never touches `body`.
  auto queue = std::make_shared<RangeQueue>(size, threads);
  for (int64_t helper = 1; helper < threads; ++helper) workers.schedule([queue, body = &body] { queue->drain(body); });
  queue->drain(&body);
  queue->wait();
}

}  // namespace jaxinfer
