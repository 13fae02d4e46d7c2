// Copies and fills. A call returns as early as the real one may, which depends on the kind of host memory.
#include <algorithm>
#include <cstring>

#include "driver/scheduling.h"

namespace emulator {
namespace {

void check_range(uint64_t address, size_t bytes) {
  const Allocation* const found = driver().memory.find(address);
  if (found && found->holds(address, bytes)) return;
  fail(CUDA_ERROR_INVALID_VALUE, "the range of %zu bytes at 0x%lx %s", bytes, address,
       driver().memory.explain(address).c_str());
}

bool is_pinned(const void* host) {
  const auto address = reinterpret_cast<uint64_t>(host);
  require(host && !GlobalMemory::is_device_address(address));
  return driver().memory.find(address);
}

void wait(Stream& stream) {
  finish(submit(stream, nullptr));
  usable(*stream.context);
}

void copy_within(Stream& stream, uint64_t target, uint64_t source, size_t bytes) {
  if (bytes == 0) return;
  check_range(target, bytes);
  check_range(source, bytes);
  submit(stream, [=] { std::memmove(reach(target, bytes), reach(source, bytes), bytes); });
}

// Pageable memory is read before the call returns, but reaches the device only in stream order.
void copy_to_device(Stream& stream, uint64_t target, const void* source, size_t bytes) {
  if (bytes == 0) return;
  if (is_pinned(source)) return copy_within(stream, target, reinterpret_cast<uint64_t>(source), bytes);
  check_range(target, bytes);
  const char* const start = static_cast<const char*>(source);
  const bool is_read_late = stream.capture || driver().card->reads_pageable_memory;
  const auto staged = is_read_late ? nullptr : std::make_shared<std::string>(start, bytes);
  submit(stream, [=] { std::memcpy(reach(target, bytes), staged ? staged->data() : start, bytes); });
}

void copy_to_host(Stream& stream, void* target, uint64_t source, size_t bytes) {
  if (bytes == 0) return;
  if (is_pinned(target)) return copy_within(stream, reinterpret_cast<uint64_t>(target), source, bytes);
  check_range(source, bytes);
  submit(stream, [=] { std::memcpy(target, reach(source, bytes), bytes); });
  if (!stream.capture) wait(stream);
}

template <class T>
void fill(Stream& stream, uint64_t target, T value, size_t count) {
  if (count == 0) return;
  require(target % sizeof(T) == 0 && count <= SIZE_MAX / sizeof(T));
  check_range(target, count * sizeof(T));
  submit(stream, [=] { std::fill_n(reinterpret_cast<T*>(reach(target, count * sizeof(T))), count, value); });
}

}  // namespace

std::byte* reach(uint64_t address, size_t bytes) {
  const Allocation* const found = driver().memory.find(address);
  if (found && found->usable && found->holds(address, bytes)) return found->at(address);
  fail(CUDA_ERROR_ILLEGAL_ADDRESS, "a transfer of %zu bytes at 0x%lx %s", bytes, address,
       driver().memory.explain(address).c_str());
}

EXPORTED Status cuMemcpyHtoD_v2(uint64_t target, const void* source, size_t bytes) {
  return enter(__func__, [&] {
    Stream& stream = open_stream(kLegacyStream);
    wait(stream);
    copy_to_device(stream, target, source, bytes);
    if (bytes > 0 && is_pinned(source)) wait(stream);
  });
}

EXPORTED Status cuMemcpyDtoH_v2(void* target, uint64_t source, size_t bytes) {
  return enter(__func__, [&] {
    Stream& stream = open_stream(kLegacyStream);
    copy_to_host(stream, target, source, bytes);
    wait(stream);
  });
}

EXPORTED Status cuMemcpyDtoD_v2(uint64_t target, uint64_t source, size_t bytes) {
  return enter(__func__, [&] { copy_within(open_stream(kLegacyStream), target, source, bytes); });
}

EXPORTED Status cuMemcpyHtoDAsync_v2(uint64_t target, const void* source, size_t bytes, Handle stream) {
  return enter(__func__, [&] { copy_to_device(open_stream(stream), target, source, bytes); });
}

EXPORTED Status cuMemcpyDtoHAsync_v2(void* target, uint64_t source, size_t bytes, Handle stream) {
  return enter(__func__, [&] { copy_to_host(open_stream(stream), target, source, bytes); });
}

EXPORTED Status cuMemcpyDtoDAsync_v2(uint64_t target, uint64_t source, size_t bytes, Handle stream) {
  return enter(__func__, [&] { copy_within(open_stream(stream), target, source, bytes); });
}

EXPORTED Status cuMemsetD8_v2(uint64_t target, uint8_t value, size_t count) {
  return enter(__func__, [&] { fill(open_stream(kLegacyStream), target, value, count); });
}

EXPORTED Status cuMemsetD32_v2(uint64_t target, uint32_t value, size_t count) {
  return enter(__func__, [&] { fill(open_stream(kLegacyStream), target, value, count); });
}

EXPORTED Status cuMemsetD8Async(uint64_t target, uint8_t value, size_t count, Handle stream) {
  return enter(__func__, [&] { fill(open_stream(stream), target, value, count); });
}

EXPORTED Status cuMemsetD32Async(uint64_t target, uint32_t value, size_t count, Handle stream) {
  return enter(__func__, [&] { fill(open_stream(stream), target, value, count); });
}

}  // namespace emulator
