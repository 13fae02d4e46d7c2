#include "bindings/gil.h"

#include <unistd.h>

#include <utility>

namespace pk::bindings {
namespace {

thread_local PyThreadState* released = nullptr;  // By the innermost WithoutGil.

struct HeldGil {
  // Once Python has finalized, PyGILState_Ensure would crash looking for this thread's state.
  PyThreadState* const known = Py_IsInitialized() ? nullptr : std::exchange(released, nullptr);
  PyGILState_STATE before{};

  HeldGil() {
    if (known)
      calling_python([&] { PyEval_RestoreThread(known); });
    else
      before = calling_python([] { return PyGILState_Ensure(); });
  }
  ~HeldGil() {
    if (known)
      released = PyEval_SaveThread();
    else
      PyGILState_Release(before);
  }
};

}  // namespace

void sleep_for_ever() {
  for (;;) pause();
}

WithoutGil::WithoutGil() : outer_(std::exchange(released, PyEval_SaveThread())) {}

WithoutGil::~WithoutGil() {
  calling_python([&] { PyEval_RestoreThread(std::exchange(released, outer_)); });
}

void with_gil(const std::function<void()>& action) {
  const HeldGil held;
  calling_python(action);
}

std::shared_ptr<void> kept_alive(pybind11::object owner) {
  return {owner.release().ptr(), [](PyObject* object) {
            if (Py_IsInitialized()) with_gil([object] { Py_XDECREF(object); });
          }};
}

}  // namespace pk::bindings
