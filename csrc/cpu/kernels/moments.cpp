// The two sums of a normalization, or of its gradient, in one pass and in float64. Both are sums of a and of
// a * (x - centre). For the gradient a is dy. Otherwise it is x - centre, and the centre is x's first term,
// which keeps the variance of values far from zero.
//
// It reads in memory's order, as the reduction kernel does.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/walk.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

constexpr int64_t kTile = 512;
constexpr int kRowsAtOnce = 4;  // So that the sums are loaded and stored less often.
constexpr int kChains = 16;     // Independent sums along a row.

// For a tile of results.
struct Sums {
  double centre[kTile], first[kTile], second[kTile];
};

template <class T, bool OfGradient>
class MomentsLaunch final : public Launch {
 public:
  MomentsLaunch(const Tensors& inputs, Outs outs) {
    const Tensor &x = inputs[0], &result = outs[0];
    Axes kept, reduced;
    for (int axis : x.axes_by_stride()) {
      if (x.shape[axis] == 1) continue;
      along_rows_ = result.shape[axis] == 1;
      (along_rows_ ? reduced : kept).push_back(axis);
    }
    x_ = {Walk(x, kept), Walk(x, reduced)};
    if (OfGradient) dy_ = {Walk(inputs[1], kept), Walk(inputs[1], reduced)};
    centre_ = Walk(inputs.back(), kept), out_ = Walk(result, kept), second_out_ = Walk(outs[1], kept);
    threads_ = threads_worth(x.elements() / 2.0);
    const bool has_results_enough = along_rows_ && out_.size() >= 4 * threads_;
    pieces_ = has_results_enough ? 1 : std::clamp<int64_t>(terms() / 64, 1, threads_);
  }

  void run(char* const* pointers, char* workspace, const Stream&) const override {
    const int64_t results = out_.size();
    double* const parts = reinterpret_cast<double*>(workspace);
    if (pieces_ > 1) {
      parallel_for(pieces_, threads_, [&](int64_t piece) {
        for_each_tile(pointers, 0, results, [&](int64_t first, int64_t count, Sums& sums) {
          add_terms(pointers, first, count, share_start(terms(), pieces_, piece),
                    share_start(terms(), pieces_, piece + 1), sums);
          std::copy_n(sums.first, count, parts + 2 * piece * results + first);
          std::copy_n(sums.second, count, parts + (2 * piece + 1) * results + first);
        });
      });
    }
    parallel_ranges(results, pieces_ > 1 ? 1 : threads_, [&](int64_t from, int64_t to) {
      for_each_tile(pointers, from, to, [&](int64_t first, int64_t count, Sums& sums) {
        if (pieces_ == 1) add_terms(pointers, first, count, 0, terms(), sums);
        for (int64_t piece = 0; pieces_ > 1 && piece < pieces_; ++piece) {
          const double* const part = parts + 2 * piece * results + first;
          for (int64_t i = 0; i < count; ++i) sums.first[i] += part[i], sums.second[i] += part[results + i];
        }
        finish(pointers + (OfGradient ? 3 : 1), first, count, sums);
      });
    });
  }

  int64_t workspace_bytes() const override {
    return pieces_ == 1 ? 0 : 2 * pieces_ * out_.size() * sizeof(double);
  }
  std::string kernel() const override { return along_rows_ ? "moments along rows" : "moments down rows"; }

 private:
  struct Input {
    Walk kept, reduced;
  };

  int64_t terms() const { return x_.reduced.size(); }

  template <class Body>
  void for_each_tile(char* const* pointers, int64_t first, int64_t end, const Body& body) const {
    alignas(64) Sums sums;
    T centres[kTile];
    for (; first < end; first += kTile) {
      const int64_t count = std::min(kTile, end - first);
      if (terms() > 0) centre_.read_wide(pointers[OfGradient ? 2 : 0], first, count, centres);
      for (int64_t i = 0; i < count; ++i) {
        sums.centre[i] = terms() > 0 && (OfGradient || std::isfinite(centres[i])) ? centres[i] : 0;
        sums.first[i] = sums.second[i] = 0;
      }
      body(first, count, sums);
    }
  }

