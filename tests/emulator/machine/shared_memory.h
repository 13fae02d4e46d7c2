// A block's shared memory, which remembers who has touched each byte, and when.
#pragma once

#include <cstddef>

#include "machine/clock.h"
#include "machine/kernel.h"

namespace emulator {

enum class Access : uint8_t { read, write, atomic, async_write, tma_write, tma_read, wgmma_read };

// One access. It happens before whatever follows in a warp that has seen its agent reach its time.
struct Touch {
  uint32_t time;
  Agent agent;
  Access access;
  uint8_t warp;
};

class SharedMemory {
 public:
  void reset(uint32_t bytes);
  uint32_t size() const { return data_.size(); }
  std::byte* at(uint32_t offset) { return data_.data() + offset; }

  // Notes an access of `bytes` at each lane's offset, and faults if it races with an earlier one.
  void record(const Warp& warp, Access access, const uint32_t* offsets, uint32_t bytes, Mask lanes);
  // The same for the 16-byte chunks that TMA or wgmma touches on behalf of one lane.
  void record_chunks(const Warp& warp, int lane, Touch touch, const std::vector<uint32_t>& offsets);
  // A cp.async has arrived, at this time of its warp's copy agent.
  void land(int warp, uint32_t time, uint32_t offset, uint32_t bytes);

 private:
  // A byte's last write, and each agent's last read and atomic since. Bytes that were used alike share one
  // history, which remembers the last touch that was checked against it, and the history that resulted.
  struct History {
    uint32_t first = 0, count = 0;  // In `touches_`.
    uint64_t checked = 0;
    uint32_t next = 0;
  };

  template <int kBytes>
  void record_lanes(const Warp& warp, Touch touch, const uint32_t* offsets, Mask lanes);
  template <int kBytes>
  void record_bytes(const Warp& warp, int lane, Touch touch, uint32_t offset);
  uint32_t check_and_extend(const Warp& warp, int lane, Touch touch, uint32_t offset);
  uint32_t history_of_write(Touch write);
  void drop_unused_histories();

  std::vector<std::byte> data_;
  std::vector<uint32_t> history_of_;  // For each byte.
  std::vector<History> histories_;
  std::vector<Touch> touches_;
};

}  // namespace emulator
