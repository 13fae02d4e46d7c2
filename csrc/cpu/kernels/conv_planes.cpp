// Convolutions to a few channels, of images whose rows are contiguous: an image filter, or a depthwise layer
// that is channels-first. Vectors run along a row, and each tap's are loaded from where they lie, since too
// few filters would use them to repay packing. A tile is four rows by two vectors, and loads bound its speed.
#include "cpu/kernels/conv_planes.h"

#include "cpu/kernels/gemm_ending.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

constexpr int kRows = 4, kVectors = 2;
constexpr int64_t kMostTaps = 1024;  // They are one sum, so this bounds its rounding error.
constexpr int64_t kTasksAThread = 4;

template <class T>
class PlanesLaunch final : public Launch {
 public:
  PlanesLaunch(const Contraction& problem, DType dtype, int out_index)
      : problem_(problem),
        ending_(ending_for<T>(dtype, dtype, dtype)),
        rows_(problem.m),
        width_(problem.m.back().size),
        out_index_(out_index) {
    rows_.back().size = 1;
    const int64_t taps = size_of(problem.k);
    in_a_.resize(taps), in_b_.resize(taps);
    tabulate(problem.k, kA, {}, 0, taps, in_a_.data());
    tabulate(problem.k, kB, problem.b.origin, 0, taps, in_b_.data());
    reach_ = Bounds::around(in_a_.data(), static_cast<int>(taps));
    threads_ = threads_worth(1.0 * size_of(problem.batch) * size_of(problem.m) * size_of(problem.n) *
                             (taps + 4) / kLanes<T>);
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    run_with_residual(pointers, pointers[out_index_], workspace, stream);
  }

  void run_with_residual(char* const* pointers, const char* residual, char*, const Stream&) const override {
    Destination<T> to{};
    to.out = pointers[out_index_];
    set_up(to, problem_.epilogue, ending_, problem_.has_bias, (residual - to.out) / int64_t{sizeof(T)});
    const int64_t bands = ceil_div(size_of(rows_), kRows), total = size_of(problem_.batch) * bands;
    const int64_t tasks = threads_ == 1 ? 1 : std::min(total, threads_ * kTasksAThread);
    parallel_for(tasks, threads_, [&](int64_t task) {
      const Range part = even_part(total, tasks, task);
      for (int64_t at = part.first; at < part.end; ++at)
        convolve_band(pointers, to, at / bands, at % bands * kRows);
    });
  }

  bool takes_residual() const override { return true; }
  std::string kernel() const override { return "convolution along rows"; }

 private:
  using Sums = Vec<T>[kRows][kVectors];

  void convolve_band(char* const* pointers, Destination<T> to, int64_t batch, int64_t first_row) const {
    const int count = static_cast<int>(std::min<int64_t>(kRows, size_of(rows_) - first_row));
    Place rows[kRows], out_rows[kRows];
    tabulate(rows_, kA, place_at(problem_.batch, kA, problem_.a.origin, batch), first_row, count, rows);
    tabulate(rows_, kOut, place_at(problem_.batch, kOut, {problem_.out_origin, 0, 0}, batch), first_row,
             count, out_rows);
    std::fill(rows + count, rows + kRows, rows[0]),
        std::fill(out_rows + count, out_rows + kRows, out_rows[0]);
    const Bounds start = Bounds::around(rows, count);
    const Window& window = problem_.a.window;
    const T* const a = reinterpret_cast<const T*>(pointers[problem_.a.input]);
    for (int64_t filter = 0; filter < size_of(problem_.n); ++filter) {
      const auto offset = [&](Role role) {
        return place_at(problem_.n, role, role == kOut ? Place{} : place_at(problem_.batch, role, {}, batch),
                        filter)
            .offset;
      };
      const T* const b = reinterpret_cast<const T*>(pointers[problem_.b.input]) + offset(kB);
      T* const out = reinterpret_cast<T*>(to.out) + offset(kOut);
      T bias[kRows];
      if (problem_.has_bias)
        std::fill_n(bias, kRows, reinterpret_cast<const T*>(pointers[2])[offset(kBias)]),
            to.bias.by_row = bias;
      for (int64_t column = 0; column < width_; column += kVectors * kLanes<T>) {
        const int64_t end = column + kVectors * kLanes<T>;
        const Bounds bounds{start.top, start.bottom, start.left + column, start.right + end - 1};
        Sums sums = {};
        if (end <= width_ && (!window.clips || bounds.inside(window, reach_))) {
          add_taps(a + column, b, rows, sums);
        } else {
          add_taps_at_edge(a + column, b, rows, column, sums);
        }
        const auto at = [&](int i, int j) { return out + out_rows[i].offset + column + j * kLanes<T>; };
        const auto lanes = [&](int j) { return lanes_within<T>(column + j * kLanes<T>, width_); };
        apply_epilogue<SumKind::Floats, T>(
            to, 0, 0, sums, [&](int i, int j) { return load_lanes(at(i, j) + to.residual_shift, lanes(j)); });
        if (to.activation == Activation::Gelu) apply_gelu<T>(sums);
        for_each_sum(sums, [&](Vec<T>& sum, int i, int j) {
          if (i < count) store_lanes(at(i, j), lanes(j), sum);
        });
      }
    }
  }

