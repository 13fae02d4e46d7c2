// Kernel attributes and launches, with the hardware's limits.
#include "machine/launch.h"

#include <cstring>

#include "driver/scheduling.h"

namespace emulator {
namespace {

constexpr uint32_t kMaxParameterBytes = 32764;

enum FunctionAttribute {
  kMaxThreads = 0,
  kStaticSharedBytes = 1,
  kLocalBytes = 3,
  kRegisters = 4,
  kPtxVersion = 5,
  kBinaryVersion = 6,
  kMaxDynamicSharedBytes = 8,
  kSharedCarveout = 9
};

uint32_t dynamic_shared_limit(KernelFunction& function) {
  return function.max_dynamic_shared_bytes.value_or(kDefaultSharedBytes -
                                                    function.kernel().static_shared_bytes);
}

int function_attribute(KernelFunction& function, int attribute) {
  switch (attribute) {
    case kMaxThreads:
      return function.syntax->required_block ? volume(*function.syntax->required_block)
                                             : function.syntax->max_threads;
    case kStaticSharedBytes:
      return function.kernel().static_shared_bytes;
    case kLocalBytes:
      return function.kernel().local_bytes;
    case kRegisters:  // Only ptxas knows, so this is the count that setmaxnreg starts from here.
      return function.kernel().registers_at_launch ? function.kernel().registers_at_launch : 32;
    case kPtxVersion:
      return function.module->syntax.target.arch;
    case kBinaryVersion:
      return driver().card->arch;
    case kMaxDynamicSharedBytes:
      return dynamic_shared_limit(function);
    default:
      fail(CUDA_ERROR_INVALID_VALUE, "function attribute %d is not emulated", attribute);
  }
}

bool fits(const Dim3& extents, const Dim3& limits) {
  return volume(extents) > 0 && extents[0] <= limits[0] && extents[1] <= limits[1] && extents[2] <= limits[2];
}

void check_limits(KernelFunction& function, const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  const auto refuse = [&](const char* what, const Dim3& extents) {
    fail(CUDA_ERROR_INVALID_VALUE, "%s cannot be launched with a %s of (%u, %u, %u)", kernel.name.c_str(),
         what, extents[0], extents[1], extents[2]);
  };
  if (!fits(launch.grid, kMaxGrid)) refuse("grid", launch.grid);
  if (!fits(launch.block, kMaxBlock) || volume(launch.block) > function.syntax->max_threads ||
      function.syntax->required_block.value_or(launch.block) != launch.block) {
    refuse("block", launch.block);
  }
  if (kernel.static_shared_bytes > kDefaultSharedBytes || kernel.parameter_bytes > kMaxParameterBytes) {
    fail(CUDA_ERROR_INVALID_PTX,
         "%s has too much static shared memory (%u bytes) or too many parameters (%u bytes)",
         kernel.name.c_str(), kernel.static_shared_bytes, kernel.parameter_bytes);
  }
  if (launch.dynamic_shared_bytes > dynamic_shared_limit(function)) {
    fail(CUDA_ERROR_INVALID_VALUE,
         "%s asks for %u bytes of dynamic shared memory, but its attribute allows %u", kernel.name.c_str(),
         launch.dynamic_shared_bytes, dynamic_shared_limit(function));
  }
}

// `extra` is a list of keys and values that ends with a null key.
void copy_packed_parameters(std::vector<std::byte>& parameters, void** extra) {
  constexpr uintptr_t kBuffer = 1, kBufferSize = 2;
  const void* buffer = nullptr;
  const size_t* bytes = nullptr;
  for (; *extra; extra += 2) {
    const auto key = reinterpret_cast<uintptr_t>(*extra);
    require(key == kBuffer || key == kBufferSize);
    if (key == kBuffer) buffer = extra[1];
    if (key == kBufferSize) bytes = static_cast<const size_t*>(extra[1]);
  }
  require(buffer && bytes && *bytes >= parameters.size());
  std::memcpy(parameters.data(), buffer, parameters.size());
}

std::vector<std::byte> copy_parameters(const Kernel& kernel, void** pointers, void** extra) {
  std::vector<std::byte> parameters(kernel.parameter_bytes);
  if (parameters.empty()) return parameters;
  require(!pointers != !extra);
  if (extra) copy_packed_parameters(parameters, extra);
  for (size_t index = 0; pointers && index < kernel.parameters.size(); ++index) {
    require(pointers[index]);
    std::memcpy(&parameters[kernel.parameters[index].offset], pointers[index],
                kernel.parameters[index].bytes);
  }
  return parameters;
}

// The start of CUDA_KERNEL_NODE_PARAMS.
struct Request {
  Handle function;
  Dim3 grid, block;
  unsigned shared_bytes;
  void **parameters, **extra;
};

// CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  static constexpr int kStartsEarly = 6;  // Programmatic stream serialization.

