// Chooses how a contraction is run: which way round, which operands are packed, the cache blocks, and each
// thread's share. The choice is a pure function of the problem and the machine.
#pragma once

#include <algorithm>
#include <string>

#include "core/contraction.h"

namespace pk::cpu {

// An instruction set's registers, for one element type.
struct Registers {
  int word_bytes, stored_bytes;
  int group;    // Elements in a word.
  int lanes;    // Words in a vector.
  int vectors;  // The most vectors across a tile.

  // Then the micro-kernel cannot broadcast from `a` where it lies.
  bool converts() const { return stored_bytes != word_bytes; }
};

// The most rows for which a 16-bit b is widened as it is multiplied, rather than packed.
constexpr int kMostWidenedStreamRows = 2;

// When b is read in place from memory, each of these rows is a stream for the hardware prefetcher.
constexpr int kStreamedDepth = 8;

constexpr int kMaxTileRows = 8;

// Six rows at the full width fill the registers. A narrower tile takes eight, which is as many row
// pointers as x86 can hold.
constexpr int tile_rows_for(int vectors, int most_vectors) {
  return vectors == most_vectors ? 6 : kMaxTileRows;
}

constexpr int narrow_tile_rows(int most_vectors) { return most_vectors == 2 ? 4 : 6; }

// The size that cuts `total` evenly into the fewest blocks of at most `most`. It is a whole number of units.
constexpr int64_t even_block(int64_t total, int64_t most, int64_t unit) {
  const int64_t units = std::max<int64_t>(1, ceil_div(total, unit));
  return ceil_div(units, ceil_div(units, std::max<int64_t>(1, most / unit))) * unit;
}

// Rows of `a` are packed this many at a time: whole tiles and whole vectors.
constexpr int kStripRows = 48;

enum class Method : uint8_t {
  Outer,     // Broadcast from a, times vectors of b.
  Lanewise,  // Vectors of a, times vectors of b.
  Dot,       // Vectors along k, for a few rows.
  Narrow     // Vectors along k, for columns that do not fill one vector.
};

enum class Fetch : uint8_t {
  InPlace,
  Copied,      // Packed, reading vectors along m or n.
  Transposed,  // Packed, reading vectors along k.
  Prepacked    // Only b: panels of the whole depth, which were packed before the first run.
};

// What is fetched from memory during the block before, a little in each tile.
enum class Streaming : uint8_t {
  None,
  Weights,  // A prepacked b.
  Depth     // Both operands, where k is their outer axis, as in a filter gradient.
};

struct Tiling {
  Method method;
  Fetch a, b;
  bool turns_out;   // Out is contiguous along m, and is written through transposes.
  bool prefetches;  // The operands are too large to be in the cache already.
  Streaming stream;
  bool repeats_tiles;  // Tiles are so little work that one call of the micro-kernel takes several.
  bool skips_padding;  // A tile leaves out the taps that are padding for all its rows.
  bool groups_rows;    // A strip's rows are reordered, so that more tiles can.
  int64_t strip_rows;  // Their places are found together.
  int tile_rows, tile_columns;
  // A block of b, depth by columns, stays in the second-level cache while `block_rows` of a pass over it.
  int64_t block_rows, block_columns, block_depth;
  // Tasks are a grid over batch, m, n and k. With k in parts, their sums are added in a fixed order.
  int64_t batch_parts, m_parts, n_parts, k_parts;
  int threads;

  std::string describe() const;
};

// May transpose `problem`.
Tiling choose_tiling(Contraction& problem, const Registers& registers);

}  // namespace pk::cpu
