#include "machine/global_memory.h"

#include <cstdlib>
#include <cstring>

#include "error.h"
#include "ptx/types.h"

namespace emulator {
namespace {

constexpr uint64_t kAlignment = 256;      // What the driver promises; no allocation gets more.
constexpr uint64_t kGapBytes = 16 << 20;  // So that an overrun does not land in a neighbour.
constexpr size_t kFreesRemembered = 4096;

}  // namespace

Allocation& GlobalMemory::allocate(uint64_t bytes, Allocation::Kind kind, uint64_t context, int device) {
  const bool is_zeroed = zeroes_new_memory && kind == Allocation::Kind::device;
  void* data = is_zeroed ? std::calloc(bytes, 1) : nullptr;
  require(is_zeroed ? data != nullptr : posix_memalign(&data, kAlignment, bytes) == 0,
          CUDA_ERROR_OUT_OF_MEMORY);
  if (!is_zeroed) std::memset(data, kPoisonByte, bytes);
  uint64_t base = reinterpret_cast<uint64_t>(data);
  if (kind != Allocation::Kind::pinned_host) {
    base = round_up(next_address_ + kGapBytes, kGapBytes) + kAlignment;
    next_address_ = base + bytes;
  }
  if (kind == Allocation::Kind::device) in_use_[device] += bytes;
  return allocations_[base] = {base, bytes, static_cast<std::byte*>(data), kind, context, device};
}

void GlobalMemory::release(uint64_t base) {
  const auto found = allocations_.find(base);
  if (found == allocations_.end()) return;
  const Allocation& allocation = found->second;
  if (allocation.kind == Allocation::Kind::device) in_use_[allocation.device] -= allocation.bytes;
  std::free(allocation.data);
  recently_freed_.push_front(allocation);
  if (recently_freed_.size() > kFreesRemembered) recently_freed_.pop_back();
  allocations_.erase(found);
}

void GlobalMemory::release_context(uint64_t context) {
  for (auto next = allocations_.begin(); next != allocations_.end();) {
    const Allocation& allocation = (next++)->second;
    if (allocation.context == context && !allocation.stream_ordered) release(allocation.base);
  }
}

Allocation* GlobalMemory::find(uint64_t address) {
  auto above = allocations_.upper_bound(address);
  if (above == allocations_.begin()) return nullptr;
  Allocation& below = (--above)->second;
  return below.holds(address, 1) ? &below : nullptr;
}

std::string GlobalMemory::explain(uint64_t address) const {
  for (const Allocation& freed : recently_freed_) {
    if (freed.holds(address, 1)) return format("is in a freed allocation of %lu bytes", freed.bytes);
  }
  const Allocation* nearest = nullptr;
  uint64_t least_distance = kGapBytes;
  for (const auto& [base, allocation] : allocations_) {
    const uint64_t end = base + allocation.bytes;
    const uint64_t distance = address < base ? base - address : address < end ? 0 : address - end + 1;
    if (distance >= least_distance) continue;
    least_distance = distance;
    nearest = &allocation;
  }
  if (!nearest) return "is out of bounds: no allocation is near it";
  if (least_distance == 0 && !nearest->usable) {
    return "is in a stream-ordered allocation that is freed, or not yet made, at this point";
  }
  return format("is out of bounds: offset %ld in an allocation of %lu bytes",
                int64_t(address - nearest->base), nearest->bytes);
}

}  // namespace emulator
