// The launch of the reduction kernel: shares the terms among lanes and pieces until the card is full.
#include "cuda/arguments/rows.h"
#include "cuda/launches/launches.h"
#include "cuda/launches/nest.h"

namespace pk::cuda {
namespace {

constexpr int kLogRowThreads = log_ceiling(kRowThreads);
constexpr int64_t kTermsPerLane = 4;          // Fewer do not repay folding the lanes.
constexpr int64_t kTermsPerLaneInPiece = 32;  // Fewer do not repay a second launch.

DType total_type(DType dtype) {
  return is_complex(dtype) ? DType::Complex128 : is_integer(dtype) ? DType::Int64 : DType::Float64;
}

struct Pass {
  ReduceArguments arguments;
  Kernel kernel;

  void run(const char* in, char* out, const Stream& stream) const {
    ReduceArguments filled = arguments;
    filled.in = in, filled.out = out;
    kernel.launch(filled, stream);
  }
};

// `kept` has in's strides and then out's.
ReduceArguments share_out(const Nest& kept, const Nest& reduced, int64_t threads_wanted, bool may_cut) {
  ReduceArguments job{};
  job.results = kept.size(), job.terms = reduced.size();
  job.kept = kept.shape(), job.in_kept = kept.strides(0), job.out_kept = kept.strides(1);
  job.reduced = reduced.shape(), job.in_reduced = reduced.strides(0);
  job.terms_are_inner =
      job.results == 1 || (job.terms > 1 && std::abs(reduced[0].strides[0]) < std::abs(kept[0].strides[0]));
  job.divisor = job.alpha = 1;

  // A warp must lie along whichever is inner. Beyond that, lanes are added only to fill the card.
  const int log_warp = log_ceiling(kWarp);
  const int most =
      job.terms_are_inner ? kLogRowThreads : kLogRowThreads - std::min(log_warp, log_ceiling(job.results));
  const int wanted =
      std::max(job.terms_are_inner ? log_warp : 0, log_ceiling(ceil_div(threads_wanted, job.results)));
  job.log_term_lanes = std::min({most, wanted, log_ceiling(job.terms / kTermsPerLane)});
  const int64_t lanes = 1 << job.log_term_lanes;
  const int64_t pieces =
      std::min(threads_wanted / (job.results * lanes), job.terms / (lanes * kTermsPerLaneInPiece));
  job.pieces = may_cut ? std::max<int64_t>(pieces, 1) : 1;
  job.terms_per_piece = round_up(ceil_div(job.terms, job.pieces), lanes);
  return job;
}

Pass make_pass(Context& context, const ReduceArguments& job, DType dtype) {
  const int64_t blocks = ceil_div(job.results, kRowThreads >> job.log_term_lanes) * job.pieces;
  return {job, Kernel(context, "reduce", std::string("reduce_") + name_of(dtype), blocks, kRowThreads)};
}

class ReduceLaunch final : public Launch {
 public:
  ReduceLaunch(Context& context, const Reduce& reduce, const Tensor& in, const Tensor& out) {
    Axes kept_axes, reduced_axes;
    for (int axis : in.axes_by_stride()) (out.shape[axis] == 1 ? reduced_axes : kept_axes).push_back(axis);
    const Nest reduced(in.shape, reduced_axes, {in.strides});
    const int64_t threads = threads_to_fill(context.multiprocessors());
    ReduceArguments last =
        share_out(Nest(in.shape, kept_axes, {in.strides, out.strides}), reduced, threads, true);
    DType last_type = in.dtype;
    if (last.pieces > 1) {
      last_type = total_type(in.dtype);
      Tensor totals = out;
      totals.strides = in.strides;
      for (int64_t& stride : totals.strides)
        stride = std::abs(stride) + 1;  // In's order, with nothing broadcast.
      totals = totals.compacted(last_type);
      ReduceArguments first =
          share_out(Nest(in.shape, kept_axes, {in.strides, totals.strides}), reduced, threads, true);
      first.is_max = reduce.kind == ReduceKind::Max;
      first.out_dtype = last_type;
      first.piece_stride = totals.span();
      workspace_bytes_ = first.pieces * first.piece_stride;
      first_ = make_pass(context, first, in.dtype);
      last = share_out(Nest(in.shape, kept_axes, {totals.strides, out.strides}),
                       Nest({first.pieces}, {0}, {{first.piece_stride}}), threads, false);
    }
    last.is_max = reduce.kind == ReduceKind::Max;
    last.alpha = reduce.alpha, last.beta = reduce.beta;
    last.out_dtype = out.dtype;
    if (reduce.kind == ReduceKind::Mean) last.divisor = static_cast<double>(reduced.size());
    last_ = make_pass(context, last, last_type);
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    if (first_) first_->run(pointers[0], workspace, stream);
    last_->run(first_ ? workspace : pointers[0], pointers[1], stream);
  }

  int64_t workspace_bytes() const override { return workspace_bytes_; }
  std::string kernel() const override {
    return first_ ? text(first_->kernel.name(), " in ", first_->arguments.pieces, " pieces")
                  : last_->kernel.name();
  }

 private:
  std::optional<Pass> first_, last_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace

LaunchPtr prepare(Context& context, const Reduce& reduce, const Tensors& inputs, const Tensor& out) {
  return std::make_unique<ReduceLaunch>(context, reduce, inputs[0], out);
}

}  // namespace pk::cuda
