// DLPack capsules, to and from plain descriptions. The structs are the standard's binary interface,
// version 1.
#include "bindings/bindings.h"
#include "core/errors.h"

namespace pk::bindings {
namespace {

struct Described {
  void* data;
  int32_t device_type, device_id, rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;  // Strides are in elements, and null for C order.
  uint64_t byte_offset;
};

struct Unversioned {
  static constexpr const char *kName = "dltensor", *kUsedName = "used_dltensor";
  Described tensor;
  void* manager;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  static constexpr const char *kName = "dltensor_versioned", *kUsedName = "used_dltensor_versioned";
  uint32_t major, minor;
  void* manager;
  void (*deleter)(Versioned*);
  uint64_t flags;
  Described tensor;
};

constexpr uint64_t kReadOnly = 1, kIsCopy = 2;
constexpr uint8_t kTypeCodes[kDTypeCount] = {6, 0, 0, 2, 2, 5, 5, 2, 4, 0};

DType type_of(const Described& tensor, const char* op, const char* argument) {
  for (int i = 0; i < kDTypeCount; ++i)
    if (tensor.type_code == kTypeCodes[i] && tensor.bits == 8 * size_of(static_cast<DType>(i)) &&
        tensor.lanes == 1)
      return static_cast<DType>(i);
  throw TypeError(op, ": ", argument, " has DLPack type code ", +tensor.type_code, " with ", +tensor.bits,
                  " bits, which is not a supported type; convert it, for instance to float32");
}

template <class Managed>
void release(void* pointer) {
  Managed* const managed = static_cast<Managed*>(pointer);
  if (managed->deleter) calling_python([&] { managed->deleter(managed); });
}

template <class Managed>
py::tuple consume(const py::capsule& capsule, const char* op, const char* argument) {
  Managed* const managed = capsule.get_pointer<Managed>();
  std::optional<bool> is_read_only;  // Before version 1 a capsule could not say.
  if constexpr (std::is_same_v<Managed, Versioned>) {
    if (managed->major != 1)
      throw TypeError(op, ": ", argument, " speaks DLPack ", managed->major, ", but only 1 is known");
    is_read_only = (managed->flags & (kReadOnly | kIsCopy)) != 0;  // A write to a copy would be lost.
  }
  const Described& tensor = managed->tensor;
  const DType dtype = type_of(tensor, op, argument);
  py::tuple shape(tensor.rank), strides(tensor.rank);
  for (int64_t axis = tensor.rank - 1, dense = 1; axis >= 0; dense *= tensor.shape[axis--]) {
    shape[axis] = tensor.shape[axis];
    strides[axis] = (tensor.strides ? tensor.strides[axis] : dense) * size_of(dtype);
  }
  PyCapsule_SetName(capsule.ptr(), Managed::kUsedName);
  return py::make_tuple(py::capsule(managed, &release<Managed>),
                        reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset, numpy_dtype(dtype),
                        shape, strides, is_read_only);
}

py::tuple read_capsule(const char* op, const char* argument, const py::object& given) {
  if (PyCapsule_IsValid(given.ptr(), Versioned::kName)) return consume<Versioned>(given, op, argument);
  if (PyCapsule_IsValid(given.ptr(), Unversioned::kName)) return consume<Unversioned>(given, op, argument);
  throw TypeError(op, ": ", argument, ".__dlpack__() gave ", shown(given), ", not an unused DLPack capsule");
}

template <class Managed>
struct Export {
  Managed managed{};
  Dims shape, strides;
  std::shared_ptr<void> keeper;
};

template <class Managed>
py::capsule make_capsule(py::object keeper, uintptr_t address, std::pair<int, int> device,
                         const py::dtype& numpy_type, py::handle shape, py::handle strides, bool is_copy) {
  const DType dtype = take_dtype(numpy_type, "__dlpack__", "the array");
  auto* const made = new Export<Managed>{{},
                                         take_dims(shape, "__dlpack__", "shape"),
                                         take_dims(strides, "__dlpack__", "strides"),
                                         kept_alive(std::move(keeper))};
  for (int64_t& stride : made->strides) stride /= size_of(dtype);
  if constexpr (std::is_same_v<Managed, Versioned>)
    made->managed.major = 1, made->managed.flags = is_copy ? kIsCopy : 0;
  made->managed.tensor = {reinterpret_cast<void*>(address),
                          device.first,
                          device.second,
                          made->shape.size(),
                          kTypeCodes[static_cast<int>(dtype)],
                          static_cast<uint8_t>(8 * size_of(dtype)),
                          1,
                          made->shape.begin(),
                          made->strides.begin(),
                          0};
  made->managed.manager = made;
  made->managed.deleter = [](Managed* managed) { delete static_cast<Export<Managed>*>(managed->manager); };
  return py::capsule(&made->managed, Managed::kName, [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, Managed::kName))
      release<Managed>(PyCapsule_GetPointer(capsule, Managed::kName));
  });
}

}  // namespace

void bind_dlpack(py::module_& module) {
  module.def("read_capsule", &read_capsule);
  module.def("make_capsule", &make_capsule<Unversioned>);
  module.def("make_versioned_capsule", &make_capsule<Versioned>);
}

}  // namespace pk::bindings
