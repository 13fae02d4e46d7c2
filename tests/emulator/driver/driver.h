// The driver's state, and what every entry point does on the way in and out.
#pragma once

#include "driver/objects.h"
#include "machine/counters.h"
#include "machine/global_memory.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace emulator {

Handle new_handle();

template <class T>
struct Handles {
  Handle add(std::shared_ptr<T> object) {
    return objects.emplace(new_handle(), std::move(object)).first->first;
  }

  const std::shared_ptr<T>& at(Handle handle, Status otherwise = CUDA_ERROR_INVALID_HANDLE) const {
    const auto found = objects.find(handle);
    require(found != objects.end(), otherwise);
    return found->second;
  }

  void remove(Handle handle) { require(objects.erase(handle), CUDA_ERROR_INVALID_HANDLE); }

  void remove_all_in(const Context& context) {
    for (auto next = objects.begin(); next != objects.end();) {
      next = next->second->context == &context ? objects.erase(next) : std::next(next);
    }
  }

  std::map<Handle, std::shared_ptr<T>> objects;
};

// The card that is emulated.
struct Card {
  int arch, count, multiprocessors;
  uint64_t memory_bytes;
  uint32_t max_shared_bytes;  // For one block, with the attribute set.
  bool reads_pageable_memory, has_pools;
};

constexpr uint32_t kDefaultSharedBytes = 48 << 10;
constexpr std::array<uint32_t, 3> kMaxBlock = {1024, 1024, 64}, kMaxGrid = {INT32_MAX, 65535, 65535};

struct Driver {
  std::optional<Card> card;  // Set by cuInit.
  GlobalMemory memory;
  Counters counters;
  Handles<Context> contexts;
  Handles<Module> modules;
  Handles<KernelFunction> functions;
  Handles<Stream> streams;
  Handles<Event> events;
  Handles<int> pools;  // Each holds its device.
  Handles<Graph> graphs;
  Handles<ExecutableGraph> executable_graphs;
  std::vector<std::shared_ptr<Capture>> captures;  // Those in progress.
};

struct HostThread {
  const uint64_t id = new_handle();
  std::vector<Context*> contexts;
  CaptureMode capture_mode = CaptureMode::global;
};

Driver& driver();
HostThread& this_thread();

// These two fail if the context is destroyed or has had a fault.
Context& usable(Context& context);
Context& current_context();

// For work in a stream, whose memory may be gone by the time that it runs.
std::byte* reach(uint64_t address, size_t bytes);

void check_device(int device);
void report(const Error& error);

// Runs `body` under the driver's one lock, and turns an Error into its status. Only a named call is counted.
Status enter(const char* name, const Action& body, bool needs_initialization = true);

template <class T, class Value>
void put(T* output, Value value) {
  require(output);
  *output = T(value);
}

}  // namespace emulator
