// Device memory, which all comes from the context's pool, and copies to and from the host. The context must
// be current.
#pragma once

#include "cuda/runtime/streams.h"

namespace pk::cuda {

// Memory for work on one stream, which outlives it. In a capture it becomes the graph's own.
class Scratch {
 public:
  Scratch(const Context& context, int64_t bytes, CUstream stream);
  Scratch(const Scratch&) = delete;
  ~Scratch();
  char* data() const { return data_; }

 private:
  char* data_;
  CUstream stream_;
};

// Memory that lasts, and is freed after its last use.
class Memory {
 public:
  // Several blocks may share one order, as a plan's do.
  Memory(std::shared_ptr<StreamOrder> stream_order, int64_t bytes, CUstream stream);
  Memory(Context& context, int64_t bytes, CUstream stream)
      : Memory(std::make_shared<StreamOrder>(context), bytes, stream) {}
  Memory(const Memory&) = delete;
  ~Memory();

  char* data() const { return data_; }
  StreamOrder& stream_order() const { return *stream_order_; }
  // Another library has the address, and its work on it is not ordered with ours.
  void note_export() { is_exported_ = true; }
  bool is_exported() const { return is_exported_; }

 private:
  std::shared_ptr<StreamOrder> stream_order_;
  char* data_;
  std::atomic<bool> is_exported_{false};
};

// After either, the host's memory is free to use.
void upload(char* to, const void* from, int64_t bytes, CUstream stream);
void download(void* to, const char* from, int64_t bytes, CUstream stream);

struct Whereabouts {
  bool is_reachable;  // By a GPU.
  int device;
  CUcontext owner;  // Null for memory that any context on the device can use.
};

Whereabouts locate(const void* pointer);

}  // namespace pk::cuda
