// The elementwise kernel, for any strides and types. It runs a postfix expression over a tile that fits the
// first-level cache, one instruction at a time, so that each instruction is a plain vector loop and a chain
// passes over memory once. Contiguous operands are read and written where they lie. One that repeats, as a
// value for each channel does, is spread out once by each thread.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/map_steps.h"
#include "cpu/kernels/walk.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

template <class T>
class MapLaunch final : public Launch {
 public:
  MapLaunch(const Map& map, const Tensors& inputs, const Tensor& out) {
    for (const Instruction& instruction : map.program)
      program_.push_back({instruction, step_function<T>(instruction.opcode), instruction.argument.as<T>()});
    const Axes order = out.axes_by_stride();
    for (const Tensor& input : inputs) add_operand(input.broadcast_to(out.shape), order);
    add_operand(out, order);
    threads_ = map_threads(map, out.elements() * sizeof(T));
    for (size_t i = 0; i < inputs.size(); ++i) {
      const int64_t period = operands_[i].walk.period();
      if (period > kLongestPeriod || 4 * threads_ * (period + kTile) > out.elements()) continue;
      operands_[i].period = period, operands_[i].spread_at = spread_size_;
      spread_size_ += round_up(period + kTile, kLanes<T>);
    }
  }

  void run(char* const* pointers, char*, const Stream&) const override {
    const int64_t size = operands_.back().walk.size();
    parallel_ranges(ceil_div(size, kTile), threads_, [&](int64_t first, int64_t end) {
      const T* const spread = spread_size_ ? spread_out(pointers) : nullptr;
      for (int64_t at = first * kTile; at < end * kTile; at += kTile)
        run_tile(pointers, spread, at, std::min(kTile, size - at));
    });
  }

  std::string kernel() const override { return "map"; }

 private:
  static constexpr int64_t kTile = kMapTileBytes / sizeof(T), kLongestPeriod = 8 * kTile;

  struct Step : Instruction {
    StepFunction<T> function;
    T number;
  };

  struct Operand {
    Walk walk;
    DType dtype;
    bool is_direct;                     // It can be used through a T*.
    int64_t period = 0, spread_at = 0;  // Set if it is spread out.

    T* in_place(char* base, int64_t first, int64_t count) const {
      return is_direct ? walk.template contiguous<T>(base, first, count) : nullptr;
    }
  };

  void add_operand(const Tensor& tensor, const Axes& order) {
    const bool is_t = with_type(tensor.dtype, [](auto zero) { return std::is_same_v<decltype(zero), T>; });
    operands_.push_back({Walk(tensor, order), tensor.dtype, is_t && tensor.aligned});
  }

  static const T* fetch(const Operand& input, char* base, int64_t first, int64_t count, T* spare) {
    if (const T* in_place = input.in_place(base, first, count)) return in_place;
    if constexpr (std::is_same_v<T, int32_t>) {
      if (input.dtype == DType::Int8)
        return input.walk.template read<int8_t>(base, first, count, spare), spare;
    }
    if constexpr (kIsComplex<T>) {
      if (is_float(input.dtype))
        return input.walk.template read<typename T::value_type>(base, first, count, spare), spare;
    }
    input.dtype == DType::Bool ? input.walk.template read<Bool>(base, first, count, spare)
                               : input.walk.read_wide(base, first, count, spare);
    return spare;
  }

  const T* spread_out(char* const* pointers) const {
    T* const spread = reinterpret_cast<T*>(thread_scratch(spread_size_ * sizeof(T)));
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Operand& input = operands_[i];
      if (input.period) fetch(input, pointers[i], 0, input.period + kTile, spread + input.spread_at);
    }
    return spread;
  }

  void run_tile(char* const* pointers, const T* spread, int64_t first, int64_t count) const {
    alignas(64) char storage[kMaxStackDepth][kMapTileBytes];
    const T* stack[kMaxStackDepth + 2] = {};
    const Operand& out = operands_.back();
    char* const out_base = pointers[operands_.size() - 1];
    T* const out_in_place = out.in_place(out_base, first, count);
    int depth = 0;
    for (const Step& instruction : program_) {
      depth -= arity_of(instruction.opcode);
      T* to = out_in_place && &instruction == &program_.back() ? out_in_place
                                                               : reinterpret_cast<T*>(storage[depth]);
      if (instruction.opcode == Opcode::Load) {
        const Operand& input = operands_[instruction.argument.whole];
        stack[depth] = input.period ? spread + input.spread_at + first % input.period
                                    : fetch(input, pointers[instruction.argument.whole], first, count, to);
      } else {
        instruction.function(count, to, stack[depth], stack[depth + 1], stack[depth + 2], instruction.number);
        stack[depth] = to;
      }
      ++depth;
    }
    if (stack[0] == out_in_place) return;
    with_type(out.dtype,
              [&](auto zero) { out.walk.template write<decltype(zero)>(out_base, first, count, stack[0]); });
  }

  std::vector<Step> program_;
  std::vector<Operand> operands_;
  int64_t spread_size_ = 0;
  int threads_;
};

}  // namespace

LaunchPtr prepare(const Map& map, const Tensors& inputs, const Tensor& out) {
  if (LaunchPtr flat = prepare_flat(map, inputs, out)) return flat;
  return with_number_type(map.dtype, [&](auto zero) -> LaunchPtr {
    return std::make_unique<MapLaunch<decltype(zero)>>(map, inputs, out);
  });
}

}  // namespace pk::cpu::PK_ISA
