// The elementwise kernel for operands that lie as out does, or are one value. Where each step finds its
// operands is settled beforehand, and what depends only on single values is computed as one. So a short
// vector, as in a solver's loop, costs a few nanoseconds.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/map_steps.h"
#include "cpu/kernels/walk.h"

namespace pk::cpu::PK_ISA {
namespace {

// One of the launch's operands, or else a tile of scratch.
struct Place {
  static constexpr int kScratch = -1;

  int operand = kScratch;
  int tile = 0;
  bool is_single = false;
};

template <class T>
struct Step {
  StepFunction<T> function;
  Place to, from[3];
  T number;
};

template <class T>
std::vector<Step<T>> steps_of(const Map& map, const std::vector<bool>& is_single) {
  std::vector<Step<T>> steps;
  std::vector<Place> stack;
  for (const Instruction& instruction : map.program) {
    if (instruction.opcode == Opcode::Load) {
      const auto input = static_cast<int>(instruction.argument.whole);
      stack.push_back({input, 0, is_single[input]});
      continue;
    }
    const int arity = arity_of(instruction.opcode), depth = static_cast<int>(stack.size()) - arity;
    Step<T> step{step_function<T>(instruction.opcode),
                 {Place::kScratch, depth, true},
                 {},
                 instruction.argument.as<T>()};
    for (int i = 0; i < arity; ++i)
      step.from[i] = stack[depth + i], step.to.is_single &= step.from[i].is_single;
    for (int i = 0; i < arity && !step.to.is_single; ++i) {
      if (!step.from[i].is_single) continue;
      if (const auto direct = step_function<T>(instruction.opcode, i ? Single::Second : Single::First)) {
        step.function = direct;
        continue;
      }
      const Place spread{Place::kScratch, depth + i, false};
      steps.push_back({step_function<T>(Opcode::Load, Single::First), spread, {step.from[i]}, {}});
      step.from[i] = spread;
    }
    stack.resize(depth);
    stack.push_back(step.to);
    steps.push_back(step);
  }
  const Place result = stack.back(), out{static_cast<int>(is_single.size()) - 1, 0, is_single.back()};
  if (steps.empty() || (result.is_single && !out.is_single && map.program.size() > 1)) {
    steps.push_back({step_function<T>(Opcode::Load, result.is_single ? Single::First : Single::Neither),
                     out,
                     {result},
                     {}});
  } else {
    steps.back().to = out;
  }
  return steps;
}

template <class T>
class OneStepLaunch final : public Launch {
 public:
  OneStepLaunch(const Step<T>& step, int64_t size) : step_(step), size_(size) {
    for (Place& unused : step_.from) unused.operand = std::max(unused.operand, 0);
  }

  void run(char* const* pointers, char*, const Stream&) const override {
    const auto at = [&](const Place& place) { return reinterpret_cast<T*>(pointers[place.operand]); };
    step_.function(size_, at(step_.to), at(step_.from[0]), at(step_.from[1]), at(step_.from[2]),
                   step_.number);
  }

  std::string kernel() const override { return "map"; }

 private:
  Step<T> step_;
  int64_t size_;
};

template <class T>
class FlatLaunch final : public Launch {
 public:
  FlatLaunch(std::vector<Step<T>> steps, int64_t size, int threads)
      : steps_(std::move(steps)), size_(size), threads_(threads) {}

  void run(char* const* pointers, char*, const Stream&) const override {
    if (size_ <= kTile) return run_tile(pointers, 0, size_);
    parallel_ranges(ceil_div(size_, kTile), threads_, [&](int64_t first, int64_t end) {
      for (int64_t at = first * kTile; at < end * kTile; at += kTile)
        run_tile(pointers, at, std::min(kTile, size_ - at));
    });
  }

  std::string kernel() const override { return "map"; }

 private:
  static constexpr int64_t kTile = kMapTileBytes / sizeof(T);

  PK_INLINE void run_tile(char* const* pointers, int64_t first, int64_t count) const {
    alignas(64) char scratch[kMaxStackDepth][kMapTileBytes];
    const auto at = [&](const Place& place) {
      if (place.operand == Place::kScratch) return reinterpret_cast<T*>(scratch[place.tile]);
      return reinterpret_cast<T*>(pointers[place.operand]) + (place.is_single ? 0 : first);
    };
    for (const Step<T>& step : steps_)
      step.function(step.to.is_single ? 1 : count, at(step.to), at(step.from[0]), at(step.from[1]),
                    at(step.from[2]), step.number);
  }

  std::vector<Step<T>> steps_;
  int64_t size_;
  int threads_;
};

}  // namespace

LaunchPtr prepare_flat(const Map& map, const Tensors& inputs, const Tensor& out) {
  const DType dtype = map.dtype;
  if (size_of(dtype) < 4) return nullptr;
  const Axes order = out.axes_by_stride();
  std::vector<bool> is_single;
  for (size_t i = 0; i <= inputs.size(); ++i) {
    const Tensor& operand = i < inputs.size() ? inputs[i] : out;
    is_single.push_back(operand.elements() == 1);
    if (operand.dtype != dtype || !operand.aligned) return nullptr;
    if (!is_single[i] && !Walk(operand.broadcast_to(out.shape), order).is_contiguous(size_of(dtype)))
      return nullptr;
  }
  return with_number_type(dtype, [&](auto zero) -> LaunchPtr {
    using T = decltype(zero);
    std::vector<Step<T>> steps = steps_of<T>(map, is_single);
    const int threads = map_threads(map, out.elements() * sizeof(T));
    if (steps.size() == 1 && threads == 1)
      return std::make_unique<OneStepLaunch<T>>(steps[0], out.elements());
    return std::make_unique<FlatLaunch<T>>(std::move(steps), out.elements(), threads);
  });
}

}  // namespace pk::cpu::PK_ISA