  PK_INLINE void add_taps(const T* a, const T* b, const Place (&rows)[kRows], Sums& sums) const {
    for (size_t tap = 0; tap < in_a_.size(); ++tap) {
      const Vec<T> weight = splat(b[in_b_[tap].offset]);
      const T* const from = a + in_a_[tap].offset;
      for_each_sum(sums, [&](Vec<T>& sum, int i, int j) {
        sum = multiply_add(load(from + rows[i].offset + j * kLanes<T>), weight, sum);
      });
    }
  }

  PK_INLINE void add_taps_at_edge(const T* a, const T* b, const Place (&rows)[kRows], int64_t column,
                                  Sums& sums) const {
    const Window& window = problem_.a.window;
    for (size_t tap = 0; tap < in_a_.size(); ++tap) {
      const Vec<T> weight = splat(b[in_b_[tap].offset]);
      const Place& shift = in_a_[tap];
      LaneMask lanes[kVectors];
      for (int j = 0; j < kVectors; ++j) {
        const int64_t first = column + j * kLanes<T>;
        lanes[j] = lanes_within<T>(first, width_) &
                   (window.clips ? lanes_within<T>(rows->x + shift.x + first, window.width) : kAllLanes<T>);
      }
      for_each_sum(sums, [&](Vec<T>& sum, int i, int j) {
        const bool is_inside = !window.clips || static_cast<uint64_t>(rows[i].y + shift.y) <
                                                    static_cast<uint64_t>(window.height);
        const T* const from = a + shift.offset + rows[i].offset + j * kLanes<T>;
        sum = multiply_add(is_inside ? load_lanes(from, lanes[j]) : Vec<T>{}, weight, sum);
      });
    }
  }

  Contraction problem_;
  Ending<T> ending_;
  Axis rows_;  // m, with only the first pixel of each row.
  int64_t width_;
  int out_index_, threads_;
  std::vector<Place> in_a_, in_b_;  // Of each tap.
  Bounds reach_;
};

}  // namespace

LaunchPtr prepare_planes(const Contraction& problem, const Tensors& inputs, const Tensor& out) {
  const Level& along = problem.m.back();
  const Place step = along.step[kA];
  const int64_t taps = size_of(problem.k), filters = size_of(problem.n);
  const int64_t lanes = kVectorBytes / size_of(out.dtype);
  if (problem.lanewise || problem.epilogue.tail.exists() || inputs[0].dtype != out.dtype || taps == 0 ||
      taps > kMostTaps || step.offset != 1 || along.step[kOut].offset != 1 || 2 * along.size <= lanes ||
      (problem.a.window.clips && step.x != 1))
    return nullptr;
  // In cycles for each vector of pixels: what the loads lose to the micro-kernel, against tabulating and
  // packing.
  if (filters * (0.5 * taps + 4) > 60 + 4.0 * taps) return nullptr;
  const int out_index = static_cast<int>(inputs.size());
  if (out.dtype == DType::Float32)
    return std::make_unique<PlanesLaunch<float>>(problem, out.dtype, out_index);
  if (out.dtype == DType::Float64)
    return std::make_unique<PlanesLaunch<double>>(problem, out.dtype, out_index);
  return nullptr;
}

}  // namespace pk::cpu::PK_ISA
