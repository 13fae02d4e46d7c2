#include "cuda/generated_module.h"

#include "cuda/runtime/kernel.h"

namespace pk::cuda {
namespace {

constexpr const char* kKernel = "spmv_generated";

class GeneratedLaunch final : public Launch {
 public:
  GeneratedLaunch(std::shared_ptr<const GeneratedCode> code, Kernel kernel)
      : code_(std::move(code)), kernel_(std::move(kernel)) {}

  void run(char* const* pointers, char*, const Stream& stream) const override {
    GeneratedArguments arguments{nullptr, pointers[0], pointers[1]};
    kernel_.launch(arguments, stream);
  }

  std::string kernel() const override { return kernel_.name(); }

 private:
  std::shared_ptr<const GeneratedCode> code_;
  Kernel kernel_;
};

}  // namespace

GeneratedModule::GeneratedModule(const DeviceSparse& matrix, const std::string& ptx, int64_t blocks)
    : matrix_memory_(matrix.memory()), blocks_(blocks) {
  const OutsideCapture outside;
  PK_CUDA(cuModuleLoadData, &module_, ptx.c_str());
  // A driver that loads lazily does so now, and not in the middle of a caller's capture.
  PK_CUDA(cuModuleGetFunction, &function_, module_, kKernel);
}

// A plan that has gone has made the housekeeping stream wait for its last run.
GeneratedModule::~GeneratedModule() {
  StreamOrder& stream_order = matrix_memory_->stream_order();
  clean_up(stream_order.context(), [&] {
    stream_order.begin_use(stream_order.context().housekeeping());
    PK_CUDA(cuStreamSynchronize, stream_order.context().housekeeping());
    PK_CUDA(cuModuleUnload, module_);
  });
}

LaunchPtr GeneratedModule::prepare() const {
  return std::make_unique<GeneratedLaunch>(shared_from_this(), Kernel(function_, kKernel, blocks_, kWarp));
}

}  // namespace pk::cuda
