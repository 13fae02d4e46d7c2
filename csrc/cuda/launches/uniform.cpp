// The launch of the kernel that makes random numbers.
#include "cuda/arguments/elementwise.h"
#include "cuda/launches/launches.h"

namespace pk::cuda {
namespace {

class UniformLaunch final : public Launch {
 public:
  UniformLaunch(Context& context, const Tensor& out)
      : count_(out.shape[0]),
        step_(out.strides[0]),
        kernel_(context, "uniform", "uniform", ceil_div(count_, kUniformThreads), kUniformThreads) {}

  void run(char* const* pointers, char*, const Stream& stream) const override {
    UniformArguments arguments{nullptr, reinterpret_cast<const int64_t*>(pointers[0]), pointers[1], count_,
                               step_};
    kernel_.launch(arguments, stream);
  }

  std::string kernel() const override { return kernel_.name(); }

 private:
  int64_t count_, step_;
  Kernel kernel_;
};

}  // namespace

LaunchPtr prepare(Context& context, const Uniform&, const Tensors&, const Tensor& out) {
  return std::make_unique<UniformLaunch>(context, out);
}

}  // namespace pk::cuda
