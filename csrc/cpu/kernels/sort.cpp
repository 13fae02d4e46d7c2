// Sort, top-k, argmax and argmin. All work on unsigned keys, of which the least comes first.
//
// A long line is radix sorted. When few results are wanted, one pass keeps only the keys under a bound, which
// falls as better ones are found, so most tiles are passed over once their least key is known.
#include "core/axes.h"
#include "core/sort_key.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/nest.h"
#include "cpu/kernels/vector.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

constexpr int64_t kTile = 256;
// A line is sorted whole unless it is this much longer than the result.
constexpr int64_t kSelectionRatio = 8;
constexpr int64_t kFewestLinesTogether = 8;

template <class Function>
void with_bits(int64_t bytes, const Function& function) {
  bytes == 1   ? function(uint8_t{})
  : bytes == 2 ? function(uint16_t{})
  : bytes == 4 ? function(uint32_t{})
               : function(uint64_t{});
}

template <class Key>
class KeyReader {
 public:
  KeyReader(DType dtype, bool descending, bool nan_comes_first)
      : key_(dtype, size_of(dtype), descending, nan_comes_first), bytes_(size_of(dtype)) {}

  __attribute__((noinline)) void read(const char* from, int64_t stride, int64_t count, Key* keys) const {
    with_bits(bytes_, [&](auto zero) {
      using Bits = decltype(zero);
      if constexpr ((sizeof(Bits) == 8) == (sizeof(Key) == 8)) {
        const Bits* const bits = reinterpret_cast<const Bits*>(from);
        const int64_t step = stride / static_cast<int64_t>(sizeof(Bits));
        step == 1 ? void(std::copy_n(bits, count, keys)) : gather(bits, step, count, keys);
      }
    });
    const SortKey key = key_;
    for (int64_t i = 0; i < count; ++i) keys[i] = key(keys[i]);
  }

 private:
  template <class Bits>
  static void gather(const Bits* bits, int64_t step, int64_t count, Key* keys) {
    for (int64_t i = 0; i < count; ++i) keys[i] = bits[i * step];
  }

  SortKey key_;
  int64_t bytes_;
};

template <class Key>
Key least_of(const Key* keys, int64_t count) {
  Key least = ~Key{};
  for (int64_t i = 0; i < count; ++i) least = keys[i] < least ? keys[i] : least;
  return least;
}

// Least significant byte first. It gives whichever of the two arrays then holds the items.
template <class Key>
SortItem<Key>* radix_sort(SortItem<Key>* items, SortItem<Key>* spare, int64_t count) {
  uint32_t counts[sizeof(Key)][256] = {};
  const auto digit = [](Key key, size_t byte) { return key >> 8 * byte & 255; };
  for (int64_t i = 0; i < count; ++i) {
    const Key key = items[i].key;
    for (size_t byte = 0; byte < sizeof(Key); ++byte) ++counts[byte][digit(key, byte)];
  }
#pragma GCC unroll 1
  for (size_t byte = 0; byte < sizeof(Key); ++byte) {
    uint32_t* const next = counts[byte];
    if (next[digit(items[0].key, byte)] == count) continue;
    for (uint32_t i = 0, start = 0; i < 256; ++i) start += std::exchange(next[i], start);
    for (int64_t i = 0; i < count; ++i) {
      const SortItem<Key> item = items[i];
      spare[next[digit(item.key, byte)]++] = item;
    }
    std::swap(items, spare);
  }
  return items;
}

template <class Key>
class SortLaunch final : public Launch {
  using Item = SortItem<Key>;
  static constexpr int64_t kShortestForRadix = 12 * sizeof(Key);  // Each byte costs a pass over 256 counts.

