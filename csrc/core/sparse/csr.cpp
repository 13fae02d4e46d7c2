#include "core/sparse/csr.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/errors.h"

namespace pk {
namespace {

template <class Index>
LargeVector<char> stored_as(const int64_t* items, int64_t count) {
  LargeVector<char> bytes(count * sizeof(Index));
  std::transform(items, items + count, reinterpret_cast<Index*>(bytes.data()),
                 [](int64_t item) { return static_cast<Index>(item); });
  return bytes;
}

void check_indices(int64_t rows, int64_t columns, int64_t entries, const int64_t* row_starts,
                   const int64_t* indices) {
  if (row_starts[0] != 0) throw ValueError("SparseMatrix: indptr must start at 0, not ", row_starts[0]);
  for (int64_t row = 0; row < rows; ++row)
    if (row_starts[row + 1] < row_starts[row])
      throw ValueError("SparseMatrix: indptr must never fall, but indptr[", row, "] is ", row_starts[row],
                       " and indptr[", row + 1, "] is ", row_starts[row + 1]);
  if (row_starts[rows] != entries)
    throw ValueError("SparseMatrix: indptr ends at ", row_starts[rows], ", but there are ", entries,
                     " entries");
  for (int64_t entry = 0; entry < entries; ++entry)
    if (indices[entry] < 0 || indices[entry] >= columns)
      throw ValueError("SparseMatrix: indices[", entry, "] is ", indices[entry], ", outside the range [0, ",
                       columns, ")");
}

// Plays the columns through a small direct-mapped cache.
bool are_scattered(const int64_t* indices, int64_t entries) {
  constexpr int64_t kRuns = 8, kLongestRun = 2048, kLineColumns = 8;
  constexpr double kMostMisses =
      0.25;  // For each entry. Meshes have a tenth, and power-law graphs three quarters.
  constexpr int kSlotBits = 9;
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;  // Spreads lines that are a power of two apart.
  const int64_t run = std::min(entries / kRuns, kLongestRun);
  int64_t misses = 0, lines[1 << kSlotBits] = {};
  for (int64_t i = 0; i < kRuns; ++i) {
    const int64_t* const first = indices + entries / kRuns * i + (entries / kRuns - run) / 2;
    for (const int64_t* index = first; index != first + run; ++index) {
      const int64_t line = *index / kLineColumns;
      misses += std::exchange(lines[line * kGoldenRatio >> (64 - kSlotBits)], line) != line;
    }
  }
  return misses > kMostMisses * kRuns * run;
}

}  // namespace

void check_csr_sizes(int64_t rows, int64_t row_starts, int64_t indices, int64_t values) {
  if (row_starts != rows + 1)
    throw ValueError("SparseMatrix: indptr has ", row_starts, " items, but ", rows, " rows need ", rows + 1);
  if (indices != values)
    throw ValueError("SparseMatrix: indices has ", indices, " items but data has ", values);
}

HostCsr::HostCsr(int64_t rows, int64_t columns, DType dtype, int64_t entries, const int64_t* row_starts,
                 const int64_t* indices, const void* values)
    : Sparse(rows, columns, entries, dtype) {
  check_indices(rows, columns, entries, row_starts, indices);
  is_scattered_ = are_scattered(indices, entries);
  const auto store = index_dtype() == DType::Int32 ? stored_as<int32_t> : stored_as<int64_t>;
  row_starts_ = store(row_starts, rows + 1);
  indices_ = store(indices, entries);
  if (!values) return;
  const char* bytes = static_cast<const char*>(values);
  values_.assign(bytes, bytes + entries * size_of(dtype));
  with_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (kIsNarrow<T>) {
      const T* const narrow = reinterpret_cast<const T*>(values_.data());
      widened_.resize(entries);
      std::transform(narrow, narrow + entries, widened_.begin(), [](T value) { return value.widened(); });
    }
  });
}

int64_t HostCsr::longest_row() const {
  return with_indices([&](const auto* starts, const auto*) {
    int64_t longest = 0;
    for (int64_t row = 0; row < rows(); ++row)
      longest = std::max<int64_t>(longest, starts[row + 1] - starts[row]);
    return longest;
  });
}

int64_t HostCsr::bytes() const {
  return row_starts_.size() + indices_.size() + values_.size() + widened_.size() * sizeof(float);
}

bool all_alike(const void* values, int64_t count, int64_t size) {
  return count < 2 || std::memcmp(values, static_cast<const char*>(values) + size, (count - 1) * size) == 0;
}

}  // namespace pk
