#include "core/sparse/sparse_cost.h"

#include "core/sparse/structured.h"

namespace pk {
namespace {

constexpr double kCsrEntry = 1.5, kCsrRow = 4;
// A row whose length differs from the last one's ends in a wrong guess, once there are too many to learn.
constexpr double kWrongGuess = 10;
constexpr int64_t kRowsLearned = 4096;

constexpr double kPieceSetUp = 30;
constexpr double kBandRow = 0.25, kStencilEntry = 0.15, kDiagonalEntry = 0.3;
constexpr double kSliceRow = 1.5, kSliceEntry = 0.9;
constexpr double kSortedRow = 5, kSortedEntry = 1.1;

// A pattern loads each value by itself, which leaves little gain in an entry of eight bytes or more.
constexpr double kGivenBandWord = 0.45, kGivenSliceEntry = 1.1;
// Where such entries also gather from all over x, compressed rows overlap the misses better.
constexpr double kGivenFarEntry = 3;

constexpr double kComplexFactor = 2;

// The model can be this far out, and "auto" must not lose.
constexpr double kClearGain = 0.9, kClearGainOfPattern = 0.8;

}  // namespace

double csr_cycles(const HostCsr& csr) {
  int64_t changes = 0;
  csr.with_indices([&](const auto* starts, const auto*) {
    for (int64_t row = 1; row < csr.rows(); ++row)
      changes += starts[row + 1] - starts[row] != starts[row] - starts[row - 1];
  });
  return kCsrEntry * (is_complex(csr.dtype()) ? kComplexFactor : 1) * csr.entries() + kCsrRow * csr.rows() +
         kWrongGuess * std::max<int64_t>(0, changes - kRowsLearned);
}

double piece_cycles(const Piece& piece, DType dtype, bool is_pattern) {
  double row = kSortedRow, entry = kSortedEntry;
  if (piece.kind == PieceKind::Slices || (piece.kind == PieceKind::Band && !is_float(dtype))) {
    row = kSliceRow, entry = kSliceEntry;
  } else if (piece.kind == PieceKind::Band) {
    const double words = size_of(wide_type(dtype)) / 4.0;
    row = kBandRow * words, entry = (piece.shares_values ? kStencilEntry : kDiagonalEntry) * words;
  }
  if (is_pattern) {
    const int64_t words = size_of(wide_type(dtype)) / 4;
    entry = words == 1 ? kGivenSliceEntry : piece.has_short_indices ? kCsrEntry : kGivenFarEntry;
    if (piece.kind == PieceKind::Band) entry = kGivenBandWord * words;
  }
  if (is_integer(dtype)) entry = piece.kind == PieceKind::Band ? kSliceEntry : kCsrEntry;
  if (is_complex(dtype)) entry = kComplexFactor * kCsrEntry * (piece.kind == PieceKind::Band ? 0.7 : 2);
  return kPieceSetUp + piece.rows * (row + entry * piece.length);
}

double product_cycles(const Sparse& matrix) {
  const auto* structured = dynamic_cast<const Structured*>(&matrix);
  return structured ? structured->cycles.back() : csr_cycles(dynamic_cast<const HostCsr&>(matrix));
}

std::shared_ptr<const Structured> structure_of(const HostCsr& csr) {
  return csr.columns() <= UINT32_MAX ? std::make_shared<const Structured>(csr) : nullptr;
}

bool pattern_repays(const Structured& pattern, const HostCsr& csr) {
  return product_cycles(pattern) < kClearGainOfPattern * csr_cycles(csr);
}

std::shared_ptr<const Sparse> in_fastest_form(const HostCsr& csr) {
  const auto structured = structure_of(csr);
  if (structured && product_cycles(*structured) < kClearGain * csr_cycles(csr)) return structured;
  return csr.shared_from_this();
}

}  // namespace pk
