// Max pooling and its gradient. Each thread of the gradient looks through the windows over its own pixel, and
// finds their largest elements again, so nothing is saved and nothing is added atomically.
#include "cuda/arguments/rows.h"
#include "cuda/primitives/indexing.cuh"
#include "cuda/primitives/memory.cuh"

namespace pk::cuda {

template <class Stored, int Count>
class Pooling {
  using T = Wide<Stored>;
  using Values = Vector<Stored, Count>;

 public:
  PK_DEVICE Pooling(const PoolArguments& job, uint64_t thread) : job_(job) {
    if (job.channels_are_inner) channel_ = take_digit(thread, job.channels) * Count;
    column_ = take_digit(thread, job.columns);
    row_ = take_digit(thread, job.rows);
    if (!job.channels_are_inner) channel_ = take_digit(thread, job.channels) * Count;
    image_ = thread;
  }

  PK_DEVICE void run() const {
    T results[Count] = {};
    bool is_own[Count];
    job_.backward ? gather(results) : find_largest(row_, column_, results, is_own);
    Values stored;
#pragma unroll
    for (int i = 0; i < Count; ++i) stored[i] = convert<Stored>(results[i]);
    store(at(job_.out, row_, column_), stored);
  }

 private:
  PK_DEVICE char* at(const PoolImages& images, int64_t row, int64_t column) const {
    return images.data + image_ * images.image + channel_ * images.channel + row * images.row +
           column * images.column;
  }

  // `is_own` says where the largest is at this thread's own row and column of x.
  PK_DEVICE void find_largest(int64_t row, int64_t column, T (&most)[Count], bool (&is_own)[Count]) const {
    const Sliding &down = job_.sides[0], &across = job_.sides[1];
    const Sliding::Span rows = down.taps_inside(row, job_.x_size[0]);
    const Sliding::Span columns = across.taps_inside(column, job_.x_size[1]);
#pragma unroll
    for (int i = 0; i < Count; ++i) most[i] = -INFINITY, is_own[i] = false;
    bool is_first = true;
#pragma unroll 1
    for (int64_t r = rows.first; r < rows.end; ++r) {
#pragma unroll 1
      for (int64_t c = columns.first; c < columns.end; ++c, is_first = false) {
        const int64_t y = down.pixel(row, r), x = across.pixel(column, c);
        const Values values = load<Values>(at(job_.x, y, x));
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          const T value = convert<T>(values[i]);
          if (is_first | (value > most[i]) | (value != value))
            most[i] = value, is_own[i] = y == row_ && x == column_;
        }
      }
    }
  }

  PK_DEVICE void gather(T (&sums)[Count]) const {
    const Sliding::Span rows = job_.sides[0].positions_over(row_, job_.y_size[0]);
    const Sliding::Span columns = job_.sides[1].positions_over(column_, job_.y_size[1]);
#pragma unroll 1
    for (int64_t row = rows.first; row < rows.end; ++row) {
#pragma unroll 1
      for (int64_t column = columns.first; column < columns.end; ++column) {
        T most[Count];
        bool is_own[Count];
        const Values terms = load<Values>(at(job_.dy, row, column));
        find_largest(row, column, most, is_own);
#pragma unroll
        for (int i = 0; i < Count; ++i) sums[i] += is_own[i] ? convert<T>(terms[i]) : T{};
      }
    }
  }

  const PoolArguments& job_;
  int64_t image_, channel_, row_, column_;
};

#define PK_POOL(name, T)                                                               \
  PK_BOUNDED_KERNEL(max_pool_##name, (kRowThreads, 2), PoolArguments) {                \
    if (is_halted(arguments.halt) || thread_in_grid() >= arguments.threads) return;    \
    arguments.in_chunks ? Pooling<T, kChunkSize<T>>(arguments, thread_in_grid()).run() \
                        : Pooling<T, 1>(arguments, thread_in_grid()).run();            \
  }
PK_EACH_FLOAT(PK_POOL)

}  // namespace pk::cuda
