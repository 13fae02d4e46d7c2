// float32 and float64, which are multiplied as they are stored.
#include "cpu/kernels/gemm_format.h"

namespace pk::cpu::PK_ISA {
namespace {

template <class T>
constexpr Format<T> format_of() {
  Format<T> format = make_format<FloatMath<T>, Singles<T>>();
  format.over_b_in_place = format.over_packed_b;
  format.lanewise = lanewise_kernel_for<FloatMath<T>>;
  format.wide_kernel = wide_kernel_for<FloatMath<T>>;
  return format;
}

template <class T>
constexpr Format<T> kFormat = format_of<T>();

}  // namespace

const Format<float>& float32_format() { return kFormat<float>; }
const Format<double>& float64_format() { return kFormat<double>; }

}  // namespace pk::cpu::PK_ISA
