// An array on a GPU, ours or another library's, and what it takes to use one on a stream.
#pragma once

#include "bindings/bindings.h"
#include "cuda/runtime/memory.h"

namespace pk::bindings {

struct DeviceView : Array {
  int device = cuda::Context::kAnyDevice;  // An empty array may not say.
  cuda::Context* owner = nullptr;          // Null if any context on the device can use it.
  bool is_read_only = false;

  std::shared_ptr<cuda::Memory> memory;  // Ours.
  std::shared_ptr<void> keeper;          // Another library's.
  std::optional<CUstream> producer;      // That library's stream, if it has named one.
  bool must_be_held = false;             // Whether it might reuse the memory while our work is waiting.
};

using DeviceViews = std::vector<const DeviceView*>;

inline CUstream as_stream(uintptr_t handle) {
  return handle ? reinterpret_cast<CUstream>(handle) : CU_STREAM_LEGACY;
}

// `interface` is the array's __cuda_array_interface__.
DeviceView view_interface(const char* op, const char* argument, const py::object& array,
                          const py::object& interface, bool must_be_held);

// The context in which all the arrays can be reached.
cuda::Context& context_of(const char* op, const py::sequence& names, const DeviceViews& views,
                          cuda::Context* required);

// Runs `work` in `context` without the GIL. What it puts on `stream` comes after earlier work on the arrays,
// and before later work on them.
void on_stream(const char* op, cuda::Context& context, const DeviceViews& views, CUstream stream,
               const std::function<void()>& work);

}  // namespace pk::bindings
