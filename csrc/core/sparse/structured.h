// A sparse matrix cut into pieces whose rows are alike, so that a kernel need not load what it can know: the
// indices of diagonals, the values of stencils and graphs, the top half of near indices, and where a row
// ends. Nothing is padded, so an absent entry never meets an infinite x. Each row keeps the order of its
// entries.
#pragma once

#include "core/sparse/csr.h"
#include "core/sparse/piece.h"

namespace pk {

class Structured final : public Sparse {
 public:
  // A row whose sum is that of `parts` pieces.
  struct LongRow {
    int64_t row;
    int32_t first_part, parts;
  };

  explicit Structured(const HostCsr& csr);

  std::shared_ptr<const HostCsr> to_csr() const override;
  int64_t bytes() const override;
  std::string form() const override;

  int64_t entries_in_bands() const;
  int64_t parts() const {
    return long_rows.empty() ? 0 : long_rows.back().first_part + long_rows.back().parts;
  }

  std::vector<Piece> pieces;        // Nearly in the order of their rows.
  std::vector<double> cycles{0.0};  // What the pieces before each one cost, and then all of them.
  std::vector<LongRow> long_rows;
  LargeVector<uint16_t> row_numbers;
  LargeVector<char> indices, values;  // The values are in wide_type(dtype()).
};

}  // namespace pk
