// A plan's list of launches and loops, and what runs it from first to last with no Python in between.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "core/launch.h"

namespace pk {

// A place in one of the blocks of memory that a run is given: the arena, an input, a constant, ...
struct Address {
  int block;
  int64_t offset;

  char* in(char* const* blocks) const { return blocks[block] + offset; }
};

// Ends a loop once the value at `address` is NaN or under `below`.
struct StopRule {
  Address address;
  DType dtype;
  double below;
};

class Script {
 public:
  struct Call {
    std::shared_ptr<const Launch> launch;
    std::vector<Address> operands;
    Address workspace;
    std::string label;

    void run(char* const* blocks, const Stream& stream) const;
  };
  // Its body is the steps after it, up to `end`. The int64 at `count` holds how many rounds have ended.
  struct Loop {
    int64_t rounds;
    Address count;
    std::optional<StopRule> stop;
    size_t end;
    bool has_exit = false;
  };
  // Leaves the innermost loop at once if the bool at `condition` is true. That round is not counted.
  struct Exit {
    Address condition;
  };
  using Step = std::variant<Call, Loop, Exit>;

  void add_call(Call call);
  void begin_loop(int64_t rounds, Address count);
  void add_exit(Address condition);
  void end_loop(std::optional<StopRule> stop);

  const std::vector<Step>& steps() const { return steps_; }
  int blocks_needed() const { return blocks_needed_; }

 private:
  friend class TimedScript;

  void note(const Address& address);

  std::vector<Step> steps_;
  std::vector<size_t> open_loops_;
  int blocks_needed_ = 0;
};

// Called between the rounds of loops. It may throw, to end the run.
using Poll = std::function<void()>;

}  // namespace pk
