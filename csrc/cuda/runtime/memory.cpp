#include "cuda/runtime/memory.h"

#include <utility>

#include "core/errors.h"

namespace pk::cuda {
namespace {

// Memory from a pool outlives its context, and can be freed only while another is current.
class Orphans {
 public:
  static void add(char* data) {
    const std::lock_guard lock(all().mutex_);
    all().blocks_.push_back(data);
  }

  static void free_all() {
    const std::lock_guard lock(all().mutex_);
    for (char* data : std::exchange(all().blocks_, {})) driver().cuMemFree(on_device(data));
  }

 private:
  static Orphans& all() {
    static Orphans& orphans = *new Orphans;
    return orphans;
  }

  std::mutex mutex_;
  std::vector<char*> blocks_;
};

char* allocate(const Context& context, int64_t bytes, CUstream stream) {
  if (bytes == 0) return nullptr;
  const OutsideCapture outside;
  Orphans::free_all();
  CUdeviceptr address;
  const auto attempt = [&] {
    return driver().cuMemAllocFromPoolAsync(&address, bytes, context.pool(), stream);
  };
  CUresult result = attempt();
  if (result == CUDA_ERROR_OUT_OF_MEMORY && !is_capturing(stream)) {  // Frees may be waiting their turn.
    PK_CUDA(cuStreamSynchronize, context.housekeeping());
    PK_CUDA(cuStreamSynchronize, stream);
    PK_CUDA(cuMemPoolTrimTo, context.pool(), 0);
    result = attempt();
  }
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    throw MemoryError("could not allocate ", bytes, " bytes on cuda:", context.device());
  if (result) fail(result, "cuMemAllocFromPoolAsync");
  return reinterpret_cast<char*>(address);
}

// A borrower's work comes before what is next on the legacy stream. While a capture forbids using that
// stream, the memory waits for the next free.
void free_after_borrowers(const Context& context, char* data, bool was_lent) {
  static std::mutex mutex;
  static auto& waiting = *new std::unordered_map<const Context*, std::vector<char*>>;
  const std::lock_guard lock(mutex);
  std::vector<char*>& lent = waiting[&context];
  if (was_lent) lent.push_back(data);
  if (!was_lent) PK_CUDA(cuMemFreeAsync, on_device(data), context.housekeeping());
  if (lent.empty() || !legacy_stream_is_free()) return;
  follow(context, context.housekeeping(), CU_STREAM_LEGACY);
  for (char* each : std::exchange(lent, {})) PK_CUDA(cuMemFreeAsync, on_device(each), context.housekeeping());
}

}  // namespace

Scratch::Scratch(const Context& context, int64_t bytes, CUstream stream)
    : data_(allocate(context, bytes, stream)), stream_(stream) {}

Scratch::~Scratch() {
  if (!data_) return;
  const OutsideCapture outside;
  driver().cuMemFreeAsync(on_device(data_), stream_);
}

Memory::Memory(std::shared_ptr<StreamOrder> stream_order, int64_t bytes, CUstream stream)
    : stream_order_(std::move(stream_order)) {
  if (is_capturing(stream)) {  // It must exist before the graph runs, and after.
    const OwnStream own;
    const OutsideCapture outside;
    data_ = allocate(stream_order_->context(), bytes, own);
    PK_CUDA(cuStreamSynchronize, own);
  } else {
    data_ = allocate(stream_order_->context(), bytes, stream);
    stream_order_->begin_use(stream);
    stream_order_->end_use(stream);
  }
}

Memory::~Memory() {
  const Context& context = stream_order_->context();
  if (!data_ || !may_clean_up()) return;
  if (!context.is_alive()) Orphans::add(data_);
  clean_up(context, [&] {
    stream_order_->begin_use(context.housekeeping());
    free_after_borrowers(context, data_, is_exported_);
  });
}

void upload(char* to, const void* from, int64_t bytes, CUstream stream) {
  if (bytes == 0) return;
  const OutsideCapture outside;
  PK_CUDA(cuMemcpyHtoDAsync, on_device(to), from, bytes, stream);
  // What the card can reach may be read only when the stream gets there. The rest is copied aside first.
  if (Context::for_device(Context::kAnyDevice).card().reads_pageable_memory || locate(from).is_reachable)
    PK_CUDA(cuStreamSynchronize, stream);
}

void download(void* to, const char* from, int64_t bytes, CUstream stream) {
  const OutsideCapture outside;
  if (bytes) PK_CUDA(cuMemcpyDtoHAsync, to, on_device(from), bytes, stream);
  PK_CUDA(cuStreamSynchronize, stream);
}

Whereabouts locate(const void* pointer) {
  CUpointer_attribute questions[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                     CU_POINTER_ATTRIBUTE_CONTEXT};
  unsigned type = 0;
  Whereabouts found{};
  void* answers[] = {&type, &found.device, &found.owner};
  PK_CUDA(cuPointerGetAttributes, 3, questions, answers, on_device(pointer));
  found.is_reachable = type != 0;
  return found;
}

}  // namespace pk::cuda
