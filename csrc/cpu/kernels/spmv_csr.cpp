// Sparse matrix times vector, over compressed rows. Memory bounds its speed on a large matrix, and
// mispredicted row ends on a small one.
//
// Entries and row ends are counted as one sequence and cut into equal tasks, so a few long rows cannot
// unbalance the threads. Where a cut falls inside a row, the pieces go to the workspace and are added in
// order afterwards.
#include "core/sparse/csr.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/spmv_block.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

constexpr int64_t kRowCost = 4;  // Ending a row costs about as much as this many entries.
constexpr double kCyclesPerEntry = 1.5;
constexpr int64_t kLongRow = 2048;  // Summed in blocks of this, to bound the rounding error.
constexpr int64_t kDotRows = 512;   // A tail takes this many results at a time, while they are in the cache.

template <class T, class Index>
class SpmvLaunch final : public Launch {
  using Operands = SparseOperands<T>;

 public:
  SpmvLaunch(const Spmv& spmv, const Tensor& x, const Tensor& out)
      : matrix_(std::static_pointer_cast<const HostCsr>(spmv.matrix)),
        pointers_(spmv),
        epilogue_(spmv.epilogue),
        vectors_(x, out),
        work_(matrix_->entries() + kRowCost * matrix_->rows()),
        threads_(threads_worth(work_ * kCyclesPerEntry * (1.5 + vectors_.count / 2.0))),
        // More tasks than threads even out rows that miss the cache more than others do.
        tasks_(threads_ == 1 ? 1 : threads_ * std::clamp<int64_t>(work_ / threads_ >> 18, 1, 8)) {}

  void run(char* const* pointers, char* workspace, const Stream&) const override {
    Operands job = pointers_.operands<T>(pointers, matrix_->wide_values());
    if (vectors_.go_together()) return multiply_together(job);
    for (int64_t left = vectors_.count; left > 0;
         --left, job.x += vectors_.x_next, job.out += vectors_.out_next) {
      job.store_dot(tasks_ == 1 ? multiply_rows(job, 0, matrix_->rows())
                                : multiply_in_tasks(job, reinterpret_cast<Pieces*>(workspace)));
    }
  }

  int64_t workspace_bytes() const override { return tasks_ == 1 ? 0 : tasks_ * sizeof(Pieces); }
  std::string kernel() const override { return "csr"; }

 private:
  struct Cut {
    int64_t row, entry;
  };
  // A task ends `first_row`, which earlier tasks may have begun, and begins one that it does not end.
  struct Pieces {
    int64_t first_row;
    bool ends_a_row;
    T head, tail;
    double dot;  // Over the rows that are wholly its own.
  };

  const Index* row_starts() const { return static_cast<const Index*>(matrix_->row_starts()); }

  Cut cut_before(int64_t task) const {
    const int64_t work = share_start(work_, tasks_, task);
    int64_t low = 0, high = matrix_->rows();
    while (low < high) {
      const int64_t middle = (low + high + 1) / 2;
      row_starts()[middle] + kRowCost* middle <= work ? low = middle : high = middle - 1;
    }
    if (low == matrix_->rows()) return {low, matrix_->entries()};
    return {low, std::min<int64_t>(work - kRowCost * low, row_starts()[low + 1])};
  }

  // This and multiply_rows give the tail's dot product, if there is one.
  double multiply_in_tasks(const Operands& job, Pieces* pieces) const {
    parallel_for(tasks_, threads_, [&](int64_t task) {
      const Cut from = cut_before(task), to = cut_before(task + 1);
      if (from.row == to.row) {
        pieces[task] = {from.row, false, T{}, long_sum(job, from.entry, to.entry), 0};
        return;
      }
      const T head = long_sum(job, from.entry, row_starts()[from.row + 1]);
      const double dot = multiply_rows(job, from.row + 1, to.row);
      pieces[task] = {from.row, true, head, long_sum(job, row_starts()[to.row], to.entry), dot};
    });
    T carried{};
    double dot = 0;
    for (const Pieces* piece = pieces; piece != pieces + tasks_; ++piece) {
      if (piece->ends_a_row) {
        epilogue_.finish(job.out[piece->first_row * vectors_.out_step],
                         plus(std::exchange(carried, T{}), piece->head), is_empty(piece->first_row));
        dot += job.dot_of_rows(piece->first_row, 1) + piece->dot;
      }
      carried = plus(carried, piece->tail);
    }
    return dot;
  }

