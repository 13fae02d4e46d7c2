// The launch of the reduction kernel, and of a second that folds its pieces.
#include "cuda/arguments/rows.h"
#include "cuda/launches/launches.h"
#include "cuda/launches/shares.h"

namespace pk::cuda {
namespace {

DType total_type(DType dtype) {
  return is_complex(dtype) ? DType::Complex128 : is_float(dtype) ? DType::Float64 : DType::Int64;
}

Combine combine_of(ReduceKind kind) {
  return kind == ReduceKind::Max    ? Combine::Max
         : kind == ReduceKind::Min  ? Combine::Min
         : kind == ReduceKind::Prod ? Combine::Mul
                                    : Combine::Add;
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
ReduceArguments describe(const Nest& kept, const Nest& reduced, int64_t threads_wanted, bool may_cut) {
  ReduceArguments job{};
  job.shares =
      share_out(kept.size(), reduced.size(), terms_are_inner(kept, reduced), threads_wanted, may_cut);
  job.kept = kept.shape(), job.in_kept = kept.strides(0), job.out_kept = kept.strides(1);
  job.reduced = reduced.shape(), job.in_reduced = reduced.strides(0);
  job.divisor = job.alpha = 1;
  return job;
}

Pass make_pass(Context& context, const ReduceArguments& job, DType dtype) {
  return {job, Kernel(context, "reduce", std::string("reduce_") + name_of(dtype), blocks_for(job.shares),
                      kRowThreads)};
}

class ReduceLaunch final : public Launch {
 public:
  ReduceLaunch(Context& context, const Reduce& reduce, const Tensor& in, const Tensor& out) {
    Axes kept_axes, reduced_axes;
    for (int axis : in.axes_by_stride()) (out.shape[axis] == 1 ? reduced_axes : kept_axes).push_back(axis);
    const Nest reduced(in.shape, reduced_axes, {in.strides});
    const int64_t threads = threads_to_fill(context.multiprocessors());
    ReduceArguments last =
        describe(Nest(in.shape, kept_axes, {in.strides, out.strides}), reduced, threads, true);
    DType last_type = in.dtype;
    if (last.shares.pieces > 1) {
      last_type = total_type(in.dtype);
      Tensor totals = out;
      totals.strides = in.strides;
      for (int64_t& stride : totals.strides)
        stride = std::abs(stride) + 1;  // In's order, with nothing broadcast.
      totals = totals.compacted(last_type);
      ReduceArguments first =
          describe(Nest(in.shape, kept_axes, {in.strides, totals.strides}), reduced, threads, true);
      first.combine = combine_of(reduce.kind);
      first.out_dtype = last_type;
      first.piece_stride = totals.span();
      workspace_bytes_ = first.shares.pieces * first.piece_stride;
      first_ = make_pass(context, first, in.dtype);
      last = describe(Nest(in.shape, kept_axes, {totals.strides, out.strides}),
                      Nest({first.shares.pieces}, {0}, {{first.piece_stride}}), threads, false);
    }
    last.combine = combine_of(reduce.kind);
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
    return first_ ? text(first_->kernel.name(), " in ", first_->arguments.shares.pieces, " pieces")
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
