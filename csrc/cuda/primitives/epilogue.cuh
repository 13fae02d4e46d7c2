// The one epilogue of matmul and the convolutions: out = activation(alpha * sum + beta * out + bias), rounded
// once. T is the operands' type.
#pragma once

#include "cuda/primitives/activations.cuh"
#include "cuda/primitives/fragment_rows.cuh"
#include "cuda/primitives/indexing.cuh"
#include "cuda/primitives/memory.cuh"

namespace pk::cuda {

// A lane's one column in every 32, which it passes to those that need it, or else its two rows.
template <int Columns>
using FragmentBias = Vector<float, Columns / kWarp>;

template <class T>
class Epilogue {
  using Sum = Wide<T>;

 public:
  PK_DEVICE Epilogue(const ProductArguments& product, const Assignment& work)
      : product_(product), out_(product.out), work_(work), alpha_(out_.alpha), beta_(out_.beta) {}

  // Neighbours along out's `along` side. More than one must be aligned there.
  template <int Width>
  PK_DEVICE void store_run(const Vector<Sum, Width>& sums) const {
    if constexpr (kIsNarrow<T>) {
      if (!out_.is_wide) return store_run_as<T>(sums);
    }
    store_run_as<Sum>(sums);
  }

  // `sums` is in shared memory, and its rows run along out's `along` side. `columns` is a power of two, at
  // most the block's size.
  PK_DEVICE void store_tile(const Sum* sums, int pitch, int rows, int columns) const {
    if constexpr (kIsNarrow<T>) {
      if (!out_.is_wide) return store_tile_as<T>(sums, pitch, rows, columns);
    }
    store_tile_as<Sum>(sums, pitch, rows, columns);
  }

  // The rest are for a warp that has 16 rows of the tile on tensor cores, from `first_row`. n must have one
  // level. This is asked for before the main loop, which hides its latency.
  template <int Columns>
  PK_DEVICE FragmentBias<Columns> load_fragment_bias(int first_row) const {
    FragmentBias<Columns> bias{};
    if (out_.bias && out_.bias_along) {
#pragma unroll
      for (int i = 0; i < Columns / kWarp; ++i)
        bias[i] = bias_at({min(work_.first_n + i * kWarp + lane_id(), product_.sides[1].size - 1), 0, 0});
    } else if (out_.bias) {
#pragma unroll
      for (int h = 0; h < 2; ++h) bias[h] = bias_at(row_position(fragment_row(first_row, h)));
    }
    return bias;
  }

  template <int Columns>
  PK_DEVICE FragmentRows<T, Columns> fragment_rows(int first_row, int first_column) const {
    const int64_t n = work_.first_n + first_column;
    const int columns = static_cast<int>(min(int64_t{Columns}, product_.sides[1].size - n));
    FragmentRows<T, Columns> rows{{},
                                  {},
                                  out_.sides[1].inner,
                                  out_.residual_shift,
                                  out_.is_wide,
                                  out_.in_chunks && columns % kChunkSize<T> == 0};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int64_t m = fragment_row(first_row, h);
      rows.starts[h] = start() + row_position(m) * out_.sides[0] + n * rows.step;
      keep_in_register(rows.starts[h]);
      rows.columns[h] = m < product_.sides[0].size ? columns : 0;
    }
    return rows;
  }

