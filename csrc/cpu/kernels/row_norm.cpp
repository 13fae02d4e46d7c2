// Layer norm, RMS norm and their gradients. A row may be overwritten in place.
//
// One pass sums x - centre and its square, where the centre is the mean of the first vector. The first sum
// gives the centre's error. If that is over a standard deviation, digits would cancel, so the pass is
// repeated from the true mean. For the weight's and bias's gradients each thread sums its own rows, and those
// are added in order.
#include <cmath>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

namespace pk::cpu::PK_ISA {
namespace {

constexpr int64_t kRowsBetweenFlushes = 128;  // Then a thread's sums move to float64.

template <class T>
struct Norm {
  using V = Vec<T>;

  int64_t length;
  T share, epsilon;  // The share of one element in a mean.
  const T *weight, *bias;

  T scale_of(T variance) const { return 1 / std::sqrt((variance < 0 ? 0 : variance) + epsilon); }

  // normalized = (x - centre - error) * scale. `sums` are those of `more(at, x - centre, sums)`, from [2] on.
  template <int Count>
  struct Statistics {
    T centre, error, scale;
    std::array<T, Count> sums;
  };

  template <int Count, class More>
  Statistics<Count> statistics_of(const T* x, bool centres, const More& more) const {
    T centre = !centres ? 0 : length < kLanes<T> ? x[0] : sum_lanes<T>(load(x)) / kLanes<T>;
    for (bool may_repeat = true;; may_repeat = false) {
      const auto sums = sums_along<T, Count>(length, [&](auto at, V* sums) {
        const V offset = at.within(at(x) - centre);
        sums[0] += offset, sums[1] = multiply_add(offset, offset, sums[1]);
        more(at, offset, sums);
      });
      const T error = centres ? sums[0] * share : 0, variance = sums[1] * share - error * error;
      if (!(may_repeat && error * error > variance)) return {centre, error, scale_of(variance), sums};
      centre += error;
    }
  }

  PK_ROW_KERNEL static void layer(const Norm& given, const T* x, Target<T> out) {
    const Norm norm = given;  // A copy, which no store can alias.
    const auto row = norm.template statistics_of<2>(x, true, [](auto, V, V*) {});
    const T* const next = ahead_of(x, norm.length);
    out.fill(norm.length, [&](auto at) {
      at.prefetch(next);
      return multiply_add(((at(x) - row.centre) - row.error) * row.scale, at(norm.weight), at(norm.bias));
    });
  }

  PK_ROW_KERNEL static void rms(const Norm& given, const T* x, Target<T> out) {
    const Norm norm = given;
    const T squares = sums_along<T, 1>(
        norm.length, [&](auto at, V* sums) { sums[0] = multiply_add(at(x), at(x), sums[0]); })[0];
    const T scale = norm.scale_of(squares * norm.share), *const next = ahead_of(x, norm.length);
    out.fill(norm.length, [&](auto at) {
      at.prefetch(next);
      return at(x) * scale * at(norm.weight);
    });
  }

  // With g = dy * weight and n the normalized x, dx = (g - mean(g) - n * mean(g * n)) * scale. RMS norm has
  // no mean(g). It adds dy * n to `dweight`, and dy to `dbias` unless that is null.
  PK_ROW_KERNEL static void backward(const Norm& given, const T* dy, const T* x, Target<T> out, T* dweight,
                                     T* dbias) {
    const Norm norm = given;
    const auto row = norm.template statistics_of<4>(x, dbias, [&](auto at, V offset, V* sums) {
      const V g = at(dy) * at(norm.weight);
      sums[2] += g, sums[3] = multiply_add(g, offset, sums[3]);
    });
    const T centre = row.centre, error = row.error, scale = row.scale,
            mean_g = dbias ? row.sums[2] * norm.share : 0;
    const T slope = (error * mean_g - row.sums[3] * norm.share) * scale;
    const T *const next_dy = ahead_of(dy, norm.length), *const next_x = ahead_of(x, norm.length);
    out.fill(norm.length, [&](auto at) {
      at.prefetch(next_dy), at.prefetch(next_x);
      const V normalized = ((at(x) - centre) - error) * scale, gradient = at(dy);
      at.put(dweight, multiply_add(gradient, normalized, at(dweight)));
      if (dbias) at.put(dbias, at(dbias) + gradient);
      return multiply_add(normalized, splat(slope), gradient * at(norm.weight) - mean_g) * scale;
    });
  }
};

template <class T>
class RowNormLaunch final : public Launch {
 public:
  RowNormLaunch(const RowNorm& norm, const Tensors& inputs, Outs outs)
      : norm_(norm),
        out_index_(inputs.size()),
        x_(inputs[norm.backward], spare_bytes_),
        weight_(inputs[norm.backward + 1], spare_bytes_),
        out_(outs[0], spare_bytes_, !is_in_place(inputs)) {
    if (norm.backward || norm.centres) dy_or_bias_ = Rows<T>(inputs[norm.backward ? 0 : 2], spare_bytes_);
    for (size_t i = 1; i < outs.size(); ++i) vector_outs_.push_back(Walk(outs[i], {0}));
    sums_at_ = spare_bytes_, padded_ = round_up(x_.length(), kWorkspaceAlignment / sizeof(T));
    spare_bytes_ += vector_outs_.size() * padded_ * (sizeof(T) + sizeof(double));
    const double cycles = x_.count() * (60.0 + x_.length() * sizeof(T) / (norm.backward ? 4 : 8));
    parts_ = std::clamp<int64_t>(x_.count(), 1, threads_worth(cycles));
  }

