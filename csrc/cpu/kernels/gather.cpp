// Gather and scatter. Both walk a list and its indices together, and each index picks a place in a table.
// Where one index serves a contiguous run, the run moves as vectors.
//
// A scatter's threads share out the table: by index where whole runs move, and else along another axis. So
// each element has one writer, who meets its values in the indices' order.
#include "core/axes.h"
#include "cpu/kernels/folds.h"
#include "cpu/kernels/indices.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/nest.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

enum Array { kTable, kList, kIndices };

constexpr int64_t kLeastShareBytes = 256;  // Threads with less of a row each would fight over cache lines.
constexpr int64_t kLeastRowsForOwner = 8;  // With fewer, the threads' work would be uneven.

// From an index to its offset in the table.
struct Lookup {
  int64_t size, stride;
  bool is_wide;

  Lookup(const Tensor& table, const Tensor& indices, int axis)
      : size(table.shape[axis]), stride(table.strides[axis]), is_wide(indices.dtype == DType::Int64) {}

  int64_t index(const char* at) const {
    const int64_t given =
        is_wide ? *reinterpret_cast<const int64_t*>(at) : *reinterpret_cast<const int32_t*>(at);
    return given + (given >> 63 & size);
  }
  int64_t operator()(const char* at) const { return index(at) * stride; }
};

template <Combine How, class T>
PK_INLINE T combined(T old, T value) {
  if constexpr (How == Combine::Add) return plus(old, value);
  if constexpr (How == Combine::Max) return larger(old, value);
  if constexpr (How == Combine::Min) return smaller(old, value);
  if constexpr (How == Combine::Mul) return times(old, value);
}

// Each of these does its work on `count` contiguous elements.
template <int Bytes>
void take(char* table, char* list, int64_t count) {
  std::memcpy(list, table, count * Bytes);
}

template <int Bytes>
void put(char* table, char* list, int64_t count) {
  std::memcpy(table, list, count * Bytes);
}

template <Combine How, class T>
void combine(char* table, char* list, int64_t count) {
  T *const old = reinterpret_cast<T*>(table), *const values = reinterpret_cast<T*>(list);
  for (int64_t i = 0; i < count; ++i) old[i] = combined<How>(old[i], values[i]);
}

using Work = void (*)(char* table, char* list, int64_t count);
using Follow = void (*)(const Lookup&, const Nest::Offsets& steps, char* table, char* list,
                        const char* indices, int64_t count);

template <Work work, int Bytes>
void follow(const Lookup& given, const Nest::Offsets& steps, char* table, char* list, const char* indices,
            int64_t count) {
  const Lookup lookup = given;  // Copies, which no store can alias.
  const auto [table_step, list_step, index_step] = steps;
  if (index_step == 0 && table_step == Bytes && list_step == Bytes)
    return work(table + lookup(indices), list, count);
  for (int64_t i = 0; i < count; ++i)
    work(table + i * table_step + lookup(indices + i * index_step), list + i * list_step, 1);
}

template <int Bytes = 1>
Follow mover(int64_t bytes, bool takes) {
  if constexpr (Bytes < 16) {
    if (bytes > Bytes) return mover<2 * Bytes>(bytes, takes);
  }
  return takes ? follow<take<Bytes>, Bytes> : follow<put<Bytes>, Bytes>;
}

// Calls `function` with `how` as a constant. It is not Assign.
template <class T, class Function>
auto with_combine(Combine how, const Function& function) {
  if constexpr (!kIsComplex<T>) {
    if (how == Combine::Max) return function(std::integral_constant<Combine, Combine::Max>{});
    if (how == Combine::Min) return function(std::integral_constant<Combine, Combine::Min>{});
  }
  if (how == Combine::Add) return function(std::integral_constant<Combine, Combine::Add>{});
  return function(std::integral_constant<Combine, Combine::Mul>{});
}

Follow scatterer(Combine how, DType dtype) {
  if (how == Combine::Assign) return mover(size_of(dtype), false);
  return with_number_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    return with_combine<T>(
        how, [](auto known) -> Follow { return follow<combine<decltype(known)::value, T>, sizeof(T)>; });
  });
}

