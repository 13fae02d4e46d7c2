// Events, and the ordering of work between streams. The context must be current.
#pragma once

#include <memory>

#include "cuda/runtime/context.h"

namespace pk::cuda {

bool is_capturing(CUstream stream);

// It is not while a stream that waits for it is being captured.
bool legacy_stream_is_free();

// Throws unless `stream` belongs to `context`, and can be used.
void check_stream(const char* op, const Context& context, CUstream stream);

class Event {
 public:
  explicit Event(const Context& context, bool is_timed = false);
  Event(const Event&) = delete;
  ~Event();

  void record(CUstream stream) { PK_CUDA(cuEventRecord, handle_, stream); }
  void hold_back(CUstream stream) const { PK_CUDA(cuStreamWaitEvent, stream, handle_, 0); }
  void wait() const;
  bool has_happened() const;
  double seconds_since(const Event& earlier) const;

 private:
  const Context& context_;
  CUevent handle_;
};

// Later work on `stream` waits for what is now on `earlier`. It does nothing across the edge of a capture.
void follow(const Context& context, CUstream stream, CUstream earlier);

// A stream for one job, which waits for no other.
class OwnStream {
 public:
  OwnStream() { PK_CUDA(cuStreamCreate, &handle_, CU_STREAM_NON_BLOCKING); }
  OwnStream(const OwnStream&) = delete;
  ~OwnStream() { driver().cuStreamDestroy(handle_); }
  operator CUstream() const { return handle_; }

 private:
  CUstream handle_;
};

// Makes the uses of some memory happen in the order that they were asked for, whatever their streams. It
// knows nothing of captured work, which is ordered by whoever launches the graph.
class StreamOrder {
 public:
  explicit StreamOrder(Context& context) : context_(context), last_use_(context) {}

  void begin_use(CUstream stream);
  void end_use(CUstream stream);
  void wait() const { last_use_.wait(); }
  Context& context() const { return context_; }

 private:
  Context& context_;
  std::mutex mutex_;
  Event last_use_;
  CUstream last_stream_ = CU_STREAM_LEGACY;
};

}  // namespace pk::cuda