 public:
  SortLaunch(const Sort& sort, const Tensor& in, const Tensor& values, const Tensor& positions)
      : reader_(in.dtype, sort.descending, sort.descending),
        lines_(in.shape, axes_beside(in, sort.axis), in.strides, values.strides, positions.strides),
        steps_{in.strides[sort.axis], values.strides[sort.axis], positions.strides[sort.axis]},
        bytes_(size_of(in.dtype)),
        length_(in.shape[sort.axis]),
        count_(values.shape[sort.axis]),
        selects_(count_ * kSelectionRatio <= length_),
        room_(selects_ ? 2 * count_ + 8 : 2 * length_),
        parts_(std::min<int64_t>(lines_.size(), threads_worth(in.elements() * (selects_ ? 1.0 : 20.0)))) {
    check_sortable(length_);
  }

  void run(char* const* pointers, char* workspace, const Stream&) const override {
    parallel_for(parts_, parts_, [&](int64_t part) {
      Item* const items = reinterpret_cast<Item*>(workspace + part * part_bytes());
      lines_.for_each(share_start(lines_.size(), parts_, part), share_start(lines_.size(), parts_, part + 1),
                      [&](const Nest::Offsets& at) {
                        const char* const in = pointers[0] + at[0];
                        write(selects_ ? select(in, items) : sort(in, items), in, pointers[1] + at[1],
                              pointers[2] + at[2]);
                      });
    });
  }

  int64_t workspace_bytes() const override { return parts_ * part_bytes(); }
  std::string kernel() const override { return selects_ ? "top-k" : "sort"; }

 private:
  int64_t part_bytes() const { return round_up(room_ * sizeof(Item), kWorkspaceAlignment); }

  const Item* sort(const char* in, Item* items) const {
    Key keys[kTile];
    for (int64_t first = 0; first < length_; first += kTile) {
      const int64_t count = std::min(kTile, length_ - first);
      reader_.read(in + first * steps_[0], steps_[0], count, keys);
      for (int64_t i = 0; i < count; ++i) items[first + i] = {static_cast<Key>(first + i), keys[i]};
    }
    if (length_ >= kShortestForRadix) return radix_sort(items, items + length_, length_);
    std::sort(items, items + length_);
    return items;
  }

  // Enough keys are under it, or else it is 0. Each column of the line's start has its least key, so the k-th
  // least of those has k keys at or under it.
  Key first_bound(const char* in) const {
    constexpr int64_t kColumns = 64, kMostRows = 64;
    if (2 * count_ > kColumns || length_ < kColumns) return 0;
    Key keys[kColumns], least[kColumns];
    reader_.read(in, steps_[0], kColumns, least);
    for (int64_t row = 1; row < std::min(length_ / kColumns, kMostRows); ++row) {
      reader_.read(in + row * kColumns * steps_[0], steps_[0], kColumns, keys);
      for (int64_t i = 0; i < kColumns; ++i) least[i] = std::min(least[i], keys[i]);
    }
    std::nth_element(least, least + count_ - 1, least + kColumns);
    return least[count_ - 1] + 1;
  }

  // A later key that equals the bound comes after it, so it is not needed either.
  const Item* select(const char* in, Item* items) const {
    Key keys[kTile], bound = first_bound(in);
    bool has_bound = bound != 0;
    int64_t held = 0;
    for (int64_t first = 0; first < length_; first += kTile) {
      const int64_t count = std::min(kTile, length_ - first);
      reader_.read(in + first * steps_[0], steps_[0], count, keys);
      if (has_bound && least_of(keys, count) >= bound) continue;
      for (int64_t i = 0; i < count; ++i) {
        if (keys[i] >= bound && has_bound) continue;
        items[held++] = {static_cast<Key>(first + i), keys[i]};
        if (held < room_) continue;
        std::nth_element(items, items + count_ - 1, items + held);
        held = count_, bound = items[count_ - 1].key, has_bound = true;
      }
    }
    std::sort(items, items + held);
    return items;
  }

  void write(const Item* items, const char* in, char* values, char* positions) const {
    const auto [in_step, value_step, position_step] = steps_;
    const int64_t count = count_;
    for (int64_t i = 0; i < count; ++i)
      *reinterpret_cast<int64_t*>(positions + i * position_step) = items[i].position;
    with_bits(bytes_, [&, from = in_step, to = value_step](auto zero) {
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(values + i * to, in + static_cast<int64_t>(items[i].position) * from, sizeof zero);
    });
  }

