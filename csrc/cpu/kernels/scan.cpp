// Running sums and products, kept in float64 for floats. Along the innermost axis it follows one line at a
// time. Along any other it carries a tile of lines down together, so that it reads in memory's order.
#include "core/axes.h"
#include "cpu/kernels/folds.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/walk.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

constexpr int64_t kTile = 512;
constexpr int64_t kFewestLinesTogether = 8;  // Fewer do not repay fetching a tile at each step.

template <class T>
class ScanLaunch final : public Launch {
  using Total = TotalOf<T>;

 public:
  ScanLaunch(const Scan& scan, const Tensor& in, const Tensor& out)
      : in_starts_(in, axes_beside(in, scan.axis)),
        out_starts_(out, axes_beside(in, scan.axis)),
        in_line_(in, {scan.axis}),
        out_line_(out, {scan.axis}),
        multiplies_(scan.multiplies),
        is_along_(is_innermost(in, scan.axis) || in_starts_.size() < kFewestLinesTogether),
        threads_(threads_worth(in.elements() * (is_along_ ? 3 : 0.5))) {}

  void run(char* const* pointers, char*, const Stream&) const override {
    parallel_ranges(in_starts_.size(), threads_, [&](int64_t first, int64_t end) {
      for (; first < end; first += is_along_ ? 1 : kTile) {
        is_along_
            ? scan_along(pointers[0] + in_starts_.offset(first), pointers[1] + out_starts_.offset(first))
            : scan_down(pointers[0], pointers[1], first, std::min(kTile, end - first));
      }
    });
  }

  std::string kernel() const override { return is_along_ ? "scan along rows" : "scan down rows"; }

 private:
  Total fold(Total total, T value) const {
    return multiplies_ ? times(total, static_cast<Total>(value)) : plus(total, static_cast<Total>(value));
  }

  // Gives `work` a tile's values, and a place for its results.
  template <class Work>
  static void on_tile(const Walk& from, char* in, const Walk& to, char* out, int64_t first, int64_t count,
                      T* spare, const Work& work) {
    T* const direct = to.contiguous<T>(out, first, count);
    work(from.fetch(in, first, count, spare), direct ? direct : spare);
    if (!direct) to.write_wide(out, first, count, spare);
  }

  void scan_along(char* in, char* out) const {
    Spare spare;
    Total carry{};
    for (int64_t first = 0; first < in_line_.size(); first += kTile) {
      const int64_t count = std::min(kTile, in_line_.size() - first);
      on_tile(in_line_, in, out_line_, out, first, count, spare.data(), [&](const T* values, T* results) {
        Total total = first ? fold(carry, values[0]) : static_cast<Total>(values[0]);
        results[0] = static_cast<T>(total);
        for (int64_t i = 1; i < count; ++i) results[i] = static_cast<T>(total = fold(total, values[i]));
        carry = total;
      });
    }
  }

  void scan_down(char* in, char* out, int64_t first, int64_t count) const {
    Spare spare;
    Total totals[kTile];
    for (int64_t step = 0; step < in_line_.size(); ++step) {
      on_tile(in_starts_, in + in_line_.offset(step), out_starts_, out + out_line_.offset(step), first, count,
              spare.data(), [&](const T* values, T* results) {
                for (int64_t i = 0; i < count; ++i) {
                  totals[i] = step ? fold(totals[i], values[i]) : static_cast<Total>(values[i]);
                  results[i] = static_cast<T>(totals[i]);
                }
              });
    }
  }

  // An array of complex numbers would be zeroed for each line.
  struct Spare {
    alignas(T) char bytes[kTile * sizeof(T)];
    T* data() { return reinterpret_cast<T*>(bytes); }
  };

  Walk in_starts_, out_starts_, in_line_, out_line_;
  bool multiplies_, is_along_;
  int threads_;
};

}  // namespace

LaunchPtr prepare(const Scan& scan, const Tensors& inputs, const Tensor& out) {
  return with_number_type(out.dtype, [&](auto zero) -> LaunchPtr {
    return std::make_unique<ScanLaunch<decltype(zero)>>(scan, inputs[0], out);
  });
}

}  // namespace pk::cpu::PK_ISA
