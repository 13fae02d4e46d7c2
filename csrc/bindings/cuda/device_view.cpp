#include "bindings/cuda/device_view.h"

#include <list>

#include "core/errors.h"

namespace pk::bindings {
namespace {

using namespace cuda;

// Keeps other libraries' arrays alive until our work on them is done. The GIL guards it.
struct Held {
  Context& context;
  std::shared_ptr<Event> done;
  std::vector<std::shared_ptr<void>> keepers;
};

std::list<Held>& held() {
  static auto& list = *new std::list<Held>;
  return list;
}

void release_finished() {
  std::list<Held> finished;  // Destroyed last, since that runs Python code which may call us.
  for (auto each = held().begin(); each != held().end();) {
    const auto own = each++;
    if (!own->context.is_alive() || own->done->has_happened()) finished.splice(finished.end(), held(), own);
  }
}

template <class Item>
void add_once(std::vector<Item>& items, Item item) {
  if (std::find(items.begin(), items.end(), item) == items.end()) items.push_back(item);
}

// The ordering around one call. The context must be current.
class Loan {
 public:
  Loan(const char* op, const Context& context, const DeviceViews& views, CUstream stream)
      : context_(context), stream_(stream) {
    const bool is_captured = is_capturing(stream);
    for (const DeviceView* view : views) {
      // A graph cannot wait for work outside it, so the host does.
      if (view->memory && is_captured) view->memory->stream_order().wait();
      if (view->memory && !is_captured) add_once(stream_orders_, &view->memory->stream_order());
      if (view->memory && view->memory->is_exported()) add_once(producers_, CU_STREAM_LEGACY);
      if (view->producer) add_once(producers_, *view->producer);
    }
    // Ordering with the legacy stream would spoil another stream's capture.
    if (!is_captured && std::count(producers_.begin(), producers_.end(), CU_STREAM_LEGACY))
      check_stream(op, context, CU_STREAM_LEGACY);
    for (StreamOrder* stream_order : stream_orders_) stream_order->begin_use(stream);
    for (CUstream producer : producers_) follow(context, stream, producer);
  }

  void give_back() const {
    for (StreamOrder* stream_order : stream_orders_) stream_order->end_use(stream_);
    for (CUstream producer : producers_) follow(context_, producer, stream_);
  }

