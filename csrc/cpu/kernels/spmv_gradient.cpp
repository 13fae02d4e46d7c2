// The gradient of a sparse product in its values: for each entry (i, j), the dot product of dy[i] and x[j].
// The gathers of x bound it. Each entry is written once, so threads share nothing.
#include "core/sparse/csr.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/sparse_rows.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

constexpr double kCyclesPerEntry = 4;
constexpr int kTasksPerThread = 4;  // They even out rows that miss the cache more than others do.

template <class T>
class ValuesGradientLaunch final : public Launch {
 public:
  ValuesGradientLaunch(const Spmv& spmv, const Tensor& dy, const Tensor& x, const Tensor& out)
      : matrix_(std::static_pointer_cast<const HostCsr>(spmv.matrix)),
        epilogue_(spmv.epilogue),
        vectors_(x.rank() == 2 ? x.shape[1] : 1),
        dy_step_(dy.step(0)),
        x_step_(x.step(0)),
        out_step_(out.step(0)),
        threads_(threads_worth(matrix_->entries() * (kCyclesPerEntry + vectors_ / 4.0))),
        tasks_(threads_ == 1 ? 1 : threads_ * kTasksPerThread) {}

  void run(char* const* pointers, char*, const Stream&) const override {
    const T *dy = reinterpret_cast<const T*>(pointers[0]), *x = reinterpret_cast<const T*>(pointers[1]);
    T* const out = reinterpret_cast<T*>(pointers[2]);
    parallel_for(tasks_, threads_, [&](int64_t task) {
      matrix_->with_indices(
          [&](const auto* starts, const auto* indices) { find(task, starts, indices, dy, x, out); });
    });
  }

  std::string kernel() const override { return "values gradient"; }

 private:
  // A task's entries may start and end inside a row.
  template <class Index>
  void find(int64_t task, const Index* starts, const Index* indices, const T* dy, const T* x, T* out) const {
    const RowEpilogue<T> epilogue = epilogue_;
    int64_t entry = share_start(matrix_->entries(), tasks_, task);
    const int64_t end = share_start(matrix_->entries(), tasks_, task + 1);
    for (int64_t row = std::upper_bound(starts, starts + matrix_->rows(), entry) - starts - 1; entry < end;
         ++row) {
      const T* const own = dy + row * dy_step_;
      for (const int64_t stop = std::min<int64_t>(starts[row + 1], end); entry < stop; ++entry) {
        const T* const line = x + indices[entry] * x_step_;
        epilogue.finish(out[entry * out_step_], vectors_ == 1 ? *own * *line : block_dot(own, line, vectors_),
                        vectors_ == 0);
      }
    }
  }

  std::shared_ptr<const HostCsr> matrix_;
  RowEpilogue<T> epilogue_;
  int64_t vectors_, dy_step_, x_step_, out_step_;
  int threads_;
  int64_t tasks_;
};

}  // namespace

LaunchPtr prepare_values_gradient(const Spmv& spmv, const Tensor& dy, const Tensor& x, const Tensor& out) {
  if (out.dtype == DType::Float32) return std::make_unique<ValuesGradientLaunch<float>>(spmv, dy, x, out);
  return std::make_unique<ValuesGradientLaunch<double>>(spmv, dy, x, out);
}

}  // namespace pk::cpu::PK_ISA
