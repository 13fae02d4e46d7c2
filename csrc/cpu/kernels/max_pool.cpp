// Max pooling and its gradient, on vectors of channels. The gradient finds each window's largest element
// again, so nothing is saved for it. Channels-first images are pooled on vectors along their rows. Other
// layouts, and 16-bit types, go through copies.
#include "core/staging.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/lane_group.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

// Steps in elements, of images whose channels are neighbours.
struct Images {
  int64_t rows, columns, image_step, row_step, column_step;

  explicit Images(const Tensor& tensor)
      : rows(tensor.shape[2]),
        columns(tensor.shape[3]),
        image_step(tensor.step(0)),
        row_step(tensor.step(2)),
        column_step(tensor.step(3)) {}

  int64_t at(int64_t image, int64_t row, int64_t column) const {
    return image * image_step + row * row_step + column * column_step;
  }
};

template <class T>
PK_INLINE IntVec<T> wins(Vec<T> value, Vec<T> most) {
  return (value > most) | (value != value);
}

template <class T>
class MaxPoolLaunch final : public Launch {
 public:
  MaxPoolLaunch(const MaxPool& pool, const Tensors& inputs, const Tensor& out)
      : pool_(pool),
        images_(out.shape[0]),
        channels_(out.shape[1]),
        x_(inputs[0]),
        y_(pool.backward ? inputs[1] : out),
        out_(out),
        threads_(threads_worth(inputs[0].elements() / 2.0)) {}

  void run(char* const* pointers, char*, const Stream&) const override {
    const auto at = [&](int operand) { return reinterpret_cast<T*>(pointers[operand]); };
    if (!pool_.backward) {
      parallel_ranges(images_ * y_.rows, threads_, [&](int64_t first, int64_t end) {
        for (; first < end; ++first) pool_row(at(0), at(1), first / y_.rows, first % y_.rows);
      });
      return;
    }
    // Windows overlap, so threads share out images and channels.
    const int64_t vectors = ceil_div(channels_, kLanes<T>);
    parallel_ranges(images_ * vectors, threads_, [&](int64_t first, int64_t end) {
      while (first < end) {
        const int64_t start = first % vectors, count = std::min(end - first, vectors - start);
        send_back(at(0), at(1), at(2), first / vectors, start * kLanes<T>,
                  std::min(channels_, (start + count) * kLanes<T>));
        first += count;
      }
    });
  }

  std::string kernel() const override { return pool_.backward ? "max pool gradient" : "max pool"; }

 private:
  static constexpr int kVectorsAtOnce = 4;  // So that each comparison need not wait for the last.

  // The part of a window that is inside the image.
  struct Window {
    int64_t row, column, rows, columns;
  };

  Window window_at(int64_t row, int64_t column) const {
    const auto& [down, across] = pool_.sides;
    const Sliding::Span rows = down.taps_inside(row, x_.rows),
                        columns = across.taps_inside(column, x_.columns);
    return {down.pixel(row, rows.first), across.pixel(column, columns.first), rows.end - rows.first,
            columns.end - columns.first};
  }

  template <class Visit>
  PK_INLINE void for_each_tap(const Images& images, int64_t image, const Window& window,
                              const Visit& visit) const {
    const int64_t down = pool_.sides[0].dilation * images.row_step;
    const int64_t across = pool_.sides[1].dilation * images.column_step;
    const int64_t start = images.at(image, window.row, window.column);
    IntVec<T> tap{};
    for (int64_t i = 0; i < window.rows; ++i)
      for (int64_t j = 0; j < window.columns; ++j, tap += 1) visit(start + i * down + j * across, tap);
  }

  PK_INLINE Vec<T> largest(const T* x, LaneMask lanes, int64_t image, const Window& window,
                           IntVec<T>& where) const {
    Vec<T> most = splat(-std::numeric_limits<T>::infinity());
    for_each_tap(x_, image, window, [&](int64_t offset, IntVec<T> tap) {
      const Vec<T> value = read(x + offset, lanes);
      const IntVec<T> is_larger = wins<T>(value, most);
      most = is_larger ? value : most, where = is_larger ? tap : where;
    });
    return most;
  }

  static PK_INLINE Vec<T> read(const T* from, LaneMask lanes) {
    return lanes == kAllLanes<T> ? load(from) : load_lanes(from, lanes);
  }
  static LaneMask lanes_of(int64_t left) { return first_lanes(std::min<int64_t>(left, kLanes<T>)); }