  static PK_INLINE void add_term(T x, T dy, double centre, double& first, double& second) {
    const double offset = x - centre, a = OfGradient ? dy : offset;
    first += a, second += a * offset;
  }

  // Results [first, first + count), over the terms [from, to).
  void add_terms(char* const* pointers, int64_t first, int64_t count, int64_t from, int64_t to,
                 Sums& sums) const {
    if (along_rows_) {
      for (int64_t i = 0; i < count; ++i) add_along_row(pointers, first + i, from, to, sums, i);
      return;
    }
    for (; from + kRowsAtOnce <= to; from += kRowsAtOnce)
      add_rows<kRowsAtOnce>(pointers, first, count, from, sums);
    for (; from < to; ++from) add_rows<1>(pointers, first, count, from, sums);
  }

  template <int Rows>
  PK_INLINE void add_rows(char* const* pointers, int64_t first, int64_t count, int64_t row,
                          Sums& sums) const {
    alignas(64) T spare[2][Rows][kTile];
    const T *x[Rows], *dy[Rows];
    for (int r = 0; r < Rows; ++r) {
      x[r] = dy[r] = x_.kept.fetch(pointers[0] + x_.reduced.offset(row + r), first, count, spare[0][r]);
      if (OfGradient)
        dy[r] = dy_.kept.fetch(pointers[1] + dy_.reduced.offset(row + r), first, count, spare[1][r]);
    }
#pragma GCC ivdep
    for (int64_t i = 0; i < count; ++i) {
      double one = sums.first[i], two = sums.second[i];
      PK_UNROLL
      for (int r = 0; r < Rows; ++r) add_term(x[r][i], dy[r][i], sums.centre[i], one, two);
      sums.first[i] = one, sums.second[i] = two;
    }
  }

  void add_along_row(char* const* pointers, int64_t result, int64_t from, int64_t to, Sums& sums,
                     int64_t slot) const {
    alignas(64) T spare[2][kTile];
    double one[kChains] = {}, two[kChains] = {};
    const double centre = sums.centre[slot];
    for (; from < to; from += kTile) {
      const int64_t count = std::min(kTile, to - from);
      const T* const x = x_.reduced.fetch(pointers[0] + x_.kept.offset(result), from, count, spare[0]);
      const T* const dy =
          OfGradient ? dy_.reduced.fetch(pointers[1] + dy_.kept.offset(result), from, count, spare[1]) : x;
      int64_t at = 0;
      for (; at + kChains <= count; at += kChains) {
#pragma GCC unroll 1
        for (int i = 0; i < kChains; ++i) add_term(x[at + i], dy[at + i], centre, one[i], two[i]);
      }
      for (int i = 0; at + i < count; ++i) add_term(x[at + i], dy[at + i], centre, one[i], two[i]);
    }
    for (int i = 0; i < kChains; ++i) sums.first[slot] += one[i], sums.second[slot] += two[i];
  }

  void finish(char* const* outs, int64_t first, int64_t count, Sums& sums) const {
    for (int64_t i = 0; !OfGradient && i < count; ++i) {
      const double shift = sums.first[i] / terms(), variance = sums.second[i] / terms() - shift * shift;
      sums.first[i] = sums.centre[i] + shift, sums.second[i] = variance < 0 ? 0 : variance;
    }
    out_.write<T>(outs[0], first, count, sums.first);
    second_out_.write<T>(outs[1], first, count, sums.second);
  }

  Input x_, dy_;
  Walk centre_, out_, second_out_;
  int64_t pieces_;
  bool along_rows_ = true;
  int threads_;
};

template <class T>
LaunchPtr prepare_moments(const Tensors& inputs, Outs outs) {
  if (inputs.size() == 1) return std::make_unique<MomentsLaunch<T, false>>(inputs, outs);
  return std::make_unique<MomentsLaunch<T, true>>(inputs, outs);
}

}  // namespace

LaunchPtr prepare(const Moments&, const Tensors& inputs, Outs outs) {
  return outs[0].dtype == DType::Float64 ? prepare_moments<double>(inputs, outs)
                                         : prepare_moments<float>(inputs, outs);
}

}  // namespace pk::cpu::PK_ISA