  int id, padding, value, rest[15];
};

struct LaunchConfig {
  Dim3 grid, block;
  unsigned shared_bytes;
  Handle stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

Action kernel_action(const Context& context, const Request& request, bool starts_early = false) {
  const std::shared_ptr<KernelFunction> function = driver().functions.at(request.function);
  if (function->context != &context)
    fail(CUDA_ERROR_INVALID_HANDLE, "the function belongs to another context");
  const Kernel& kernel = function->kernel();
  const Launch launch{&kernel,
                      request.grid,
                      request.block,
                      request.shared_bytes,
                      copy_parameters(kernel, request.parameters, request.extra),
                      context.id,
                      context.device,
                      starts_early};
  check_limits(*function, launch);
  return [function, launch] {
    if (!function->module->loaded)
      fail(CUDA_ERROR_LAUNCH_FAILED, "a graph runs %s, whose module is unloaded",
           launch.kernel->name.c_str());
    run_grid(launch, function->runs++ % 2 == 1, driver().memory, driver().counters);
  };
}

}  // namespace

EXPORTED Status cuFuncGetAttribute(int* value, int attribute, Handle handle) {
  return enter(__func__, [&] { put(value, function_attribute(*driver().functions.at(handle), attribute)); });
}

EXPORTED Status cuFuncSetAttribute(Handle handle, int attribute, int value) {
  return enter(__func__, [&] {
    KernelFunction& function = *driver().functions.at(handle);
    if (attribute == kSharedCarveout) return require(value >= -1 && value <= 100);
    require(attribute == kMaxDynamicSharedBytes && value >= 0);
    require(value + function.kernel().static_shared_bytes <= driver().card->max_shared_bytes);
    function.max_dynamic_shared_bytes = value;
  });
}

EXPORTED Status cuLaunchKernel(Handle handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                               unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                               Handle stream_handle, void** parameters, void** extra) {
  return enter(__func__, [&] {
    Stream& stream = open_stream(stream_handle);
    submit(stream, kernel_action(*stream.context, {handle,
                                                   {grid_x, grid_y, grid_z},
                                                   {block_x, block_y, block_z},
                                                   shared_bytes,
                                                   parameters,
                                                   extra}));
  });
}

EXPORTED Status cuLaunchKernelEx(const LaunchConfig* config, Handle handle, void** parameters, void** extra) {
  return enter("cuLaunchKernel", [&] {
    require(config);
    bool starts_early = false;
    for (unsigned at = 0; at < config->attribute_count; ++at) {
      require(config->attributes[at].id == LaunchAttribute::kStartsEarly && driver().card->arch >= 90,
              CUDA_ERROR_NOT_SUPPORTED);
      starts_early = config->attributes[at].value;
    }
    Stream& stream = open_stream(config->stream);
    const Request request{handle, config->grid, config->block, config->shared_bytes, parameters, extra};
    submit(stream, kernel_action(*stream.context, request, starts_early));
  });
}

EXPORTED Status cuGraphCreate(Handle* graph, unsigned flags) {
  return enter(__func__, [&] {
    require(flags == 0);
    put(graph, driver().graphs.add(std::make_shared<Graph>(current_context())));
  });
}

// A node's handle is one more than its number.
EXPORTED Status cuGraphAddKernelNode_v2(Handle* node, Handle graph_handle, const Handle* after, size_t count,
                                        const Request* request) {
  return enter(__func__, [&] {
    Graph& graph = *driver().graphs.at(graph_handle, CUDA_ERROR_INVALID_VALUE);
    std::vector<size_t> earlier;
    for (size_t i = 0; i < count; ++i)
      require(after[i] - 1 < graph.nodes.size()), earlier.push_back(after[i] - 1);
    graph.nodes.push_back({kernel_action(*graph.context, *request), earlier});
    put(node, graph.nodes.size());
  });
}

// An edge that lets a kernel start early is taken as a plain one.
EXPORTED Status cuGraphAddDependencies_v2(Handle graph_handle, const Handle* from, const Handle* to,
                                          const void*, size_t count) {
  return enter(__func__, [&] {
    Graph& graph = *driver().graphs.at(graph_handle, CUDA_ERROR_INVALID_VALUE);
    for (size_t i = 0; i < count; ++i) {
      require(from[i] >= 1 && from[i] < to[i] && to[i] <= graph.nodes.size());
      graph.nodes[to[i] - 1].after.push_back(from[i] - 1);
    }
  });
}

// As CUDA 12 declares it.
EXPORTED Status cuGraphAddDependencies(Handle graph, const Handle* from, const Handle* to, size_t count) {
  return cuGraphAddDependencies_v2(graph, from, to, nullptr, count);
}

}  // namespace emulator
