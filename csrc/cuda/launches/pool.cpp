// The launch of the max pooling kernel.
#include "cuda/arguments/rows.h"
#include "cuda/launches/launches.h"
#include "cuda/launches/nest.h"

namespace pk::cuda {
namespace {

PoolImages describe(const Tensor& images) {
  return {nullptr, images.strides[0], images.strides[1], images.strides[2], images.strides[3]};
}

bool has_channels_in_chunks(const Tensor& images) {
  const auto is_aligned = [&](int axis) {
    return images.shape[axis] == 1 || images.strides[axis] % kChunkBytes == 0;
  };
  return images.vector_aligned && images.step(1) == 1 &&
         images.shape[1] * size_of(images.dtype) % kChunkBytes == 0 && is_aligned(0) && is_aligned(2) &&
         is_aligned(3);
}

class PoolLaunch final : public Launch {
 public:
  PoolLaunch(Context& context, const MaxPool& pool, const Tensors& inputs, const Tensor& out) {
    const Tensor &x = inputs[0], &y = pool.backward ? inputs[1] : out;
    PoolArguments& job = arguments_;
    job.backward = pool.backward;
    job.in_chunks = has_channels_in_chunks(x) && has_channels_in_chunks(y) && has_channels_in_chunks(out);
    job.channels_are_inner = out.step(1) == 1;
    const int64_t per_thread = job.in_chunks ? kChunkBytes / size_of(out.dtype) : 1;
    job.threads = out.elements() / per_thread;
    job.channels = divisor_of<uint64_t>(out.shape[1] / per_thread);
    job.rows = divisor_of<uint64_t>(out.shape[2]), job.columns = divisor_of<uint64_t>(out.shape[3]);
    for (int side = 0; side < 2; ++side) {
      job.x_size[side] = x.shape[2 + side], job.y_size[side] = y.shape[2 + side];
      job.sides[side] = pool.sides[side];
    }
    job.x = describe(x), job.dy = describe(y), job.out = describe(out);
    kernel_.emplace(context, "pool", text("max_pool_", out.dtype), ceil_div(job.threads, kRowThreads),
                    kRowThreads);
  }

  void run(char* const* pointers, char*, const Stream& stream) const override {
    PoolArguments job = arguments_;
    job.x.data = pointers[0], job.dy.data = pointers[1], job.out.data = pointers[1 + job.backward];
    kernel_->launch(job, stream);
  }

  std::string kernel() const override { return kernel_->name(); }

 private:
  PoolArguments arguments_{};
  std::optional<Kernel> kernel_;
};

}  // namespace

LaunchPtr prepare(Context& context, const MaxPool& pool, const Tensors& inputs, const Tensor& out) {
  return std::make_unique<PoolLaunch>(context, pool, inputs, out);
}

}  // namespace pk::cuda
