// The launch for matmul and the convolutions: shares each contraction's tasks among the threads.
#include <functional>

#include "core/errors.h"
#include "cpu/kernels/conv_planes.h"
#include "cpu/kernels/gemm_task.h"
#include "cpu/kernels/kernels.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {

template <class T>
Ending<T> ending_for(DType operands, DType out, DType bias) {
  if constexpr (std::is_same_v<T, float>) {
    if (out == DType::Float16) return {out, bias, finish_from_memory<SumKind::Floats, Float16>, false};
    if (out == DType::BFloat16) return {out, bias, finish_from_memory<SumKind::Floats, BFloat16>, false};
    if (out == DType::Int32) return {out, bias, finish_from_memory<SumKind::Integers, float>, false};
    if (out == DType::Int8) return {out, bias, finish_from_memory<SumKind::Scaled, int8_t>, false};
    if (operands == DType::Int8) return {out, bias, finish_from_memory<SumKind::Scaled, float>, false};
  }
  return {out, bias, finish_from_memory<SumKind::Floats, T>, true};
}

template Ending<float> ending_for(DType, DType, DType);
template Ending<double> ending_for(DType, DType, DType);

namespace {

template <class T>
class GemmLaunch final : public Launch {
 public:
  // `faster` may be null. It is used where it can be, which is on square tiles of a packed b.
  GemmLaunch(std::vector<Contraction> problems, const Tensors& inputs, Outs outs, const Format<T>& format,
             const Format<T>* faster = nullptr)
      : problems_(std::move(problems)),
        ending_(ending_for<T>(inputs[0].dtype, outs[0].dtype,
                              inputs[problems_[0].epilogue.z_input(inputs.size()) - 1].dtype)),
        into_parts_(ending_for<T>(inputs[0].dtype, wide_type(inputs[0].dtype), wide_type(inputs[0].dtype))),
        out_index_(static_cast<int>(inputs.size())),
        tail_(problems_[0].epilogue.tail),
        channels_(tail_.has_sums() ? outs[1].elements() : 0) {
    problems_.erase(
        std::remove_if(problems_.begin(), problems_.end(), std::mem_fn(&Contraction::leaves_out_unchanged)),
        problems_.end());
    ways_.reserve(problems_.size());
    for (Contraction& problem : problems_) {
      if (problems_.size() == 1 && ColumnPacker::pays(problem))
        packer_ = std::make_unique<ColumnPacker>(problem, format.registers.stored_bytes);
      Way& way = ways_.emplace_back(Way{choose_tiling(problem, format.registers), &format});
      if (faster && way.tiling.method == Method::Outer && way.tiling.b != Fetch::InPlace)
        way = {choose_tiling(problem, faster->registers), faster};
      const Tiling& tiling = way.tiling;
      if (tiling.b == Fetch::Prepacked)
        packer_ = std::make_unique<PanelPacker<T>>(problem, tiling.tile_columns);
      if (tiling.k_parts > 1)
        workspace_bytes_ =
            std::max<int64_t>(workspace_bytes_, tiling.k_parts * part_step(problem) * sizeof(T));
      if (tail_.exists()) check_for_tail(problem, tiling);
      shares_ = std::max(shares_, tiling.batch_parts * tiling.m_parts);
    }
    if (tail_.has_sums()) workspace_bytes_ = shares_ * channels_ * sizeof(ChannelSums);
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    run_with_residual(pointers, pointers[out_index_], workspace, stream);
  }

  void run_with_residual(char* const* pointers, const char* residual, char* workspace,
                         const Stream&) const override {
    char* const out = pointers[out_index_];
    const int64_t shift = residual == out ? 0 : (residual - out) / size_of(ending_.out);
    ChannelSums* const sums = reinterpret_cast<ChannelSums*>(workspace);
    if (tail_.has_sums()) std::fill_n(sums, shares_ * channels_, ChannelSums{});
    for (size_t i = 0; i < problems_.size(); ++i) {
      const Contraction& problem = problems_[i];
      if (ways_[i].tiling.k_parts == 1) {
        multiply(problem, ways_[i], ending_, pointers, out, shift, sums);
      } else {
        multiply(problem.into_dense(row_step(problem)), ways_[i], into_parts_, pointers, workspace, 0,
                 nullptr);
        add_parts(problem, ways_[i], pointers, reinterpret_cast<T*>(workspace), out, shift);
      }
    }
    if (tail_.has_sums()) finish_sums(tail_.sums, sums, shares_, channels_, pointers + out_index_ + 1);
  }

  const WeightPacker* packer() const override { return packer_.get(); }
  bool takes_residual() const override { return true; }
  int64_t workspace_bytes() const override { return workspace_bytes_; }

  std::string kernel() const override {
    if (ways_.empty()) return "nothing";
    return ways_.size() == 1 ? ways_[0].tiling.describe()
                             : text(ways_[0].tiling.describe(), " in ", ways_.size(), " phases");
  }

