// The one reduction kernel: sum, mean, product, max and min over any axes. Sums and products of float32 and
// 16-bit floats are kept in float64.
//
// It reads in memory's order. When the innermost axis is reduced, each result is folded along a row; when
// it is kept, a tile of results is folded down the rows. Few results over much data are cut into pieces,
// and the pieces added in order.
#include "cpu/kernels/folds.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/walk.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

constexpr int64_t kTile = 256;
constexpr int kChains = 32;  // Independent totals along a row, to cover the adder's latency.

// A rule is two folds with one type of total, so that they share all but their inner loops.
template <class T>
struct SumOrProduct {
  using Total = TotalOf<T>;
  static constexpr ReduceKind kSecond = ReduceKind::Prod;
  static constexpr Total nothing(bool is_second) { return Total(is_second); }
  static Total fold(bool is_second, Total a, Total b) { return is_second ? times(a, b) : plus(a, b); }
};

template <class T>
struct MaxOrMin {
  using Total = T;
  using Limits = std::numeric_limits<T>;
  static constexpr ReduceKind kSecond = ReduceKind::Min;
  static constexpr T nothing(bool is_second) {
    if constexpr (std::is_integral_v<T>) return is_second ? Limits::max() : Limits::lowest();
    return is_second ? Limits::infinity() : -Limits::infinity();
  }
  static T fold(bool is_second, T a, T b) { return is_second ? smaller(a, b) : larger(a, b); }
};

template <class T, class Rule>
class ReduceLaunch final : public Launch {
  using Total = typename Rule::Total;

 public:
  ReduceLaunch(const Reduce& reduce, const Tensor& in, const Tensor& out)
      : reduce_(reduce), out_type_(out.dtype), is_second_(reduce.kind == Rule::kSecond) {
    Axes kept, reduced;
    for (int axis : in.axes_by_stride()) {
      if (in.shape[axis] == 1) continue;
      along_rows_ = out.shape[axis] == 1;
      (along_rows_ ? reduced : kept).push_back(axis);
    }
    kept_ = Walk(in, kept), reduced_ = Walk(in, reduced), out_ = Walk(out, kept);
    threads_ = threads_worth(in.elements() / 4.0);
    const int64_t units = along_rows_ ? kept_.size() : ceil_div(kept_.size(), kTile);
    is_one_run_ = threads_ == 1 && out.dtype != DType::Bool && kept_.size() == 1 && !is_narrow(in.dtype) &&
                  reduced_.is_contiguous(sizeof(T));
    pieces_ = units >= 4 * threads_ ? 1 : std::clamp<int64_t>(reduced_.size() / 16, 1, threads_);
  }

  void run(char* const* pointers, char* workspace, const Stream&) const override {
    if (!is_one_run_) return run_walking(pointers, workspace);
    Total total = fold_run(reinterpret_cast<const T*>(pointers[0]), reduced_.size());
    scale(&total, 1);
    T& out = *reinterpret_cast<T*>(pointers[1]);
    if constexpr (std::is_floating_point_v<T>) {
      if (reduce_.beta != 0) total += reduce_.beta * out;
    }
    out = convert<T>(total);
  }

  int64_t workspace_bytes() const override {
    return pieces_ == 1 ? 0 : pieces_ * kept_.size() * sizeof(Total);
  }
  std::string kernel() const override { return along_rows_ ? "reduce along rows" : "reduce down rows"; }

 private:
  __attribute__((noinline)) void run_walking(char* const* pointers, char* workspace) const {
    if (pieces_ == 1) {
      parallel_ranges(kept_.size(), threads_, [&](int64_t first, int64_t end) {
        Total totals[kTile];
        for (; first < end; first += kTile) {
          const int64_t count = std::min(kTile, end - first);
          fold(pointers[0], first, count, 0, reduced_.size(), totals);
          finish(pointers[1], first, count, totals);
        }
      });
      return;
    }
    Total* const totals = reinterpret_cast<Total*>(workspace);
    const int64_t results = kept_.size();
    parallel_for(pieces_, threads_, [&](int64_t piece) {
      Total own[kTile];  // Neighbouring pieces share cache lines of the workspace.
      for (int64_t first = 0; first < results; first += kTile) {
        const int64_t count = std::min(kTile, results - first);
        fold(pointers[0], first, count, share_start(reduced_.size(), pieces_, piece),
             share_start(reduced_.size(), pieces_, piece + 1), own);
        std::copy_n(own, count, totals + piece * results + first);
      }
    });
    for (int64_t piece = 1; piece < pieces_; ++piece) fold_into(totals, totals + piece * results, results);
    finish(pointers[1], 0, results, totals);
  }

  // No __restrict: GCC 12 then reorders successive calls on one array, and gives wrong sums.
  template <bool IsSecond, class Value>
  static void fold_into(Total* totals, const Value* values, int64_t count) {
    for (int64_t i = 0; i < count; ++i)
      totals[i] = Rule::fold(IsSecond, totals[i], static_cast<Total>(values[i]));
  }

