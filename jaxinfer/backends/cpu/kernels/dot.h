// Dot products of a few left rows with four right rows, held in registers.
#pragma once

#include "elements.h"

namespace jaxinfer {

// Rows are read in chunks of two vectors.
constexpr int kChunk = 2 * kLanes;
constexpr int kTileColumns = 4;
constexpr int kTileRows = kRegisters == 32 ? 6 : kLanes == 8 ? 3 : 2;

// One of a chunk's two vectors. bfloat16 widens fastest into its even and its odd elements.
JAXINFER_INLINE Vec load_part(const float* chunk, int part) { return load(chunk + part * kLanes); }
template <class T>
JAXINFER_INLINE Vec load_part(const T* chunk, int part) {
  return load_floats(chunk + part * kLanes);
}
JAXINFER_INLINE Vec widen_part(Bits pairs, int part) { return Vec(part == 0 ? pairs << 16 : high_halves(pairs)); }
JAXINFER_INLINE Vec load_part(const BFloat16* chunk, int part) { return widen_part(load<Bits>(chunk), part); }

// Where `load_part` puts element `i` of a row of T.
template <class T>
constexpr int64_t loaded_index(int64_t i) {
  return std::is_same_v<T, BFloat16> ? i / kChunk * kChunk + i % 2 * kLanes + i % kChunk / 2 : i;
}

// Undoes that: one of the two vectors of a chunk as it lies in memory, from what `load_part` made of it.
template <class T>
JAXINFER_INLINE Vec in_memory_order(const Vec (&parts)[2], int part) {
  Vec ordered;
  JAXINFER_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t at = loaded_index<T>(part * kLanes + lane);
    ordered[lane] = parts[at / kLanes][at % kLanes];
  }
  return ordered;
}

// Multiplies float rows with rows of Right, in float32.
template <class R>
struct FloatProduct {
  using Left = float;
  using Right = R;
  static constexpr int kParts = 2;

  // Copies a chunk into the order that its partner will be loaded in.
  static JAXINFER_INLINE void arrange(const float* __restrict from, float* __restrict to) {
    for (int lane = 0; lane < kLanes; ++lane) {
      to[loaded_index<R>(2 * lane)] = from[2 * lane];
      to[loaded_index<R>(2 * lane + 1)] = from[2 * lane + 1];
    }
  }
  template <class T>
  static JAXINFER_INLINE Vec part(const T* chunk, int index) {
    return load_part(chunk, index);
  }
  static JAXINFER_INLINE Vec add(Vec left, Vec right, Vec sum) { return mul_add_in_registers(left, right, sum); }
};

#if defined(JAXINFER_AVX512_BF16)
// Rounds the left rows to bfloat16, and multiplies two elements a lane.
struct BFloat16Product {
  using Left = BFloat16;
  using Right = BFloat16;
  static constexpr int kParts = 1;

  static JAXINFER_INLINE void arrange(const float* from, BFloat16* to) {
    for (int i = 0; i < kChunk; ++i) to[i].bits = bfloat16_bits(from[i]);
  }
  static JAXINFER_INLINE Vec part(const BFloat16* chunk, int) { return load(chunk); }
  static JAXINFER_INLINE Vec add(Vec left, Vec right, Vec sum) {
    return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(left), bit_cast<__m512bh>(right));
  }
};

template <class T>
using FastestProduct = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16Product, FloatProduct<T>>;
#else
template <class T>
using FastestProduct = FloatProduct<T>;
#endif

// Copies a row in the order of `Product::arrange`, padded with zeros to whole chunks that are `stride` elements apart.
template <class Product>
void arrange_row(const float* from, int64_t width, typename Product::Left* to, int64_t stride = kChunk) {
  const int64_t whole = width / kChunk * kChunk;
  for (int64_t i = 0; i < whole; i += kChunk, to += stride) Product::arrange(from + i, to);
  if (whole == width) return;
  float tail[kChunk] = {};
  std::copy(from + whole, from + width, tail);
  Product::arrange(tail, to);
}

// Copies one of `rows` rows to its place in the left side of `dot_columns`. That is [tile][chunk][row of the tile], so
// that a tile is one stream of memory.
template <class Product>
void arrange_left(const float* from, int64_t width, int64_t row, int64_t rows, typename Product::Left* left) {
  const EvenSplit tiles(rows, kTileRows);
  const int64_t tile = tiles.part_of(row);
  const int64_t first = tiles.start(tile);
  auto* to = left + first * round_up(width, kChunk) + (row - first) * kChunk;
  arrange_row<Product>(from, width, to, tiles.size(tile) * kChunk);
}

