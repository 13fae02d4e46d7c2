// The elementwise interpreter. Each thread runs a postfix expression over one chunk of a row, so that a chain
// of ops passes over memory once. The top of the stack is in registers, and the rest in
// shared memory, where it can be indexed.
#define PK_LONG_FUNCTION PK_DEVICE  // by_call makes the calls.

#include "cuda/arguments/map.h"
#include "cuda/primitives/indexing.cuh"
#include "cuda/primitives/memory.cuh"
#include "cuda/primitives/opcodes.cuh"

namespace pk::cuda {

template <class Op, class T, class... Rest>
__device__ __noinline__ T by_call(T x, Rest... rest) {
  return compute(Op{}, x, rest...);
}

// The kernel holds each opcode once for each element of a chunk, so only the short ones are inlined.
template <class Op, class... Ts>
PK_DEVICE auto evaluate(Op code, Ts... values) {
  if constexpr (Op::kTrait == Trait::Cheap || Op::kTrait == Trait::Test || Op::kArity == 3 ||
                std::is_same_v<Op, op::ReluBackward>) {
    return compute(code, values...);
  } else {
    return by_call<Op>(values...);
  }
}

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
      const bool pushes = instruction.opcode == Opcode::Load || instruction.opcode == Opcode::Constant;
      if (pushes && i > 0) store(below_top(++depth_), top_);
      switch (instruction.opcode) {
#define PK_CASE(code, ...)            \
  case Opcode::code:                  \
    execute(op::code{}, instruction); \
    break;
        PK_EACH_OPCODE(PK_CASE)
        default:
          __builtin_unreachable();
      }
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

  PK_DEVICE void execute(op::Load, const MapInstruction& instruction) {
    const MapOperand& input = map_.inputs[instruction.input];
    if (input.dtype == DType::Bool) return read<Bool>(input);
    if constexpr (std::is_same_v<Stored, int32_t>) {
      if (input.dtype == DType::Int8) return read<int8_t>(input);
    } else if constexpr (std::is_same_v<Stored, float>) {
      if (input.dtype == DType::Float16) return read<Half>(input);
      if (input.dtype == DType::BFloat16) return read<BFloat>(input);
    } else if constexpr (kIsComplex<Stored>) {
      if (input.dtype == DType::Float32 || input.dtype == DType::Float64)
        return read<decltype(T::real)>(input);
    }
    // The earlier part of a long expression leaves its result unrounded.
    return kIsNarrow<Stored> && input.dtype == DType::Float32 ? read<T>(input) : read<Stored>(input);
  }

  PK_DEVICE void execute(op::Constant, const MapInstruction& instruction) {
    set_top([&](int) { return value_of<T>(instruction.argument); });
  }

  PK_DEVICE void execute(op::Scale, const MapInstruction& instruction) {
    set_top([&](int i) { return scaled(value_of<T>(instruction.argument), top_[i]); });
  }

  template <class Op>
  PK_DEVICE void execute(Op code, const MapInstruction&) {
    if constexpr (!Op::template kTakes<T>) {
      return;  // check_operands has refused it.
    } else if constexpr (Op::kArity == 1) {
      set_top([&](int i) { return evaluate(code, top_[i]); });
    } else if constexpr (Op::kArity == 2) {
      const Values first = pop();
      set_top([&](int i) { return evaluate(code, first[i], top_[i]); });
    } else {
      const Values second = pop(), first = pop();
      set_top([&](int i) { return evaluate(code, first[i], second[i], top_[i]); });
    }
  }

  template <class Function>
  PK_DEVICE void set_top(const Function& element) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) top_[i] = element(i);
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
