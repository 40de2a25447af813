// Loops spread over XLA's thread pool. A pool of our own would fight XLA's for the cores.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "simd.h"

namespace jaxinfer {

struct Workers {
  int64_t count;
  std::function<void(std::function<void()>)> schedule;
};

JAXINFER_INLINE void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Hands out ranges that shrink towards the end: long ones stream well, short ones finish together.
// A thread that comes late finds none left, and never touches the body.
class Loop {
 public:
  Loop(int64_t size, int64_t threads, std::function<void(int64_t, int64_t)> body)
      : size_(size), threads_(threads), body_(std::move(body)) {}

  void work() {
    for (int64_t begin = claimed_; begin < size_; begin = claimed_) {
      const int64_t end = begin + ceil_div(size_ - begin, 2 * threads_);
      if (!claimed_.compare_exchange_weak(begin, end)) continue;
      body_(begin, end);
      finished_ += end - begin;
    }
  }

  void wait() const {
    constexpr int kSpinsBeforeYielding = 1 << 12;
    for (int64_t spins = 0; finished_ < size_; ++spins) spins < kSpinsBeforeYielding ? relax() : std::this_thread::yield();
  }

 private:
  const int64_t size_, threads_;
  const std::function<void(int64_t, int64_t)> body_;
  std::atomic<int64_t> claimed_{0}, finished_{0};
};

// The pool's threads that are helping with loops. Each waits a moment for the next loop before it
// goes back: kernels follow one another within microseconds, and a sleeping thread takes far longer
// to wake.
class Crew {
 public:
  void offer(std::shared_ptr<Loop> loop, int64_t helpers, const Workers& workers) {
    int64_t missing;
    {
      std::lock_guard lock(mutex_);
      latest_ = std::move(loop);
      missing = std::max<int64_t>(helpers - members_, 0);
      members_ += missing;
    }
    ++offers_;
    while (missing--) workers.schedule([this] { help(); });
  }

 private:
  void help() {
    constexpr std::chrono::microseconds kPatience{100};
    for (std::shared_ptr<Loop> done;;) {
      const uint64_t seen = offers_;
      {
        std::lock_guard lock(mutex_);
        if (latest_ == done) {
          --members_;
          return;
        }
        done = latest_;
      }
      done->work();
      const auto deadline = std::chrono::steady_clock::now() + kPatience;
      while (offers_ == seen && std::chrono::steady_clock::now() < deadline) relax();
    }
  }

  std::mutex mutex_;
  std::shared_ptr<Loop> latest_;
  int64_t members_ = 0;
  std::atomic<uint64_t> offers_{0};
};

inline Crew& crew() {
  static Crew* const only = new Crew;  // never destroyed: a helper may still be waiting when the process exits
  return *only;
}

// Runs body(begin, end) over ranges that cover [0, size). `item_cost` is an item's rough number of
// operations: a loop too small to repay sharing stays on the caller's thread.
template <class Body>
void parallel_for(const Workers& workers, int64_t size, int64_t item_cost, const Body& body) {
  constexpr int64_t kCostPerThread = 1 << 15;
  const int64_t threads = std::min({workers.count, size, size * item_cost / kCostPerThread});
  if (threads <= 1) return body(0, size);

  // The caller works too, so the loop ends even if no helper ever comes.
  auto loop = std::make_shared<Loop>(size, threads, std::cref(body));
  crew().offer(loop, threads - 1, workers);
  loop->work();
  loop->wait();
}

}  // namespace jaxinfer