// Memory to pull into the cache a little at a time, so that the bus stays busy while loops compute.
class Prefetch {
 public:
  explicit Prefetch(const void* start) : next_(reinterpret_cast<uintptr_t>(start)) {}

  template <size_t kMostBytes>
  JAXINFER_INLINE void advance(int64_t bytes) {
    JAXINFER_UNROLL
    for (size_t line = 0; line < kMostBytes; line += kCacheLine) fetch_ahead(reinterpret_cast<void*>(next_ + line));
    next_ += bytes;
  }

 private:
  uintptr_t next_;  // it may pass the end of an array
};

// sums[r][c] = dot(row r of the tile at `left`, right[c]), whatever kRows, r and c are. Each chunk prefetches `pace` bytes.
// Inlined, it would lose registers to its caller.
template <class Product, int kRows>
[[gnu::noinline]] void dot_tile(const typename Product::Left* left, const typename Product::Right* const* right,
                                int64_t width, Prefetch& prefetch, int64_t pace, float (*sums)[kTileColumns]) {
  using Right = typename Product::Right;
  const int64_t whole = width / kChunk * kChunk;
  Vec lanes[kRows][kTileColumns] = {};

  auto add_chunk = [&](int64_t at, auto right_chunk) __attribute__((always_inline)) {
    JAXINFER_UNROLL
    for (int part = 0; part < Product::kParts; ++part) {
      Vec rows[kRows];
      JAXINFER_UNROLL
      for (int r = 0; r < kRows; ++r) rows[r] = Product::part(left + at * kRows + r * kChunk, part);
      JAXINFER_UNROLL
      for (int c = 0; c < kTileColumns; ++c) {
        Vec column = Product::part(right_chunk(c), part);
        JAXINFER_UNROLL
        for (int r = 0; r < kRows; ++r) lanes[r][c] = Product::add(rows[r], column, lanes[r][c]);
      }
      // Loading the chunk again is cheaper than the spills that keeping it would cause.
      asm volatile("" ::: "memory");
    }
  };

  // A copy, which the barrier above does not force out of its registers.
  const Right* const columns[] = {right[0], right[1], right[2], right[3]};
  for (int64_t at = 0; at < whole; at += kChunk) {
    prefetch.advance<kTileColumns * kChunk * sizeof(Right)>(pace);
    add_chunk(at, [&](int c) { return columns[c] + at; });
  }
  if (whole < width) {
    Right tail[kTileColumns][kChunk] = {};
    for (int c = 0; c < kTileColumns; ++c) std::copy(right[c] + whole, right[c] + width, tail[c]);
    add_chunk(whole, [&](int c) { return tail[c]; });
  }
  JAXINFER_UNROLL
  for (int r = 0; r < kRows; ++r) sum_lanes_of_four(lanes[r], sums[r]);
}

// Multiplies `rows` rows from `arrange_left` with the first `columns` rows of `weight`, or kTileColumns of them if that
// is fewer. Calls emit(row, sums) with kTileColumns sums, where the last column fills any gap. Meanwhile `prefetch`
// advances by the bytes of those columns, divided by `passes`.
template <class Product, class Emit>
JAXINFER_INLINE void dot_columns(const typename Product::Left* left, int64_t rows, const typename Product::Right* weight,
                                 int64_t columns, int64_t width, Prefetch prefetch, int64_t passes, const Emit& emit) {
  using Right = typename Product::Right;
  const Right* right[kTileColumns];
  for (int64_t c = 0; c < kTileColumns; ++c) right[c] = weight + std::min(c, columns - 1) * width;

  const EvenSplit tiles(rows, kTileRows);
  const int64_t pace = ceil_div(kTileColumns * kChunk * sizeof(Right), tiles.parts() * passes);
  for (int64_t tile = 0, row = 0; tile < tiles.parts(); ++tile) {
    with_constant<kTileRows>(tiles.start(tile + 1) - row, [&](auto count) {
      float sums[count][kTileColumns];
      dot_tile<Product, count>(left + row * round_up(width, kChunk), right, width, prefetch, pace, sums);
      for (int r = 0; r < count; ++r) emit(row++, sums[r]);
    });
  }
}

}  // namespace jaxinfer
