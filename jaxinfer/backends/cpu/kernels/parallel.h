// Loops spread over XLA's thread pool. A pool of our own would fight XLA's for the cores.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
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

// Spins while `condition` holds, and after a while lets other threads have the core.
template <class Condition>
void wait_while(const Condition& condition) {
  constexpr int kSpinsBeforeYielding = 1 << 12;
  for (int64_t spins = 0; condition(); ++spins) spins < kSpinsBeforeYielding ? relax() : std::this_thread::yield();
}

// Gives each thread one contiguous share of the items, so that a thread reads memory in a long stream. A thread that
// has finished its share helps with the other shares, so a slow core or a late thread holds nothing up.
class Loop {
 public:
  // There are no more threads than items.
  Loop(const Workers& workers, int64_t size, int64_t threads, std::function<void(int64_t, int64_t)> body)
      : workers(workers), threads(threads), body_(std::move(body)), shares_(threads), open_shares_(threads) {
    for (int64_t thread = 0; thread < threads; ++thread) {
      shares_[thread].next.store(size * thread / threads, std::memory_order_relaxed);
      shares_[thread].end = size * (thread + 1) / threads;
    }
  }

  // Returns once every item is claimed. Other threads may still be working on theirs.
  void work(int64_t thread) {
    for (int64_t i = 0; i < threads && open_shares_ > 0; ++i) work_on(shares_[(thread + i) % threads]);
  }

  const Workers& workers;
  const int64_t threads;

 private:
  struct alignas(kCacheLine) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  // Claims ranges that shrink towards the share's end, so that the threads finish together.
  void work_on(Share& share) {
    for (int64_t begin = share.next; begin < share.end; begin = share.next) {
      const int64_t end = begin + ceil_div(share.end - begin, 4);
      if (!share.next.compare_exchange_weak(begin, end)) continue;
      if (end == share.end) --open_shares_;
      body_(begin, end);
    }
  }

  const std::function<void(int64_t, int64_t)> body_;
  std::vector<Share> shares_;
  alignas(kCacheLine) std::atomic<int64_t> open_shares_;  // those with an unclaimed item
};

// The pool's threads that are helping with loops. Each waits a moment for the next loop before it goes back: kernels
// follow one another within microseconds, and a sleeping thread takes far longer to wake.
//
// There is no lock, as all the helpers would want it at the same instant. A helper keeps its number, and so its share of
// each loop, for as long as it stays. The caller is number 0.
class Helpers {
 public:
  static constexpr int64_t kMostThreads = 1024;

  // The caller works too, so the loop ends even if no helper ever comes.
  void run(Loop& loop) {
    for (int64_t seen = threads_; seen < loop.threads && !threads_.compare_exchange_weak(seen, loop.threads);) continue;
    latest_ = &loop;
    ++offers_;
    join(loop, 0);

    Loop* expected = &loop;
    latest_.compare_exchange_strong(expected, nullptr);  // unless another caller has offered a loop since
    for (int64_t thread = 1; thread < threads_; ++thread) wait_while([&] { return helpers_[thread].loop == &loop; });
  }

 private:
  struct Helper {
    alignas(kCacheLine) std::atomic<Loop*> loop{nullptr};  // a hazard pointer: the loop's caller waits until it changes
    alignas(kCacheLine) std::atomic<bool> is_scheduled{false};
  };

  // Each thread wakes two more, so the caller does not make a system call for every core.
  void join(Loop& loop, int64_t thread) {
    for (const int64_t child : {2 * thread + 1, 2 * thread + 2}) {
      if (child >= loop.threads) break;
      std::atomic<bool>& is_scheduled = helpers_[child].is_scheduled;
      if (!is_scheduled && !is_scheduled.exchange(true)) loop.workers.schedule([this, child] { help(child); });
    }
    loop.work(thread);
  }

  void help(int64_t thread) {
    // Long enough for the small operations that XLA runs on one thread between two kernels.
    constexpr std::chrono::microseconds kPatience{1000};
    using Clock = std::chrono::steady_clock;
    Clock::time_point deadline = Clock::now() + kPatience;
    do {
      const uint64_t seen = offers_;
      if (join_latest(thread)) deadline = Clock::now() + kPatience;
      while (offers_ == seen && Clock::now() < deadline) relax();
    } while (Clock::now() < deadline);
    helpers_[thread].is_scheduled = false;
  }

  // False if no loop wants this thread.
  bool join_latest(int64_t thread) {
    Loop* loop = latest_;
    helpers_[thread].loop = loop;
    const bool is_wanted = loop && latest_ == loop && thread < loop->threads;
    if (is_wanted) join(*loop, thread);
    helpers_[thread].loop = nullptr;
    return is_wanted;
  }

  std::atomic<Loop*> latest_{nullptr};
  std::atomic<uint64_t> offers_{0};
  alignas(kCacheLine) std::atomic<int64_t> threads_{0};  // the most that any loop has had
  Helper helpers_[kMostThreads];
};

inline Helpers* helpers = new Helpers;  // never destroyed: a helper may still be waiting when the process exits

// Runs body(begin, end) over ranges that cover [0, size). `item_cost` is an item's rough number of
// operations: a loop too small to repay sharing stays on the caller's thread.
template <class Body>
void parallel_for(const Workers& workers, int64_t size, int64_t item_cost, const Body& body) {
  constexpr int64_t kCostPerThread = 1 << 15;
  const int64_t threads = std::min({workers.count, Helpers::kMostThreads, size, size * item_cost / kCostPerThread});
  if (threads <= 1) return body(0, size);
  Loop loop(workers, size, threads, std::cref(body));
  helpers->run(loop);
}

// Into how many parts, up to `most`, to cut each of `items` items, so that every thread gets a few.
inline int64_t parts_for_threads(const Workers& workers, int64_t items, int64_t most) {
  constexpr int64_t kItemsPerThread = 2;
  return std::max<int64_t>(std::min(kItemsPerThread * workers.count / std::max<int64_t>(items, 1), most), 1);
}

}  // namespace jaxinfer
