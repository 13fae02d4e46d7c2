#include "cuda/runtime/streams.h"

#include "core/errors.h"

namespace pk::cuda {

bool is_capturing(CUstream stream) {
  if (stream == CU_STREAM_LEGACY) return false;
  CUstreamCaptureStatus capture;
  PK_CUDA(cuStreamIsCapturing, stream, &capture);
  return capture != CU_STREAM_CAPTURE_STATUS_NONE;
}

bool legacy_stream_is_free() {
  CUstreamCaptureStatus capture;
  return driver().cuStreamIsCapturing(CU_STREAM_LEGACY, &capture) != CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
}

void check_stream(const char* op, const Context& context, CUstream stream) {
  if (stream == CU_STREAM_LEGACY && !legacy_stream_is_free())
    throw DeviceError(op, ": the default stream cannot be used during this graph capture");
  if (stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD || is_capturing(stream)) return;
  CUcontext owner;
  PK_CUDA(cuStreamGetCtx, stream, &owner);
  if (owner != context.handle())
    throw ValueError(
        op, ": stream belongs to another device or CUDA context than the arrays on cuda:", context.device());
}

Event::Event(const Context& context, bool is_timed) : context_(context) {
  PK_CUDA(cuEventCreate, &handle_, is_timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING);
}

Event::~Event() {
  clean_up(context_, [&] { PK_CUDA(cuEventDestroy, handle_); });
}

void Event::wait() const {
  const OutsideCapture outside;
  PK_CUDA(cuEventSynchronize, handle_);
}

bool Event::has_happened() const {
  const OutsideCapture outside;
  return driver().cuEventQuery(handle_) != CUDA_ERROR_NOT_READY;
}

double Event::seconds_since(const Event& earlier) const {
  float milliseconds;
  wait();
  PK_CUDA(cuEventElapsedTime, &milliseconds, earlier.handle_, handle_);
  return milliseconds / 1000.0;
}

void follow(const Context& context, CUstream stream, CUstream earlier) {
  if (stream == earlier || is_capturing(stream) != is_capturing(earlier)) return;
  Event event(context);
  event.record(earlier);
  event.hold_back(stream);
}

// A destroyed stream's handle may come round again, so only the legacy stream is known to be itself.
void StreamOrder::begin_use(CUstream stream) {
  const std::lock_guard lock(mutex_);
  if (stream != CU_STREAM_LEGACY || last_stream_ != stream) last_use_.hold_back(stream);
}

void StreamOrder::end_use(CUstream stream) {
  const std::lock_guard lock(mutex_);
  // Another thread may have had a turn since ours began, and one event must stand for both.
  if (last_stream_ != stream || stream == CU_STREAM_PER_THREAD) last_use_.hold_back(stream);
  last_use_.record(stream);
  last_stream_ = stream;
}

}  // namespace pk::cuda
