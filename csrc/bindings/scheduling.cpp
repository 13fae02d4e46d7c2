// What the passes and `profile` need: the load at each command, the search for an order, and timed scripts.
#include <chrono>

#include "bindings/bindings.h"
#include "core/planning/load_profile.h"
#include "core/planning/ordering.h"
#include "core/timed_script.h"

namespace pk::bindings {
namespace {

using BufferList = std::vector<std::pair<int64_t, std::vector<int>>>;

std::vector<SharedBuffer> take_buffers(const BufferList& list) {
  std::vector<SharedBuffer> buffers;
  for (const auto& [bytes, users] : list) buffers.push_back({bytes, users});
  return buffers;
}

std::vector<int> order(const std::vector<std::vector<int>>& earlier, const BufferList& arena,
                       const BufferList& others) {
  return order_commands(earlier, take_buffers(arena), take_buffers(others));
}

double time_on_host(const std::function<void()>& work, const Stream&) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

void bind_scheduling(py::module_& module) {
  py::class_<LoadProfile>(module, "LoadProfile")
      .def(py::init<int64_t>())
      .def("add",
           [](LoadProfile& load, int64_t first, int64_t end, int64_t bytes) { load.add(first, end, bytes); })
      .def("highest",
           [](const LoadProfile& load, int64_t first, int64_t end) { return load.highest(first, end); });
  module.def("order_commands", &order, py::call_guard<WithoutGil>());
  py::class_<TimedScript>(module, "TimedScript")
      .def_property_readonly("script", &TimedScript::script)
      .def("take_seconds", &TimedScript::take_seconds);
  module.def("timed_on_host", [](const Script& script) { return TimedScript(script, time_on_host); });
}

}  // namespace pk::bindings
