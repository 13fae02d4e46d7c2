// Sort, top-k, argmax and argmin. All work on items of an unsigned key and a position, so types differ only
// in how wide the key is.
//
// A block sorts a tile of 2,048 items in shared memory by a bitonic network; short lines share a tile. Longer
// lines then take a launch for each doubling, in which an item finds its place by a binary search of the
// neighbouring run. Shared memory bounds the first, and the latency of those searches the second.
#include "cuda/arguments/sort.h"
#include "cuda/primitives/memory.cuh"
#include "cuda/primitives/share.cuh"
#include "cuda/primitives/warp.cuh"

namespace pk::cuda {

template <class Key>
PK_DEVICE Key key_at(const KeyedInput& in, const char* at) {
  if (in.indices.size) return in.indices(load_integer(at, in.bytes == 8));
  if (sizeof(Key) == 8 && in.bytes == 8) return in.key(static_cast<Key>(load<uint64_t>(at)));
  return in.key(in.bytes == 4   ? load<uint32_t>(at)
                : in.bytes == 2 ? load<uint16_t>(at)
                                : uint32_t{load<uint8_t>(at)});
}

template <class Key>
PK_DEVICE SortItem<Key> last_item() {
  return {~Key{}, ~Key{}};
}

PK_DEVICE int64_t items_in(const SortArguments& job, const Runs& runs, int64_t run) {
  return max(int64_t{0}, min(static_cast<int64_t>(runs.kept.value), job.length - (run << runs.log_length)));
}

template <class Key>
PK_DEVICE void place(const SortArguments& job, int64_t line, int64_t run, int64_t rank, SortItem<Key> item) {
  const Runs& to = job.to;
  if (rank >= items_in(job, to, run)) return;
  if (to.count.value > 1)
    return store(to.items + (line * to.line_items.value + run * to.kept.value + rank) * sizeof item, item);
  const int64_t position = item.position;
  store(address_of(line, job.shape, job.positions.starts) + rank * job.positions.step, position);
  const char* const from = address_of(line, job.shape, job.in.lines.starts) + position * job.in.lines.step;
  char* const value = address_of(line, job.shape, job.values.starts) + rank * job.values.step;
  const auto copy = [&](auto word) { store(value, load<decltype(word)>(from)); };
  const int bytes = job.in.bytes;
  bytes == 4   ? copy(Word<4>{})
  : bytes == 8 ? copy(Word<8>{})
  : bytes == 2 ? copy(Word<2>{})
               : copy(Word<1>{});
}

template <class Key>
PK_DEVICE void sort_tile(const SortArguments& job) {
  using Item = SortItem<Key>;
  __shared__ Item tile[1 << kLogSortTile];
  if (is_halted(job.halt)) return;
  const int log_length = job.to.log_length, length = 1 << log_length;
  const int64_t first = int64_t{blockIdx.x} << kLogSortTile, runs = job.lines * job.to.count.value;
  const int used = min(int64_t{1} << kLogSortTile, (runs << log_length) - first);
  const auto for_each_slot = [&](const auto& visit) {
#pragma unroll 1
    for (int slot = threadIdx.x; slot < used; slot += kSortThreads) {
      uint64_t line = (first + slot) >> log_length;
      const int64_t run = take_digit(line, job.to.count);
      visit(tile[slot], line, run, slot & (length - 1));
    }
  };

  for_each_slot([&](Item& item, int64_t line, int64_t run, int rank) {
    const int64_t position = (run << log_length) + rank;
    const char* const at = address_of(line, job.shape, job.in.lines.starts) + position * job.in.lines.step;
    item =
        position < job.length ? Item{static_cast<Key>(position), key_at<Key>(job.in, at)} : last_item<Key>();
  });
  __syncthreads();
  // A merge starts by comparing mirrored places, so that every comparison puts the smaller first.
  for (int size = 2; size <= length; size *= 2) {
    for (int distance = size / 2, partner = size - 1; distance > 0; partner = distance /= 2) {
#pragma unroll 1
      for (int pair = threadIdx.x; pair < used / 2; pair += kSortThreads) {
        const int low = pair + (pair & -distance), high = low ^ partner;
        const Item a = load<Item>(tile + low), b = load<Item>(tile + high);
        if (b < a) store(tile + low, b), store(tile + high, a);
      }
      __syncthreads();
    }
  }
  for_each_slot([&](Item& item, int64_t line, int64_t run, int rank) { place(job, line, run, rank, item); });
}

template <class Key>
PK_DEVICE void merge_runs(const SortArguments& job) {
  using Item = SortItem<Key>;
  const Runs& from = job.from;
  uint64_t line = thread_in_grid(), run = take_digit(line, from.line_items);
  const int64_t rank = take_digit(run, from.kept);
  if (is_halted(job.halt) || line >= job.lines) return;
  const Item* const items = reinterpret_cast<const Item*>(from.items) + line * from.line_items.value;
  const Item item = load<Item>(items + run * from.kept.value + rank), *const others =
                                                                          items + (run ^ 1) * from.kept.value;
  uint32_t below = 0;
  for (uint32_t end = items_in(job, from, run ^ 1); below < end;) {
    const uint32_t middle = below + (end - below) / 2;
    load<Item>(others + middle) < item ? below = middle + 1 : end = middle;
  }
  place(job, line, run / 2, rank + below, item);
}

PK_KERNEL(sort_tiles_4, kSortThreads, SortArguments) { sort_tile<uint32_t>(arguments); }
PK_KERNEL(sort_tiles_8, kSortThreads, SortArguments) { sort_tile<uint64_t>(arguments); }
PK_KERNEL(merge_runs_4, kRowThreads, SortArguments) { merge_runs<uint32_t>(arguments); }
PK_KERNEL(merge_runs_8, kRowThreads, SortArguments) { merge_runs<uint64_t>(arguments); }

// Its threads are shared out as a reduction's are.
PK_KERNEL(arg_extreme, kRowThreads, ArgExtremeArguments) {
  using Item = SortItem<uint64_t>;
  constexpr int kBatch = 4;  // Loads that each thread has in flight.
  __shared__ Item scratch[kRowThreads];
  const ArgExtremeArguments& job = arguments;
  if (is_halted(job.halt)) return;
  const Share share(job.shares);
  const char* const start = address_of(share.result, job.shape, job.in.lines.starts);
  Item* const items = reinterpret_cast<Item*>(job.items);
  const auto earlier = [](Item a, Item b) { return b < a ? b : a; };

  Item best = last_item<uint64_t>();
  for (int64_t first = share.first; first < share.end; first += kBatch * share.lanes) {
    Item found[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t at = min(first + i * share.lanes, share.end - 1);
      found[i] = job.reads_items ? load<Item>(items + share.result * job.shares.terms + at)
                                 : Item{static_cast<uint64_t>(at),
                                        key_at<uint64_t>(job.in, start + at * job.in.lines.step)};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) best = earlier(best, found[i]);
  }
  best = fold_threads(best, share.lane, share.lanes, share.spacing, scratch, earlier);
  if (!share.has_total) return;
  job.shares.pieces > 1 ? store(items + share.result * job.shares.pieces + share.piece, best)
                        : store(address_of(share.result, job.shape, job.out), best.position);
}

}  // namespace pk::cuda
