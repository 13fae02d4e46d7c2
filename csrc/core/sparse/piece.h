// Some rows of a structured matrix that all have the same number of entries. Host and GPU share this.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PK_SHARED __host__ __device__
#else
#define PK_SHARED
#endif

namespace pk {

constexpr int kMaxPieceRows = 256;
constexpr int kSliceRows = 8;

enum class PieceKind : uint8_t {
  Band,    // Neighbours, each one column to the right of the last. Only the first has indices.
  Slices,  // Any rows, interleaved kSliceRows at a time.
  Rows,    // Any rows, one after another.
};

struct Piece {
  static constexpr int32_t kWholeRows = -1;

  int64_t first_row, first_column;  // Row numbers and indices count from these.
  int64_t numbers_at;               // Of its 16-bit row numbers. A band has none.
  int64_t indices_at;               // In bytes.
  int64_t values_at;
  int32_t rows, length;
  int32_t part;  // If it is one part of a very long row, the place of its sum among all such.
  PieceKind kind;
  bool has_short_indices;  // uint16 rather than uint32.
  bool shares_values;      // A band then has one value for each diagonal, and the others have one in all.

  PK_SHARED int64_t place(int row, int entry) const {
    if (kind == PieceKind::Band) return int64_t{entry} * rows + row;
    if (kind == PieceKind::Rows) return int64_t{row} * length + entry;
    return (int64_t{row / kSliceRows} * length + entry) * kSliceRows + row % kSliceRows;
  }

  PK_SHARED int64_t row_number(const uint16_t* numbers, int row) const {
    return first_row + (kind == PieceKind::Band ? row : numbers[numbers_at + row]);
  }

  PK_SHARED int64_t column(const char* indices, int row, int entry) const {
    const int64_t at = kind == PieceKind::Band ? entry : place(row, entry);
    return first_column + (kind == PieceKind::Band ? row : 0) +
           (has_short_indices ? reinterpret_cast<const uint16_t*>(indices + indices_at)[at]
                              : reinterpret_cast<const uint32_t*>(indices + indices_at)[at]);
  }

  PK_SHARED int64_t value_place(int row, int entry) const {
    return values_at + (!shares_values ? place(row, entry) : kind == PieceKind::Band ? entry : 0);
  }
};

}  // namespace pk
