// Runs an opcode's arithmetic on Symbols, and so gives it as LLVM IR, for staged expressions.
#include <cinttypes>
#include <cstdio>

#include "cpu/kernels/opcodes.h"
#include "cpu/kernels/symbol.h"

namespace pk::cpu::PK_ISA {

Trace& Trace::current() {
  thread_local Trace trace;
  return trace;
}

int Trace::name(std::string text) {
  names_.push_back(std::move(text));
  return static_cast<int>(names_.size()) - 1;
}

// Each use puts the type where the `?` is.
int Trace::whole(int64_t value) { return name("splat (? " + std::to_string(value) + ")"); }

int Trace::number(double value) {
  char text[32];
  std::snprintf(text, sizeof text, "splat (? 0x%016" PRIX64 ")", bits_as<uint64_t>(value));
  return name(text);
}

int Trace::add(const char* pattern, const char* type, int a, int b, int c, const char* other_type) {
  const std::string own = "%$" + std::to_string(names_.size());
  lines_ += *pattern == '!' ? (++pattern, "") : own + " = ";
  for (; *pattern; ++pattern) {
    if (*pattern > '\5') {
      lines_ += *pattern;
    } else if (*pattern > '\3') {
      lines_ += std::string("<# x ") + (*pattern == '\4' ? type : other_type) + ">";
    } else {
      std::string value = names_[*pattern == '\1' ? a : *pattern == '\2' ? b : c];
      if (const size_t at = value.find('?'); at != value.npos) value.replace(at, 1, type);
      lines_ += value;
    }
  }
  lines_ += '\n';
  return name(own);
}

int Trace::call(const char* type, void* runner, void* function, int x, int y, int mask, int result) {
  const auto pointer = [&](void* address) {
    return name("inttoptr (i64 " + std::to_string(reinterpret_cast<uintptr_t>(address)) + " to ptr)");
  };
  const std::string label = "$" + std::to_string(names_.size());
  if (mask >= 0) {
    lines_ += "br label %" + label + "test\n" + label + "test:\n";
    const int any = add("call i1 @llvm.vector.reduce.or(<# x i1> \1)", type, mask);
    add(("!br i1 \1, label %" + label + "rare, label %" + label + "end\n" + label + "rare:").c_str(), type,
        any);
  }
  add("!store \4 \1, ptr %spare_x, align 8\nstore \4 \2, ptr %spare_y, align 8", type, x, y);
  add("!call void \1(ptr \2, i64 #, ptr %spare_x, ptr %spare_y)", type, pointer(runner), pointer(function));
  const int found = add("load \4, ptr %spare_x, align 8", type, x);
  if (mask < 0) return found;
  const int mixed = add("select <# x i1> \1, \4 \2, \4 \3", type, mask, found, result);
  lines_ += "br label %" + label + "end\n" + label + "end:\n";
  return add(("phi \4 [\1, %" + label + "rare], [\2, %" + label + "test]").c_str(), type, mixed, result);
}

std::string Trace::finish(const char* type, int result) {
  add("!%$result = bitcast \4 \1 to \4", type, result);
  names_.clear();
  return std::exchange(lines_, {});
}

namespace {

template <class Op, class T, class... Symbols>
Symbol<T> traced(Symbol<T> x, Symbols... others) {
  if constexpr (kGoesOneByOne<Op, T>) {
    if constexpr (Op::kArity == 1) return called<T>([](T a, T) { return one_by_one(Op{}, a); }, x, x);
    if constexpr (Op::kArity == 2)
      return called<T>([](T a, T b) { return one_by_one(Op{}, a, b); }, x, others...);
  } else if constexpr (kGoesOnElements<Op, T>) {
    return on_elements(Op{}, x, others...);
  } else {
    return on_vectors(Op{}, x, others...);
  }
}

template <class Op, class T>
std::string llvm_for() {
  if constexpr (Op::kArity == 0 || std::is_same_v<Op, op::Scale> || !Op::template kTakes<T>) {
    return "";
  } else {
    const auto operand = [](const char* name) { return Symbol<T>(Trace::current().name(name), nullptr); };
    const Symbol<T> a = operand("%$a"), b = operand("%$b"), c = operand("%$c");
    if constexpr (Op::kArity == 1) return Trace::current().finish(kLlvmType<T>, traced<Op>(a).id);
    if constexpr (Op::kArity == 2) return Trace::current().finish(kLlvmType<T>, traced<Op>(a, b).id);
    if constexpr (Op::kArity == 3) return Trace::current().finish(kLlvmType<T>, traced<Op>(a, b, c).id);
  }
}

}  // namespace

std::string llvm_of(Opcode opcode, DType dtype) {
  return with_number_type(dtype, [&](auto zero) -> std::string {
    using T = decltype(zero);
    if constexpr (kIsComplex<T>) {
      return "";
    } else {
#define PK_TRACER(code, ...) llvm_for<op::code, T>,
      constexpr std::string (*kTracers[])() = {PK_EACH_OPCODE(PK_TRACER)};
      return kTracers[static_cast<int>(opcode)]();
    }
  });
}

}  // namespace pk::cpu::PK_ISA
