// Sparse matrices, their forms on the host, and the code that is generated for them there.
#include "bindings/bindings.h"
#include "core/errors.h"
#include "core/sparse/sparse_cost.h"
#include "cpu/generated_function.h"

namespace pk::bindings {
namespace {

using Integers = py::array_t<int64_t, py::array::c_style>;

std::shared_ptr<Sparse> make_csr(int64_t rows, int64_t columns, const py::object& given_starts,
                                 const py::object& given_indices, const py::array& values) {
  const auto integers = [](const py::object& given) {
    return calling_python([&] { return Integers(given); });
  };
  const Integers row_starts = integers(given_starts), indices = integers(given_indices);
  const DType dtype = take_dtype(values.dtype(), "SparseMatrix", "data");
  check_csr_sizes(rows, row_starts.size(), indices.size(), values.size());
  const py::array dense = calling_python([&] { return py::array::ensure(values, py::array::c_style); });
  if (!dense) throw std::bad_alloc();
  const WithoutGil without_gil;
  return std::make_shared<HostCsr>(rows, columns, dtype, indices.size(), row_starts.data(), indices.data(),
                                   dense.data());
}

py::tuple csr_arrays(const Sparse& matrix) {
  const auto on_host = [&] {
    const WithoutGil without_gil;
    return matrix.to_csr();
  }();
  const HostCsr& csr = *on_host;
  const auto copy = [](DType dtype, int64_t count, const void* data) {
    py::array array = new_array(numpy_dtype(dtype), {count});
    std::copy_n(static_cast<const char*>(data), array.nbytes(), static_cast<char*>(array.mutable_data()));
    return array;
  };
  return py::make_tuple(copy(csr.dtype(), csr.entries(), csr.values()),
                        copy(csr.index_dtype(), csr.entries(), csr.indices()),
                        copy(csr.index_dtype(), csr.rows() + 1, csr.row_starts()));
}

std::shared_ptr<Sparse> sparse_to_host(const Sparse& matrix, bool finds_structure) {
  const std::shared_ptr<const HostCsr> csr = matrix.to_csr();
  return std::const_pointer_cast<Sparse>(finds_structure ? in_fastest_form(*csr) : csr);
}

std::shared_ptr<Sparse> pattern_of(const Sparse& matrix) {
  return std::const_pointer_cast<Sparse>(matrix.pattern());
}

std::shared_ptr<GeneratedCode> wrap_function(uintptr_t address, py::object owner) {
  return std::make_shared<cpu::GeneratedFunction>(reinterpret_cast<cpu::GeneratedFunction::Function>(address),
                                                  kept_alive(std::move(owner)));
}

}  // namespace

void bind_sparse(py::module_& module) {
  py::class_<Sparse, std::shared_ptr<Sparse>>(module, "Sparse")
      .def(py::init(&make_csr))
      .def("arrays", &csr_arrays)
      .def("pattern", &pattern_of, py::call_guard<WithoutGil>())
      .def_property_readonly("nbytes", &Sparse::bytes)
      .def_property_readonly("form", &Sparse::form)
      .def_property_readonly("cycles", &product_cycles);
  py::class_<GeneratedCode, std::shared_ptr<GeneratedCode>>(module, "GeneratedCode");
  module.def("sparse_to_host", &sparse_to_host, py::call_guard<WithoutGil>());
  module.def("wrap_function", &wrap_function);
}

}  // namespace pk::bindings