  void pool_row(const T* x, T* y, int64_t image, int64_t row) const {
    for (int64_t column = 0; column < y_.columns; ++column) {
      const Window window = window_at(row, column);
      int64_t channel = 0;
      for (; channel + kVectorsAtOnce * kLanes<T> <= channels_; channel += kVectorsAtOnce * kLanes<T>) {
        Vec<T> most[kVectorsAtOnce];
        std::fill_n(most, kVectorsAtOnce, splat(-std::numeric_limits<T>::infinity()));
        for_each_tap(x_, image, window, [&](int64_t offset, IntVec<T>) {
          PK_UNROLL
          for (int j = 0; j < kVectorsAtOnce; ++j) {
            const Vec<T> value = load(x + offset + channel + j * kLanes<T>);
            most[j] = wins<T>(value, most[j]) ? value : most[j];
          }
        });
        PK_UNROLL
        for (int j = 0; j < kVectorsAtOnce; ++j)
          store(y + y_.at(image, row, column) + channel + j * kLanes<T>, most[j]);
      }
      for (; channel < channels_; channel += kLanes<T>) {
        const LaneMask lanes = lanes_of(channels_ - channel);
        IntVec<T> where{};
        store_lanes(y + y_.at(image, row, column) + channel, lanes,
                    largest(x + channel, lanes, image, window, where));
      }
    }
  }

  void send_back(const T* x, const T* dy, T* dx, int64_t image, int64_t first, int64_t end) const {
    int64_t cleared = 0;  // Rows are cleared as the windows reach them, and so stay in the cache.
    const auto clear_to = [&](int64_t row) {
      for (; cleared < std::min(row, x_.rows); ++cleared)
        for (int64_t column = 0; column < x_.columns; ++column)
          std::fill_n(dx + out_.at(image, cleared, column) + first, end - first, T{});
    };
    for (int64_t row = 0; row < y_.rows; ++row) {
      clear_to(pool_.sides[0].pixel(row, pool_.sides[0].taps - 1) + 1);
      for (int64_t column = 0; column < y_.columns; ++column) {
        const Window window = window_at(row, column);
        for (int64_t channel = first; channel < end; channel += kLanes<T>) {
          const LaneMask lanes = lanes_of(end - channel);
          IntVec<T> where{};
          largest(x + channel, lanes, image, window, where);
          const Vec<T> term = read(dy + y_.at(image, row, column) + channel, lanes);
          for_each_tap(out_, image, window, [&](int64_t offset, IntVec<T> tap) {
            T* const target = dx + offset + channel;
            store_lanes(target, lanes, read(target, lanes) + (where == tap ? term : Vec<T>{}));
          });
        }
      }
    }
    clear_to(x_.rows);
  }

  MaxPool pool_;
  int64_t images_, channels_;
  Images x_, y_, out_;
  int threads_;
};

// Forward, on images whose columns are neighbours.
template <class T, int Stride>
class PoolAlongRows final : public Launch {
 public:
  PoolAlongRows(const MaxPool& pool, const Tensor& x, const Tensor& y)
      : down_(pool.sides[0]),
        across_(pool.sides[1]),
        planes_(y.shape[0] * y.shape[1]),
        channels_(y.shape[1]),
        x_channel_step_(x.step(1)),
        y_channel_step_(y.step(1)),
        x_(x),
        y_(y),
        threads_(threads_worth(x.elements() / 2.0)) {}

  void run(char* const* pointers, char*, const Stream&) const override {
    parallel_ranges(planes_ * y_.rows, threads_, [&](int64_t first, int64_t end) {
      for (int64_t plane = first / y_.rows, row = first % y_.rows; first < end; ++plane, row = 0) {
        const int64_t image = plane / channels_, channel = plane % channels_;
        const T* const x =
            reinterpret_cast<const T*>(pointers[0]) + x_.at(image, 0, 0) + channel * x_channel_step_;
        T* const y = reinterpret_cast<T*>(pointers[1]) + y_.at(image, 0, 0) + channel * y_channel_step_;
        for (; row < y_.rows && first < end; ++row, ++first) pool_row(x, y + row * y_.row_step, row);
      }
    });
  }

  std::string kernel() const override { return "max pool along rows"; }

 private:
  static constexpr T kLeast = -std::numeric_limits<T>::infinity();