double cycles_to_follow(const Tensor& list, const Tensor& indices) {
  return list.elements() * size_of(list.dtype) / 8.0 + 4.0 * indices.elements();
}

class GatherLaunch final : public Launch {
 public:
  GatherLaunch(const Gather& gather, const Tensor& x, const Tensor& indices, const Tensor& out)
      : indices_(indices),
        lookup_(x, indices, gather.axis),
        nest_(out.shape, out.axes_by_stride(), with_entry(x.strides, gather.axis, 0), out.strides,
              indices.broadcast_to(out.shape).strides),
        follow_(mover(size_of(out.dtype), true)),
        wraps_(gather.wraps),
        threads_(threads_worth(cycles_to_follow(out, indices))) {}

  void run(char* const* pointers, char*, const Stream&) const override {
    indices_.check(pointers[1], "index", lookup_.size, {}, wraps_);
    parallel_ranges(nest_.size(), threads_, [&](int64_t first, int64_t end) {
      nest_.for_each_run(first, end, [&](const Nest::Offsets& at, int64_t count) {
        follow_(lookup_, nest_.inner_strides(), pointers[0] + at[kTable], pointers[2] + at[kList],
                pointers[1] + at[kIndices], count);
      });
    });
  }

  std::string kernel() const override { return "gather"; }

 private:
  Indices indices_;
  Lookup lookup_;
  Nest nest_;
  Follow follow_;
  bool wraps_;
  int threads_;
};

class ScatterLaunch final : public Launch {
 public:
  ScatterLaunch(const Scatter& scatter, const Tensors& inputs, const Tensor& out)
      : indices_(inputs[1]), lookup_(out, inputs[1], scatter.axis), wraps_(scatter.wraps) {
    if (inputs[0].overlap != Overlap::Identical)
      copy_ = backend().prepare(Map::copy_of(out.dtype), {inputs[0]}, out);
    const int axis = scatter.axis;
    const Dims shape = with_entry(out.shape, axis, inputs[1].shape[axis]);
    const Tensor indices = inputs[1].broadcast_to(shape), values = inputs[2].broadcast_to(shape);
    if (is_narrow(out.dtype) && scatter.combine != Combine::Assign) {
      combine_floats_ = with_combine<float>(
          scatter.combine, [](auto how) -> Work { return combine<decltype(how)::value, float>; });
      count_ = shape[axis], value_step_ = values.strides[axis], index_step_ = indices.strides[axis];
    } else {
      follow_ = scatterer(scatter.combine, out.dtype);
    }

    int cut = axis;
    int64_t shares = 1;
    const int threads = threads_worth(cycles_to_follow(values, inputs[1]));
    const Nest whole(shape, out.axes_by_stride(), with_entry(out.strides, axis, 0), values.strides,
                     indices.strides);
    const bool moves_runs =
        whole.inner_strides()[kIndices] == 0 && whole.inner_size() * size_of(out.dtype) >= kLeastShareBytes;
    if (follow_ && moves_runs && lookup_.size >= kLeastRowsForOwner * threads) owners_ = threads;
    for (int other : axes_beside(out, axis)) {
      const int64_t most = std::min<int64_t>(
          {threads / owners_, shape[other], shape[other] * std::abs(out.strides[other]) / kLeastShareBytes});
      if (most > shares) cut = other, shares = most;
    }
    for (int64_t i = 0; values.elements() > 0 && i < shares; ++i) {
      const int64_t first = share_start(shape[cut], shares, i), end = share_start(shape[cut], shares, i + 1);
      add_share(axis, with_entry(shape, cut, end - first), out, values, indices,
                {first * out.strides[cut], first * values.strides[cut], first * indices.strides[cut]});
    }
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    indices_.check(pointers[1], "index", lookup_.size, {}, wraps_);
    char* const pair[] = {pointers[0], pointers[3]};
    if (copy_) copy_->run(pair, workspace, stream);
    const int parts = shares_.size() * owners_;
    parallel_for(parts, parts, [&](int64_t i) {
      const Share& share = shares_[i / owners_];
      const int64_t first = share_start(lookup_.size, owners_, i % owners_),
                    end = share_start(lookup_.size, owners_, i % owners_ + 1);
      char *const table = pointers[3] + share.start[kTable], *const list = pointers[2] + share.start[kList];
      const char* const indices = pointers[1] + share.start[kIndices];
      if (follow_) {
        return share.nest.for_each_run(0, share.nest.size(), [&](const Nest::Offsets& at, int64_t count) {
          if (const int64_t index = lookup_.index(indices + at[kIndices]); index < first || index >= end)
            return;
          follow_(lookup_, share.nest.inner_strides(), table + at[kTable], list + at[kList],
                  indices + at[kIndices], count);
        });
      }
      share.nest.for_each(0, share.nest.size(), [&](const Nest::Offsets& at) {
        combine_narrow(share, table + at[kTable], list + at[kList], indices + at[kIndices],
                       reinterpret_cast<Move*>(workspace) + i * count_);
      });
    });
  }