 private:
  const Context& context_;
  CUstream stream_;
  std::vector<StreamOrder*> stream_orders_;
  std::vector<CUstream> producers_;
};

Tensor describe(const char* op, const char* argument, const py::dtype& dtype, py::handle shape,
                py::handle strides, int64_t stride_unit) {
  Tensor tensor{take_dtype(dtype, op, argument), take_dims(shape, op, argument), {}};
  if (std::any_of(tensor.shape.begin(), tensor.shape.end(), [](int64_t size) { return size < 0; }))
    throw ValueError(op, ": ", argument, " has the shape ", tensor.shape);
  if (strides.is_none()) {
    for (int axis = 0; axis < tensor.rank(); ++axis) tensor.strides.push_back(1);
    return tensor.compacted();
  }
  tensor.strides = take_dims(strides, op, argument);
  if (tensor.strides.size() != tensor.rank())
    throw ValueError(op, ": ", argument, " has shape ", tensor.shape, " but strides ", tensor.strides);
  for (int64_t& stride : tensor.strides) stride *= stride_unit;
  return tensor;
}

DeviceView view_foreign(const char* op, const char* argument, py::object keeper, uintptr_t address,
                        const py::dtype& dtype, py::handle shape, py::handle strides, int64_t stride_unit,
                        bool is_read_only, std::optional<uintptr_t> producer, bool must_be_held) {
  DeviceView view;
  view.tensor = describe(op, argument, dtype, shape, strides, stride_unit);
  view.data = reinterpret_cast<char*>(address);
  view.tensor.note_address(view.address());
  view.is_read_only = is_read_only;
  view.keeper = kept_alive(std::move(keeper));
  view.must_be_held = must_be_held;
  if (producer) view.producer = as_stream(*producer);
  if (view.tensor.elements() == 0) return view;
  const Whereabouts found = locate(view.data);
  if (!found.is_reachable)
    throw ValueError(op, ": ", argument,
                     " says that it is on a GPU, but the driver does not know its address. It may have been "
                     "freed, or its context destroyed, or it may be system memory, which is not taken");
  view.device = found.device;
  // Memory from a pool has no context, so then its producer's stream decides.
  CUcontext owner = found.owner;
  const CUstream source = view.producer.value_or(CU_STREAM_LEGACY);
  if (!owner && source != CU_STREAM_LEGACY && source != CU_STREAM_PER_THREAD && !is_capturing(source))
    PK_CUDA(cuStreamGetCtx, source, &owner);
  if (owner) view.owner = &Context::of(owner);
  return view;
}

DeviceView allocate(std::shared_ptr<StreamOrder> stream_order, const py::int_& wanted, uintptr_t stream) {
  if (wanted > py::int_(INT64_MAX)) throw MemoryError("could not allocate ", shown(wanted), " bytes");
  const int64_t bytes = wanted.cast<int64_t>();
  DeviceView view;
  view.owner = &stream_order->context();
  view.device = view.owner->device();
  view.tensor = {DType::Bool, {bytes}, {1}};
  {
    const WithoutGil without_gil;
    const Entered entered(*view.owner);
    check_stream("allocating", *view.owner, as_stream(stream));
    view.memory = std::make_shared<Memory>(std::move(stream_order), bytes, as_stream(stream));
  }
  view.data = view.memory->data();
  return view;
}

DeviceView part_of(const DeviceView& whole, const py::dtype& dtype, py::handle shape, py::handle strides,
                   int64_t offset) {
  DeviceView view = whole;
  view.tensor = describe("DeviceArray", "the array", dtype, shape, strides, 1);
  view.data += offset;
  view.tensor.note_address(view.address());
  return view;
}

// Orders `stream` after our work on the array, for a consumer that is about to use it.
void lend(const DeviceView& view, std::optional<uintptr_t> stream) {
  if (stream) on_stream("DeviceArray", *view.owner, {&view}, as_stream(*stream), [] {});
  view.memory->note_export();
}

bool is_dense(const DeviceView& view) {
  const Tensor& tensor = view.tensor;
  if (tensor.elements() == 0) return true;
  for (int64_t axis = tensor.rank() - 1, stride = size_of(tensor.dtype); axis >= 0;
       stride *= tensor.shape[axis--])
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) return false;
  return tensor.vector_aligned;
}

}  // namespace

Context& context_of(const char* op, const py::sequence& names, const DeviceViews& views, Context* required) {
  Context* owner = required;
  int device = required ? required->device() : Context::kAnyDevice;
  int on_device = -1, in_context = -1;
  const auto name = [&](int index) { return index < 0 ? "the plan" : names[index].cast<std::string>(); };
  for (int i = 0; i < static_cast<int>(views.size()); ++i) {
    const DeviceView& view = *views[i];
    if (view.device == Context::kAnyDevice) continue;
    if (device == Context::kAnyDevice) device = view.device, on_device = i;
    if (view.device != device)
      throw TypeError(op, ": ", name(on_device), " is on cuda:", device, " but ", name(i),
                      " is on cuda:", view.device, "; move one so that they match");
    if (!owner && view.owner) owner = view.owner, in_context = i;
    if (view.owner && view.owner != owner) {
      throw ValueError(op, ": ", name(in_context), " and ", name(i),
                       " belong to different CUDA contexts on cuda:", device,
                       ", and neither can reach the other's memory. With PyCUDA, import "
                       "pycuda.autoprimaryctx instead of pycuda.autoinit");
    }
  }
  return owner ? *owner : Context::for_device(device);
}

