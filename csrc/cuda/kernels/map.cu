// The one elementwise kernel. Each thread runs a postfix expression over one chunk of a row, so that a chain
// of ops passes over memory once, and memory bounds it. The top of the stack is in registers, and the rest in
// shared memory, where it can be indexed.
#include "cuda/arguments/elementwise.h"
#include "cuda/primitives/activations.cuh"
#include "cuda/primitives/indexing.cuh"
#include "cuda/primitives/memory.cuh"

namespace pk::cuda {

template <class Stored>
class Evaluation {
  using T = Wide<Stored>;
  static constexpr int kCount = kChunkSize<Stored>;
  using Values = Vector<T, kCount>;

 public:
  PK_DEVICE Evaluation(const MapArguments& map, uint64_t chunk) : map_(map), row_(chunk) {
    column_ = take_digit(row_, map.chunks_per_row) * kCount;
    count_ = static_cast<int>(min(int64_t{kCount}, map.row_length - column_));
  }

  PK_DEVICE void run() {
#pragma unroll 1
    for (int i = 0; i < map_.instruction_count; ++i) {
      const MapInstruction& instruction = map_.program[i];
      if (arity_of(instruction.opcode) == 0 && i > 0) store(below_top(++depth_), top_);
      execute(instruction);
    }
    with_type(map_.out.dtype, [&](auto zero) { write<decltype(zero)>(map_.out); });
  }

 private:
  static PK_DEVICE Values* below_top(int depth) {
    return reinterpret_cast<Values*>(dynamic_shared_memory()) + (depth - 1) * kMapThreads + threadIdx.x;
  }
  PK_DEVICE Values pop() { return load<Values>(below_top(depth_--)); }

  PK_DEVICE char* start_of(const MapOperand& operand) const {
    return address_of(row_, map_.rows, operand.rows) + column_ * operand.step;
  }

  template <class From>
  PK_DEVICE void read(const MapOperand& input) {
    const char* const start = start_of(input);
    Vector<From, kCount> items;
    if (input.in_chunks && count_ == kCount) {
      items = load<Vector<From, kCount>>(start);
    } else if (input.step == 0) {
      const From item = load<From>(start);
#pragma unroll
      for (int i = 0; i < kCount; ++i) items[i] = item;
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) items[i] = load<From>(start + min(i, count_ - 1) * input.step);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) top_[i] = convert<T>(items[i]);
  }

  template <class To>
  PK_DEVICE void write(const MapOperand& out) const {
    char* const start = start_of(out);
    Vector<To, kCount> items;
#pragma unroll
    for (int i = 0; i < kCount; ++i) items[i] = convert<To>(top_[i]);
    if (out.in_chunks && count_ == kCount) return store(start, items);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      if (i < count_) store(start + i * out.step, items[i]);
  }

  template <class Function>
  PK_DEVICE void unary(const Function& function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) top_[i] = function(top_[i]);
  }

  template <class Function>
  PK_DEVICE void binary(const Function& function) {
    const Values first = pop();
#pragma unroll
    for (int i = 0; i < kCount; ++i) top_[i] = function(first[i], top_[i]);
  }

  PK_DEVICE void execute(const MapInstruction& instruction) {
    const T argument = value_of<T>(instruction.argument);
    switch (instruction.opcode) {
      case Opcode::Load: {
        const MapOperand& input = map_.inputs[instruction.input];
        if (input.dtype == DType::Bool) return read<Bool>(input);
        if constexpr (std::is_same_v<Stored, int32_t>) {
          if (input.dtype == DType::Int8) return read<int8_t>(input);
        } else if constexpr (std::is_same_v<Stored, float>) {
          if (input.dtype == DType::Float16) return read<Half>(input);
          if (input.dtype == DType::BFloat16) return read<BFloat>(input);
        }
        // The earlier part of a long expression leaves its result unrounded.
        return kIsNarrow<Stored> && input.dtype == DType::Float32 ? read<T>(input) : read<Stored>(input);
      }
      case Opcode::Constant:
        return unary([&](T) { return argument; });
      case Opcode::Scale:
        return unary([&](T x) { return scaled(argument, x); });
      case Opcode::Square:
        return unary([](T x) { return times(x, x); });
      case Opcode::IsFinite:
        return unary([](T x) { return convert<T>(int32_t{is_zero(minus(x, x))}); });
      case Opcode::Add:
        return binary([](T x, T y) { return plus(x, y); });
      case Opcode::Sub:
        return binary([](T x, T y) { return minus(x, y); });
      case Opcode::Mul:
        return binary([](T x, T y) { return times(x, y); });
      case Opcode::Equal:
        return binary([](T x, T y) { return convert<T>(int32_t{are_equal(x, y)}); });
      case Opcode::Where: {
        const Values chosen = pop(), test = pop();
#pragma unroll
        for (int i = 0; i < kCount; ++i) top_[i] = is_zero(test[i]) ? top_[i] : chosen[i];
        return;
      }
      case Opcode::Div:
        if constexpr (!std::is_integral_v<T>) binary([](T x, T y) { return over(x, y); });
        return;
      default:
        if constexpr (std::is_floating_point_v<T>) execute_on_floats(instruction.opcode);
    }
  }

  PK_DEVICE void execute_on_floats(Opcode opcode) {
    switch (opcode) {
      case Opcode::Sqrt:
        return unary([](T x) { return sqrt(x); });
      case Opcode::Exp:
        return unary([](T x) { return exp(x); });
      case Opcode::Log:
        return unary([](T x) { return log(x); });
      case Opcode::Relu:
        return unary([](T x) { return relu(x); });
      case Opcode::Tanh:
        return unary([](T x) { return tanh(x); });
      case Opcode::Sigmoid:
        return unary([](T x) { return sigmoid(x); });
      case Opcode::Gelu:
        return unary([](T x) { return gelu(x); });
      case Opcode::Maximum:
        return binary([](T x, T y) { return (y > x) | (y != y) ? y : x; });
      case Opcode::Minimum:
        return binary([](T x, T y) { return (y < x) | (y != y) ? y : x; });
      case Opcode::Quantize:
        return unary([](T x) { return quantized(x); });
      case Opcode::ReluBackward:
        return binary([](T dy, T y) { return y <= 0 ? T{} : dy; });
      case Opcode::TanhBackward:
        return binary([](T dy, T y) { return dy * (1 - y * y); });
      case Opcode::SigmoidBackward:
        return binary([](T dy, T y) { return dy * y * (1 - y); });
      default:
        return binary([](T dy, T x) { return dy * gelu_slope(x); });
    }
  }

  const MapArguments& map_;
  uint64_t row_;
  int64_t column_;
  int count_, depth_ = 0;
  Values top_{};
};

#define PK_MAP(name, T)                                                            \
  PK_KERNEL(map_##name, kMapThreads, MapArguments) {                               \
    if (is_halted(arguments.halt) || thread_in_grid() >= arguments.chunks) return; \
    Evaluation<T>(arguments, thread_in_grid()).run();                              \
  }
PK_EACH_NUMBER(PK_MAP)

}  // namespace pk::cuda
