// Prepare, then launch. `prepare` checks a call and chooses its kernel without seeing an address; the
// Launch that it returns only runs. An eager call does both, and a plan keeps the Launch.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "core/operation.h"

namespace pk {

// Where a launch goes on a GPU. The CPU ignores it.
struct Stream {
  void* handle = nullptr;
  void* halt = nullptr;   // A plan's flag on the device. While it is raised, kernels do nothing.
  int step = 0;           // Which of the plan's steps this is, for a kernel that raises the flag.
  void* graph = nullptr;  // If it is set, kernels are added to this graph rather than launched.
};

// The addresses for one launch. Only an unusually long list allocates.
class PointerList {
 public:
  explicit PointerList(size_t count) : spilled_(count > kInline ? count : 0) {}
  char** data() { return spilled_.empty() ? inline_ : spilled_.data(); }
  char*& operator[](size_t i) { return data()[i]; }

 private:
  static constexpr size_t kInline = 32;
  char* inline_[kInline];
  std::vector<char*> spilled_;
};

// Puts a product's second input, once, into the form that its kernel reads.
class WeightPacker {
 public:
  virtual ~WeightPacker() = default;
  virtual int64_t packed_bytes() const = 0;
  // So many at the start hold every weight as it was, and zeros. The rest are computed from them.
  virtual int64_t moved_bytes() const { return packed_bytes(); }
  // `packed` is aligned to kWorkspaceAlignment.
  virtual void pack(const char* weights, char* packed) const = 0;
};

class Launch {
 public:
  virtual ~Launch() = default;

  // `pointers` holds the address of each input's first element, then each result's. `workspace` is aligned to
  // kWorkspaceAlignment.
  virtual void run(char* const* pointers, char* workspace, const Stream& stream) const = 0;
  // As run, but beta scales `residual`, which has out's strides. Only for a launch that takes one.
  virtual void run_with_residual(char* const*, const char* /* residual */, char*, const Stream&) const {
    throw std::logic_error("this launch takes no residual");
  }
  virtual bool takes_residual() const { return false; }
  virtual int64_t workspace_bytes() const { return 0; }
  // Null unless the operation allowed packing and it pays. Then `run` must be given the packed weights.
  virtual const WeightPacker* packer() const { return nullptr; }
  // Whether it can raise a Stream's flag.
  virtual bool checks_indices() const { return false; }
  // Whether it heeds a Stream's graph. Another library's launches do not.
  virtual bool joins_graphs() const { return true; }
  // The kernel that was chosen, for people to read.
  virtual std::string kernel() const = 0;
};

using LaunchPtr = std::unique_ptr<Launch>;

class NothingToDo final : public Launch {
 public:
  void run(char* const*, char*, const Stream&) const override {}
  std::string kernel() const override { return "nothing"; }
};

// Both ends of a copy move by a number of bytes for each round that a loop has ended.
struct RoundStep {
  int64_t from, to;
};
using RoundSteps = SmallVector<RoundStep, kMaxRoundAxes>;

class Backend {
 public:
  virtual ~Backend() = default;

  // The operands have been checked. Those of a plain copy may be misaligned; all others are aligned. No input
  // overlaps a result, except that those of a Map, Softmax or Scan, and a RowNorm's or Scatter's x or dy, may
  // be identical to the first. It is never given a RoundCopy or a Reserve.
  virtual LaunchPtr prepare(const Operation& operation, const Tensors& inputs, Outs outs) const = 0;
  // The launch's pointers are `from`, a count for each step, and `to`. The two are apart, and not empty.
  virtual LaunchPtr prepare_moving_copy(const Tensor& from, const Tensor& to,
                                        const RoundSteps& steps) const = 0;
};

// Takes operands of any alignment and overlap, and copies only those that the back end cannot take.
LaunchPtr prepare(const Backend& backend, const Operation& operation, const Tensors& inputs, Outs outs);

}  // namespace pk
