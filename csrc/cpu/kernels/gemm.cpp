// The launch for matmul and the convolutions: shares each contraction's tasks among the threads.
#include <functional>

#include "core/errors.h"
#include "cpu/kernels/gemm_task.h"
#include "cpu/kernels/kernels.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

// Part `index` of `total`, cut on multiples of `unit`.
Range share(int64_t total, int64_t unit, int64_t parts, int64_t index) {
  if (parts == 1) return {0, total};
  const int64_t units = ceil_div(total, unit);
  return {share_start(units, parts, index) * unit,
          std::min(total, share_start(units, parts, index + 1) * unit)};
}

template <class T>
class GemmLaunch final : public Launch {
 public:
  GemmLaunch(std::vector<Contraction> problems, int out_index)
      : problems_(std::move(problems)), out_index_(out_index) {
    problems_.erase(
        std::remove_if(problems_.begin(), problems_.end(), std::mem_fn(&Contraction::leaves_out_unchanged)),
        problems_.end());
    tilings_.reserve(problems_.size());
    for (Contraction& problem : problems_) {
      const Tiling& tiling =
          tilings_.emplace_back(choose_tiling(problem, {sizeof(T), kLanes<T>, kTileVectors}));
      if (tiling.k_parts > 1)
        workspace_bytes_ =
            std::max<int64_t>(workspace_bytes_, tiling.k_parts * part_step(problem) * sizeof(T));
    }
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    run_with_residual(pointers, pointers[out_index_], workspace, stream);
  }

  void run_with_residual(char* const* pointers, const char* residual, char* workspace,
                         const Stream&) const override {
    T* const out = reinterpret_cast<T*>(pointers[out_index_]);
    const int64_t shift = reinterpret_cast<const T*>(residual) - out;
    T* const sums = reinterpret_cast<T*>(workspace);
    for (size_t i = 0; i < problems_.size(); ++i) {
      const Contraction& problem = problems_[i];
      if (tilings_[i].k_parts == 1) {
        multiply(problem, tilings_[i], pointers, out, shift);
      } else {
        multiply(problem.into_dense(row_step(problem)), tilings_[i], pointers, sums, 0);
        add_parts(problem, tilings_[i], pointers, sums, out, shift);
      }
    }
  }

  bool takes_residual() const override { return true; }
  int64_t workspace_bytes() const override { return workspace_bytes_; }

  std::string kernel() const override {
    if (tilings_.empty()) return "nothing";
    return tilings_.size() == 1 ? tilings_[0].describe()
                                : text(tilings_[0].describe(), " in ", tilings_.size(), " phases");
  }

 private:
  static int64_t row_step(const Contraction& problem) { return round_up(size_of(problem.n), kLanes<T>); }
  static int64_t part_step(const Contraction& problem) {
    return size_of(problem.batch) * size_of(problem.m) * row_step(problem);
  }

  static void multiply(const Contraction& problem, const Tiling& tiling, char* const* inputs, T* out,
                       int64_t residual_shift) {
    const int64_t tasks = tiling.batch_parts * tiling.m_parts * tiling.n_parts * tiling.k_parts;
    parallel_for(tasks, tiling.threads, [&](int64_t task) {
      const auto next_index = [&](int64_t parts) {
        return parts == 1 ? 0 : std::exchange(task, task / parts) % parts;
      };
      const Range m = share(size_of(problem.m), tiling.tile_rows, tiling.m_parts, next_index(tiling.m_parts));
      const Range n =
          share(size_of(problem.n), tiling.tile_columns, tiling.n_parts, next_index(tiling.n_parts));
      const int64_t k_part = next_index(tiling.k_parts);
      const Range k = share(size_of(problem.k), 1, tiling.k_parts, k_part);
      const Range batches = share(size_of(problem.batch), 1, tiling.batch_parts, task);
      GemmTask<T> worker(problem, tiling, inputs, out + k_part * part_step(problem), residual_shift);
      worker.multiply(batches, m, n, k);
    });
  }

  static void add_parts(const Contraction& problem, const Tiling& tiling, char* const* inputs, const T* sums,
                        T* out, int64_t residual_shift) {
    const int64_t rows = size_of(problem.m), step = row_step(problem);
    const int threads =
        std::min(tiling.threads, threads_worth(1.0 * tiling.k_parts * part_step(problem) / 2));
    parallel_ranges(size_of(problem.batch) * rows, threads, [&](int64_t first, int64_t end) {
      GemmTask<T> worker(problem, tiling, inputs, out, residual_shift);
      for (int64_t batch = first / rows; batch * rows < end; ++batch) {
        const Range m{std::max<int64_t>(0, first - batch * rows), std::min(rows, end - batch * rows)};
        worker.finish_parts(batch, m, sums + batch * rows * step, step, tiling.k_parts, part_step(problem));
      }
    });
  }

  std::vector<Contraction> problems_;
  std::vector<Tiling> tilings_;
  int out_index_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace

LaunchPtr prepare_gemm(std::vector<Contraction> problems, DType dtype, int out_index) {
  if (dtype == DType::Float32) return std::make_unique<GemmLaunch<float>>(std::move(problems), out_index);
  return std::make_unique<GemmLaunch<double>>(std::move(problems), out_index);
}

}  // namespace pk::cpu::PK_ISA
