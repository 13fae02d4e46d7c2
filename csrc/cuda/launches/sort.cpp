// The launches of a sort, whose runs go to and fro between two halves of the workspace, and of argmax.
#include "cuda/arguments/sort.h"

#include "core/axes.h"
#include "cuda/launches/launches.h"
#include "cuda/launches/shares.h"

namespace pk::cuda {
namespace {

Lines lines_of(const Nest& starts, int array, const Tensor& tensor, int axis) {
  return {{nullptr, starts.strides(array)}, tensor.strides[axis]};
}

KeyedInput keyed(const Nest& starts, const Tensor& in, int axis, bool descending, bool nan_comes_first) {
  const int bytes = size_of(in.dtype);
  return {lines_of(starts, 0, in, axis), SortKey(in.dtype, bytes, descending, nan_comes_first), bytes, {}};
}

Runs runs_of(int log_length, int64_t length, int64_t wanted) {
  const int64_t span = int64_t{1} << log_length, count = ceil_div(length, span),
                kept = std::min(wanted, span);
  const int64_t line_items = (count - 1) * kept + std::min(kept, length - (count - 1) * span);
  return {nullptr, log_length, divisor_of<uint64_t>(count), divisor_of<uint64_t>(kept),
          divisor_of<uint64_t>(line_items)};
}

class SortLaunch final : public Launch {
 public:
  SortLaunch(Context& context, const Sort& sort, const IndexRule& rule, const Tensor& in, Outs outs) {
    const int axis = sort.axis;
    const Nest starts(in.shape, axes_beside(in, axis), {in.strides, outs[0].strides, outs[1].strides});
    const int64_t lines = starts.size(), length = in.shape[axis], wanted = outs[0].shape[axis];
    check_sortable(length);
    arguments_ = {nullptr,
                  lines,
                  length,
                  {},
                  {},
                  starts.shape(),
                  keyed(starts, in, axis, sort.descending, sort.descending),
                  lines_of(starts, 1, outs[0], axis),
                  lines_of(starts, 2, outs[1], axis)};
    arguments_.in.indices = rule;
    const int64_t key_bytes = (rule.size ? rule.size > UINT32_MAX : size_of(in.dtype) == 8) ? 8 : 4;

    Runs runs = runs_of(std::min(log_ceiling(length), kLogSortTile), length, wanted);
    const int64_t tiles = ceil_div(lines * runs.count.value << runs.log_length, 1 << kLogSortTile);
    passes_.push_back({runs, Kernel(context, "sort", text("sort_tiles_", key_bytes), tiles, kSortThreads)});
    while (runs.count.value > 1) {
      const int64_t items = lines * runs.line_items.value;
      int64_t& half = half_bytes_[(passes_.size() - 1) % 2];
      half = std::max(half, round_up(items * 2 * key_bytes, kWorkspaceAlignment));
      runs = runs_of(runs.log_length + 1, length, wanted);
      passes_.push_back({runs, Kernel(context, "sort", text("merge_runs_", key_bytes),
                                      ceil_div(items, kRowThreads), kRowThreads)});
    }
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    SortArguments job = arguments_;
    job.in.lines.starts.data = pointers[0], job.values.starts.data = pointers[1],
    job.positions.starts.data = pointers[2];
    for (size_t i = 0; i < passes_.size(); ++i) {
      job.from = std::exchange(job.to, passes_[i].runs);
      job.to.items = workspace + i % 2 * half_bytes_[0];
      passes_[i].kernel.launch(job, stream);
    }
  }

  int64_t workspace_bytes() const override { return half_bytes_[0] + half_bytes_[1]; }
  std::string kernel() const override {
    return passes_[0].kernel.name() +
           (passes_.size() > 1 ? text(" and ", passes_.size() - 1, " merges") : "");
  }

 private:
  struct Pass {
    Runs runs;  // Those that it makes.
    Kernel kernel;
  };

  SortArguments arguments_;
  std::vector<Pass> passes_;
  int64_t half_bytes_[2] = {};
};

class ArgExtremeLaunch final : public Launch {
 public:
  ArgExtremeLaunch(Context& context, const ArgExtreme& extreme, const Tensor& in, const Tensor& out) {
    const int axis = extreme.axis;
    const Nest starts(in.shape, axes_beside(in, axis), {in.strides, out.strides});
    const int64_t threads = threads_to_fill(context.multiprocessors());
    const Shares shares = share_out(starts.size(), in.shape[axis], is_innermost(in, axis), threads, true);
    arguments_ = {nullptr,
                  nullptr,
                  false,
                  shares,
                  starts.shape(),
                  keyed(starts, in, axis, extreme.largest, true),
                  {nullptr, starts.strides(1)}};
    first_.emplace(context, "sort", "arg_extreme", blocks_for(shares), kRowThreads);
    if (shares.pieces == 1) return;
    of_pieces_ = share_out(starts.size(), shares.pieces, true, threads, false);
    second_.emplace(context, "sort", "arg_extreme", blocks_for(of_pieces_), kRowThreads);
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    ArgExtremeArguments job = arguments_;
    job.in.lines.starts.data = pointers[0], job.out.data = pointers[1], job.items = workspace;
    first_->launch(job, stream);
    job.reads_items = true, job.shares = of_pieces_;
    if (second_) second_->launch(job, stream);
  }

  int64_t workspace_bytes() const override {
    return of_pieces_.results * of_pieces_.terms * sizeof(SortItem<uint64_t>);
  }
  std::string kernel() const override { return first_->name(); }

 private:
  ArgExtremeArguments arguments_;
  Shares of_pieces_{};
  std::optional<Kernel> first_, second_;
};

}  // namespace

LaunchPtr prepare(Context& context, const Sort& sort, const Tensors& inputs, Outs outs) {
  return std::make_unique<SortLaunch>(context, sort, IndexRule{}, inputs[0], outs);
}

LaunchPtr prepare_index_sort(Context& context, int axis, const IndexRule& rule, const Tensor& indices,
                             Outs outs) {
  return std::make_unique<SortLaunch>(context, Sort{axis, false}, rule, indices, outs);
}

LaunchPtr prepare(Context& context, const ArgExtreme& extreme, const Tensors& inputs, const Tensor& out) {
  return std::make_unique<ArgExtremeLaunch>(context, extreme, inputs[0], out);
}

}  // namespace pk::cuda
