// A sparse matrix cut into pieces whose rows are alike, so that a kernel need not load what it can know: the
// indices of diagonals, the values of stencils and graphs, the top half of near indices, and where a row
// ends. Nothing is padded, so an absent entry never meets an infinite x. Each row keeps the order of its
// entries.
//
// A pattern is cut in the same way, but keeps no values. It knows where each row starts among those that a
// product is given, so they are read where they lie.
#pragma once

#include <mutex>

#include "core/sparse/csr.h"
#include "core/sparse/piece.h"

namespace pk {

// Rows are sorted by length only among this many neighbours, which tend to want the same part of x.
constexpr int64_t kWindowRows = 4096;

class Structured final : public Sparse {
 public:
  // A row whose sum is that of `parts` pieces.
  struct LongRow {
    int64_t row;
    int32_t first_part, parts;
  };

  explicit Structured(const HostCsr& csr, bool is_pattern = false);

  std::shared_ptr<const HostCsr> to_csr() const override;
  std::shared_ptr<const Sparse> pattern() const override;
  int64_t bytes() const override;
  std::string form() const override;

  // The same pattern as compressed rows, for the kernels that need those. It is built on first use.
  std::shared_ptr<const HostCsr> pattern_rows() const;
  int64_t entries_in_bands() const;
  int64_t parts() const {
    return long_rows.empty() ? 0 : long_rows.back().first_part + long_rows.back().parts;
  }

  const bool is_pattern;
  const bool is_scattered;          // As HostCsr judges it.
  std::vector<Piece> pieces;        // Nearly in the order of their rows.
  std::vector<double> cycles{0.0};  // What the pieces before each one cost, and then all of them.
  std::vector<LongRow> long_rows;
  LargeVector<uint16_t> row_numbers;
  LargeVector<char> indices, values;  // The values are in wide_type(dtype()).
  // Only a pattern has these. Each start goes with a row number, and counts from its piece's values_at.
  LargeVector<uint32_t> row_starts;
  std::vector<int64_t> fetch_from;  // For each piece, the first value to prefetch while it is multiplied.

 private:
  mutable std::once_flag is_compressed_;
  mutable std::shared_ptr<const HostCsr> compressed_;
};

}  // namespace pk
