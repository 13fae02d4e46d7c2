// The CUDA driver, found with dlopen on first use. Nothing here runs at import, and nothing links against it.
#pragma once

#include <cuda.h>

namespace pk::cuda {

// cuda.h renames some of these to the version that it declares, here and at each call alike.
// clang-format off
#define PK_DRIVER_CALLS(CALL)                                                                                  \
  CALL(cuInit) CALL(cuGetErrorName) CALL(cuGetErrorString)                                                     \
  CALL(cuDeviceGetCount) CALL(cuDeviceGetName) CALL(cuDeviceGetAttribute) CALL(cuDeviceTotalMem)               \
  CALL(cuDevicePrimaryCtxRetain) CALL(cuCtxGetCurrent) CALL(cuCtxPushCurrent) CALL(cuCtxPopCurrent)            \
  CALL(cuCtxGetDevice) CALL(cuCtxGetId) CALL(cuMemAlloc) CALL(cuMemFree) CALL(cuMemPoolDestroy)                \
  CALL(cuModuleLoadData) CALL(cuModuleGetFunction) CALL(cuFuncSetAttribute) CALL(cuLaunchKernelEx)             \
  CALL(cuMemPoolCreate) CALL(cuMemPoolSetAttribute) CALL(cuMemPoolTrimTo)                                      \
  CALL(cuMemAllocFromPoolAsync) CALL(cuMemFreeAsync) CALL(cuMemHostAlloc) CALL(cuMemFreeHost)                  \
  CALL(cuMemcpyHtoDAsync) CALL(cuMemcpyDtoHAsync) CALL(cuMemcpyDtoDAsync) CALL(cuMemsetD8Async)                \
  CALL(cuPointerGetAttributes) CALL(cuTensorMapEncodeTiled) CALL(cuTensorMapEncodeIm2col)                      \
  CALL(cuStreamCreate) CALL(cuStreamDestroy) CALL(cuStreamSynchronize) CALL(cuStreamWaitEvent)                 \
  CALL(cuStreamGetCtx) CALL(cuStreamIsCapturing) CALL(cuGraphCreate) CALL(cuGraphAddKernelNode)                \
  CALL(cuThreadExchangeStreamCaptureMode) CALL(cuGraphAddDependencies)                                         \
  CALL(cuEventCreate) CALL(cuEventDestroy) CALL(cuEventRecord) CALL(cuEventSynchronize) CALL(cuEventQuery)     \
  CALL(cuEventElapsedTime) CALL(cuFuncGetAttribute) CALL(cuModuleUnload) CALL(cuDeviceGetUuid)                  \
  CALL(cuGraphInstantiateWithFlags) CALL(cuGraphLaunch) CALL(cuGraphDestroy) CALL(cuGraphExecDestroy)
// clang-format on

// Some drivers for CUDA 12 cannot put a kernel that starts early in a graph.
constexpr bool kCanStartEarly = CUDA_VERSION >= 13000;

struct Driver {
#define PK_DECLARE(name) decltype(&::name) name;
  PK_DRIVER_CALLS(PK_DECLARE)
#undef PK_DECLARE
  int version;
};

// Throws a DeviceError that says why, if there is no driver, no GPU, or this process cannot use them.
const Driver& driver();

// False in a forked child and once the process is ending, when whatever we hold must be left alone.
bool may_clean_up();
void stop_cleaning_up();

[[noreturn]] void fail(CUresult status, const char* call);

// PK_CUDA(cuSomething, arguments...) throws if the call fails.
#define PK_CUDA(name, ...)                                                                               \
  do {                                                                                                   \
    if (const CUresult status = ::pk::cuda::driver().name(__VA_ARGS__)) ::pk::cuda::fail(status, #name); \
  } while (false)

inline CUdeviceptr on_device(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace pk::cuda
