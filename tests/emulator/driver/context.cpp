// Contexts, and each thread's stack of them.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "driver/scheduling.h"

namespace emulator {
namespace {

// A context stays in the table when it is destroyed, as other threads may still have it on their stacks.
Context& add_context(int device, bool primary) {
  const auto context = std::make_shared<Context>(device, primary);
  context->handle = driver().contexts.add(context);
  return *context;
}

Context& find_context(Handle handle) {
  Context& context = *driver().contexts.at(handle, CUDA_ERROR_INVALID_CONTEXT);
  if (!context.primary && context.references == 0) {  // On a real driver this is undefined.
    std::fputs("emulator: the handle of a destroyed context was used\n", stderr);
    std::abort();
  }
  return context;
}

Context& primary_context(int device) {
  check_device(device);
  for (const auto& [handle, context] : driver().contexts.objects) {
    if (context->primary && context->device == device) return *context;
  }
  return add_context(device, true);
}

// Unlike current_context(), this still answers after a fault.
Context& living_context(Handle handle) {
  require(handle || !this_thread().contexts.empty(), CUDA_ERROR_INVALID_CONTEXT);
  Context& context = handle ? find_context(handle) : *this_thread().contexts.back();
  require(context.references > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return context;
}

void retain(Context& context) {
  if (context.references++ == 0) context.id = new_handle();
}

void release(Context& context) {
  require(context.references > 0, CUDA_ERROR_INVALID_CONTEXT);
  if (--context.references > 0) return;
  finish_all(context);
  Driver& state = driver();
  const auto is_inside = [&](const auto& capture) { return capture->graph->context == &context; };
  state.captures.erase(std::remove_if(state.captures.begin(), state.captures.end(), is_inside),
                       state.captures.end());
  state.functions.remove_all_in(context);
  state.modules.remove_all_in(context);
  state.streams.remove_all_in(context);
  state.events.remove_all_in(context);
  state.executable_graphs.remove_all_in(context);
  state.graphs.remove_all_in(context);
  state.memory.release_context(context.id);
  context.thread_streams.clear();
  context.fault = CUDA_SUCCESS;
}

void create_context(Handle* handle, int device) {
  check_device(device);
  Context& context = add_context(device, false);
  put(handle, context.handle);
  retain(context);
  this_thread().contexts.push_back(&context);
}

}  // namespace

EXPORTED Status cuDevicePrimaryCtxRetain(Handle* handle, int device) {
  return enter(__func__, [&] {
    Context& context = primary_context(device);
    put(handle, context.handle);
    retain(context);
  });
}

EXPORTED Status cuDevicePrimaryCtxRelease_v2(int device) {
  return enter(__func__, [&] { release(primary_context(device)); });
}

EXPORTED Status cuCtxCreate_v2(Handle* handle, unsigned /*flags*/, int device) {
  return enter(__func__, [&] { create_context(handle, device); });
}

EXPORTED Status cuCtxCreate_v4(Handle* handle, void* /*parameters*/, unsigned /*flags*/, int device) {
  return enter(__func__, [&] { create_context(handle, device); });
}

EXPORTED Status cuCtxDestroy_v2(Handle handle) {
  return enter(__func__, [&] {
    Context& context = find_context(handle);
    require(!context.primary, CUDA_ERROR_INVALID_CONTEXT);
    release(context);
    std::vector<Context*>& stack = this_thread().contexts;
    if (!stack.empty() && stack.back() == &context) stack.pop_back();
  });
}

EXPORTED Status cuCtxGetCurrent(Handle* handle) {
  return enter(__func__, [&] {
    const std::vector<Context*>& stack = this_thread().contexts;
    put(handle, stack.empty() ? 0 : stack.back()->handle);
  });
}

EXPORTED Status cuCtxSetCurrent(Handle handle) {
  return enter(__func__, [&] {
    Context* const context = handle ? &find_context(handle) : nullptr;
    std::vector<Context*>& stack = this_thread().contexts;
    if (!stack.empty()) stack.pop_back();
    if (context) stack.push_back(context);
  });
}

EXPORTED Status cuCtxPushCurrent_v2(Handle handle) {
  return enter(__func__, [&] { this_thread().contexts.push_back(&find_context(handle)); });
}

EXPORTED Status cuCtxPopCurrent_v2(Handle* handle) {
  return enter(__func__, [&] {
    std::vector<Context*>& stack = this_thread().contexts;
    require(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
    if (handle) *handle = stack.back()->handle;
    stack.pop_back();
  });
}

EXPORTED Status cuCtxGetDevice(int* device) {
  return enter(__func__, [&] { put(device, living_context(0).device); });
}

EXPORTED Status cuCtxGetId(Handle handle, uint64_t* id) {
  return enter(__func__, [&] { put(id, living_context(handle).id); });
}

EXPORTED Status cuCtxSynchronize() {
  return enter(__func__, [&] {
    Context& context = current_context();
    for (const auto& capture : driver().captures) {
      if (capture->graph->context != &context) continue;
      violate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "synchronizing the context");
    }
    finish_all(context);
    usable(context);
  });
}

}  // namespace emulator
