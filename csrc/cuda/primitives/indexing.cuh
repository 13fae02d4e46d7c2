// From flat indices to offsets.
#pragma once

#include "cuda/arguments/product.h"
#include "cuda/primitives/numbers.cuh"

namespace pk::cuda {

PK_DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// Divides `index`, and returns the remainder.
template <class Word>
PK_DEVICE Word take_digit(Word& index, const Divisor<Word>& divisor) {
  const Word high = sizeof(Word) == 4 ? __umulhi(index, divisor.magic) : __umul64hi(index, divisor.magic);
  const Word whole = index;
  index = (high + index) >> divisor.shift;
  return whole - index * divisor.value;
}

// For the few divisions at the start of a block.
template <class Word, class Size>
PK_DEVICE Word take_digit(Word& index, Size size) {
  const Word whole = index;
  index /= static_cast<Word>(size);
  return whole - index * static_cast<Word>(size);
}

PK_DEVICE int64_t offset_of(uint64_t index, const Shape& shape, const Strides& strides) {
  int64_t offset = 0;
  int level = 0;
#pragma unroll 1
  for (; level + 1 < shape.rank; ++level)
    offset += take_digit(index, shape.sizes[level]) * strides.of_level[level];
  return offset + index * strides.of_level[level];
}

PK_DEVICE char* address_of(uint64_t index, const Shape& shape, const Strided& array) {
  return array.data + offset_of(index, shape, array.strides);
}

// An index along an axis of a product, cut into its levels.
template <class Inner>
struct Digits {
  Inner inner;
  uint32_t middle, outer;

  template <class Step>
  PK_DEVICE Step operator*(const Steps<Step>& steps) const {
    return static_cast<Step>(inner) * steps.inner + middle * steps.middle + outer * steps.outer;
  }
};

PK_DEVICE Digits<uint32_t> short_digits(uint32_t index, const ProductAxis& axis) {
  const uint32_t inner = take_digit(index, axis.inner);
  const uint32_t middle = take_digit(index, axis.middle);
  return {inner, middle, index};
}

PK_DEVICE Digits<int64_t> digits(int64_t index, const ProductAxis& axis) {
  if (!axis.nested) return {index, 0, 0};
  const Digits<uint32_t> found = short_digits(static_cast<uint32_t>(index), axis);
  return {found.inner, found.middle, found.outer};
}

// An element's offset, and its row and column in the image.
struct Place {
  int64_t offset;
  uint32_t y, x;
};

template <class Inner>
PK_DEVICE Place place_along_m(const ProductArguments& product, const Digits<Inner>& m) {
  return {m * product.a.side, product.y.origin + m * product.y.side, product.x.origin + m * product.x.side};
}

template <class Inner>
PK_DEVICE Place place_along_k(const ProductArguments& product, const Digits<Inner>& k) {
  return {k * product.a.k, k * product.y.k, k * product.x.k};
}

PK_DEVICE bool is_in_image(const ProductArguments& product, const Place& m, const Place& k) {
  return (m.y + k.y < product.y.size) & (m.x + k.x < product.x.size);
}

// What one block of a product computes.
struct Assignment {
  int64_t first_m, first_n;
  int64_t k_first, k_end;
  Digits<int64_t> batch;
  uint32_t part;

  PK_DEVICE int64_t first(int side) const { return side ? first_n : first_m; }
  PK_DEVICE const char* start_of(const ProductInput& input) const { return input.data + batch * input.batch; }
};

PK_DEVICE Assignment assign(const ProductArguments& product, int64_t m, int64_t n, int64_t batch,
                            uint32_t part) {
  const int64_t k_first = part * product.k_per_part;
  return {m,   n, k_first, min(product.k.size, k_first + product.k_per_part), digits(batch, product.batch),
          part};
}

PK_DEVICE Assignment assign_tile(const ProductArguments& product, int rows, int columns, uint32_t number) {
  const TileOrder& order = product.order;
  uint32_t band = take_digit(number, order.tiles);
  const uint32_t part = take_digit(number, order.parts);
  uint32_t column = take_digit(band, order.tiles_per_band);
  const Divisor<uint32_t> band_rows = band == order.last_band ? order.last_band_rows : order.band_rows;
  const uint32_t row = band * order.band_rows.value + take_digit(column, band_rows);
  return assign(product, int64_t{row} * rows, int64_t{column} * columns, number, part);
}

// For a grid with a block for each tile.
PK_DEVICE Assignment assign_tile(const ProductArguments& product, int rows, int columns) {
  uint32_t block;
  // Volatile, so that asking again after a main loop holds no registers through it.
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
  return assign_tile(product, rows, columns, block);
}

}  // namespace pk::cuda