  // Finishes `Columns` of the tile's, from `first_column`. `target` reads their old values, and writes them.
  template <int Columns, class TileSums, class Bias, class Target>
  PK_DEVICE void store_fragments(const TileSums& tile, const Bias& bias, int first_column,
                                 const Target& target) const {
    using Rows = FragmentRows<T, Columns>;
    Vector<Sum, Columns / 2> sums;
    // The steps of `combine`, each over all the sums, so that a step that is not wanted costs one branch.
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) sums[i] = alpha_ * tile[first_column / 2 + i];
    if (beta_ != 0) target.read([&](int i, Sum old) { sums[i] = fma(beta_, old, sums[i]); });
    if (out_.bias && out_.bias_along) {
#pragma unroll
      for (int i = 0; i < Columns / 2; ++i) {
        if (Rows::row_of(i) != 0) continue;
        const Sum own =
            from_lane(bias[(first_column + Rows::columns_on(i)) / kWarp], Rows::column_of(i % 16));
        sums[i] += own, sums[i + 2] += own;
      }
    } else if (out_.bias) {
#pragma unroll
      for (int i = 0; i < Columns / 2; ++i) sums[i] += bias[Rows::row_of(i)];
    }
    activate(sums);
    target.write(sums);
  }

 private:
  PK_DEVICE int64_t fragment_row(int first_row, int half) const {
    return work_.first_m + first_row + lane_id() / 4 + 8 * half;
  }

  PK_DEVICE Digits<int64_t> row_position(int64_t m) const {
    return digits(min(m, product_.sides[0].size - 1), product_.sides[0]);
  }

  template <class Out, int Width>
  PK_DEVICE void store_run_as(Vector<Sum, Width> values) const {
    const Digits<int64_t> m = digits(work_.first_m, product_.sides[0]);
    const Digits<int64_t> n = digits(work_.first_n, product_.sides[1]);
    char* const target = start() + m * out_.sides[0] + n * out_.sides[1];
    Vector<Out, Width> stored{};
    if (beta_ != 0) stored = load<Vector<Out, Width>>(target + out_.residual_shift);
    Digits<int64_t> bias_place = out_.bias_along ? n : m;
#pragma unroll
    for (int i = 0; i < Width; ++i, bias_place.inner += out_.bias_along == out_.along)
      values[i] = combine(values[i], convert<Sum>(stored[i]), out_.bias ? bias_at(bias_place) : 0);
    activate(values);
#pragma unroll
    for (int i = 0; i < Width; ++i) stored[i] = convert<Out>(values[i]);
    store(target, stored);
  }

  template <class Out>
  PK_DEVICE void store_tile_as(const Sum* sums, int pitch, int rows, int columns) const {
    const auto clipped = [&](int count, int side) {
      return static_cast<int>(min(int64_t{count}, product_.sides[side].size - work_.first(side)));
    };
    const int real_rows = clipped(rows, 1 - out_.along), real_columns = clipped(columns, out_.along);
    if (out_.in_chunks && real_columns % kChunkSize<Out> == 0) {
      store_columns<Out, kChunkSize<Out>>(sums, pitch, real_rows, real_columns, columns);
    } else {
      store_columns<Out, 1>(sums, pitch, real_rows, real_columns, columns);
    }
  }

  // A thread keeps to `Width` columns, and goes down them.
  template <class Out, int Width>
  PK_DEVICE void store_columns(const Sum* sums, int pitch, int rows, int real_columns, int columns) const {
    constexpr int kBatch = 4;  // Rows whose old values are asked for before any is needed.
    const int along = out_.along, down = 1 - along;
    const int log_lanes = __ffs(columns / Width) - 1, row_step = kProductThreads >> log_lanes;
    const int column = (threadIdx.x & ((1 << log_lanes) - 1)) * Width;
    if (column >= real_columns) return;

    Digits<int64_t> across = digits(work_.first(along) + column, product_.sides[along]);
    char* const top = start() + across * out_.sides[along];
    const bool bias_by_row = out_.bias && out_.bias_along == down;
    Vector<Sum, Width> bias{};
    if (out_.bias && !bias_by_row) {
#pragma unroll
      for (int i = 0; i < Width; ++i, ++across.inner) bias[i] = bias_at(across);
    }

#pragma unroll 1
    for (int first = threadIdx.x >> log_lanes; first < rows; first += kBatch * row_step) {
      char* targets[kBatch];
      Vector<Out, Width> old[kBatch] = {};
      Sum row_bias[kBatch] = {};
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int row = min(first + b * row_step, rows - 1);
        const Digits<int64_t> position = digits(work_.first(down) + row, product_.sides[down]);
        targets[b] = top + position * out_.sides[down];
        if (beta_ != 0 && row == first + b * row_step)
          old[b] = load<Vector<Out, Width>>(targets[b] + out_.residual_shift);
        if (bias_by_row) row_bias[b] = bias_at(position);
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int row = first + b * row_step;
        if (row >= rows) break;
        auto values = load<Vector<Sum, Width>>(sums + row * pitch + column);
#pragma unroll
        for (int i = 0; i < Width; ++i)
          values[i] = combine(values[i], convert<Sum>(old[b][i]), bias[i] + row_bias[b]);
        activate(values);
        Vector<Out, Width> results;
#pragma unroll
        for (int i = 0; i < Width; ++i) results[i] = convert<Out>(values[i]);
        store(targets[b], results);
      }
    }
  }

  PK_DEVICE char* start() const {
    return out_.data + work_.batch * out_.batch + work_.part * out_.part_stride;
  }

  PK_DEVICE Sum bias_at(const Digits<int64_t>& position) const {
    return load_either<T>(out_.bias + work_.batch * out_.bias_batch + position * out_.bias_side,
                          out_.bias_is_wide);
  }

  PK_DEVICE Sum combine(Sum sum, Sum old, Sum bias) const { return fma(beta_, old, alpha_ * sum) + bias; }

  template <int Width>
  PK_DEVICE void activate(Vector<Sum, Width>& values) const {
    if (out_.activation == Activation::Relu) {
#pragma unroll
      for (int i = 0; i < Width; ++i) values[i] = relu(values[i]);
    } else if (out_.activation == Activation::Gelu) {
#pragma unroll
      for (int i = 0; i < Width; ++i) values[i] = gelu(values[i]);
    }
  }

  const ProductArguments& product_;
  const ProductOutput& out_;
  Assignment work_;
  Sum alpha_, beta_;
};

}  // namespace pk::cuda
