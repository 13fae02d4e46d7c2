// Runs a script on a GPU. Replay on the caller's stream is the reference. From their second run on, stretches
// that touch only the plan's own memory are launched as CUDA graphs. The context must be current.
#pragma once

#include "core/script.h"
#include "cuda/runtime/memory.h"
#include "cuda/watch.h"

namespace pk::cuda {

class Player {
 public:
  // Graphs may refer to the blocks that are `fixed`: those whose address is the same in every run.
  Player(std::shared_ptr<StreamOrder> stream_order, const Script& script, std::vector<bool> fixed);
  ~Player();

  // One at a time. It returns without waiting, but throws if it learns that a run has met a bad index.
  void run(char* const* blocks, CUstream stream, const Poll& poll);
  // Waits for every run, and throws if one has met a bad index.
  void synchronize();

  Context& context() const { return stream_order_->context(); }

 private:
  struct Node;
  struct Run;

  // Steps `may_be_skipped` if a loop around them can end early.
  std::vector<Node> build(size_t first, size_t end, int depth, bool may_be_skipped);
  void append(std::vector<Node>& nodes, Script::Call call, size_t step);
  Halt* halt() const { return halt_ ? reinterpret_cast<Halt*>(halt_->data()) : nullptr; }
  void raise_fault();

  std::shared_ptr<StreamOrder> stream_order_;
  Script script_;
  std::vector<bool> fixed_;
  std::vector<Node> nodes_;
  std::optional<Memory> halt_;
  std::optional<Watch> fault_watch_;
  bool can_halt_ = false;
};

}  // namespace pk::cuda
