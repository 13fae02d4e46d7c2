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

constexpr int kBandRows = 8, kMostBandSpan = 64;

// The rows of x that a band of pooled rows reaches.
int64_t band_span(const Sliding& down) {
  return down.pixel(kBandRows - 1, down.taps - 1) - down.pixel(0, 0) + 1;
}

// Forward, on images whose columns are neighbours. A tile is one vector by a band of rows. It pools each row
// of x across, once, and then pools those down. Taps is the window's width, or 0 for any.
template <class T, int Stride, int Taps>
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
    const int64_t bands = ceil_div(y_.rows, kBandRows);
    parallel_ranges(planes_ * bands, threads_, [&](int64_t first, int64_t end) {
      for (int64_t plane = first / bands, band = first % bands; first < end; ++plane, band = 0) {
        const int64_t image = plane / channels_, channel = plane % channels_;
        const T* const x =
            reinterpret_cast<const T*>(pointers[0]) + x_.at(image, 0, 0) + channel * x_channel_step_;
        T* const y = reinterpret_cast<T*>(pointers[1]) + y_.at(image, 0, 0) + channel * y_channel_step_;
        for (; band < bands && first < end; ++band, ++first) pool_band(x, y, band * kBandRows);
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

  // Of equals it keeps `most`. A NaN sets every bit, and so stays.
  static PK_INLINE Vec<T> larger(Vec<T> value, Vec<T> most) {
    return (Vec<T>)((IntVec<T>)(value > most ? value : most) | (value != value));
  }

  // `read` gives the vector that starts at a column of a row. With a stride, the second of two starts one
  // early, and so ends on the last element that is needed.
  template <class Read>
  PK_INLINE void pool_across(const T* x, int64_t rows, int64_t first, Vec<T>* to, const Read& read) const {
    const int64_t taps = Taps ? Taps : across_.taps, dilation = across_.dilation, row_step = x_.row_step;
    for (int64_t row = 0; row < rows; ++row, x += row_step) {
      const auto tap = [&](int64_t column) __attribute__((always_inline)) {
        if constexpr (Stride == 1) return read(x, column);
        return even_lanes(read(x, column), read(x, column + kLanes<T> - 1),
                          std::make_integer_sequence<int, kLanes<T>>{});
      };
      Vec<T> most = tap(first);
      for (int64_t j = 1; j < taps; ++j) most = larger(tap(first + j * dilation), most);
      to[row] = most;
    }
  }

  void pool_band(const T* x, T* y, int64_t first_row) const {
    const Sliding down = down_;
    const int64_t span = band_span(down), top = down.pixel(first_row, 0), width = x_.columns;
    const int64_t above = std::clamp<int64_t>(-top, 0, span),
                  inside = std::clamp(x_.rows - top, above, span) - above;
    const int64_t rows = std::min<int64_t>(kBandRows, y_.rows - first_row), y_step = y_.row_step;
    Vec<T> across[kMostBandSpan];
    std::fill_n(across, above, splat(kLeast)),
        std::fill(across + above + inside, across + span, splat(kLeast));
    x += (top + above) * x_.row_step, y += first_row * y_step;
    for (int64_t next = 0; next < y_.columns; next += kLanes<T>) {
      // The last vector overlaps the one before, which keeps it whole.
      const int64_t at = std::max<int64_t>(0, std::min(next, y_.columns - kLanes<T>)),
                    first = across_.pixel(at, 0);
      if (first >= 0 && across_.pixel(at + kLanes<T> - 1, across_.taps - 1) < width) {
        pool_across(x, inside, first, across + above,
                    [](const T* from, int64_t column) { return load(from + column); });
      } else {
        pool_across(x, inside, first, across + above, [width](const T* from, int64_t column) {
          return load_lanes(from + column, lanes_within<T>(column, width), splat(kLeast));
        });
      }
      Vec<T> most[kBandRows];
      PK_UNROLL
      for (int i = 0; i < kBandRows; ++i) most[i] = across[i * down.stride];
      for (int64_t tap = 1; tap < down.taps; ++tap) {
        PK_UNROLL
        for (int i = 0; i < kBandRows; ++i)
          most[i] = larger(across[i * down.stride + tap * down.dilation], most[i]);
      }
      const LaneMask lanes = lanes_within<T>(at, y_.columns);
      for (int64_t i = 0; i < rows; ++i) store_lanes(y + i * y_step + at, lanes, most[i]);
    }
  }

  Sliding down_, across_;
  int64_t planes_, channels_, x_channel_step_, y_channel_step_;
  Images x_, y_;
  int threads_;
};

template <class T, int Stride>
LaunchPtr along_rows(const MaxPool& pool, const Tensor& x, const Tensor& y) {
  if (pool.sides[1].taps == 2) return std::make_unique<PoolAlongRows<T, Stride, 2>>(pool, x, y);
  if (pool.sides[1].taps == 3) return std::make_unique<PoolAlongRows<T, Stride, 3>>(pool, x, y);
  return std::make_unique<PoolAlongRows<T, Stride, 0>>(pool, x, y);
}

template <class T>
LaunchPtr launch_for(const MaxPool& pool, const Tensors& inputs, const Tensor& out, bool goes_along_rows) {
  if (!goes_along_rows) return std::make_unique<MaxPoolLaunch<T>>(pool, inputs, out);
  return (pool.sides[1].stride == 1 ? along_rows<T, 1> : along_rows<T, 2>)(pool, inputs[0], out);
}

}  // namespace

LaunchPtr prepare(const MaxPool& pool, const Tensors& inputs, const Tensor& out) {
  // Shorter rows would leave most lanes idle.
  const bool goes_along_rows = !pool.backward && inputs[0].step(3) == 1 && pool.sides[1].stride <= 2 &&
                               out.shape[3] >= 4 && band_span(pool.sides[0]) <= kMostBandSpan;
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
