#include "cpu/player.h"

#include <time.h>

#include <utility>

#include "core/errors.h"

namespace pk::cpu {
namespace {

constexpr Stream kNoStream;

double value_at(const char* pointer, DType dtype) {
  return with_type(dtype, [&](auto zero) -> double {
    using T = decltype(zero);
    const T value = *reinterpret_cast<const T*>(pointer);
    if constexpr (std::is_arithmetic_v<T>) {
      return static_cast<double>(value);
    } else if constexpr (kIsNarrow<T>) {
      return value.widened();
    } else {
      throw TypeError("until: a ", dtype, " value cannot be compared");
    }
  });
}

// Polls after every slow round, but reads the clock ever less often while rounds are quick.
class Pace {
 public:
  void end_round(int64_t round, const Poll& poll) {
    if (round & skipped_) return;
    const int64_t now = tick();
    skipped_ = now == last_ ? (2 * skipped_ + 1) % kMostSkipped : 0;
    if (std::exchange(last_, now) != now) poll();
  }

 private:
  static constexpr int64_t kMostSkipped = 256;

  // It moves on every few milliseconds.
  static int64_t tick() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * 1'000'000'000 + now.tv_nsec;
  }

  int64_t skipped_ = 0, last_ = tick();
};

[[noreturn]] void blame(const Script::Call& call, const ValueError& error) {
  throw ValueError(call.label.c_str(), ": ", error.what());
}

// A short body with no loop in it, and its addresses worked out once for all rounds.
class BoundBody {
 public:
  // False if the body is not such a one.
  bool bind(const Script::Step* first, const Script::Step* end, char* const* blocks) {
    char** next = pointers_;
    for (; first != end; ++first) {
      if (end_ == std::end(calls_)) return false;
      if (const auto* exit = std::get_if<Script::Exit>(first)) {
        *end_++ = {nullptr, nullptr, nullptr, nullptr, exit->condition.in(blocks)};
        continue;
      }
      const auto* call = std::get_if<Script::Call>(first);
      if (!call || call->operands.size() > size_t(std::end(pointers_) - next)) return false;
      *end_++ = {call->launch.get(), next, call->workspace.in(blocks), call, nullptr};
      for (const Address& operand : call->operands) *next++ = operand.in(blocks);
    }
    return true;
  }

  // False if it left by an exit.
  bool run() const {
    const Bound* bound = calls_;
    try {
      for (; bound != end_; ++bound) {
        if (bound->launch) {
          bound->launch->run(bound->pointers, bound->workspace, kNoStream);
        } else if (*bound->condition) {
          return false;
        }
      }
    } catch (const ValueError& error) {
      blame(*bound->call, error);
    }
    return true;
  }

 private:
  struct Bound {
    const Launch* launch;  // Null for an exit, which has only a condition.
    char* const* pointers;
    char* workspace;
    const Script::Call* call;
    const char* condition;
  };

  Bound calls_[64], *end_ = calls_;
  char* pointers_[256];
};

struct Run {
  const std::vector<Script::Step>& steps;
  char* const* blocks;
  const Poll& poll;

  // False if it left by an exit.
  bool run_steps(size_t first, size_t end) const {
    for (size_t step = first; step < end;) {
      if (const auto* loop = std::get_if<Script::Loop>(&steps[step])) {
        if (!run_bound_loop(*loop, step + 1)) repeat(*loop, [&] { return run_steps(step + 1, loop->end); });
        step = loop->end;
      } else if (const auto* exit = std::get_if<Script::Exit>(&steps[step])) {
        if (*exit->condition.in(blocks)) return false;
        ++step;
      } else {
        run_call(std::get<Script::Call>(steps[step++]));
      }
    }
    return true;
  }

  void run_call(const Script::Call& call) const {
    try {
      call.run(blocks, kNoStream);
    } catch (const ValueError& error) {
      blame(call, error);
    }
  }

  __attribute__((noinline)) bool run_bound_loop(const Script::Loop& loop, size_t first) const {
    BoundBody body;
    if (!body.bind(steps.data() + first, steps.data() + loop.end, blocks)) return false;
    repeat(loop, [&] { return body.run(); });
    return true;
  }

  template <class Body>
  void repeat(const Script::Loop& loop, const Body& body) const {
    int64_t& count = *reinterpret_cast<int64_t*>(loop.count.in(blocks));
    const char* const watched = loop.stop ? loop.stop->address.in(blocks) : nullptr;
    Pace pace;
    count = 0;
    for (int64_t round = 0, rounds = loop.rounds; round < rounds;) {
      if (!body()) return;
      count = ++round;
      if (watched && !(value_at(watched, loop.stop->dtype) >= loop.stop->below)) return;
      pace.end_round(round, poll);
    }
  }
};

}  // namespace

void play(const Script& script, char* const* blocks, const Poll& poll) {
  Run{script.steps(), blocks, poll}.run_steps(0, script.steps().size());
}

}  // namespace pk::cpu