  template <int... Lane>
  static PK_INLINE Vec<T> even_lanes(Vec<T> low, Vec<T> high, std::integer_sequence<int, Lane...>) {
    return shuffle<T, (Lane < kLanes<T> / 2 ? 2 * Lane : 2 * Lane + 1)...>(low, high);
  }

  // `read` gives the vector that starts at a column of a row. With a stride, the second of two starts one
  // early, and so ends on the last element that is needed.
  template <class Read>
  PK_INLINE Vec<T> largest(const T* x, int64_t rows, int64_t first_column, const Read& read) const {
    Vec<T> most = splat(kLeast);
    for (int64_t i = 0; i < rows; ++i, x += down_.dilation * x_.row_step) {
      for (int64_t j = 0, column = first_column; j < across_.taps; ++j, column += across_.dilation) {
        Vec<T> value = read(x, column);
        if constexpr (Stride == 2)
          value = even_lanes(value, read(x, column + kLanes<T> - 1),
                             std::make_integer_sequence<int, kLanes<T>>{});
        most = wins<T>(value, most) ? value : most;
      }
    }
    return most;
  }

  void pool_row(const T* x, T* y, int64_t row) const {
    const Sliding::Span taps = down_.taps_inside(row, x_.rows);
    const T* const top = x + down_.pixel(row, taps.first) * x_.row_step;
    const int64_t rows = taps.end - taps.first;
    for (int64_t next = 0; next < y_.columns; next += kLanes<T>) {
      // The last vector overlaps the one before, which keeps it whole.
      const int64_t at = std::max<int64_t>(0, std::min(next, y_.columns - kLanes<T>)),
                    first = across_.pixel(at, 0);
      const bool is_inside = first >= 0 && across_.pixel(at + kLanes<T> - 1, across_.taps - 1) < x_.columns;
      const Vec<T> most =
          is_inside
              ? largest(top, rows, first, [](const T* from, int64_t column) { return load(from + column); })
              : largest(top, rows, first, [&](const T* from, int64_t column) {
                  return load_lanes(from + column, lanes_within<T>(column, x_.columns), splat(kLeast));
                });
      store_lanes(y + at, lanes_within<T>(at, y_.columns), most);
    }
  }

  Sliding down_, across_;
  int64_t planes_, channels_, x_channel_step_, y_channel_step_;
  Images x_, y_;
  int threads_;
};

template <class T>
LaunchPtr launch_for(const MaxPool& pool, const Tensors& inputs, const Tensor& out, bool goes_along_rows) {
  if (!goes_along_rows) return std::make_unique<MaxPoolLaunch<T>>(pool, inputs, out);
  if (pool.sides[1].stride == 1) return std::make_unique<PoolAlongRows<T, 1>>(pool, inputs[0], out);
  return std::make_unique<PoolAlongRows<T, 2>>(pool, inputs[0], out);
}

}  // namespace

LaunchPtr prepare(const MaxPool& pool, const Tensors& inputs, const Tensor& out) {
  // Shorter rows would leave most lanes idle.
  const bool goes_along_rows =
      !pool.backward && inputs[0].step(3) == 1 && pool.sides[1].stride <= 2 && out.shape[3] >= 4;
  const int inner = goes_along_rows ? 3 : 1;
  const Axes order = goes_along_rows ? Axes{0, 1, 2, 3} : Axes{0, 2, 3, 1};
  std::vector<StandIn> stand_ins;
  for (size_t i = 0; i <= inputs.size(); ++i) {
    const Tensor& tensor = i < inputs.size() ? inputs[i] : out;
    if (!is_narrow(tensor.dtype) && (tensor.step(inner) == 1 || tensor.shape[inner] == 1)) continue;
    Tensor copy = tensor;
    std::fill(copy.strides.begin(), copy.strides.end(), 1);  // So that no axis stays broadcast.
    stand_ins.push_back({static_cast<int>(i), copy.laid_out(wide_type(tensor.dtype), order)});
  }
  const auto prepare_kernel = [&](const Tensors& in, Outs outs) -> LaunchPtr {
    return (outs[0].dtype == DType::Float64 ? launch_for<double> : launch_for<float>)(pool, in, outs[0],
                                                                                      goes_along_rows);
  };
  return stand_ins.empty() ? prepare_kernel(inputs, out)
                           : stage(backend(), pool, inputs, out, stand_ins, prepare_kernel);
}

}  // namespace pk::cpu::PK_ISA
