// Plain copies and gathers: chooses the widest word, and whether to go through a transposing tile.
#include "core/axes.h"
#include "cuda/arguments/elementwise.h"
#include "cuda/launches/launches.h"
#include "cuda/launches/nest.h"

namespace pk::cuda {
namespace {

enum Array { kFrom, kTo, kIndices };

// A shorter side leaves most of a transposing tile empty.
constexpr int64_t kShortestTransposedSide = 8;

int64_t alignment_of(const Tensor& tensor) {
  return tensor.vector_aligned ? kChunkBytes : tensor.aligned ? size_of(tensor.dtype) : 1;
}

class CopyLaunch final : public Launch {
 public:
  // `arguments` has what a gather or a loop adds, and `nest` counts words.
  CopyLaunch(Context& context, const Nest& nest, int64_t word_bytes, const CopyArguments& arguments,
             bool is_gather)
      : arguments_(arguments),
        kernel_(context, "copy", "copy_" + std::to_string(word_bytes),
                ceil_div(nest.size(), kCopyThreads * kWordsPerThread), kCopyThreads),
        is_gather_(is_gather) {
    arguments_.words = nest.size();
    arguments_.shape = nest.shape();
    arguments_.from.strides = nest.strides(kFrom);
    arguments_.to.strides = nest.strides(kTo);
    arguments_.indices.strides = nest.strides(kIndices);
  }

  void run(char* const* pointers, char*, const Stream& stream) const override {
    CopyArguments arguments = arguments_;
    arguments.from.data = pointers[0];
    arguments.indices.data = is_gather_ ? pointers[1] : nullptr;
    for (int i = 0; i < arguments.shift_count; ++i)
      arguments.shifts[i].count = reinterpret_cast<const int64_t*>(pointers[1 + i]);
    arguments.to.data = pointers[1 + is_gather_ + arguments.shift_count];
    kernel_.launch(arguments, stream);
  }

  std::string kernel() const override { return kernel_.name(); }

 private:
  CopyArguments arguments_;
  Kernel kernel_;
  bool is_gather_;
};

LaunchPtr copy_in_words(Context& context, Nest nest, const Tensor& from, const Tensor& to,
                        const CopyArguments& arguments, bool is_gather) {
  const int64_t element = size_of(to.dtype);
  const bool is_run =
      nest[0].strides[kFrom] == element && nest[0].strides[kTo] == element && nest[0].strides[kIndices] == 0;
  const int64_t run_bytes = is_run ? nest.take(0).size * element : element;
  int64_t word = std::min(alignment_of(from), alignment_of(to));
  while ((run_bytes | arguments.row_stride) % word || !nest.strides_divide(kFrom, word) ||
         !nest.strides_divide(kTo, word))
    word /= 2;
  nest.add_inner({run_bytes / word, {word, word}});
  return std::make_unique<CopyLaunch>(context, nest, word, arguments, is_gather);
}

class TransposeLaunch final : public Launch {
 public:
  TransposeLaunch(Context& context, const Nest& batch, const Nest::Level& rows, const Nest::Level& columns)
      : arguments_{nullptr,
                   rows.size,
                   columns.size,
                   rows.strides[kFrom],
                   columns.strides[kTo],
                   static_cast<uint32_t>(ceil_div(rows.size, kTransposeSide)),
                   static_cast<uint32_t>(ceil_div(columns.size, kTransposeSide)),
                   batch.shape(),
                   {nullptr, batch.strides(kFrom)},
                   {nullptr, batch.strides(kTo)}},
        kernel_(context, "copy", "transpose_" + std::to_string(rows.strides[kTo]),
                batch.size() * arguments_.row_tiles * arguments_.column_tiles, kCopyThreads) {}

  void run(char* const* pointers, char*, const Stream& stream) const override {
    TransposeArguments arguments = arguments_;
    arguments.from.data = pointers[0], arguments.to.data = pointers[1];
    kernel_.launch(arguments, stream);
  }

  std::string kernel() const override { return kernel_.name(); }

 private:
  TransposeArguments arguments_;
  Kernel kernel_;
};

}  // namespace

LaunchPtr prepare_copy(Context& context, const Tensor& from, const Tensor& to) {
  Nest nest(to.shape, to.axes_by_stride(), {from.strides, to.strides});
  const int64_t element = size_of(to.dtype);
  const auto is_line = [&](int level, Array array) {
    return nest[level].strides[array] == element && nest[level].size >= kShortestTransposedSide;
  };
  if (from.aligned && to.aligned && element >= 2 && element <= 8 && is_line(0, kTo) && !is_line(0, kFrom)) {
    for (int level = 1; level < nest.rank(); ++level) {
      if (!is_line(level, kFrom)) continue;
      const Nest::Level columns = nest.take(level), rows = nest.take(0);
      return std::make_unique<TransposeLaunch>(context, nest, rows, columns);
    }
  }
  return copy_in_words(context, nest, from, to, {}, false);
}

LaunchPtr prepare_moving_copy(Context& context, const Tensor& from, const Tensor& to,
                              const RoundSteps& steps) {
  CopyArguments arguments{};
  for (const RoundStep& step : steps)
    arguments.shifts[arguments.shift_count++] = {nullptr, step.from, step.to};
  const Nest nest(to.shape, to.axes_by_stride(), {from.strides, to.strides});
  return copy_in_words(context, nest, from, to, arguments, false);
}

LaunchPtr prepare_gather(Context& context, const Gather& gather, const Tensor& x, const Tensor& indices,
                         const Tensor& out) {
  CopyArguments arguments{};
  arguments.row_stride = x.strides[gather.axis], arguments.wrap = x.shape[gather.axis];
  arguments.indices_are_wide = indices.dtype == DType::Int64;
  const Nest nest(
      out.shape, out.axes_by_stride(),
      {with_entry(x.strides, gather.axis, 0), out.strides, indices.broadcast_to(out.shape).strides});
  return copy_in_words(context, nest, x, out, arguments, true);
}

LaunchPtr prepare_gather(Context& context, const TakeRows& take, const Tensor& table, const Tensor& indices,
                         const Tensor& out) {
  Dims in_table, in_indices = indices.strides;
  for (int axis = 0; axis < out.rank(); ++axis) {
    in_table.push_back(axis < indices.rank() ? 0 : table.strides[axis - indices.rank() + 1]);
    if (axis >= indices.rank()) in_indices.push_back(0);
  }
  CopyArguments arguments{};
  arguments.row_stride = table.strides[0];
  arguments.padding_index = take.padding_index.value_or(0);
  arguments.has_padding = take.padding_index.has_value();
  arguments.indices_are_wide = indices.dtype == DType::Int64;
  const Nest nest(out.shape, out.axes_by_stride(), {in_table, out.strides, in_indices});
  return copy_in_words(context, nest, table, out, arguments, true);
}

}  // namespace pk::cuda
