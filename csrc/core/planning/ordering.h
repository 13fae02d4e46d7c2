// Orders dependent commands so that fewer bytes are alive at once.
#pragma once

#include <cstdint>
#include <vector>

namespace pk {

// It is alive from the first of its users to the last.
struct SharedBuffer {
  int64_t bytes;
  std::vector<int> users;  // Each command once.
};

// `earlier[c]` lists the commands that must come before c, all of which have lower numbers. The order stays
// 0, 1, 2, ... unless another lowers the arena's peak or, failing that, the peak of all the buffers. The
// search counts steps, so its answer is always the same.
std::vector<int> order_commands(const std::vector<std::vector<int>>& earlier,
                                const std::vector<SharedBuffer>& arena,
                                const std::vector<SharedBuffer>& others);

}  // namespace pk
