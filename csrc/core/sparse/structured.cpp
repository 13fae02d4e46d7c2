#include "core/sparse/structured.h"

#include <cstring>
#include <numeric>

#include "core/errors.h"
#include "core/sparse/sparse_cost.h"

namespace pk {
namespace {

template <class T>
T narrowed(const char* wide_values, int64_t place) {
  if constexpr (kIsNarrow<T>) {
    return T::nearest(reinterpret_cast<const float*>(wide_values)[place]);
  } else {
    return reinterpret_cast<const T*>(wide_values)[place];
  }
}

}  // namespace

std::shared_ptr<const HostCsr> Structured::to_csr() const {
  std::vector<int64_t> starts(rows() + 1), columns_of(entries());
  for (const Piece& piece : pieces)
    for (int row = 0; row < piece.rows; ++row)
      starts[piece.row_number(row_numbers.data(), row) + 1] += piece.length;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  return with_type(dtype(), [&](auto zero) {
    std::vector<decltype(zero)> values_of(is_pattern ? 0 : entries());
    std::vector<int64_t> ends = starts;
    for (const Piece& piece : pieces) {
      for (int row = 0; row < piece.rows; ++row) {
        int64_t& end = ends[piece.row_number(row_numbers.data(), row)];
        for (int entry = 0; entry < piece.length; ++entry, ++end) {
          columns_of[end] = piece.column(indices.data(), row, entry);
          if (!is_pattern)
            values_of[end] = narrowed<decltype(zero)>(values.data(), piece.value_place(row, entry));
        }
      }
    }
    return std::make_shared<const HostCsr>(rows(), columns(), dtype(), entries(), starts.data(),
                                           columns_of.data(), is_pattern ? nullptr : values_of.data());
  });
}

std::shared_ptr<const Sparse> Structured::pattern() const {
  if (is_pattern) return shared_from_this();
  const std::shared_ptr<const HostCsr> csr = to_csr();
  if (entries() > UINT32_MAX) return csr;
  const auto pattern = std::make_shared<const Structured>(*csr, true);
  if (pattern_repays(*pattern, *csr)) return pattern;
  return pattern->to_csr();
}

std::shared_ptr<const HostCsr> Structured::pattern_rows() const {
  std::call_once(is_compressed_, [this] { compressed_ = to_csr(); });
  return compressed_;
}

int64_t Structured::bytes() const {
  return pieces.size() * (sizeof(Piece) + sizeof(double)) + long_rows.size() * sizeof(LongRow) +
         row_numbers.size() * sizeof(uint16_t) + indices.size() + values.size() +
         row_starts.size() * sizeof(uint32_t) + fetch_from.size() * sizeof(int64_t);
}

int64_t Structured::entries_in_bands() const {
  int64_t count = 0;
  for (const Piece& piece : pieces) count += piece.kind == PieceKind::Band ? piece.rows * piece.length : 0;
  return count;
}

std::string Structured::form() const {
  int64_t stencil = 0, diagonal = 0, sorted = 0, uniform = 0, near = 0;
  for (const Piece& piece : pieces) {
    const int64_t count = piece.rows * piece.length;
    if (piece.kind == PieceKind::Band) {
      (piece.shares_values ? stencil : diagonal) += count;
    } else {
      sorted += count, uniform += count * piece.shares_values, near += count * piece.has_short_indices;
    }
  }
  return text("pieces, with ", stencil, " entries in stencils, ", diagonal, " on diagonals and ", sorted,
              " in rows sorted by length (", uniform, " with a shared value, ", near,
              " with 16-bit indices)");
}

}  // namespace pk
