// Each kernel's `prepare`. The operands are as Backend::prepare describes them, and out is not empty.
#pragma once

#include "core/contraction.h"
#include "cuda/runtime/kernel.h"

namespace pk::cuda {

LaunchPtr prepare_product(Context& context, const KernelPreference& preference, const Operation& operation,
                          const Tensors& inputs, Outs outs);
LaunchPtr prepare_convolution(Context& context, const KernelPreference& preference, const Conv& conv,
                              const Tensors& inputs, Outs outs);
LaunchPtr prepare_cudnn(Context& context, const Conv& conv, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(Context& context, const Spmv& spmv, const Tensors& inputs, Outs outs);
LaunchPtr prepare(Context& context, const Map& map, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(Context& context, const Reduce& reduce, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(Context& context, const Moments& moments, const Tensors& inputs, Outs outs);
LaunchPtr prepare(Context& context, const MaxPool& pool, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(Context& context, const Uniform& uniform, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(Context& context, const Scan& scan, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(Context& context, const Sort& sort, const Tensors& inputs, Outs outs);
LaunchPtr prepare(Context& context, const ArgExtreme& extreme, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(Context& context, const DropoutMask& dropout, const Tensors& inputs, const Tensor& out);
// These also take an empty out: see kRunsWhenEmpty.
LaunchPtr prepare(Context& context, const Attention& attention, const Tensors& inputs, Outs outs);
LaunchPtr prepare(Context& context, const RowNorm& norm, const Tensors& inputs, Outs outs);
LaunchPtr prepare(Context& context, const Gather& gather, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(Context& context, const Scatter& scatter, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(Context& context, const Softmax& softmax, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(Context& context, const TakeRows& take, const Tensors& inputs, const Tensor& out);

// `from` has to's shape. prepare_copy also converts between float32 and the 16-bit types.
LaunchPtr prepare_copy(Context& context, const Tensor& from, const Tensor& to);
// Whether it only converts between float32 and 16 bits, and cannot do so in whole chunks.
bool is_scattered_cast(const Map& map, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare_moving_copy(Context& context, const Tensor& from, const Tensor& to,
                              const RoundSteps& steps);
LaunchPtr prepare_gather(Context& context, const TakeRows& take, const Tensor& table, const Tensor& indices,
                         const Tensor& out);
LaunchPtr prepare_gather(Context& context, const Gather& gather, const Tensor& x, const Tensor& indices,
                         const Tensor& out);

struct IndexRule;
// An ascending Sort of checked indices, by the places that they pick.
LaunchPtr prepare_index_sort(Context& context, int axis, const IndexRule& rule, const Tensor& indices,
                             Outs outs);
// The gradient of take_rows, without the check.
LaunchPtr prepare_adding_rows(Context& context, const TakeRows& take, const Tensors& inputs,
                              const Tensor& out);

// `then`, after a check that each of input 1's values is under `limit`, and at least 0, or -limit if it
// wraps.
LaunchPtr after_checking_indices(Context& context, uint32_t reason, const Tensor& indices, int64_t limit,
                                 std::optional<int64_t> exempt, LaunchPtr then, bool wraps = false);

// Threads enough to hide the latency of memory on the whole card.
inline int64_t threads_to_fill(int multiprocessors) { return int64_t{1024} * multiprocessors; }

}  // namespace pk::cuda
