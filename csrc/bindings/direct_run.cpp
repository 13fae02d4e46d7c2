// The usual run on the CPU, with no Python at its boundary: dense, aligned, separate NumPy arrays. It
// declines anything else, and scheduler/runtime/ then copies those arrays or says what is wrong with them.
#include <cfloat>
#include <cmath>

#include "bindings/bindings.h"
#include "cpu/player.h"

namespace pk::bindings {
namespace {

using NumPy = py::detail::npy_api;

struct Span {
  const char *first, *end;

  bool meets(const Span& other) const { return std::max(first, other.first) < std::min(end, other.end); }
};

Span span_of(const py::array& array) {
  const char* first = static_cast<const char*>(array.data());
  return {first, first + array.nbytes()};
}

// An input or an output.
struct Port {
  py::str name;
  py::dtype dtype;
  Dims shape;
  int block;
  bool is_written;

  bool takes(py::handle object) const {
    if (Py_TYPE(object.ptr()) != NumPy::get().PyArray_Type_) return false;
    const auto* array = py::detail::array_proxy(object.ptr());
    const int flags = NumPy::NPY_ARRAY_C_CONTIGUOUS_ | NumPy::NPY_ARRAY_ALIGNED_ |
                      (is_written ? NumPy::NPY_ARRAY_WRITEABLE_ : 0);
    return (array->descr == dtype.ptr() || NumPy::get().PyArray_EquivTypes_(array->descr, dtype.ptr())) &&
           (array->flags & flags) == flags &&
           std::equal(shape.begin(), shape.end(), array->dimensions, array->dimensions + array->nd);
  }

  // A Python float, such as a learning rate, as a 0-d array. Anything else is returned as it is.
  py::object as_array(py::handle object) const {
    const bool takes_float = shape.empty() && dtype.kind() == 'f' && dtype.itemsize() >= 4;
    const double value =
        takes_float && PyFloat_CheckExact(object.ptr()) ? PyFloat_AS_DOUBLE(object.ptr()) : NAN;
    if (is_written || !(std::abs(value) <= FLT_MAX)) return py::reinterpret_borrow<py::object>(object);
    py::array array = new_array();
    if (dtype.itemsize() == sizeof(double)) {
      *static_cast<double*>(array.mutable_data()) = value;
    } else {
      *static_cast<float*>(array.mutable_data()) = static_cast<float>(value);
    }
    return std::move(array);
  }

  py::array new_array() const { return bindings::new_array(dtype, shape); }
};

using PortList = std::vector<std::tuple<py::str, py::dtype, py::object, int, bool>>;

std::vector<Port> take_ports(const PortList& list) {
  std::vector<Port> ports;
  for (const auto& [name, dtype, shape, block, is_written] : list)
    ports.push_back({name, dtype, take_dims(shape, "run", "a shape"), block, is_written});
  return ports;
}

class DirectRun {
 public:
  DirectRun(const Script& script, const std::vector<std::optional<py::array>>& blocks,
            std::vector<py::array> owned, const PortList& inputs, const PortList& outputs)
      : script_(script),
        owned_(std::move(owned)),
        inputs_(take_ports(inputs)),
        outputs_(take_ports(outputs)) {
    for (const auto& block : blocks)
      blocks_.push_back(block ? const_cast<char*>(span_of(*block).first) : nullptr);
    given_.reserve(inputs_.size() + outputs_.size());
  }

  // One at a time.
  py::object run(py::handle inputs, py::handle outputs) {
    given_.clear();  // A fork can leave some behind.
    const std::unique_ptr<DirectRun, void (*)(DirectRun*)> release_arrays(
        this, [](DirectRun* self) { self->given_.clear(); });
    if (!take_all(inputs_, inputs) || given_.size() < inputs_.size() || !take_all(outputs_, outputs))
      return py::none();
    py::dict results;
    auto next = given_.begin() + inputs_.size();
    for (const Port& port : outputs_) {
      const py::array result = next != given_.end() && next->port == &port ? next++->array : port.new_array();
      blocks_[port.block] = py::detail::array_proxy(result.ptr())->data;
      results[port.name] = result;
    }
    {
      const WithoutGil without_gil;
      cpu::play(script_, blocks_.data(), signal_poll());
    }
    return std::move(results);
  }

 private:
  struct Given {
    const Port* port;
    py::array array;  // Held, since another thread may change the caller's dict.
    Span span;
  };

  // False unless every array in `arrays` has a port, and can be used as it is.
  bool take_all(const std::vector<Port>& ports, py::handle arrays) {
    if (arrays.is_none()) return true;
    if (!PyDict_CheckExact(arrays.ptr())) return false;
    Py_ssize_t found = 0;
    for (const Port& port : ports) {
      PyObject* const object = PyDict_GetItem(arrays.ptr(), port.name.ptr());
      if (object && !take(port, port.as_array(object))) return false;
      found += object != nullptr;
    }
    return found == PyDict_Size(arrays.ptr());
  }

  bool take(const Port& port, py::handle object) {
    if (!port.takes(object)) return false;
    const auto array = py::reinterpret_borrow<py::array>(object);
    const Span span = span_of(array);
    for (const py::array& own : owned_)
      if (span.meets(span_of(own))) return false;
    for (const Given& other : given_)
      if ((port.is_written || other.port->is_written) && span.meets(other.span)) return false;
    blocks_[port.block] = const_cast<char*>(span.first);
    given_.push_back({&port, array, span});
    return true;
  }

  const Script& script_;
  std::vector<py::array> owned_;
  std::vector<Port> inputs_, outputs_;
  std::vector<char*> blocks_;
  std::vector<Given> given_;
};

}  // namespace

void bind_direct_run(py::module_& module) {
  py::class_<DirectRun>(module, "DirectRun")
      .def(py::init<const Script&, const std::vector<std::optional<py::array>>&, std::vector<py::array>,
                    const PortList&, const PortList&>(),
           py::keep_alive<1, 2>(), py::keep_alive<1, 3>())
      .def("run", &DirectRun::run);
}

}  // namespace pk::bindings