DeviceView view_interface(const char* op, const char* argument, const py::object& array,
                          const py::object& interface, bool must_be_held) {
  constexpr int kRequired = 3;
  static const auto& keys =
      *new std::array<py::str, 6>{"typestr", "data", "shape", "strides", "stream", "mask"};
  py::handle items[6];
  for (int i = 0; i < 6; ++i) {
    PyObject* const item =
        PyDict_Check(interface.ptr()) ? PyDict_GetItem(interface.ptr(), keys[i].ptr()) : nullptr;
    if (!item && i < kRequired)
      throw TypeError(op, ": ", argument, "'s __cuda_array_interface__ has no ", shown(keys[i]));
    items[i] = item ? item : Py_None;
  }
  const auto& [typestr, data, shape, strides, stream, mask] = items;
  if (!mask.is_none()) throw TypeError(op, ": ", argument, " has a mask, which would be ignored");
  py::dtype dtype = py::dtype::from_args(py::reinterpret_borrow<py::object>(typestr));
  // The protocol has no name for bfloat16.
  if (dtype.kind() == 'V') {
    const py::object own = calling_python([&] { return py::getattr(array, "dtype", py::none()); });
    if (calling_python([&] { return py::str(own); }).attr("endswith")("bfloat16").cast<bool>())
      dtype = numpy_dtype(DType::BFloat16);
  }
  const auto number = [&](py::handle value) -> uintptr_t {
    const int64_t whole = value.is_none() ? 0 : take_integer(value, op, argument);
    if (whole < 0)
      throw ValueError(op, ": ", argument, "'s __cuda_array_interface__ has the address or stream ", whole);
    return whole;
  };
  const py::tuple memory = py::reinterpret_borrow<py::object>(data);
  return view_foreign(op, argument, array, number(memory[0]), dtype, shape, strides, 1,
                      memory[1].cast<bool>(), stream.is_none() ? std::nullopt : std::optional(number(stream)),
                      must_be_held);
}

void on_stream(const char* op, Context& context, const DeviceViews& views, CUstream stream,
               const std::function<void()>& work) {
  release_finished();
  Held holding{context, nullptr, {}};
  for (const DeviceView* view : views)
    if (view->must_be_held) holding.keepers.push_back(view->keeper);
  {
    const WithoutGil without_gil;
    const Entered entered(context);
    check_stream(op, context, stream);
    const Loan loan(op, context, views, stream);
    try {
      work();
    } catch (...) {
      clean_up(context, [&] { loan.give_back(); });
      throw;
    }
    loan.give_back();
    if (!holding.keepers.empty() && !is_capturing(stream))
      (holding.done = std::make_shared<Event>(context))->record(stream);
  }
  if (holding.done) held().push_back(std::move(holding));
}

void bind_device_views(py::module_& module) {
  constexpr auto kNotOwned = py::return_value_policy::reference;
  py::class_<Context, std::unique_ptr<Context, py::nodelete>>(module, "Context")
      .def_property_readonly("device", &Context::device)
      .def("assume_multiprocessors", &Context::assume_multiprocessors)
      .def(
          "prefer_kernel",
          [](Context& context, std::string kernel, std::optional<bool> allows_hopper) {
            context.set_preference({0, allows_hopper, std::move(kernel)});
          },
          py::arg("kernel"), py::arg("allows_hopper") = py::none())
      .def("kernels_used", &Context::kernels_used)
      .def("is_capturing", [](const Context& context, uintptr_t stream) {
        const Entered entered(context);
        return is_capturing(as_stream(stream));
      });
  py::class_<StreamOrder, std::shared_ptr<StreamOrder>>(module, "StreamOrder")
      .def(py::init([](Context& context) {
        const Entered entered(context);
        return std::make_shared<StreamOrder>(context);
      }));
  py::class_<DeviceView>(module, "DeviceView")
      .def_property_readonly("shape", [](const DeviceView& view) { return to_tuple(view.tensor.shape); })
      .def_property_readonly("strides", [](const DeviceView& view) { return to_tuple(view.tensor.strides); })
      .def_property_readonly("dtype", [](const DeviceView& view) { return numpy_dtype(view.tensor.dtype); })
      .def_property_readonly("address", &DeviceView::address)
      .def_property_readonly("is_dense", &is_dense)
      .def_readwrite("device", &DeviceView::device)
      .def_readonly("is_read_only", &DeviceView::is_read_only)
      .def("overlaps",
           [](const DeviceView& a, const DeviceView& b) {
             return overlap_of(a.tensor, a.address(), b.tensor, b.address()) != Overlap::None;
           })
      .def("overlaps_itself", [](const DeviceView& view) { return overlaps_itself(view.tensor); })
      .def("part", &part_of)
      .def("lend", &lend);
  module.def("view_foreign", &view_foreign);
  module.def("view_interface", &view_interface);
  module.def("allocate", &allocate);
  module.def("context_of", &context_of, kNotOwned);
  module.def("context_for_device", &Context::for_device, kNotOwned);
}

}  // namespace pk::bindings
