// Turns Python's arrays, numbers and shapes into the core's descriptors.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/tensor.h"

namespace pk::bindings {

namespace py = pybind11;

struct Array {
  Tensor tensor;
  char* data;

  int64_t address() const { return reinterpret_cast<int64_t>(data); }
};

// `op` and `argument` are for the error message.
Array take_array(const py::array& array, const char* op, const char* argument);
DType take_dtype(const py::dtype& dtype, const char* op, const char* argument);
Scalar take_scalar(py::handle number, const char* op, const char* argument);
int64_t take_integer(py::handle number, const char* op, const char* argument);
Dims take_dims(py::handle sizes, const char* op, const char* argument);

py::dtype numpy_dtype(DType dtype);
// In C order, and not filled.
py::array new_array(const py::dtype& dtype, const Dims& shape);
py::tuple to_tuple(const Dims& dims);
std::string shown(py::handle object);

}  // namespace pk::bindings