  struct Entries {
    const Index* indices;
    const T* values;
    const T* x;

    PK_INLINE T term(int64_t entry) const { return times(values[entry], x[indices[entry]]); }

    PK_INLINE T sum(int64_t entry, int64_t end) const {
      T even{}, odd{};
      for (; entry + 4 <= end; entry += 4) {
        even = plus(even, plus(term(entry), term(entry + 2)));
        odd = plus(odd, plus(term(entry + 1), term(entry + 3)));
      }
      if ((end - entry) & 2) even = plus(even, term(entry)), odd = plus(odd, term(entry + 1));
      if ((end - entry) & 1) even = plus(even, term(end - 1));
      return plus(even, odd);
    }
  };

  Entries entries(const Operands& job) const {
    return {static_cast<const Index*>(matrix_->indices()), job.values, job.x};
  }

  __attribute__((noinline)) T long_sum(const Operands& job, int64_t first, int64_t end) const {
    T total{};
    for (; first < end; first += kLongRow)
      total = plus(total, entries(job).sum(first, std::min(end, first + kLongRow)));
    return total;
  }

  template <class Finish>
  PK_INLINE void for_each_row_sum(const Operands& job, int64_t first, int64_t end,
                                  const Finish& finish) const {
    const Entries all = entries(job);
    T* const out = job.out;
    const Index* starts = row_starts();
    const int64_t out_step = vectors_.out_step;
    for (int64_t row = first, entry = starts[first]; row < end; ++row) {
      const int64_t next = starts[row + 1];
      finish(out[row * out_step], next - entry > kLongRow ? long_sum(job, entry, next) : all.sum(entry, next),
             next == entry);
      entry = next;
    }
  }

  double multiply_rows(const Operands& job, int64_t first, int64_t end) const {
    double dot = 0;
    for (int64_t stop; first < end; first = stop) {
      stop = job.partner ? std::min(end, first + kDotRows) : end;
      if (epilogue_.is_plain()) {
        for_each_row_sum(job, first, stop, [](T& to, T sum, bool) { to = sum; });
      } else {
        for_each_row_sum(job, first, stop,
                         [this](T& to, T sum, bool empty) { epilogue_.finish(to, sum, empty); });
      }
      dot += job.dot_of_rows(first, stop - first);
    }
    return dot;
  }

  void multiply_together(const Operands& job) const {
    parallel_for(tasks_, threads_, [&](int64_t task) {
      multiply_block(*matrix_, cut_before(task).row, cut_before(task + 1).row, job, vectors_, epilogue_);
    });
  }

  bool is_empty(int64_t row) const { return row_starts()[row] == row_starts()[row + 1]; }

  std::shared_ptr<const HostCsr> matrix_;
  SparsePointers pointers_;
  RowEpilogue<T> epilogue_;
  Vectors vectors_;
  int64_t work_;
  int threads_;
  int64_t tasks_;
};

}  // namespace

LaunchPtr prepare_csr(const Spmv& spmv, const Tensor& x, const Tensor& out) {
  return with_sum_type(out.dtype, [&](auto zero) -> LaunchPtr {
    using T = decltype(zero);
    if (csr_index_dtype(*spmv.matrix) == DType::Int32)
      return std::make_unique<SpmvLaunch<T, int32_t>>(spmv, x, out);
    return std::make_unique<SpmvLaunch<T, int64_t>>(spmv, x, out);
  });
}

}  // namespace pk::cpu::PK_ISA
