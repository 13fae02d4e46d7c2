// A CUDA graph that is a chain of kernels. It is built node by node, since a stream capture would make it an
// error for any other thread to wait for the device meanwhile. The context must be current.
#pragma once

#include "cuda/runtime/context.h"

namespace pk::cuda {

class Graph {
 public:
  explicit Graph(const Context& context) : context_(context) { PK_CUDA(cuGraphCreate, &nodes_, 0); }
  Graph(const Graph&) = delete;
  ~Graph() {
    clean_up(context_, [&] {
      if (executable_) PK_CUDA(cuGraphExecDestroy, executable_);
      PK_CUDA(cuGraphDestroy, nodes_);
    });
  }

  void append(const CUDA_KERNEL_NODE_PARAMS& kernel, [[maybe_unused]] bool starts_early) {
    const CUgraphNode previous = last_;
#if CUDA_VERSION >= 13000
    if (previous && starts_early) {
      const CUgraphEdgeData edge{
          CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC, {}};
      PK_CUDA(cuGraphAddKernelNode, &last_, nodes_, nullptr, 0, &kernel);
      PK_CUDA(cuGraphAddDependencies, nodes_, &previous, &last_, &edge, 1);
      return;
    }
#endif
    PK_CUDA(cuGraphAddKernelNode, &last_, nodes_, &previous, previous ? 1 : 0, &kernel);
  }

  void launch(CUstream stream) {
    if (!executable_) PK_CUDA(cuGraphInstantiateWithFlags, &executable_, nodes_, 0);
    PK_CUDA(cuGraphLaunch, executable_, stream);
  }

 private:
  const Context& context_;
  CUgraph nodes_;
  CUgraphNode last_ = nullptr;
  CUgraphExec executable_ = nullptr;
};

}  // namespace pk::cuda