  int64_t workspace_bytes() const override {
    return std::max<int64_t>(shares_.size() * count_ * sizeof(Move), copy_ ? copy_->workspace_bytes() : 0);
  }
  std::string kernel() const override { return copy_ ? "scatter, x copied" : "scatter"; }

 private:
  using Move = std::pair<int64_t, int64_t>;  // An offset in the table, and a position in the list.

  // For combine_narrow the nest has one place for each line of indices, and the columns are what they serve.
  struct Share {
    Nest::Offsets start;
    Nest nest;
    Walk table_columns, list_columns;
  };

  void add_share(int axis, const Dims& shape, Tensor out, Tensor values, const Tensor& indices,
                 const Nest::Offsets& start) {
    Axes walked, columns;
    for (int each : out.axes_by_stride())
      if (follow_ || each != axis) (follow_ || indices.strides[each] ? walked : columns).push_back(each);
    out.shape = values.shape = shape;
    shares_.push_back({start,
                       Nest(shape, walked, with_entry(out.strides, axis, 0), values.strides, indices.strides),
                       Walk(out, columns), Walk(values, columns)});
  }

  // Brings equal indices together, so that their 16-bit result is rounded only once.
  void combine_narrow(const Share& share, char* table, char* list, const char* indices, Move* moves) const {
    constexpr int64_t kTile = 512;
    float totals[kTile], terms[kTile];
    for (int64_t i = 0; i < count_; ++i) moves[i] = {lookup_(indices + i * index_step_), i};
    std::sort(moves, moves + count_);
    for (int64_t head = 0, end = 0; head < count_; head = end) {
      while (end < count_ && moves[end].first == moves[head].first) ++end;
      for (int64_t first = 0; first < share.table_columns.size(); first += kTile) {
        const int64_t count = std::min(kTile, share.table_columns.size() - first);
        share.table_columns.read_wide(table + moves[head].first, first, count, totals);
        for (int64_t i = head; i < end; ++i) {
          share.list_columns.read_wide(list + moves[i].second * value_step_, first, count, terms);
          combine_floats_(reinterpret_cast<char*>(totals), reinterpret_cast<char*>(terms), count);
        }
        share.table_columns.write_wide(table + moves[head].first, first, count, totals);
      }
    }
  }

  Indices indices_;
  Lookup lookup_;
  bool wraps_;
  LaunchPtr copy_;
  std::vector<Share> shares_;
  int owners_ = 1;           // The threads that share out the indexed axis.
  Follow follow_ = nullptr;  // If it is null, combine_narrow does the work, with the rest.
  Work combine_floats_ = nullptr;
  int64_t count_ = 0, value_step_ = 0, index_step_ = 0;
};

}  // namespace

LaunchPtr prepare(const Gather& gather, const Tensors& inputs, const Tensor& out) {
  return std::make_unique<GatherLaunch>(gather, inputs[0], inputs[1], out);
}

LaunchPtr prepare(const Scatter& scatter, const Tensors& inputs, const Tensor& out) {
  return std::make_unique<ScatterLaunch>(scatter, inputs, out);
}

}  // namespace pk::cpu::PK_ISA
