// Cuts compressed rows into a structured matrix's pieces.
#include <algorithm>
#include <bitset>
#include <cstring>

#include "core/sparse/sparse_cost.h"
#include "core/sparse/structured.h"
#include "core/tensor.h"

namespace pk {
namespace {

constexpr int64_t kShortestBand = 16;  // Fewer rows do not repay a piece's set-up.
// A pattern's values are read out of order within a window, so it ends as soon as its pieces are worth their
// set-up: at about 300 rows for a mesh, which is then a fifth faster than with the most.
constexpr int64_t kMostPatternRows = 1024, kLeastPatternRows = 256, kRowsForEachLength = 32;
// Where columns are near, a window ends early too, so that its part of a block of vectors stays in the cache.
constexpr int64_t kLeastNearRows = 1024, kNearRowsForEachLength = 64;
// A longer row is cut into parts, which bounds the rounding error and lets threads share it.
constexpr int64_t kLongestRow = 2048;
// Longer rows are read along their length, where a slice would have eight places in x on the go.
constexpr int64_t kLongestSlice = 64;
constexpr int64_t kMostPieceEntries = 16384;

// `Value` is any type of the values' size.
template <class Index, class Value>
class Cutter {
 public:
  Cutter(Structured& matrix, const Index* starts, const Index* columns, const Value* values)
      : matrix_(matrix), starts_(starts), columns_(columns), values_(values) {}

  void cut() {
    // Pages that are never touched cost nothing, and growing would copy.
    matrix_.indices.reserve(matrix_.entries() * sizeof(uint32_t));
    if (!matrix_.is_pattern) matrix_.values.reserve(matrix_.entries() * sizeof(Value));
    for (int64_t row = 0, end; row < matrix_.rows(); row = end) {
      for (end = row + 1; end < matrix_.rows() && continues_band(end);) ++end;
      if (end - row >= kShortestBand) {
        add_band(row, end);
      } else {
        for (; row < end; ++row) set_aside(row);
      }
    }
    add_window();
    if (matrix_.indices.size() < matrix_.indices.capacity() / 2) matrix_.indices.shrink_to_fit();
    if (matrix_.values.size() < matrix_.values.capacity() / 2) matrix_.values.shrink_to_fit();
  }

 private:
  int64_t length_of(int64_t row) const { return starts_[row + 1] - starts_[row]; }

  bool continues_band(int64_t row) const {
    const int64_t length = length_of(row);
    if (length != length_of(row - 1) || length > kLongestRow) return false;
    for (int64_t entry = starts_[row]; entry < starts_[row + 1]; ++entry)
      if (columns_[entry] != columns_[entry - length] + 1) return false;
    return true;
  }

  void add_band(int64_t first, int64_t end) {
    for (int64_t pieces = ceil_div(end - first, kMaxPieceRows); pieces > 0; --pieces) {
      const int64_t rows = std::min(end - first, round_up(ceil_div(end - first, pieces), 64));
      const int64_t start = starts_[first], length = length_of(first);
      add(PieceKind::Band, first, rows, length, [=](int row) { return start + row * length; });
      first += rows;
    }
  }

  int64_t window_rows() const {
    if (!matrix_.is_pattern) return kWindowRows;
    return std::clamp(lengths_ * kRowsForEachLength, kLeastPatternRows, kMostPatternRows);
  }

  bool has_enough_near_rows() const {
    return !matrix_.is_scattered && static_cast<int64_t>(window_.size()) >=
                                        std::max(kLeastNearRows, lengths_ * kNearRowsForEachLength);
  }

  void set_aside(int64_t row) {
    if (row - window_start_ >= window_rows() || has_enough_near_rows()) add_window();
    const int64_t length = std::min(length_of(row), kLongestRow);
    lengths_ += !has_length_[length], has_length_[length] = true;
    if (window_.empty()) window_start_ = row;
    window_.push_back(length_of(row) * kWindowRows + row - window_start_);
  }

  void add_window() {
    std::sort(window_.begin(), window_.end());
    for (auto first = window_.begin(); first != window_.end();) {
      const int64_t length = *first / kWindowRows;
      if (length > kLongestRow) {
        add_long_row(window_start_ + *first++ % kWindowRows);
        continue;
      }
      const int64_t alike = std::lower_bound(first, window_.end(), (length + 1) * kWindowRows) - first;
      int64_t rows =
          std::min<int64_t>({alike, kMaxPieceRows, kMostPieceEntries / std::max<int64_t>(length, 1)});
      const bool in_slices = rows >= kSliceRows && length <= kLongestSlice;
      if (in_slices) rows -= rows % kSliceRows;
      add(in_slices ? PieceKind::Slices : PieceKind::Rows, window_start_, rows, length,
          [&](int row) { return starts_[window_start_ + first[row] % kWindowRows]; });
      for (; rows > 0; --rows) matrix_.row_numbers.push_back(static_cast<uint16_t>(*first++ % kWindowRows));
    }
    window_.clear(), has_length_.reset(), lengths_ = 0;
  }

  void add_long_row(int64_t row) {
    const auto first_part = static_cast<int32_t>(matrix_.parts());
    int32_t part = first_part;
    for (int64_t start = starts_[row]; start < starts_[row + 1]; start += kLongestRow) {
      add(PieceKind::Rows, row, 1, std::min(kLongestRow, starts_[row + 1] - start),
          [=](int) { return start; });
      matrix_.pieces.back().part = part++;
      matrix_.row_numbers.push_back(0);
    }
    matrix_.long_rows.push_back({row, first_part, part - first_part});
  }

