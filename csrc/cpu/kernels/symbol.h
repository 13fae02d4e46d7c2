// A value that stands for a vector in LLVM IR. Computing with it adds lines to this thread's Trace.
//
// In those lines `#` is the number of lanes, and `$` begins each name. Whoever uses them replaces both.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels/lanes.h"

namespace pk::cpu::PK_ISA {

class Trace {
 public:
  static Trace& current();

  // Gives the number of a new value. In `pattern`, \1 to \3 are the values a to c, and \4 and \5 the types.
  int add(const char* pattern, const char* type, int a, int b = 0, int c = 0, const char* other_type = "");
  int name(std::string text);
  int number(double value);
  int whole(int64_t value);
  // `runner` is `call_each`. With a mask, the call is made only if one of its lanes is set.
  int call(const char* type, void* runner, void* function, int x, int y, int mask = -1, int result = -1);
  std::string finish(const char* type, int result);

 private:
  std::vector<std::string> names_;
  std::string lines_;
};

template <class T>
constexpr const char* kLlvmType = std::is_same_v<T, bool>     ? "i1"
                                  : std::is_same_v<T, float>  ? "float"
                                  : std::is_same_v<T, double> ? "double"
                                  : sizeof(T) == 4            ? "i32"
                                                              : "i64";

template <class T>
struct Symbol {
  static constexpr bool kIsFloat = std::is_floating_point_v<T>;
  int id;

  Symbol(T value = {})
      : id(kIsFloat ? Trace::current().number(static_cast<double>(value))
                    : Trace::current().whole(static_cast<int64_t>(value))) {}
  Symbol(int number, std::nullptr_t) : id(number) {}

  template <class Result = T>
  static Symbol<Result> emit(const char* pattern, int a, int b = 0, int c = 0) {
    return {Trace::current().add(pattern, kLlvmType<T>, a, b, c, kLlvmType<Result>), nullptr};
  }

#define PK_OPERATOR(symbol, Result, on_floats, on_integers)                                        \
  friend Symbol<Result> operator symbol(Symbol a, Symbol b) {                                      \
    return emit<Result>(kIsFloat ? on_floats " \4 \1, \2" : on_integers " \4 \1, \2", a.id, b.id); \
  }
  PK_OPERATOR(+, T, "fadd", "add")
  PK_OPERATOR(-, T, "fsub", "sub")
  PK_OPERATOR(*, T, "fmul", "mul")
  PK_OPERATOR(/, T, "fdiv", "sdiv")
  PK_OPERATOR(&, T, "", "and")
  PK_OPERATOR(|, T, "", "or")
  PK_OPERATOR(^, T, "", "xor")
  PK_OPERATOR(<<, T, "", "shl")
  PK_OPERATOR(==, bool, "fcmp oeq", "icmp eq")
  PK_OPERATOR(!=, bool, "fcmp une", "icmp ne")
  PK_OPERATOR(<, bool, "fcmp olt", "icmp slt")
  PK_OPERATOR(<=, bool, "fcmp ole", "icmp sle")
  PK_OPERATOR(>, bool, "fcmp ogt", "icmp sgt")
  PK_OPERATOR(>=, bool, "fcmp oge", "icmp sge")
#undef PK_OPERATOR
  friend Symbol operator>>(Symbol a, Symbol b) {
    return emit(std::is_signed_v<T> ? "ashr \4 \1, \2" : "lshr \4 \1, \2", a.id, b.id);
  }
  friend Symbol operator-(Symbol x) { return emit("fneg \4 \1", x.id); }

  // Integers wrap round in LLVM IR, as these do in arithmetic.h.
  friend Symbol plus(Symbol a, Symbol b) { return a + b; }
  friend Symbol minus(Symbol a, Symbol b) { return a - b; }
  friend Symbol times(Symbol a, Symbol b) { return a * b; }
  friend Symbol shifted_left(Symbol a, Symbol b) { return a << b; }

  friend Symbol abs(Symbol x) { return emit("call \4 @llvm.fabs(\4 \1)", x.id); }
  friend Symbol ceil(Symbol x) { return emit("call \4 @llvm.ceil(\4 \1)", x.id); }
  friend Symbol floor(Symbol x) { return emit("call \4 @llvm.floor(\4 \1)", x.id); }
  friend Symbol rint(Symbol x) { return emit("call \4 @llvm.rint(\4 \1)", x.id); }
  friend Symbol sqrt(Symbol x) { return emit("call \4 @llvm.sqrt(\4 \1)", x.id); }
  friend Symbol trunc(Symbol x) { return emit("call \4 @llvm.trunc(\4 \1)", x.id); }
  friend Symbol copysign(Symbol x, Symbol y) {
    return emit("call \4 @llvm.copysign(\4 \1, \4 \2)", x.id, y.id);
  }
  friend Symbol multiply_add(Symbol a, Symbol b, Symbol c) {
    return kIsGeneric ? a * b + c : emit("call \4 @llvm.fma(\4 \1, \4 \2, \4 \3)", a.id, b.id, c.id);
  }
  friend Symbol select(Symbol<bool> mask, Symbol if_true, Symbol if_false) {
    return emit("select <# x i1> \1, \4 \2, \4 \3", mask.id, if_true.id, if_false.id);
  }
};

template <class T>
struct Lanes<Symbol<T>> {
  using Element = T;
  using Bits = Symbol<Unsigned<T>>;
};

template <class To, class T>
To reinterpreted(Symbol<T> value) {
  return Symbol<T>::template emit<ElementOf<To>>("bitcast \4 \1 to \5", value.id);
}

template <class Function, class... Singles>
Symbol<float> in_double(const Function& function, Symbol<float> first, Singles... others) {
  const auto wide = [](Symbol<float> x) { return Symbol<float>::emit<double>("fpext \4 \1 to \5", x.id); };
  return Symbol<double>::emit<float>("fptrunc \4 \1 to \5", function(wide(first), wide(others)...).id);
}

// What generated code calls for the functions that take one element at a time.
template <class T>
void call_each(T (*function)(T, T), int64_t count, T* x, const T* y) {
  for (int64_t i = 0; i < count; ++i) x[i] = function(x[i], y[i]);
}

template <class T>
Symbol<T> called(T (*function)(T, T), Symbol<T> x, Symbol<T> y, int mask = -1, int result = -1) {
  return {Trace::current().call(kLlvmType<T>, reinterpret_cast<void*>(call_each<T>),
                                reinterpret_cast<void*>(function), x.id, y.id, mask, result),
          nullptr};
}

template <class T>
Symbol<T> patched(Symbol<bool> is_rare, Symbol<T> result, T (*function)(T, T), Symbol<T> x, Symbol<T> y) {
  return called(function, x, y, is_rare.id, result.id);
}

}  // namespace pk::cpu::PK_ISA
