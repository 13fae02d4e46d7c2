// The entry points behind counters.py. The real driver has none of them.
#include "driver/scheduling.h"

namespace emulator {
namespace {

// Work that is only submitted has not been counted yet.
void finish_everything() {
  for (const auto& [handle, context] : driver().contexts.objects) finish_all(*context);
}

// The text lasts until this thread's next question. It is null in a forked child.
const char* answer(const std::function<std::string()>& question) {
  thread_local std::string text;
  return enter(nullptr, [&] { text = question(); }, false) == CUDA_SUCCESS ? text.c_str() : nullptr;
}

}  // namespace

EXPORTED Status pykernelsEmulatorReset(int samples_blocks) {
  const auto reset = [=] {
    finish_everything();
    driver().counters.reset(samples_blocks);
  };
  return enter(nullptr, reset, false);
}

EXPORTED Status pykernelsEmulatorStop() {
  const auto stop = [] {
    finish_everything();
    driver().counters.stop();
  };
  return enter(nullptr, stop, false);
}

// Returns the setting that it replaces.
EXPORTED int pykernelsEmulatorZeroNewMemory(int wanted) {
  bool setting = wanted;
  enter(nullptr, [&] { std::swap(setting, driver().memory.zeroes_new_memory); }, false);
  return setting;
}

EXPORTED const char* pykernelsEmulatorCounts() {
  return answer([] {
    finish_everything();
    return driver().counters.counts_as_json();
  });
}

EXPORTED const char* pykernelsEmulatorExecutedKernels() {
  return answer([] {
    finish_everything();
    return driver().counters.executed_kernels_as_json();
  });
}

EXPORTED const char* pykernelsEmulatorLastFault() {
  return answer([] { return driver().counters.last_fault(); });
}

}  // namespace emulator
