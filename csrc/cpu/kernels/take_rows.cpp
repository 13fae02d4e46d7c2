// Gathers rows by index, and for the gradient adds them back. The gradient shares out columns and not
// indices, so that rows which repeat are always added in the same order.
#include "cpu/kernels/indices.h"
#include "cpu/kernels/kernels.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

constexpr int64_t kTile = 256;

template <class T>
class TakeRowsLaunch final : public Launch {
 public:
  // `table` is the tensor that is indexed, and `taken` has one of its rows for each index.
  TakeRowsLaunch(const TakeRows& take, const Tensor& table, const Tensor& indices, const Tensor& taken)
      : take_(take),
        indices_(indices),
        table_rows_(table.shape[0]),
        table_stride_(table.strides[0]),
        table_row_(table, axes_from(1, table.rank())),
        taken_starts_(taken, axes_from(0, indices.rank())),
        taken_row_(taken, axes_from(indices.rank(), taken.rank())),
        threads_(threads_worth((taken.elements() + (take.backward ? table.elements() : 0)) / 4.0)) {}

  void run(char* const* pointers, char*, const Stream&) const override {
    indices_.check(pointers[1], "index", table_rows_, take_.padding_index);
    parallel_ranges(take_.backward ? table_row_.size() : indices_.size(), threads_,
                    [&](int64_t first, int64_t end) {
                      take_.backward ? add_back(pointers, first, end) : gather(pointers, first, end);
                    });
  }

  std::string kernel() const override { return take_.backward ? "scatter-add" : "gather"; }

 private:
  void gather(char* const* pointers, int64_t first_position, int64_t end_position) const {
    T spare[kTile];
    for (int64_t position = first_position; position < end_position; ++position) {
      const int64_t index = indices_.at(pointers[1], position);
      const bool is_padding = index == take_.padding_index;
      if (is_padding) std::fill_n(spare, kTile, T{});
      for (int64_t first = 0; first < table_row_.size(); first += kTile) {
        const int64_t count = std::min(kTile, table_row_.size() - first);
        const T* values =
            is_padding ? spare : table_row_.fetch(pointers[0] + index * table_stride_, first, count, spare);
        taken_row_.write<T>(pointers[2] + taken_starts_.offset(position), first, count, values);
      }
    }
  }

  void add_back(char* const* pointers, int64_t first_column, int64_t end_column) const {
    if constexpr (std::is_floating_point_v<T>) {
      T sums[kTile], spare[kTile];
      for (int64_t first = first_column; first < end_column; first += kTile) {
        const int64_t count = std::min(kTile, end_column - first);
        std::fill_n(sums, count, T{});
        for (int64_t row = 0; row < table_rows_; ++row)
          table_row_.write<T>(pointers[2] + row * table_stride_, first, count, sums);
        for (int64_t position = 0; position < indices_.size(); ++position) {
          const int64_t index = indices_.at(pointers[1], position);
          if (index == take_.padding_index) continue;
          char* const row = pointers[2] + index * table_stride_;
          const T* terms =
              taken_row_.fetch(pointers[0] + taken_starts_.offset(position), first, count, spare);
          table_row_.read<T>(row, first, count, sums);
          for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
          table_row_.write<T>(row, first, count, sums);
        }
      }
    }
  }

  TakeRows take_;
  Indices indices_;
  int64_t table_rows_, table_stride_;
  Walk table_row_, taken_starts_, taken_row_;
  int threads_;
};

// One contiguous row, as a loop looks up each round.
class TakeOneRowLaunch final : public Launch {
 public:
  TakeOneRowLaunch(const Tensor& table, const Tensor& index, const Tensor& out)
      : rows_(table.shape[0]),
        stride_(table.strides[0]),
        bytes_(out.elements() * size_of(out.dtype)),
        is_wide_(index.dtype == DType::Int64) {}

  void run(char* const* pointers, char*, const Stream&) const override {
    const int64_t index = is_wide_ ? *reinterpret_cast<const int64_t*>(pointers[1])
                                   : *reinterpret_cast<const int32_t*>(pointers[1]);
    if (index < 0 || index >= rows_) refuse(index);
    copy_bytes(pointers[2], pointers[0] + index * stride_, bytes_);
  }

  std::string kernel() const override { return "gather"; }

 private:
  [[noreturn]] __attribute__((noinline)) void refuse(int64_t index) const {
    throw ValueError(out_of_range("index", index, 0, rows_).c_str());
  }

  int64_t rows_, stride_, bytes_;
  bool is_wide_;
};

}  // namespace

LaunchPtr prepare(const TakeRows& take, const Tensors& inputs, const Tensor& out) {
  if (!take.backward && !take.padding_index && inputs[1].elements() == 1 && out.is_contiguous() &&
      Walk(inputs[0], axes_from(1, inputs[0].rank())).is_contiguous(size_of(out.dtype)))
    return std::make_unique<TakeOneRowLaunch>(inputs[0], inputs[1], out);
  return with_type(out.dtype, [&](auto zero) -> LaunchPtr {
    return std::make_unique<TakeRowsLaunch<decltype(zero)>>(take, take.backward ? out : inputs[0], inputs[1],
                                                            take.backward ? inputs[0] : out);
  });
}

}  // namespace pk::cpu::PK_ISA
