// Releasing and taking the GIL, in a way that survives the end of the program.
//
// Once Python is finalizing, a daemon thread that asks for the GIL never gets it. Python 3.14 leaves that
// thread asleep. Older ones call pthread_exit, which unwinds our frames: it aborts the process inside a
// destructor, and elsewhere frees objects without the GIL. So we put such a thread to sleep too. Use these in
// place of pybind11's gil_scoped_release and gil_scoped_acquire.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <memory>

namespace pk::bindings {

[[noreturn]] void sleep_for_ever();

// For anything that may wait for the GIL, as Python code and NumPy's copies do.
template <class Action>
auto calling_python(const Action& action) {
  try {
    return action();
  } catch (const std::exception&) {
    throw;
  } catch (...) {  // Only pthread_exit's unwinding is no std::exception.
    sleep_for_ever();
  }
}

class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* outer_;
};

// On any thread, whether or not it has the GIL.
void with_gil(const std::function<void()>& action);

// A reference that any thread may drop, with or without the GIL. At the end of the program it is leaked.
std::shared_ptr<void> kept_alive(pybind11::object owner);

}  // namespace pk::bindings
