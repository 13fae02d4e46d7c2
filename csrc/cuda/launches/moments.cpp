// The launch of the moments kernel, and of the one that adds its pieces.
#include "cuda/launches/launches.h"
#include "cuda/launches/shares.h"

namespace pk::cuda {
namespace {

enum Array { kX, kDy, kCentre, kFirstOut, kSecondOut };

// Whether kMomentsAtOnce neighbouring results of an input can be loaded as one word.
bool lies_in_groups(const Tensor& input, Array array, Nest kept, const Nest& reduced) {
  const Nest::Level inner = kept.take(0);
  const int64_t element = size_of(input.dtype),
                word = std::min<int64_t>(kChunkBytes, kMomentsAtOnce * element);
  return input.vector_aligned && inner.size % kMomentsAtOnce == 0 && inner.strides[array] == element &&
         kept.strides_divide(array, word) && reduced.strides_divide(array, word);
}

class MomentsLaunch final : public Launch {
 public:
  MomentsLaunch(Context& context, const Tensors& inputs, Outs outs) {
    MomentsArguments& job = arguments_;
    job.of_gradient = inputs.size() > 1;
    const Tensor &x = inputs[0], &dy = inputs[job.of_gradient], &centre = inputs.back();
    Axes kept_axes, reduced_axes;
    for (int axis : x.axes_by_stride()) (outs[0].shape[axis] == 1 ? reduced_axes : kept_axes).push_back(axis);
    const Nest kept(x.shape, kept_axes,
                    {x.strides, dy.strides, centre.strides, outs[0].strides, outs[1].strides});
    const Nest reduced(x.shape, reduced_axes, {x.strides, dy.strides});

    job.results = kept.size();
    job.in_groups = lies_in_groups(x, kX, kept, reduced) && lies_in_groups(dy, kDy, kept, reduced);
    job.shares = share_out(job.results / (job.in_groups ? kMomentsAtOnce : 1), reduced.size(),
                           terms_are_inner(kept, reduced), threads_to_fill(context.multiprocessors()), true);
    job.log_piece_lanes = log_ceiling(std::min<int64_t>(job.shares.pieces, kWarp));
    job.kept = kept.shape(), job.reduced = reduced.shape();
    job.x = {nullptr, x.dtype, kept.strides(kX), reduced.strides(kX)};
    job.dy = {nullptr, dy.dtype, kept.strides(kDy), reduced.strides(kDy)};
    job.centre = {nullptr, centre.dtype, kept.strides(kCentre), {}};
    job.out.strides = kept.strides(kFirstOut), job.second_out.strides = kept.strides(kSecondOut);

    const std::string name = text("moments_", outs[0].dtype);
    add_.emplace(context, "moments", name, blocks_for(job.shares), kRowThreads);
    finish_.emplace(context, "moments", "finish_" + name,
                    ceil_div(job.results << job.log_piece_lanes, kRowThreads), kRowThreads);
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    MomentsArguments job = arguments_;
    const int last_input = job.of_gradient ? 2 : 0;
    job.x.data = pointers[0], job.dy.data = pointers[job.of_gradient], job.centre.data = pointers[last_input];
    job.out.data = pointers[last_input + 1], job.second_out.data = pointers[last_input + 2];
    job.sums = workspace;
    add_->launch(job, stream);
    finish_->launch(job, stream);
  }

  int64_t workspace_bytes() const override {
    return arguments_.results * arguments_.shares.pieces * 2 * sizeof(double);
  }
  std::string kernel() const override { return add_->name(); }

 private:
  MomentsArguments arguments_{};
  std::optional<Kernel> add_, finish_;
};

}  // namespace

LaunchPtr prepare(Context& context, const Moments&, const Tensors& inputs, Outs outs) {
  return std::make_unique<MomentsLaunch>(context, inputs, outs);
}

}  // namespace pk::cuda
