// gather, take_rows and its gradient, and the check that comes before any kernel that follows indices.
#include "core/staging.h"
#include "cuda/arguments/rows.h"
#include "cuda/backend.h"
#include "cuda/launches/launches.h"
#include "cuda/launches/nest.h"

namespace pk::cuda {
namespace {

// `positions` has the indices' strides first.
IndexList list_of(const Nest& positions, DType dtype, std::optional<int64_t> padding) {
  return {positions.size(),      padding.value_or(0), padding.has_value(),
          dtype == DType::Int64, positions.shape(),   {nullptr, positions.strides(0)}};
}

class CheckedLaunch final : public Launch {
 public:
  CheckedLaunch(Context& context, const CheckIndicesArguments& arguments, LaunchPtr then)
      : arguments_(arguments),
        kernel_(context, "indices", "check_indices", ceil_div(arguments.indices.count, kRowThreads),
                kRowThreads),
        then_(std::move(then)) {}

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    CheckIndicesArguments arguments = arguments_;
    arguments.indices.items.data = pointers[1];
    arguments.step = stream.step;
    kernel_.launch(arguments, stream);
    then_->run(pointers, workspace, stream);
  }

  int64_t workspace_bytes() const override { return then_->workspace_bytes(); }
  bool checks_indices() const override { return true; }
  std::string kernel() const override { return then_->kernel(); }

 private:
  CheckIndicesArguments arguments_;
  Kernel kernel_;
  LaunchPtr then_;
};

Dims after(const Dims& dims, int first) {
  Dims rest;
  for (int axis = first; axis < dims.size(); ++axis) rest.push_back(dims[axis]);
  return rest;
}

class ScatterLaunch final : public Launch {
 public:
  ScatterLaunch(Context& context, const TakeRows& take, const Tensor& terms, const Tensor& indices,
                const Tensor& table)
      : zeroing_(prepare(context, Map::filled(table.dtype, Scalar::of(0)), {}, table)) {
    const Nest positions(indices.shape, axes_from(0, indices.rank()), {indices.strides, terms.strides});
    const Nest row(after(table.shape, 1), axes_from(0, table.rank() - 1),
                   {after(table.strides, 1), after(terms.strides, indices.rank())});
    const int64_t strips = ceil_div(row.size(), kWarp * kScatterColumnsPerLane);
    const int64_t warps_wanted = threads_to_fill(context.multiprocessors()) / kWarp;
    arguments_ = {nullptr,
                  row.size(),
                  table.strides[0],
                  1u << log_ceiling(std::min(table.shape[0], warps_wanted / strips)),
                  list_of(positions, indices.dtype, take.padding_index),
                  row.shape(),
                  {nullptr, row.strides(0)},
                  {nullptr, row.strides(1)},
                  positions.strides(1)};
    kernel_.emplace(context, "indices", std::string("scatter_add_") + name_of(table.dtype),
                    ceil_div(strips * arguments_.owners * kWarp, kRowThreads), kRowThreads);
  }

  void run(char* const* pointers, char*, const Stream& stream) const override {
    zeroing_->run(pointers + 2, nullptr, stream);
    ScatterArguments arguments = arguments_;
    arguments.terms.data = pointers[0], arguments.indices.items.data = pointers[1],
    arguments.table.data = pointers[2];
    kernel_->launch(arguments, stream);
  }

  std::string kernel() const override { return kernel_->name(); }

 private:
  LaunchPtr zeroing_;
  ScatterArguments arguments_;
  std::optional<Kernel> kernel_;
};

LaunchPtr prepare_unchecked(Context& context, const TakeRows& take, const Tensors& inputs,
                            const Tensor& out) {
  if (out.elements() == 0) return std::make_unique<NothingToDo>();
  if (!take.backward) return prepare_gather(context, take, inputs[0], inputs[1], out);
  const auto scatter = [&](const Tensors& wide, Outs outs) -> LaunchPtr {
    return std::make_unique<ScatterLaunch>(context, take, wide[0], wide[1], outs[0]);
  };
  if (!is_narrow(out.dtype)) return scatter(inputs, out);
  // The kernel adds in memory, and a 16-bit sum must be rounded only once.
  return stage(CudaBackend(context), take, inputs, out, widened(inputs, out), scatter);
}

}  // namespace

LaunchPtr after_checking_indices(Context& context, uint32_t reason, const Tensor& indices, int64_t limit,
                                 std::optional<int64_t> exempt, LaunchPtr then, bool wraps) {
  const Nest positions(indices.shape, axes_from(0, indices.rank()), {indices.strides});
  const CheckIndicesArguments arguments{nullptr, limit, reason,
                                        0,       wraps, list_of(positions, indices.dtype, exempt)};
  return std::make_unique<CheckedLaunch>(context, arguments, std::move(then));
}

LaunchPtr prepare(Context& context, const Gather& gather, const Tensors& inputs, const Tensor& out) {
  LaunchPtr copy = out.elements() ? prepare_gather(context, gather, inputs[0], inputs[1], out)
                                  : std::make_unique<NothingToDo>();
  return after_checking_indices(context, Halt::kBadIndex, inputs[1], inputs[0].shape[gather.axis], {},
                                std::move(copy), gather.wraps);
}

LaunchPtr prepare(Context& context, const TakeRows& take, const Tensors& inputs, const Tensor& out) {
  return after_checking_indices(context, Halt::kBadIndex, inputs[1],
                                (take.backward ? out : inputs[0]).shape[0], take.padding_index,
                                prepare_unchecked(context, take, inputs, out));
}

}  // namespace pk::cuda