  void run(char* const* pointers, char* workspace, const Stream&) const override {
    parallel_for(parts_, parts_, [&](int64_t part) {
      char* const spares = workspace + part * spare_bytes_;
      const int64_t first = share_start(x_.count(), parts_, part),
                    end = share_start(x_.count(), parts_, part + 1);
      const Norm<T> norm{
          x_.length(), T{1} / x_.length(), static_cast<T>(norm_.epsilon),
          weight_.read(pointers[norm_.backward + 1], 0, spares),
          norm_.centres && !norm_.backward ? dy_or_bias_.read(pointers[2], 0, spares) : nullptr};
      norm_.backward ? backward(norm, pointers, first, end, spares)
                     : forward(norm, pointers, first, end, spares);
      out_.flush();
    });
    if (norm_.backward) add_parts(pointers + out_index_ + 1, workspace);
  }

  int64_t workspace_bytes() const override { return parts_ * spare_bytes_; }
  std::string kernel() const override { return norm_.centres ? "layer norm" : "RMS norm"; }

 private:
  // A part's sums for the weight and then the bias: those of its latest rows, and of all before.
  int64_t sum_count() const { return vector_outs_.size() * padded_; }
  T* recent_of(char* spares) const { return reinterpret_cast<T*>(spares + sums_at_); }
  double* totals_of(char* spares) const { return reinterpret_cast<double*>(recent_of(spares) + sum_count()); }

  void forward(const Norm<T>& norm, char* const* pointers, int64_t first, int64_t end, char* spares) const {
    const auto kernel = norm_.centres ? Norm<T>::layer : Norm<T>::rms;
    for (int64_t row = first; row < end; ++row) {
      kernel(norm, x_.read(pointers[0], row, spares), out_.target(pointers[out_index_], row, spares));
      out_.finish(pointers[out_index_], row, spares);
    }
  }

  void backward(const Norm<T>& norm, char* const* pointers, int64_t first, int64_t end, char* spares) const {
    T* const recent = recent_of(spares);
    double* const totals = totals_of(spares);
    std::fill_n(totals, sum_count(), 0);
    for (int64_t row = first; row < end;) {
      std::fill_n(recent, sum_count(), 0);
      for (const int64_t stop = std::min(end, row + kRowsBetweenFlushes); row < stop; ++row) {
        Norm<T>::backward(norm, dy_or_bias_.read(pointers[0], row, spares), x_.read(pointers[1], row, spares),
                          out_.target(pointers[out_index_], row, spares), recent,
                          norm_.centres ? recent + padded_ : nullptr);
        out_.finish(pointers[out_index_], row, spares);
      }
      for (int64_t i = 0; i < sum_count(); ++i) totals[i] += recent[i];
    }
  }

  void add_parts(char* const* outs, char* workspace) const {
    double* const totals = totals_of(workspace);
    for (int64_t part = 1; part < parts_; ++part) {
      const double* const more = totals_of(workspace + part * spare_bytes_);
      for (int64_t i = 0; i < sum_count(); ++i) totals[i] += more[i];
    }
    std::copy_n(totals, sum_count(), recent_of(workspace));
    for (size_t i = 0; i < vector_outs_.size(); ++i)
      vector_outs_[i].write_wide(outs[i], 0, x_.length(), recent_of(workspace) + i * padded_);
  }

  RowNorm norm_;
  size_t out_index_;
  int64_t spare_bytes_ = 0;  // Of each part.
  Rows<T> x_, weight_, out_, dy_or_bias_;
  std::vector<Walk> vector_outs_;
  int64_t sums_at_, padded_, parts_;
};

}  // namespace

LaunchPtr prepare(const RowNorm& norm, const Tensors& inputs, Outs outs) {
  if (outs[outs.size() - 1].elements() == 0) return std::make_unique<NothingToDo>();
  if (outs[0].dtype == DType::Float64) return std::make_unique<RowNormLaunch<double>>(norm, inputs, outs);
  return std::make_unique<RowNormLaunch<float>>(norm, inputs, outs);
}

}  // namespace pk::cpu::PK_ISA
