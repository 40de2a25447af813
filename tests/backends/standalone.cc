// Runs the kernels with neither Python nor XLA, for an emulator or a sanitizer. It writes their results as raw floats.
// Arguments: the threads of the pool, and the callers that use it at once. It fails if a row's bits depend on its batch.

#include <cstdio>
#include <cstdlib>
#include <random>

#include "attention.h"
#include "linear.h"
#include "quantized_linear.h"
#include "sequence_attention.h"

using namespace jaxinfer;

namespace {

constexpr int64_t kRows = 101, kInputs = 256, kOutputs = 83, kPaddedOutputs = 128;

std::atomic<int> running_tasks{0};

void start_thread(std::function<void()> task) {
  ++running_tasks;
  std::thread([task] {
    task();
    --running_tasks;
  }).detach();
}

class Run {
 public:
  explicit Run(int64_t threads) : workers_{threads, start_thread} {}

  std::vector<float> results() {
#define LAYOUT(name, e, group, s, has_minimums, block, ...) \
  quantized<Tile<element::e, group, scale::s, has_minimums, block, Planes<__VA_ARGS__>>>();
    JAXINFER_LAYOUTS
    const auto weight = random<BFloat16>(kOutputs * kInputs);
    matmul([&](const Matmul& m) { linear<FloatProduct<BFloat16>>(workers_, m, weight.data()); });
    matmul([&](const Matmul& m) { linear_by_panels(workers_, m, weight.data()); });
    attend();
    attend_with_no_cache();
    return results_;
  }

 private:
  void draw(float& x) { x = (int(generator_() % 2001) - 1000) / 1000.f; }
  void draw(uint8_t& x) { x = generator_(); }
  void draw(int8_t& x) { x = generator_(); }
  void draw(BFloat16& x) { x.bits = 0x3F00 | (generator_() & 0x807F); }
  void draw(Float16& x) { x.bits = 0x3800 + generator_() % 1024; }
  void draw(E4M3& x) { x.bits = 0x30 + generator_() % 16; }
  void draw(E8M0& x) { x.bits = 124 + generator_() % 4; }

  template <class T>
  std::vector<T> random(int64_t count) {
    std::vector<T> values(count);
    for (T& value : values) draw(value);
    return values;
  }

  template <class Tile>
  void quantized() {
    constexpr int64_t kSize = kPaddedOutputs * kInputs;
    const auto bytes = random<uint8_t>(kSize);
    const auto scales = random<typename Tile::Scale>(kSize);
    const auto block_scales = random<Float16>(kSize);
    const auto column_scales = random<float>(kPaddedOutputs);
    const Tile tile{bytes.data(),        scales.data(),       bytes.data(), scales.data(),
                    block_scales.data(), block_scales.data(), bytes.data()};
    matmul([&](const Matmul& m) { quantized_linear(workers_, m, tile, column_scales.data()); });
  }

  template <class Kernel>
  void matmul(const Kernel& kernel) {
    const auto x = random<float>(kRows * kInputs);
    bool live[kRows];
    std::fill_n(live, kRows, true);
    auto multiply = [&](int64_t first, int64_t rows) {
      std::vector<float> y(rows * kOutputs);
      const Inputs inputs{x.data() + first * kInputs, nullptr, nullptr, 0, kInputs};
      kernel(Matmul{inputs, Groups::of_live(live, rows), 1, nullptr, 0, y.data(), kOutputs, false});
      return y;
    };
    const auto all = multiply(0, kRows);
    for (int64_t rows = 1; rows < 14; ++rows) {
      const auto some = multiply(3, rows);
      if (!std::equal(some.begin(), some.end(), all.begin() + 3 * kOutputs)) std::exit(2);
    }
    keep(all);
  }

  void attend() {
    constexpr int64_t kNodes = 11, kHeads = 6, kKvHeads = 2, kSize = 64, kPages = 4, kPageSize = 16;
    const auto queries = random<float>(kNodes * kHeads * kSize);
    const auto keys = random<BFloat16>(kNodes * kKvHeads * kSize);
    const auto values = random<BFloat16>(kNodes * kKvHeads * kSize);
    const auto pool = random<BFloat16>(2 * kKvHeads * kPages * kPageSize * kSize);
    bool mask[kNodes * kNodes];
    for (int64_t i = 0; i < kNodes * kNodes; ++i) mask[i] = i % kNodes <= i / kNodes;
    const int32_t page_table[] = {2, 0, 3, 1};
    const int32_t length = 53;
    std::vector<float> output(queries.size());
    attention(workers_, Attention<BFloat16>{queries.data(), keys.data(), values.data(), mask, pool.data(), nullptr, nullptr,
                                            nullptr, page_table, &length, nullptr, output.data(), 0.125f, 1 << 20, 1, kNodes,
                                            kNodes, kHeads, kKvHeads, kSize, kPages, kPageSize, kPages, 2});
    keep(output);
  }

  void attend_with_no_cache() {
    constexpr int64_t kTokens = 150, kHeads = 2, kSize = 16;
    const auto queries = random<float>(kTokens * kHeads * kSize);
    const auto keys = random<float>(kTokens * kSize);
    const auto values = random<float>(kTokens * kSize);
    std::vector<float> output(queries.size());
    const SequenceAttention arguments{queries.data(), keys.data(), values.data(), nullptr, output.data(),  0.25f, 1 << 20,
                                      true,           kHeads,      1,             kSize,   kHeads * kSize, kSize};
    sequence_attention(workers_, arguments, {{0, 10}, {10, kTokens - 10}});
    keep(output);
  }

  // Scaled to a peak of 1, so that one tolerance suits every kernel.
  void keep(const std::vector<float>& values) {
    const float peak = peak_of(values.data(), values.size());
    for (float value : values) results_.push_back(value / peak);
  }

  const Workers workers_;
  std::mt19937 generator_;
  std::vector<float> results_;
};

}  // namespace

int main(int, char** arguments) {
  std::vector<std::vector<float>> results(std::atoi(arguments[2]));
  std::vector<std::thread> callers;
  for (auto& result : results) callers.emplace_back([&] { result = Run(std::atoi(arguments[1])).results(); });
  for (std::thread& caller : callers) caller.join();
  wait_while([] { return running_tasks > 0; });
  for (const auto& result : results) std::fwrite(result.data(), sizeof(float), result.size(), stdout);
}
