#include "machine/access.h"

#include <algorithm>

#include "machine/block.h"
#include "machine/global_memory.h"

namespace emulator {
namespace {

// Empty if the block may use these bytes of the allocation.
std::string why_unusable(const Block& block, const Allocation* found, uint64_t address, uint32_t bytes) {
  if (!found || !found->usable || !found->holds(address, bytes)) return block.memory.explain(address);
  const Launch& launch = block.launch;
  const bool is_own =
      found->stream_ordered ? found->device == launch.device : found->context == launch.context;
  return is_own || found->kind == Allocation::Kind::pinned_host ? "" : "belongs to another context";
}

void demand_previous_kernel_ended(const Warp& warp, int lane) {
  if (!warp.may_overtake) return;
  warp.fault(lane, CUDA_ERROR_LAUNCH_FAILED,
             "a kernel that starts early uses global memory before griddepcontrol.wait");
}

class Resolver {
 public:
  Resolver(Warp& warp, const Address& address, const Request& request, LanePointers& pointers)
      : warp_(warp), block_(*warp.block), address_(address), request_(request), pointers_(pointers) {
    const int64_t offset = address.offset;
    if (address.base_width == Width::wide) {
      const uint64_t* const bases = warp.lanes<uint64_t>(address.base);
      for (int lane = 0; lane < kWarpSize; ++lane) addresses_[lane] = bases[lane] + offset;
    } else {
      const uint32_t* const bases = warp.lanes<uint32_t>(address.base);
      for (int lane = 0; lane < kWarpSize; ++lane) addresses_[lane] = uint32_t(bases[lane] + offset);
    }
  }

  void resolve(Mask lanes) {
    const uint64_t low_bits = request_.bytes - 1;
    reject_any(
        lanes, CUDA_ERROR_MISALIGNED_ADDRESS, [=](uint64_t address) { return address & low_bits; },
        [](uint64_t) { return std::string("is misaligned"); });
    if (address_.space != Space::generic) return resolve_in(address_.space, lanes);
    for (const Space space : {Space::shared, Space::local, Space::param}) {
      const uint64_t window = window_of(space);
      const Mask inside =
          lanes & lanes_where([=](uint64_t address) { return address - window < kWindowBytes; });
      if (!inside) continue;
      FOR_EACH_BIT(lane, inside) addresses_[lane] -= window;
      resolve_in(space, inside);
      lanes &= ~inside;
    }
    if (lanes) resolve_global(lanes);
  }

 private:
  void resolve_in(Space space, Mask lanes) {
    switch (space) {
      case Space::shared:
        return resolve_shared(lanes);
      case Space::local:
        return resolve_local(lanes);
      case Space::param:
        return resolve_parameters(lanes);
      default:
        return resolve_global(lanes);
    }
  }

  void resolve_shared(Mask lanes) {
    check_bounds(lanes, kSharedBase, block_.shared.size(), "shared memory");
    uint32_t offsets[kWarpSize];
    std::byte* const data = block_.shared.at(0);
    for (int lane = 0; lane < kWarpSize; ++lane) offsets[lane] = addresses_[lane] - kSharedBase;
    point(lanes, [&](int lane) { return data + offsets[lane]; });
    const bool is_flag = address_.synchronizes && request_.access != Access::atomic;
    if (!is_flag) block_.shared.record(warp_, request_.access, offsets, request_.bytes, lanes);
    if (block_.traffic.empty()) return;
    count_wavefronts(block_.traffic[warp_.pc - 1].shared, offsets, request_.bytes, lanes,
                     request_.access == Access::read && !request_.is_matrix_row);
  }

  void resolve_local(Mask lanes) {
    const uint32_t frame = block_.kernel.local_bytes;
    check_bounds(lanes, 0, frame, "local memory");
    std::byte* const data = warp_.local_memory;
    point(lanes, [&](int lane) { return data + lane * frame + addresses_[lane]; });
  }

  void resolve_parameters(Mask lanes) {
    if (request_.access != Access::read) {
      reject(__builtin_ctz(lanes), CUDA_ERROR_ILLEGAL_ADDRESS,
             "is in the kernel's parameters, which are read-only");
    }
    check_bounds(lanes, 0, block_.launch.parameters.size(), "parameters");
    std::byte* const data = const_cast<std::byte*>(block_.launch.parameters.data());
    point(lanes, [&](int lane) { return data + addresses_[lane]; });
  }