 private:
  struct Way {
    Tiling tiling;
    const Format<T>* format;
  };

  static int64_t row_step(const Contraction& problem) { return round_up(size_of(problem.n), kLanes<T>); }
  static int64_t part_step(const Contraction& problem) {
    return size_of(problem.batch) * size_of(problem.m) * row_step(problem);
  }

  void check_for_tail(const Contraction& problem, const Tiling& tiling) const {
    if (sizeof(T) != sizeof(float)) throw Declined("the CPU has tails only for float32 and 16-bit types");
    if (tiling.k_parts > 1 || tiling.method == Method::Dot) throw Declined("the product is too thin");
    const bool lies_in_rows = problem.n.size() == 1 && problem.n[0].step[kOut].offset == 1;
    if (!lies_in_rows || tiling.turns_out || (channels_ && size_of(problem.n) != channels_))
      throw Declined("a row of the kernel's tiles is not the channels, side by side");
  }

  void multiply(const Contraction& problem, const Way& way, const Ending<T>& ending, char* const* inputs,
                char* out, int64_t residual_shift, ChannelSums* sums) const {
    const Tiling& tiling = way.tiling;
    const int64_t tasks = tiling.batch_parts * tiling.m_parts * tiling.n_parts * tiling.k_parts;
    parallel_for(tasks, tiling.threads, [&](int64_t task) {
      const auto next_index = [&](int64_t parts) {
        return parts == 1 ? 0 : std::exchange(task, task / parts) % parts;
      };
      const int64_t m_part = next_index(tiling.m_parts);
      const Range m = even_part(size_of(problem.m), tiling.m_parts, m_part, tiling.tile_rows);
      const Range n =
          even_part(size_of(problem.n), tiling.n_parts, next_index(tiling.n_parts), tiling.tile_columns);
      const int64_t k_part = next_index(tiling.k_parts);
      const Range k = even_part(size_of(problem.k), tiling.k_parts, k_part);
      const Range batches = even_part(size_of(problem.batch), tiling.batch_parts, task);
      std::optional<TailWork> tail;
      if (tail_.exists())
        tail.emplace(problem.epilogue, ending.out, inputs, out_index_,
                     sums + (task * tiling.m_parts + m_part) * channels_);
      GemmTask<T> worker(problem, tiling, *way.format, ending, inputs,
                         out + k_part * part_step(problem) * sizeof(T), residual_shift,
                         tail ? &*tail : nullptr);
      worker.multiply(batches, m, n, k);
    });
  }

  void add_parts(const Contraction& problem, const Way& way, char* const* inputs, const T* sums, char* out,
                 int64_t residual_shift) const {
    const Tiling& tiling = way.tiling;
    const int64_t rows = size_of(problem.m), step = row_step(problem);
    const int threads =
        std::min(tiling.threads, threads_worth(1.0 * tiling.k_parts * part_step(problem) / 2));
    parallel_ranges(size_of(problem.batch) * rows, threads, [&](int64_t first, int64_t end) {
      GemmTask<T> worker(problem, tiling, *way.format, ending_, inputs, out, residual_shift);
      for (int64_t batch = first / rows; batch * rows < end; ++batch) {
        const Range m{std::max<int64_t>(0, first - batch * rows), std::min(rows, end - batch * rows)};
        worker.finish_parts(batch, m, sums + batch * rows * step, step, tiling.k_parts, part_step(problem));
      }
    });
  }

  std::vector<Contraction> problems_;
  std::vector<Way> ways_;
  std::unique_ptr<WeightPacker> packer_;
  Ending<T> ending_, into_parts_;
  int out_index_;
  Tail tail_;
  int64_t channels_, shares_ = 0;  // Of the tail's sums. Tasks on the same rows have one share.
  int64_t workspace_bytes_ = 0;
};

}  // namespace

LaunchPtr prepare_gemm(std::vector<Contraction> problems, const Tensors& inputs, Outs outs) {
  if (problems.size() == 1 && problems[0].a.input == 0 &&
      problems[0].a.window.width > 0)  // It slides over an image.
    if (LaunchPtr planes = prepare_planes(problems[0], inputs, outs[0])) return planes;
  const DType dtype = inputs[0].dtype;
  if (dtype == DType::Float64)
    return std::make_unique<GemmLaunch<double>>(std::move(problems), inputs, outs, float64_format());
  const Format<float>& format = dtype == DType::Float32 ? float32_format()
                                : dtype == DType::Int8  ? int8_format(problems[0].lanewise)
                                                        : widening_format(dtype);
  return std::make_unique<GemmLaunch<float>>(std::move(problems), inputs, outs, format,
                                             dtype == DType::BFloat16 ? bfloat16_pair_format() : nullptr);
}

}  // namespace pk::cpu::PK_ISA
