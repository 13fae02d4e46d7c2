// One kernel, with the shape of its launch.
#pragma once

#include "core/errors.h"
#include "core/launch.h"
#include "cuda/arguments/common.h"
#include "cuda/runtime/graph.h"

namespace pk::cuda {

inline CUstream handle_of(const Stream& stream) { return static_cast<CUstream>(stream.handle); }
inline Halt* halt_of(const Stream& stream) { return static_cast<Halt*>(stream.halt); }

class Kernel {
 public:
  // Grids have one dimension, since only x may be long.
  Kernel(Context& context, std::string_view image, const std::string& name, int64_t blocks, int threads,
         int shared_bytes = 0, int registers = 0)
      : Kernel(context.function(image, name, shared_bytes, registers), name, blocks, threads, shared_bytes) {}

  Kernel(CUfunction function, std::string name, int64_t blocks, int threads, int shared_bytes = 0)
      : name_(std::move(name)),
        function_(function),
        blocks_(static_cast<unsigned>(blocks)),
        threads_(threads),
        shared_bytes_(shared_bytes) {
    if (blocks > INT32_MAX)
      throw ValueError("the problem needs ", blocks, " blocks, more than a GPU can launch; split it");
  }

  // For a kernel that itself waits for the one before it.
  void start_early() { starts_early_ = kCanStartEarly; }

  template <class Arguments>
  void launch(Arguments& arguments, const Stream& stream) const {
    arguments.halt = halt_of(stream);
    launch_as_given(&arguments, stream);
  }

  void launch_as_given(void* arguments, const Stream& stream) const {
    if (blocks_ == 0) return;
    if (stream.graph) {
      return static_cast<Graph*>(stream.graph)
          ->append({function_, blocks_, 1, 1, threads_, 1, 1, shared_bytes_, &arguments, nullptr, nullptr,
                    nullptr},
                   starts_early_);
    }
    CUlaunchAttribute early{};
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{blocks_,      1, 1, threads_, 1, 1, shared_bytes_, handle_of(stream), &early,
                                starts_early_};
    PK_CUDA(cuLaunchKernelEx, &config, function_, &arguments, nullptr);
  }

  const std::string& name() const { return name_; }

 private:
  std::string name_;
  CUfunction function_;
  unsigned blocks_, threads_, shared_bytes_;
  bool starts_early_ = false;
};

}  // namespace pk::cuda
