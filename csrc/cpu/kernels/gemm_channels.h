// A bias or a scale, read into the form that the epilogue takes for the present columns or rows.
#pragma once

#include "cpu/kernels/gemm_epilogue.h"
#include "cpu/scratch.h"

namespace pk::cpu::PK_ISA {

template <class T>
class Channels {
 public:
  // `source` may be null.
  Channels(const Contraction& problem, const char* source, DType dtype)
      : problem_(problem), source_(source), dtype_(dtype) {
    for (const Level& level : problem.m) is_on_rows_ |= source && level.step[kBias].offset != 0;
  }

  void allocate_from(BumpAllocator& allocator, int64_t columns) {
    if (source_) values_ = allocator.take<T>(is_on_rows_ ? kStripRows : columns);
  }

  void start_batch(int64_t batch) {
    if (source_) origin_ = place_at(problem_.batch, kBias, {}, batch);
  }
  void start_columns(int64_t first, int64_t count) {
    if (source_ && !is_on_rows_) read(problem_.n, first, count);
  }
  void start_rows(int64_t first, int64_t count) {
    if (is_on_rows_) read(problem_.m, first, count);
  }

  // Both count from the first that was read.
  PerChannel<T> at(int64_t row, int64_t column) const {
    return {values_ && !is_on_rows_ ? values_ + column : nullptr, is_on_rows_ ? values_ + row : nullptr};
  }

 private:
  void read(const Axis& axis, int64_t first, int64_t count) {
    Place places[kLanes<T>];
    for (int64_t done = 0; done < count; done += kLanes<T>) {
      const int64_t lanes = std::min<int64_t>(kLanes<T>, count - done);
      tabulate(axis, kBias, origin_, first + done, lanes, places);
      for (int lane = 0; lane < kLanes<T>; ++lane)
        values_[done + lane] = lane < lanes ? value_at(places[lane].offset) : T{};
    }
  }

  T value_at(int64_t index) const {
    if (dtype_ == DType::Float16) return reinterpret_cast<const Float16*>(source_)[index].widened();
    if (dtype_ == DType::BFloat16) return reinterpret_cast<const BFloat16*>(source_)[index].widened();
    return reinterpret_cast<const T*>(source_)[index];
  }

  const Contraction& problem_;
  const char* source_;
  DType dtype_;
  bool is_on_rows_ = false;
  Place origin_{};
  T* values_ = nullptr;
};

}  // namespace pk::cpu::PK_ISA
