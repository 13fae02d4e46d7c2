// The one address space of every allocation in the process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <string>

namespace emulator {

// New memory is filled with this, which reads as NaN in every floating type.
constexpr int kPoisonByte = 0xff;

struct Allocation {
  enum class Kind { device, pinned_host, module_variable };

  uint64_t base = 0, bytes = 0;
  std::byte* data = nullptr;
  Kind kind = Kind::device;
  uint64_t context = 0;
  int device = 0;
  bool stream_ordered = false;  // It then belongs to its device rather than to a context.
  bool usable = true;  // A stream-ordered allocation is usable only between its two points in the stream.
  bool free_requested = false;
  bool held_by_graph = false;

  bool holds(uint64_t address, uint64_t length) const {
    return address - base < bytes && length <= bytes - (address - base);
  }
  std::byte* at(uint64_t address) const { return data + (address - base); }
};

class GlobalMemory {
 public:
  Allocation& allocate(uint64_t bytes, Allocation::Kind kind, uint64_t context, int device);
  void release(uint64_t base);
  void release_context(uint64_t context);
  Allocation* find(uint64_t address);
  uint64_t bytes_in_use(int device) { return in_use_[device]; }
  // Completes "the address ..." for one that could not be used.
  std::string explain(uint64_t address) const;

  static bool is_device_address(uint64_t address) { return address >> 52 == 1; }

  // Device memory then starts as zeros, and takes none of the host's until it is written.
  bool zeroes_new_memory = false;

 private:
  std::map<uint64_t, Allocation> allocations_;
  std::map<int, uint64_t> in_use_;
  std::deque<Allocation> recently_freed_;
  // No process maps anything this high, so the host faults on a device pointer. Addresses are never reused.
  uint64_t next_address_ = uint64_t(1) << 52;
};

}  // namespace emulator
