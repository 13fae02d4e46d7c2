// Allocating memory, and asking about pointers.
#include <cstring>
#include <utility>

#include "driver/scheduling.h"

namespace emulator {
namespace {

using Kind = Allocation::Kind;

uint64_t free_bytes(const Context& context) {
  return driver().card->memory_bytes - driver().memory.bytes_in_use(context.device);
}

Allocation& allocate(Context& context, uint64_t bytes, Kind kind) {
  require(bytes > 0);
  if (kind == Kind::device) {
    // Frees may be waiting in the streams.
    if (bytes > free_bytes(context)) finish_all(context);
    require(bytes <= free_bytes(context), CUDA_ERROR_OUT_OF_MEMORY);
  }
  return driver().memory.allocate(bytes, kind, context.id, context.device);
}

Allocation& freeable(uint64_t address, Kind kind) {
  Allocation* const found = driver().memory.find(address);
  if (!found || found->base != address || found->kind != kind || found->free_requested) {
    fail(CUDA_ERROR_INVALID_VALUE, "0x%lx was not allocated, or is already freed", address);
  }
  return *found;
}

void retire(uint64_t address) {
  Allocation* const allocation = driver().memory.find(address);
  if (!allocation) return;
  allocation->usable = false;
  if (!allocation->held_by_graph) driver().memory.release(address);
}

void bring_into_use(uint64_t address) {
  Allocation* const allocation = driver().memory.find(address);
  if (!allocation) return;
  if (allocation->usable)
    fail(CUDA_ERROR_INVALID_VALUE, "a graph was launched again before its allocation was freed");
  allocation->usable = true;
  if (allocation->held_by_graph) std::memset(allocation->data, kPoisonByte, allocation->bytes);
}

void allocate_in_order(uint64_t* address, size_t bytes, Stream& stream) {
  put(address, 0);
  if (bytes == 0) return;
  if (!stream.capture) check_not_capturing("allocating on a stream that is not being captured");
  Allocation& allocation = allocate(*stream.context, bytes, Kind::device);
  allocation.stream_ordered = true;
  allocation.usable = false;
  allocation.held_by_graph = stream.capture != nullptr;
  if (stream.capture) stream.capture->graph->allocations.push_back(allocation.base);
  submit(stream, [base = allocation.base] { bring_into_use(base); });
  *address = allocation.base;
}

struct PoolProperties {
  int allocation_type, handle_types, location_type, device;
};

Context& owner_of(const Allocation& allocation) {
  for (const auto& [handle, context] : driver().contexts.objects) {
    if (context->id == allocation.context) return *context;
  }
  throw Error{CUDA_ERROR_INVALID_CONTEXT, {}};
}

// A plain free waits for the device, as on hardware.
void free_now(uint64_t address, Kind kind) {
  if (address == 0) return;
  check_not_capturing("freeing memory");
  const Allocation& allocation = freeable(address, kind);
  Context& owner = allocation.stream_ordered ? current_context() : owner_of(allocation);
  finish_all(owner);
  retire(address);
  usable(owner);
}

enum PointerAttribute {
  kContext = 1,
  kMemoryType = 2,
  kDevicePointer = 3,
  kHostPointer = 4,
  kBufferId = 7,
  kIsManaged = 8,
  kDeviceOrdinal = 9,
  kRangeStart = 11,
  kRangeSize = 12
};

// With no allocation, gives the values that stand for "none".
void get_attribute(void* output, int attribute, uint64_t address, const Allocation* found) {
  constexpr int kHostMemory = 1, kDeviceMemory = 2, kNoDevice = -2;
  const bool on_host = found && found->kind == Kind::pinned_host;
  auto* const wide = static_cast<uint64_t*>(output);
  auto* const narrow = static_cast<int*>(output);
  switch (attribute) {
    case kContext:
      return put(wide, found && !found->stream_ordered ? owner_of(*found).handle : 0);
    case kMemoryType:
      return put(narrow, !found ? 0 : on_host ? kHostMemory : kDeviceMemory);
    case kDevicePointer:
      return put(wide, found ? address : 0);
    case kHostPointer:
      return put(wide, on_host ? address : 0);
    case kBufferId:  // A device address is never used twice.
      return put(wide, found ? found->base : 0);
    case kIsManaged:
      return put(narrow, 0);
    case kDeviceOrdinal:
      return put(narrow, found ? found->device : kNoDevice);
    case kRangeStart:
      return put(wide, found ? found->base : 0);
    case kRangeSize:
      return put(wide, found ? found->bytes : 0);
    default:
      fail(CUDA_ERROR_INVALID_VALUE, "pointer attribute %d is not emulated", attribute);
  }
}

}  // namespace

EXPORTED Status cuMemAlloc_v2(uint64_t* address, size_t bytes) {
  return enter(__func__, [&] {
    require(address);
    check_not_capturing("allocating with cuMemAlloc");
    *address = allocate(current_context(), bytes, Kind::device).base;
  });
}

EXPORTED Status cuMemFree_v2(uint64_t address) {
  return enter(__func__, [&] { free_now(address, Kind::device); });
}

EXPORTED Status cuMemAllocAsync(uint64_t* address, size_t bytes, Handle stream) {
  return enter(__func__, [&] { allocate_in_order(address, bytes, open_stream(stream)); });
}

// A pool keeps nothing back, so all that is known of one is its device.
EXPORTED Status cuMemPoolCreate(Handle* handle, const PoolProperties* properties) {
  return enter(__func__, [&] {
    constexpr int kPinned = 1, kOnDevice = 1;
    require(properties && properties->allocation_type == kPinned && properties->location_type == kOnDevice);
    check_device(properties->device);
    put(handle, driver().pools.add(std::make_shared<int>(properties->device)));
  });
}

EXPORTED Status cuMemPoolSetAttribute(Handle pool, int attribute, const void* value) {
  return enter(__func__, [&] {
    constexpr int kReleaseThreshold = 4;
    require(driver().pools.at(pool) && attribute == kReleaseThreshold && value);
  });
}

EXPORTED Status cuMemPoolDestroy(Handle pool) {
  return enter(__func__, [&] { driver().pools.remove(pool); });
}

EXPORTED Status cuMemPoolTrimTo(Handle pool, size_t /*bytes*/) {
  return enter(__func__, [&] { driver().pools.at(pool); });
}

EXPORTED Status cuMemAllocFromPoolAsync(uint64_t* address, size_t bytes, Handle pool, Handle handle) {
  return enter(__func__, [&] {
    Stream& stream = open_stream(handle);
    require(*driver().pools.at(pool) == stream.context->device);
    allocate_in_order(address, bytes, stream);
  });
}

EXPORTED Status cuMemFreeAsync(uint64_t address, Handle handle) {
  return enter(__func__, [&] {
    Stream& stream = open_stream(handle);
    if (address == 0) return;
    Allocation& allocation = freeable(address, Kind::device);
    if (stream.capture && !allocation.held_by_graph) {
      fail(CUDA_ERROR_INVALID_VALUE, "a capture can free only what a capture allocated");
    }
    allocation.free_requested = !allocation.held_by_graph;
    submit(stream, [address] { retire(address); });
  });
}

EXPORTED Status cuMemHostAlloc(uint64_t* address, size_t bytes, unsigned /*flags*/) {
  return enter(__func__, [&] {
    require(address);
    check_not_capturing("allocating pinned memory");
    *address = allocate(current_context(), bytes, Kind::pinned_host).base;
  });
}

EXPORTED Status cuMemFreeHost(uint64_t address) {
  return enter(__func__, [&] { free_now(address, Kind::pinned_host); });
}

EXPORTED Status cuMemHostGetDevicePointer_v2(uint64_t* on_device, uint64_t on_host, unsigned flags) {
  return enter(__func__, [&] {
    current_context();
    const Allocation* const found = driver().memory.find(on_host);
    require(flags == 0 && found && found->kind == Kind::pinned_host);
    put(on_device, on_host);
  });
}

EXPORTED Status cuMemGetInfo_v2(size_t* free, size_t* total) {
  return enter(__func__, [&] {
    put(free, free_bytes(current_context()));
    put(total, driver().card->memory_bytes);
  });
}

EXPORTED Status cuMemGetAddressRange_v2(uint64_t* base, size_t* bytes, uint64_t address) {
  return enter(__func__, [&] {
    current_context();
    const Allocation* const found = driver().memory.find(address);
    require(found, CUDA_ERROR_NOT_FOUND);
    if (base) *base = found->base;
    if (bytes) *bytes = found->bytes;
  });
}

EXPORTED Status cuPointerGetAttribute(void* output, int attribute, uint64_t address) {
  return enter(__func__, [&] {
    const Allocation* const found = driver().memory.find(address);
    require(found && (attribute != kHostPointer || found->kind == Kind::pinned_host));
    get_attribute(output, attribute, address, found);
  });
}

EXPORTED Status cuPointerGetAttributes(unsigned count, const int* attributes, void** outputs,
                                       uint64_t address) {
  return enter(__func__, [&] {
    require(attributes && outputs);
    const Allocation* const found = driver().memory.find(address);
    for (unsigned index = 0; index < count; ++index)
      get_attribute(outputs[index], attributes[index], address, found);
  });
}

}  // namespace emulator
