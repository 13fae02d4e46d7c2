#include "bindings/intake.h"

#include <cmath>

#include "bindings/gil.h"
#include "core/errors.h"

namespace pk::bindings {
namespace {

constexpr int kFirstUserType = 256, kHalfType = 23;  // NumPy's type numbers.

void check_rank(size_t rank, const char* op, const char* argument) {
  if (rank > kMaxRank)
    throw ValueError(op, ": ", argument, " has ", rank, " dimensions, but at most ", kMaxRank,
                     " are supported");
}

}  // namespace

std::string shown(py::handle object) {
  return calling_python([&] { return py::repr(object); }).cast<std::string>();
}

DType take_dtype(const py::dtype& dtype, const char* op, const char* argument) {
  constexpr char kinds[kDTypeCount + 1] = "biiffccf?i";
  if (dtype.num() >= kFirstUserType && dtype.equal(numpy_dtype(DType::BFloat16))) return DType::BFloat16;
  const char kind = dtype.kind();
  const int64_t size = dtype.itemsize();
  const bool swapped = dtype.byteorder() == (PY_LITTLE_ENDIAN ? '>' : '<');
  for (int i = 0; i < kDTypeCount && !swapped && dtype.num() < kFirstUserType; ++i)
    if (kind == kinds[i] && size == size_of(static_cast<DType>(i))) return static_cast<DType>(i);
  throw TypeError(op, ": ", argument, " is ",
                  calling_python([&] { return py::str(dtype); }).cast<std::string>(),
                  swapped ? ", which is not in this machine's byte order" : ", which is not a supported type",
                  "; convert it with .astype(), for instance to float32");
}

Array take_array(const py::array& array, const char* op, const char* argument) {
  Array result;  // Braces would clear all of its shape and strides.
  result.tensor.dtype = take_dtype(array.dtype(), op, argument);
  result.data = static_cast<char*>(const_cast<void*>(array.data()));
  check_rank(array.ndim(), op, argument);
  for (int axis = 0; axis < array.ndim(); ++axis) {
    result.tensor.shape.push_back(array.shape()[axis]);
    result.tensor.strides.push_back(array.strides()[axis]);
  }
  result.tensor.note_address(result.address());
  return result;
}

py::array new_array(const py::dtype& dtype, const Dims& shape) {
  static_assert(std::is_same_v<Py_intptr_t, int64_t>);
  const auto& numpy = py::detail::npy_api::get();
  PyObject* array = numpy.PyArray_NewFromDescr_(numpy.PyArray_Type_, dtype.inc_ref().ptr(), shape.size(),
                                                shape.begin(), nullptr, nullptr, 0, nullptr);
  if (!array) throw py::error_already_set();
  return py::reinterpret_steal<py::array>(array);
}

Scalar take_scalar(py::handle number, const char* op, const char* argument) {
  if (!PyFloat_Check(number.ptr()) && PyIndex_Check(number.ptr())) {
    const long long whole = calling_python([&] { return PyLong_AsLongLong(number.ptr()); });
    if (!PyErr_Occurred()) return Scalar::of(whole);
    PyErr_Clear();
  }
  const Py_complex value = calling_python([&] { return PyComplex_AsCComplex(number.ptr()); });
  if (PyErr_Occurred()) {
    PyErr_Clear();
    throw TypeError(op, ": ", argument, " is ", shown(number), ", but must be a number");
  }
  const bool is_whole = std::abs(value.real) < 0x1p63 && value.real == std::trunc(value.real);
  return {value.real, value.imag, is_whole ? static_cast<int64_t>(value.real) : 0, is_whole};
}

int64_t take_integer(py::handle number, const char* op, const char* argument) {
  const long long value = calling_python([&] { return PyLong_AsLongLong(number.ptr()); });
  if (!PyErr_Occurred()) return value;
  const bool too_large = PyErr_ExceptionMatches(PyExc_OverflowError);
  PyErr_Clear();
  if (too_large)
    throw ValueError(op, ": ", argument, " has the value ", shown(number), ", which is too large");
  throw TypeError(op, ": ", argument, " has the value ", shown(number), ", but takes only integers");
}

Dims take_dims(py::handle sizes, const char* op, const char* argument) {
  if (!PySequence_Check(sizes.ptr()) || PyUnicode_Check(sizes.ptr()))
    throw TypeError(op, ": ", argument, " is ", shown(sizes), ", but must be a sequence of integers");
  const py::tuple items = py::reinterpret_borrow<py::object>(sizes);
  check_rank(items.size(), op, argument);
  Dims dims;
  for (py::handle size : items) dims.push_back(take_integer(size, op, argument));
  return dims;
}

py::dtype numpy_dtype(DType dtype) {
  return with_type(dtype, [](auto zero) {
    using T = decltype(zero);
    if constexpr (std::is_same_v<T, BFloat16>) {
      return py::dtype::from_args(py::module_::import("ml_dtypes").attr("bfloat16"));
    } else if constexpr (std::is_same_v<T, Float16>) {
      return py::dtype(kHalfType);
    } else {
      return py::dtype::of<std::conditional_t<std::is_same_v<T, Bool>, bool, T>>();
    }
  });
}

py::tuple to_tuple(const Dims& dims) {
  py::tuple result(dims.size());
  for (int axis = 0; axis < dims.size(); ++axis) result[axis] = py::int_(dims[axis]);
  return result;
}

}  // namespace pk::bindings