  template <class Value>
  __attribute__((noinline)) void fold_into(Total* totals, const Value* values, int64_t count) const {
    is_second_ ? fold_into<true>(totals, values, count) : fold_into<false>(totals, values, count);
  }

  // Results [first, first + count), over the reduced indices [from, to).
  __attribute__((noinline)) void fold(char* in, int64_t first, int64_t count, int64_t from, int64_t to,
                                      Total* totals) const {
    if (along_rows_) {
      for (int64_t i = 0; i < count; ++i) totals[i] = fold_row(in + kept_.offset(first + i), from, to);
      return;
    }
    T spare[kTile];
    std::fill_n(totals, count, Rule::nothing(is_second_));
    for (int64_t row = from; row < to; ++row)
      fold_into(totals, kept_.fetch(in + reduced_.offset(row), first, count, spare), count);
  }

  Total fold_row(char* row, int64_t from, int64_t to) const {
    if (const T* run = reduced_.contiguous<T>(row, from, to - from)) return fold_run(run, to - from);
    T spare[kTile];
    Total total = Rule::nothing(is_second_);
    for (int64_t at = from; at < to; at += kTile) {
      const int64_t count = std::min(kTile, to - at);
      total = Rule::fold(is_second_, total, fold_run(reduced_.fetch(row, at, count, spare), count));
    }
    return total;
  }

  PK_INLINE Total fold_run(const T* values, int64_t count) const {
    return is_second_ ? fold_run<true>(values, count) : fold_run<false>(values, count);
  }

  template <bool IsSecond>
  static PK_INLINE Total fold_run(const T* values, int64_t count) {
    const auto fold = [](Total a, auto b) { return Rule::fold(IsSecond, a, static_cast<Total>(b)); };
    int64_t i = count / kChains * kChains;
    Total odd = Rule::nothing(IsSecond), even = i ? fold_chains<IsSecond>(values, i) : odd;
#pragma GCC unroll 1
    for (; i + 2 <= count; i += 2) even = fold(even, values[i]), odd = fold(odd, values[i + 1]);
    return fold(i < count ? fold(even, values[i]) : even, odd);
  }

  template <bool IsSecond>
  __attribute__((noinline)) static Total fold_chains(const T* values, int64_t count) {
    Total chains[kChains];
    std::copy_n(values, kChains, chains);
    for (int64_t i = kChains; i < count; i += kChains) fold_into<IsSecond>(chains, values + i, kChains);
    PK_UNROLL
    for (int half = kChains / 2; half > 0; half /= 2) fold_into<IsSecond>(chains, chains + half, half);
    return chains[0];
  }

  PK_INLINE void scale(Total* totals, int64_t count) const {
    if constexpr (!std::is_integral_v<T>) {
      if (reduce_.kind == ReduceKind::Mean)
        for (int64_t i = 0; i < count; ++i) totals[i] /= static_cast<double>(reduced_.size());
    }
    if constexpr (std::is_floating_point_v<T>) {
      if (reduce_.alpha != 1)
        for (int64_t i = 0; i < count; ++i) totals[i] *= reduce_.alpha;
    }
  }

  __attribute__((noinline)) void finish(char* out, int64_t first, int64_t count, Total* totals) const {
    scale(totals, count);
    if constexpr (std::is_floating_point_v<T>) {
      T spare[kTile];
      for (int64_t done = 0; reduce_.beta != 0 && done < count; done += kTile) {
        const int64_t length = std::min(kTile, count - done);
        const T* old = out_.fetch(out, first + done, length, spare);
        for (int64_t i = 0; i < length; ++i) totals[done + i] += reduce_.beta * old[i];
      }
    }
    if constexpr (std::is_same_v<T, float>) {
      if (out_type_ == DType::Float16) return out_.write<Float16>(out, first, count, totals);
      if (out_type_ == DType::BFloat16) return out_.write<BFloat16>(out, first, count, totals);
    }
    out_.write<std::conditional_t<sizeof(T) == 1, Bool, T>>(out, first, count, totals);
  }

  Walk kept_, reduced_, out_;
  Reduce reduce_;
  DType out_type_;
  bool is_second_, along_rows_ = true, is_one_run_;
  int threads_;
  int64_t pieces_;
};

}  // namespace

LaunchPtr prepare(const Reduce& reduce, const Tensors& inputs, const Tensor& out) {
  // The largest byte is not 0 if any is true, and the smallest if all are.
  if (out.dtype == DType::Bool)
    return std::make_unique<ReduceLaunch<uint8_t, MaxOrMin<uint8_t>>>(reduce, inputs[0], out);
  return with_number_type(out.dtype, [&](auto zero) -> LaunchPtr {
    using T = decltype(zero);
    if constexpr (std::is_arithmetic_v<T>) {
      if (reduce.kind == ReduceKind::Max || reduce.kind == ReduceKind::Min)
        return std::make_unique<ReduceLaunch<T, MaxOrMin<T>>>(reduce, inputs[0], out);
    }
    return std::make_unique<ReduceLaunch<T, SumOrProduct<T>>>(reduce, inputs[0], out);
  });
}

}  // namespace pk::cpu::PK_ISA
