// The product of a structured matrix or a pattern. Threads take runs of pieces of equal cost. The parts of a
// very long row go to the workspace and are added in order afterwards, so no sum depends on the number of
// threads.
#include <numeric>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/spmv_block.h"
#include "cpu/kernels/spmv_pattern.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

template <class T>
class StructuredLaunch final : public Launch {
  using Operands = SparseOperands<T>;

 public:
  StructuredLaunch(const Spmv& spmv, const Tensor& x, const Tensor& out)
      : matrix_(std::static_pointer_cast<const Structured>(spmv.matrix)),
        pointers_(spmv),
        epilogue_(spmv.epilogue),
        vectors_(x, out),
        width_(vectors_.go_together() ? vectors_.count : 1),
        writes_sums_(epilogue_.is_plain() && vectors_.out_step == 1) {
    const double cycles = matrix_->cycles.back() * (width_ + 1) / 2;
    threads_ = threads_worth(2 * cycles);
    // More tasks than threads even out pieces that miss the cache more than others do.
    tasks_ = threads_ == 1 ? 1 : threads_ * std::clamp<int64_t>(cycles / threads_ / 400'000, 1, 16);
  }

  void run(char* const* pointers, char* workspace, const Stream&) const override {
    Operands job = pointers_.operands<T>(pointers, matrix_->values.data());
    double* const dots = reinterpret_cast<double*>(workspace);
    T* const parts = reinterpret_cast<T*>(workspace + dots_bytes());
    for (int64_t done = 0; done < vectors_.count;
         done += width_, job.x += vectors_.x_next, job.out += vectors_.out_next) {
      parallel_for(tasks_, threads_, [&](int64_t task) {
        if (width_ > 1)
          return multiply_block(*matrix_, first_of(task), first_of(task + 1), job, vectors_, epilogue_,
                                parts);
        double dot = 0;
        for (const Piece *piece = first_of(task), *end = first_of(task + 1); piece != end; ++piece) {
          multiply(*piece, job, parts);
          if (job.partner) dot += dot_of(*piece, job);
        }
        if (job.partner) dots[task] = dot;
      });
      finish_long_rows(job.out, parts);
    }
    if (!job.partner) return;
    double dot = std::accumulate(dots, dots + tasks_, 0.0);
    for (const Structured::LongRow& each : matrix_->long_rows) dot += job.dot_of_rows(each.row, 1);
    job.store_dot(dot);
  }

  int64_t workspace_bytes() const override { return dots_bytes() + matrix_->parts() * width_ * sizeof(T); }
  std::string kernel() const override { return "pieces"; }

 private:
  int64_t dots_bytes() const { return pointers_.has_dot ? tasks_ * sizeof(double) : 0; }

  const Piece* first_of(int64_t task) const {
    const std::vector<double>& cycles = matrix_->cycles;
    if (task == 0 || task == tasks_) return matrix_->pieces.data() + (task ? matrix_->pieces.size() : 0);
    return matrix_->pieces.data() +
           (std::lower_bound(cycles.begin(), cycles.end(), cycles.back() * task / tasks_) - cycles.begin());
  }

  // The piece's share of the tail, once its rows are stored.
  double dot_of(const Piece& piece, const Operands& job) const {
    if constexpr (std::is_floating_point_v<T>) {
      if (piece.kind == PieceKind::Band) return job.dot_of_rows(piece.first_row, piece.rows);
      if (piece.part != Piece::kWholeRows) return 0;
      const T *const out = job.out + piece.first_row, *const partner = job.partner + piece.first_row;
      const uint16_t* numbers = matrix_->row_numbers.data() + piece.numbers_at;
      const auto term = [&](int row) { return out[numbers[row]] * partner[numbers[row]]; };
      T sum{};
      int row = 0;
      for (; row + 4 <= piece.rows; row += 4)
        sum += (term(row) + term(row + 1)) + (term(row + 2) + term(row + 3));
      for (; row < piece.rows; ++row) sum += term(row);
      return sum;
    }
    return 0;
  }

  template <class Index>
  const Index* indices_of(const Piece& piece) const {
    return reinterpret_cast<const Index*>(matrix_->indices.data() + piece.indices_at);
  }

  PK_INLINE void multiply(const Piece& piece, const Operands& job, T* parts) const {
    const bool is_direct = writes_sums_ && piece.part == Piece::kWholeRows;
    T* const to = job.out + piece.first_row * vectors_.out_step;
    if (is_direct) return sum(piece, job, to, matrix_->row_numbers.data() + piece.numbers_at);
    multiply_and_finish(piece, job, to, parts);
  }

  void multiply_and_finish(const Piece& piece, const Operands& job, T* to, T* parts) const {
    alignas(64) char storage[kMaxPieceRows * sizeof(T)];
    T* const sums = reinterpret_cast<T*>(storage);
    sum(piece, job, sums, kInOrder.data());
    const RowEpilogue<T> epilogue = epilogue_;
    const int64_t step = vectors_.out_step;
    const bool is_empty = piece.length == 0;
    if (piece.part != Piece::kWholeRows) {
      parts[piece.part] = sums[0];
    } else if (piece.kind == PieceKind::Band && step == 1 && !is_empty) {
      for (int row = 0, rows = piece.rows; row < rows; ++row) epilogue.finish(to[row], sums[row], false);
    } else {
      const uint16_t* const numbers =
          piece.kind == PieceKind::Band ? kInOrder.data() : matrix_->row_numbers.data() + piece.numbers_at;
      for (int row = 0, rows = piece.rows; row < rows; ++row)
        epilogue.finish(to[numbers[row] * step], sums[row], is_empty);
    }
  }

  // A band's sums go to `to` in order, and those of other pieces to the places that `numbers` gives.
  PK_INLINE void sum(const Piece& piece, const Operands& job, T* to, const uint16_t* numbers) const {
    const T *const x = job.x + piece.first_column, *const values = job.values + piece.values_at;
    if (piece.kind == PieceKind::Band) {
      const auto kernel = matrix_->is_pattern   ? sum_band_pattern<T>
                          : piece.shares_values ? sum_band<T, true>
                                                : sum_band<T, false>;
      return kernel(piece, indices_of<uint32_t>(piece), values, x, to);
    }
    if (matrix_->is_pattern) {
      piece.has_short_indices ? sum_pattern<uint16_t>(piece, job.values, x, to, numbers)
                              : sum_pattern<uint32_t>(piece, job.values, x, to, numbers);
    } else if (piece.has_short_indices) {
      piece.shares_values ? sum_sorted<uint16_t, true>(piece, values, x, to, numbers)
                          : sum_sorted<uint16_t, false>(piece, values, x, to, numbers);
    } else {
      piece.shares_values ? sum_sorted<uint32_t, true>(piece, values, x, to, numbers)
                          : sum_sorted<uint32_t, false>(piece, values, x, to, numbers);
    }
  }

  template <class Index, bool Shared>
  __attribute__((noinline)) void sum_sorted(const Piece& piece, const T* values, const T* x, T* to,
                                            const uint16_t* numbers) const {
    sum_sorted_rows<T, Index, Shared>(piece, indices_of<Index>(piece), values, x,
                                      [=](int row, T sum) { to[numbers[row]] = sum; });
  }

  template <class Index>
  __attribute__((noinline)) void sum_pattern(const Piece& piece, const T* all_values, const T* x, T* to,
                                             const uint16_t* numbers) const {
    const int64_t ahead = matrix_->fetch_from[&piece - matrix_->pieces.data()];
    sum_sorted_pattern<T>(piece, indices_of<Index>(piece), matrix_->row_starts.data() + piece.numbers_at,
                          all_values + piece.values_at,
                          {reinterpret_cast<uintptr_t>(all_values) + ahead * sizeof(T)}, x,
                          [=](int row, T sum) { to[numbers[row]] = sum; });
  }

  void finish_long_rows(T* out, const T* parts) const {
    for (const auto& [row, first_part, count] : matrix_->long_rows) {
      for (int64_t vector = 0; vector < width_; ++vector) {
        T sum{};
        for (int64_t part = first_part; part < first_part + count; ++part)
          sum = plus(sum, parts[part * width_ + vector]);
        epilogue_.finish(out[row * vectors_.out_step + vector * vectors_.out_next], sum, false);
      }
    }
  }

  static constexpr std::array<uint16_t, kMaxPieceRows> kInOrder = [] {
    std::array<uint16_t, kMaxPieceRows> numbers{};
    for (uint16_t row = 0; row < kMaxPieceRows; ++row) numbers[row] = row;
    return numbers;
  }();

  std::shared_ptr<const Structured> matrix_;
  SparsePointers pointers_;
  RowEpilogue<T> epilogue_;
  Vectors vectors_;
  int64_t width_;  // The vectors that one pass over the matrix takes.
  bool writes_sums_;
  int threads_;
  int64_t tasks_;
};

}  // namespace

LaunchPtr prepare_structured(const Spmv& spmv, const Tensor& x, const Tensor& out) {
  return with_sum_type(out.dtype, [&](auto zero) -> LaunchPtr {
    return std::make_unique<StructuredLaunch<decltype(zero)>>(spmv, x, out);
  });
}

}  // namespace pk::cpu::PK_ISA
