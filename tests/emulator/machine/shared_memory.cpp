#include "machine/shared_memory.h"

#include "bits.h"
#include "machine/global_memory.h"
#include "machine/warp.h"

namespace emulator {
namespace {

// More than there are bytes, so that dropping the unused ones always makes room.
constexpr size_t kMostHistories = 1 << 19;
constexpr uint32_t kNever = UINT32_MAX;

bool reads(Access access) {
  return access == Access::read || access == Access::tma_read || access == Access::wgmma_read;
}
bool overwrites(Access access) { return !reads(access) && access != Access::atomic; }
bool uses_async_proxy(Access access) {
  return access == Access::tma_write || access == Access::tma_read || access == Access::wgmma_read;
}

bool conflict(Access a, Access b) {
  return !(reads(a) && reads(b)) && !(a == Access::atomic && b == Access::atomic);
}

[[noreturn]] void report(const Warp& warp, int lane, Touch earlier, Touch later, uint32_t offset) {
  const char* hazard = reads(later.access)     ? "read after write"
                       : reads(earlier.access) ? "write after read"
                                               : "write after write";
  const char* deed =
      reads(earlier.access) ? "read with no barrier in between" : "wrote with no barrier in between";
  if (warp.clock.seen(earlier.agent) >= earlier.time) {
    hazard = "missing fence.proxy.async";
    deed = "wrote through the generic proxy with no such fence in between";
  } else if (earlier.access == Access::async_write) {
    hazard = "missing wait";
    deed = "began to fill with cp.async and has not waited for";
  } else if (earlier.access == Access::tma_write) {
    deed = "began to fill with TMA, with no wait on its mbarrier in between";
  } else if (earlier.access == Access::tma_read) {
    deed = "began to store with TMA, with no cp.async.bulk.wait_group and then a barrier in between";
  } else if (earlier.access == Access::wgmma_read) {
    deed = "began to read with wgmma, with no wgmma.wait_group and then a barrier in between";
  }
  warp.fault(lane, CUDA_ERROR_LAUNCH_FAILED,
             format("shared-memory race (%s): warp %d %s byte %u, which warp %d %s", hazard, warp.index,
                    reads(later.access) ? "reads" : "writes", offset, earlier.warp, deed));
}

}  // namespace

void SharedMemory::reset(uint32_t bytes) {
  data_.assign(bytes, std::byte(kPoisonByte));
  history_of_.assign(bytes, 0);
  histories_.assign(1, {});
  touches_.clear();
}

void SharedMemory::record(const Warp& warp, Access access, const uint32_t* offsets, uint32_t bytes,
                          Mask lanes) {
  if (histories_.size() > kMostHistories) drop_unused_histories();
  const Agent agent = warp_agent(warp.index);
  const Touch touch{access == Access::async_write ? kNever : warp.clock.seen(agent), agent, access,
                    uint8_t(warp.index)};
  switch (bytes) {
    case 1:
      return record_lanes<1>(warp, touch, offsets, lanes);
    case 2:
      return record_lanes<2>(warp, touch, offsets, lanes);
    case 4:
      return record_lanes<4>(warp, touch, offsets, lanes);
    case 8:
      return record_lanes<8>(warp, touch, offsets, lanes);
    default:
      return record_lanes<16>(warp, touch, offsets, lanes);
  }
}

void SharedMemory::record_chunks(const Warp& warp, int lane, Touch touch,
                                 const std::vector<uint32_t>& offsets) {
  for (const uint32_t offset : offsets) record_bytes<16>(warp, lane, touch, offset);
}

void SharedMemory::land(int warp, uint32_t time, uint32_t offset, uint32_t bytes) {
  std::fill_n(&history_of_[offset], bytes,
              history_of_write({time, copy_agent(warp), Access::write, uint8_t(warp)}));
}

template <int kBytes>
void SharedMemory::record_lanes(const Warp& warp, Touch touch, const uint32_t* offsets, Mask lanes) {
  FOR_EACH_BIT(lane, lanes) record_bytes<kBytes>(warp, lane, touch, offsets[lane]);
}

// A warp's clock only advances, so a touch that has passed the check against a history would pass it again.
template <int kBytes>
inline void SharedMemory::record_bytes(const Warp& warp, int lane, Touch touch, uint32_t offset) {
  uint32_t* const ids = &history_of_[offset];
  if constexpr (kBytes > 1) {
    uint32_t differences = 0;
    for (int byte = 0; byte < kBytes; ++byte) differences |= ids[byte] ^ ids[0];
    if (differences) {
      for (int byte = 0; byte < kBytes; ++byte) record_bytes<1>(warp, lane, touch, offset + byte);
      return;
    }
  }
  const History& history = histories_[ids[0]];
  const uint32_t next = history.checked == bit_cast<uint64_t>(touch)
                            ? history.next
                            : check_and_extend(warp, lane, touch, offset);
  for (int byte = 0; byte < kBytes; ++byte) ids[byte] = next;
}

uint32_t SharedMemory::check_and_extend(const Warp& warp, int lane, Touch touch, uint32_t offset) {
  const uint32_t id = history_of_[offset], first = histories_[id].first, end = first + histories_[id].count;
  bool is_repeat = false;
  for (uint32_t index = first; index < end; ++index) {
    const Touch earlier = touches_[index];
    is_repeat |= earlier.agent == touch.agent && earlier.access == touch.access && earlier.time == touch.time;
    if (!conflict(earlier.access, touch.access)) continue;
    const bool needs_fence =
        uses_async_proxy(touch.access) && !uses_async_proxy(earlier.access) && !reads(earlier.access);
    const uint32_t known = needs_fence ? warp.clock.fenced(earlier.agent) : warp.clock.seen(earlier.agent);
    if (known < earlier.time) report(warp, lane, earlier, touch, offset);
  }

  uint32_t next = id;
  if (overwrites(touch.access)) {
    next = history_of_write(touch);
  } else if (!is_repeat) {
    const uint32_t start = touches_.size();
    for (uint32_t index = first; index < end; ++index) {
      const Touch earlier = touches_[index];
      if (earlier.agent != touch.agent || earlier.access != touch.access) touches_.push_back(earlier);
    }
    touches_.push_back(touch);
    next = histories_.size();
    histories_.push_back({start, uint32_t(touches_.size() - start)});
  }
  histories_[id].checked = bit_cast<uint64_t>(touch);
  return histories_[id].next = next;
}

uint32_t SharedMemory::history_of_write(Touch write) {
  const History& newest = histories_.back();
  if (newest.count != 1 || bit_cast<uint64_t>(touches_[newest.first]) != bit_cast<uint64_t>(write)) {
    histories_.push_back({uint32_t(touches_.size()), 1});
    touches_.push_back(write);
  }
  return histories_.size() - 1;
}

void SharedMemory::drop_unused_histories() {
  std::vector<History> histories(1);
  std::vector<Touch> touches;
  std::vector<uint32_t> new_ids(histories_.size());
  for (uint32_t& id : history_of_) {
    if (id != 0 && new_ids[id] == 0) {
      const History& used = histories_[id];
      new_ids[id] = histories.size();
      histories.push_back({uint32_t(touches.size()), used.count});
      touches.insert(touches.end(), &touches_[used.first], &touches_[used.first] + used.count);
    }
    id = new_ids[id];
  }
  histories_ = std::move(histories);
  touches_ = std::move(touches);
}

}  // namespace emulator
