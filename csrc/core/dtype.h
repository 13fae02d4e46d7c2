// Element types, and the step from one known at run time to a C++ type.
#pragma once

#include <complex>
#include <cstdint>
#include <ostream>

#include "core/codes.h"
#include "core/narrow.h"

namespace pk {

constexpr int kDTypeCount = 10;

constexpr const char* name_of(DType dtype) {
  constexpr const char* names[] = {"bool",      "int32",      "int64",   "float32",  "float64",
                                   "complex64", "complex128", "float16", "bfloat16", "int8"};
  return names[static_cast<int>(dtype)];
}

constexpr int64_t size_of(DType dtype) {
  constexpr int64_t sizes[] = {1, 4, 8, 4, 8, 8, 16, 2, 2, 1};
  return sizes[static_cast<int>(dtype)];
}

constexpr bool is_integer(DType dtype) { return dtype == DType::Int32 || dtype == DType::Int64; }
constexpr bool is_narrow(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }
// The type that arithmetic on `dtype` is done in.
constexpr DType wide_type(DType dtype) {
  return is_narrow(dtype) ? DType::Float32 : dtype == DType::Int8 ? DType::Int32 : dtype;
}
constexpr bool is_float(DType dtype) { return wide_type(dtype) == DType::Float32 || dtype == DType::Float64; }
constexpr bool is_complex(DType dtype) { return dtype == DType::Complex64 || dtype == DType::Complex128; }

inline std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

// Calls `function` with a zero of the C++ type that `dtype` names.
template <class Function>
decltype(auto) with_type(DType dtype, Function&& function) {
  switch (dtype) {
    case DType::Bool:
      return function(Bool{});
    case DType::Int32:
      return function(int32_t{});
    case DType::Int64:
      return function(int64_t{});
    case DType::Float32:
      return function(float{});
    case DType::Float64:
      return function(double{});
    case DType::Complex64:
      return function(std::complex<float>{});
    case DType::Float16:
      return function(Float16{});
    case DType::BFloat16:
      return function(BFloat16{});
    case DType::Int8:
      return function(int8_t{});
    default:
      return function(std::complex<double>{});
  }
}

// The same, with the type that arithmetic on `dtype` is done in, which for bool is int32.
template <class Function>
decltype(auto) with_number_type(DType dtype, Function&& function) {
  return with_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    return function(
        std::conditional_t<kIsNarrow<T>, float, std::conditional_t<sizeof(T) == 1, int32_t, T>>{});
  });
}

template <class T>
constexpr bool kIsComplex = false;
template <class T>
constexpr bool kIsComplex<std::complex<T>> = true;

// A Python number. Whole numbers are kept apart, since a double cannot hold every int64.
struct Scalar {
  double real = 0, imag = 0;
  int64_t whole = 0;
  bool is_whole = true;

  static Scalar of(int64_t value) { return {static_cast<double>(value), 0, value, true}; }
  bool is_zero() const { return real == 0 && imag == 0; }
  bool is_one() const { return real == 1 && imag == 0; }

  template <class T>
  T as() const {
    if constexpr (kIsComplex<T>) {
      return T(static_cast<typename T::value_type>(real), static_cast<typename T::value_type>(imag));
    } else if constexpr (std::is_integral_v<T>) {
      return static_cast<T>(whole);
    } else {
      return static_cast<T>(real);
    }
  }
};

}  // namespace pk