  // start_of(i) is the first entry of the piece's row i.
  template <class StartOf>
  void add(PieceKind kind, int64_t first_row, int64_t rows, int64_t length, const StartOf& start_of) {
    const bool is_band = kind == PieceKind::Band;
    Piece piece{};
    piece.kind = kind, piece.first_row = first_row, piece.part = Piece::kWholeRows;
    piece.rows = static_cast<int32_t>(rows), piece.length = static_cast<int32_t>(length);
    piece.numbers_at = matrix_.row_numbers.size();
    piece.shares_values = !matrix_.is_pattern;
    int64_t least = matrix_.columns(), most = 0;
    for (int row = 0; row < rows && length > 0; ++row) {
      const Value *own = values_ + start_of(row), *first = values_ + start_of(0);
      piece.shares_values =
          piece.shares_values && (row == 0 ? is_band || all_alike(own, length, sizeof(Value))
                                           : !std::memcmp(own, first, length * sizeof(Value)));
      for (int64_t entry = start_of(row), end = entry + length; entry < end && (!is_band || row == 0);
           ++entry)
        least = std::min<int64_t>(least, columns_[entry]), most = std::max<int64_t>(most, columns_[entry]);
    }
    piece.first_column = std::min(least, most);
    piece.has_short_indices = !is_band && most - least <= UINT16_MAX;
    piece.has_short_indices ? store_indices<uint16_t>(piece, start_of)
                            : store_indices<uint32_t>(piece, start_of);
    matrix_.is_pattern ? store_starts(piece, start_of) : store_values(piece, start_of);
    matrix_.pieces.push_back(piece);
    matrix_.cycles.push_back(matrix_.cycles.back() +
                             piece_cycles(piece, matrix_.dtype(), matrix_.is_pattern));
  }

  template <class Item>
  static Item* append(LargeVector<char>& bytes, int64_t count) {
    const int64_t at = round_up(bytes.size(), sizeof(Item));
    bytes.resize(at + count * sizeof(Item));
    return reinterpret_cast<Item*>(bytes.data() + at);
  }

  template <class Stored, class StartOf>
  void store_indices(Piece& piece, const StartOf& start_of) {
    Piece indexed = piece;
    if (piece.kind == PieceKind::Band) indexed.rows = 1;
    Stored* const stored = append<Stored>(matrix_.indices, indexed.rows * indexed.length);
    piece.indices_at = reinterpret_cast<char*>(stored) - matrix_.indices.data();
    spread(indexed, stored, start_of,
           [&](int64_t entry) { return static_cast<Stored>(columns_[entry] - indexed.first_column); });
  }

  template <class StartOf>
  void store_values(Piece& piece, const StartOf& start_of) {
    Piece distinct = piece;
    if (piece.shares_values) distinct.rows = 1;
    if (piece.shares_values && piece.kind != PieceKind::Band) distinct.length = std::min(piece.length, 1);
    piece.values_at = matrix_.values.size() / sizeof(Value);
    spread(distinct, append<Value>(matrix_.values, distinct.rows * distinct.length), start_of,
           [&](int64_t entry) { return values_[entry]; });
  }

  // A piece's rows are in rising order, so none starts before the first.
  template <class StartOf>
  void store_starts(Piece& piece, const StartOf& start_of) {
    piece.values_at = start_of(0);
    for (int row = 0; row < piece.rows && piece.kind != PieceKind::Band; ++row)
      matrix_.row_starts.push_back(static_cast<uint32_t>(start_of(row) - piece.values_at));
    matrix_.fetch_from.push_back(entries_so_far_ + window_rows() * matrix_.entries() / matrix_.rows());
    entries_so_far_ += piece.rows * piece.length;
  }

  template <class Item, class StartOf, class ItemOf>
  static void spread(const Piece& piece, Item* to, const StartOf& start_of, const ItemOf& item_of) {
    const int64_t step = piece.place(0, 1);
    for (int row = 0; row < piece.rows; ++row) {
      const int64_t start = start_of(row), first = piece.place(row, 0);
      for (int entry = 0; entry < piece.length; ++entry) to[first + entry * step] = item_of(start + entry);
    }
  }

  Structured& matrix_;
  const Index *starts_, *columns_;
  const Value* values_;
  std::vector<int64_t> window_;  // Each row that is in no band, as its length and then its number.
  std::bitset<kLongestRow + 1> has_length_;  // Of the rows in the window.
  int64_t window_start_ = 0, lengths_ = 0, entries_so_far_ = 0;
};

template <int Bytes>
struct Bits {
  char bytes[Bytes];
};

}  // namespace

Structured::Structured(const HostCsr& csr, bool is_pattern)
    : Sparse(csr.rows(), csr.columns(), csr.entries(), csr.dtype()),
      is_pattern(is_pattern),
      is_scattered(csr.is_scattered()) {
  csr.with_indices([&](const auto* starts, const auto* columns) {
    const auto cut = [&](auto bits) {
      Cutter(*this, starts, columns, static_cast<const decltype(bits)*>(csr.wide_values())).cut();
    };
    const int64_t size = size_of(wide_type(dtype()));
    size == 4 ? cut(Bits<4>{}) : size == 8 ? cut(Bits<8>{}) : cut(Bits<16>{});
  });
}

}  // namespace pk
