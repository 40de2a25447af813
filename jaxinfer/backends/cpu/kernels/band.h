// Rows go through a quantized weight in bands. A product multiplies one band by its kTiles tiles, and defines:
//   Block       how a row's activations are held, Block::kInputs at a time
//   Sums        a row's totals
//   kBandRows   the most rows in a band
//   kIsRowMajor whether a band's blocks are [row][block], and not [block][row]
//   kPairsRows  whether `interleave` must merge the blocks of a band's rows 0 and 1, 2 and 3, and so on
//   multiply(tiles, band, sums)
#pragma once

#include "tile.h"

namespace jaxinfer {

template <class Block>
struct Band {
  const Block* blocks;
  int64_t rows, spans;
  int64_t pass, passes;  // this band's index among the bands that meet the same tiles, and their number
};

// Makes a product of `Span`, whose add_span(tiles, span, blocks[][rows], rows, sums) adds 64 inputs' products to every
// row's total. The weights wait in registers while the rows go by, and the sums are in the L1 cache.
template <class Span>
struct SpanBySpan : Span {
  using typename Span::Block;
  using typename Span::Sums;
  static constexpr int kBandRows = 32;
  static constexpr bool kIsRowMajor = false;
  static constexpr bool kPairsRows = false;

  template <class Tile>
  [[gnu::noinline]] static void multiply(const Tile* tiles, const Band<Block>& band, Sums* sums) {
    if (kLanes >= 8 && band.rows == 1) {  // one row's sums stay in registers, which leaves time to unpack
      Sums only_row;
      add_spans(tiles, band, std::integral_constant<int64_t, 1>{}, &only_row);
      *sums = only_row;
    } else {
      add_spans(tiles, band, band.rows, sums);
    }
  }

 private:
  template <class Tile, class Rows>
  static JAXINFER_INLINE void add_spans(const Tile* given, const Band<Block>& band, Rows rows, Sums* __restrict sums) {
    Tile tiles[Span::kTiles];  // a copy, which no store can alias
    std::copy_n(given, Span::kTiles, tiles);
    const Block* blocks = band.blocks;
    for (int64_t row = 0; row < rows; ++row) sums[row] = {};
    for (int64_t span = 0, spans = band.spans; span < spans; ++span) {
      for (const Tile& tile : tiles) tile.prefetch_scales(span * kSpanInputs);
      Span::add_span(tiles, span, blocks, rows, sums);
      blocks += kSpanInputs / Block::kInputs * rows;
    }
  }
};

}  // namespace jaxinfer
