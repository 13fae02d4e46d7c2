// The product of two contiguous vectors. Memory bounds a long one. Blocks are summed in the vectors' own type
// and added in float64.
#include "cpu/kernels/block_dot.h"
#include "cpu/kernels/kernels.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

constexpr int64_t kBlock = 4096;

template <class T>
class DotLaunch final : public Launch {
 public:
  DotLaunch(const Epilogue& epilogue, int64_t size)
      : alpha_(epilogue.alpha.real),
        beta_(epilogue.beta.real),
        size_(size),
        threads_(std::min<int64_t>(threads_worth(size * sizeof(T) / 8.0), ceil_div(size, kBlock))) {}

  void run(char* const* pointers, char* workspace, const Stream&) const override {
    const T *a = reinterpret_cast<const T*>(pointers[0]), *b = reinterpret_cast<const T*>(pointers[1]);
    double total = 0;
    if (threads_ == 1) {
      total = dot(a, b, 0, size_);
    } else {
      double* const shares = reinterpret_cast<double*>(workspace);
      const auto start = [&](int64_t share) {
        return std::min(size_, share_start(ceil_div(size_, kBlock), threads_, share) * kBlock);
      };
      parallel_for(threads_, threads_,
                   [&](int64_t share) { shares[share] = dot(a, b, start(share), start(share + 1)); });
      for (int share = 0; share < threads_; ++share) total += shares[share];
    }
    T& out = *reinterpret_cast<T*>(pointers[2]);
    out = static_cast<T>(beta_ == 0 ? alpha_ * total : alpha_ * total + beta_ * out);
  }

  int64_t workspace_bytes() const override { return threads_ == 1 ? 0 : threads_ * sizeof(double); }
  std::string kernel() const override { return "dot"; }

 private:
  static double dot(const T* a, const T* b, int64_t first, int64_t end) {
    double total = 0;
    for (; first < end; first += kBlock)
      total += block_dot(a + first, b + first, std::min(kBlock, end - first));
    return total;
  }

  double alpha_, beta_;
  int64_t size_;
  int threads_;
};

}  // namespace

LaunchPtr prepare_dot(const Matmul& matmul, const Tensors& inputs, const Tensor& out) {
  const Epilogue& epilogue = matmul.epilogue;
  if (size_of(inputs[0].dtype) < 4 || out.rank() != 0 || inputs.size() > 2 || inputs[0].elements() == 0 ||
      epilogue.alpha.is_zero() || epilogue.activation != Activation::None || !inputs[0].is_contiguous() ||
      !inputs[1].is_contiguous())
    return nullptr;
  if (out.dtype == DType::Float32) return std::make_unique<DotLaunch<float>>(epilogue, inputs[0].elements());
  return std::make_unique<DotLaunch<double>>(epilogue, inputs[0].elements());
}

}  // namespace pk::cpu::PK_ISA