  void resolve_global(Mask lanes) {
    if (address_.space != Space::constant) demand_previous_kernel_ended(warp_, __builtin_ctz(lanes));
    uint32_t bytes[kWarpSize];
    for (int lane = 0; lane < kWarpSize; ++lane) bytes[lane] = request_.bytes;
    if (request_.lane_bytes) std::copy_n(request_.lane_bytes, kWarpSize, bytes);
    // Usually the first lane's allocation serves them all.
    for (Mask left = lanes; left;) {
      const int first = __builtin_ctz(left);
      const Allocation allocation = allocation_for(first, bytes[first]);
      Mask inside = 0;
      for (int lane = 0; lane < kWarpSize; ++lane) {
        const uint64_t offset = addresses_[lane] - allocation.base;
        inside |= Mask((offset < allocation.bytes) & (offset + bytes[lane] <= allocation.bytes)) << lane;
      }
      point(left & inside, [&](int lane) { return allocation.at(addresses_[lane]); });
      left &= ~inside;
    }
    if (block_.traffic.empty() || address_.space == Space::constant) return;
    count_sectors(block_.traffic[warp_.pc - 1].global, addresses_, bytes, lanes);
  }

  const Allocation& allocation_for(int lane, uint32_t bytes) const {
    const Allocation* const found = block_.memory.find(addresses_[lane]);
    const std::string reason = why_unusable(block_, found, addresses_[lane], bytes);
    if (!reason.empty()) reject(lane, CUDA_ERROR_ILLEGAL_ADDRESS, reason);
    return *found;
  }

  void check_bounds(Mask lanes, uint64_t base, uint64_t size, const char* what) const {
    const uint64_t starts = size < request_.bytes ? 0 : size - request_.bytes + 1;
    reject_any(
        lanes, CUDA_ERROR_ILLEGAL_ADDRESS, [=](uint64_t address) { return address - base >= starts; },
        [=](uint64_t address) {
          return format("is out of bounds: offset %ld in %lu bytes of %s", int64_t(address - base), size,
                        what);
        });
  }

  template <class Pointer>
  void point(Mask lanes, Pointer pointer_of) {
    std::byte** const __restrict pointers = pointers_.data();
    if (lanes == kAllLanes) {
      for (int lane = 0; lane < kWarpSize; ++lane) pointers[lane] = pointer_of(lane);
    } else {
      FOR_EACH_BIT(lane, lanes) pointers[lane] = pointer_of(lane);
    }
  }

  template <class Test>
  Mask lanes_where(Test test) const {
    Mask found = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) found |= Mask(test(addresses_[lane]) != 0) << lane;
    return found;
  }

  template <class Test, class Explain>
  void reject_any(Mask lanes, Status status, Test is_wrong, Explain explain) const {
    const Mask wrong = lanes & lanes_where(is_wrong);
    if (wrong) reject(__builtin_ctz(wrong), status, explain(addresses_[__builtin_ctz(wrong)]));
  }

  [[noreturn, gnu::cold]] void reject(int lane, Status status, const std::string& reason) const {
    warp_.fault(lane, status,
                format("%s of %u bytes at 0x%lx %s", request_.access == Access::read ? "read" : "write",
                       request_.bytes, addresses_[lane], reason.c_str()));
  }

  Warp& warp_;
  Block& block_;
  const Address& address_;
  const Request& request_;
  LanePointers& pointers_;
  uint64_t addresses_[kWarpSize];
};

}  // namespace

void resolve(Warp& warp, const Address& address, const Request& request, Mask lanes, LanePointers& pointers) {
  Resolver(warp, address, request, pointers).resolve(lanes);
}

std::byte* resolve_range(const Warp& warp, int lane, uint64_t global_address, uint32_t bytes) {
  demand_previous_kernel_ended(warp, lane);
  const Allocation* const found = warp.block->memory.find(global_address);
  const std::string reason = why_unusable(*warp.block, found, global_address, bytes);
  if (!warp.block->traffic.empty()) warp.block->traffic[warp.pc - 1].tma_bytes += bytes;
  if (reason.empty()) return found->at(global_address);
  warp.fault(lane, CUDA_ERROR_ILLEGAL_ADDRESS,
             format("TMA's access of %u bytes at 0x%lx %s", bytes, global_address, reason.c_str()));
}

}  // namespace emulator
