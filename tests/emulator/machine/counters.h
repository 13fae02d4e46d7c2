// What tests can ask about a run: instructions, their memory traffic, driver calls, kernels and faults.
#pragma once

#include <map>
#include <set>
#include <tuple>

#include "machine/kernel.h"

namespace emulator {

// Transactions are wavefronts in shared memory and 32-byte sectors in global memory.
struct Traffic {
  uint64_t executions = 0, bytes = 0, transactions = 0, ideal_transactions = 0;

  void add(const Traffic& more, double weight = 1);
};

struct InstructionTraffic {
  uint64_t executions = 0;  // Of the PTX instruction that ends here, once for each warp.
  uint64_t tma_bytes = 0;
  Traffic shared, global;

  void add(const InstructionTraffic& more, double weight);
};

uint64_t count_instructions(const std::vector<InstructionTraffic>& traffic);

// `pairs_merge` is for plain loads, where neighbouring lanes that want the same data need fewer passes.
void count_wavefronts(Traffic& traffic, const uint32_t* offsets, uint32_t bytes, Mask lanes,
                      bool pairs_merge);
void count_sectors(Traffic& traffic, const uint64_t* addresses, const uint32_t* bytes, Mask lanes);

class Counters {
 public:
  bool counting() const { return counting_; }
  bool samples_blocks() const { return samples_blocks_; }
  void reset(bool samples_blocks);
  void stop() { counting_ = samples_blocks_ = false; }

  void note_call(const char* name);
  void note_launch(const Kernel& kernel);
  void note_fault(const std::string& message) { last_fault_ = message; }
  void add_traffic(const Kernel& kernel, const std::vector<InstructionTraffic>& traffic,
                   uint64_t longest_block);

  std::string counts_as_json() const;
  std::string executed_kernels_as_json() const;
  const std::string& last_fault() const { return last_fault_; }

 private:
  // PTX line, space, text, opcode and loop depth.
  using Site = std::tuple<int, Space, std::string, std::string, int>;
  struct KernelCounts {
    uint64_t launches = 0, longest_blocks = 0;
    std::map<std::string, uint64_t> opcodes, tma_bytes;
    std::map<Site, Traffic> sites;
  };

  bool counting_ = false, samples_blocks_ = false;
  std::map<std::string, KernelCounts> kernels_;
  std::map<std::string, uint64_t> calls_;
  std::set<std::string> executed_;
  std::string last_fault_;
};

}  // namespace emulator