  KeyReader<Key> reader_;
  Nest lines_;
  Nest::Offsets steps_;
  int64_t bytes_, length_, count_;
  bool selects_;
  int64_t room_, parts_;
};

template <class Key>
class ArgExtremeLaunch final : public Launch {
 public:
  ArgExtremeLaunch(const ArgExtreme& extreme, const Tensor& in, const Tensor& out)
      : reader_(in.dtype, extreme.largest, true),
        lines_(in.shape, axes_beside(in, extreme.axis), in.strides, out.strides, out.strides),
        length_(in.shape[extreme.axis]),
        step_(in.strides[extreme.axis]),
        is_along_(is_innermost(in, extreme.axis)),
        threads_(threads_worth(in.elements() / 2.0)) {}

  void run(char* const* pointers, char*, const Stream&) const override {
    const int64_t in_stride = lines_.inner_strides()[0], out_stride = lines_.inner_strides()[1];
    parallel_ranges(lines_.size(), threads_, [&](int64_t first, int64_t end) {
      lines_.for_each_run(first, end, [&](const Nest::Offsets& at, int64_t lines) {
        const bool is_along = is_along_ || lines < kFewestLinesTogether;
        for (int64_t line = 0; line < lines; line += is_along ? 1 : kTile) {
          const char* const in = pointers[0] + at[0] + line * in_stride;
          char* const out = pointers[1] + at[1] + line * out_stride;
          is_along ? void(*reinterpret_cast<int64_t*>(out) = search_along(in))
                   : search_down(in, in_stride, out, out_stride, std::min(kTile, lines - line));
        }
      });
    });
  }

  std::string kernel() const override { return is_along_ ? "argmax along rows" : "argmax down rows"; }

 private:
  int64_t search_along(const char* in) const {
    Key keys[kTile], best = ~Key{};
    int64_t position = 0;
    for (int64_t first = 0; first < length_; first += kTile) {
      const int64_t count = std::min(kTile, length_ - first);
      reader_.read(in + first * step_, step_, count, keys);
      const Key least = least_of(keys, count);
      if (least < best) best = least, position = first + (std::find(keys, keys + count, least) - keys);
    }
    return position;
  }

  void search_down(const char* in, int64_t in_stride, char* out, int64_t out_stride, int64_t lines) const {
    Key keys[kTile], best[kTile];
    int64_t positions[kTile] = {};
    reader_.read(in, in_stride, lines, best);
    for (int64_t position = 1; position < length_; ++position) {
      reader_.read(in + position * step_, in_stride, lines, keys);
      for (int64_t i = 0; i < lines; ++i) {
        positions[i] = keys[i] < best[i] ? position : positions[i];
        best[i] = keys[i] < best[i] ? keys[i] : best[i];
      }
    }
    for (int64_t i = 0; i < lines; ++i) *reinterpret_cast<int64_t*>(out + i * out_stride) = positions[i];
  }

  KeyReader<Key> reader_;
  Nest lines_;
  int64_t length_, step_;
  bool is_along_;
  int threads_;
};

}  // namespace

LaunchPtr prepare(const Sort& sort, const Tensors& inputs, Outs outs) {
  if (size_of(inputs[0].dtype) == 8)
    return std::make_unique<SortLaunch<uint64_t>>(sort, inputs[0], outs[0], outs[1]);
  return std::make_unique<SortLaunch<uint32_t>>(sort, inputs[0], outs[0], outs[1]);
}

LaunchPtr prepare(const ArgExtreme& extreme, const Tensors& inputs, const Tensor& out) {
  if (size_of(inputs[0].dtype) == 8)
    return std::make_unique<ArgExtremeLaunch<uint64_t>>(extreme, inputs[0], out);
  return std::make_unique<ArgExtremeLaunch<uint32_t>>(extreme, inputs[0], out);
}

}  // namespace pk::cpu::PK_ISA
