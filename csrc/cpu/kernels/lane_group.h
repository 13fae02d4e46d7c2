// A vector's worth of neighbouring indices along one axis of a contraction. It loads and stores them with as
// few instructions as their places allow: one if they are contiguous, a few if they are in runs.
#pragma once

#include <algorithm>

#include "core/contraction.h"
#include "cpu/kernels/stored.h"

namespace pk::cpu::PK_ISA {

// The lanes that are in [0, end), of a vector whose first lane is at `first`.
template <class T>
PK_INLINE LaneMask lanes_within(int64_t first, int64_t end) {
  const auto below = [](int64_t count) { return first_lanes(std::clamp<int64_t>(count, 0, kLanes<T>)); };
  return below(end - first) & ~below(-first);
}

// The smallest rectangle of the image around some places.
struct Bounds {
  int64_t top, bottom, left, right;

  static Bounds around(const Place* places, int count) {
    Bounds bounds{places->y, places->y, places->x, places->x};
    for (int i = 1; i < count; ++i) {
      bounds.top = std::min(bounds.top, places[i].y), bounds.bottom = std::max(bounds.bottom, places[i].y);
      bounds.left = std::min(bounds.left, places[i].x), bounds.right = std::max(bounds.right, places[i].x);
    }
    return bounds;
  }
  bool inside(const Window& window, const Place& shift) const {
    return window.holds(top + shift.y, left + shift.x) & window.holds(bottom + shift.y, right + shift.x);
  }
  // After any move within `shifts`.
  bool inside(const Window& window, const Bounds& shifts) const {
    return window.holds(top + shifts.top, left + shifts.left) &
           window.holds(bottom + shifts.bottom, right + shifts.right);
  }
  bool outside(const Window& window, const Place& shift) const {
    return bottom + shift.y < 0 || top + shift.y >= window.height || right + shift.x < 0 ||
           left + shift.x >= window.width;
  }
  Bounds joined(const Bounds& other) const {
    return {std::min(top, other.top), std::max(bottom, other.bottom), std::min(left, other.left),
            std::max(right, other.right)};
  }
};

template <class T>
class LaneGroup {
 public:
  // Fills groups for `count` places, and returns how many it filled.
  static int64_t cover(const Place* places, int64_t count, bool clipped, LaneGroup* groups) {
    int64_t filled = 0;
    for (int64_t first = 0; first < count; first += kLanes<T>)
      groups[filled++].set(places + first, static_cast<int>(std::min<int64_t>(kLanes<T>, count - first)),
                           clipped);
    return filled;
  }

  int64_t offset() const { return offset_; }
  LaneMask lanes() const { return lanes_; }
  bool is_one_run() const { return run_starts_ == 1; }
  bool is_plain() const { return is_one_run() && lanes_ == kAllLanes<T>; }

  // The lanes that the window holds, after moving by `shift`.
  PK_INLINE LaneMask lanes_inside(const Window& window, const Place& shift) const {
    if (!window.clips || bounds_.inside(window, shift)) return lanes_;
    if (is_one_pixel_) return 0;
    uint64_t inside = 0;
    for (uint64_t lane = 0; lane < kLanes<T>; ++lane)
      inside |= uint64_t{window.holds(y_[lane] + shift.y, x_[lane] + shift.x)} << lane;
    return static_cast<LaneMask>(inside) & lanes_;
  }

  // Whether it holds every lane, after any move within `shifts`.
  PK_INLINE bool stays_inside(const Window& window, const Bounds& shifts) const {
    return bounds_.inside(window, shifts);
  }

  // Copies all its lanes from each of `rows`, and works out each run's mask only once.
  template <class Stored>
  PK_INLINE void copy_rows(const Stored* base, const Place* rows, int64_t count, T* to, int64_t step) const {
    if (is_scattered_ || (kIsShort<Stored> && !kHasShortMaskedLoads)) {
      for (int64_t k = 0; k < count; ++k) store(to + k * step, read_runs(base + rows[k].offset, lanes_));
      return;
    }
    for_each_run([&](int64_t offset, LaneMask run) {
      for (int64_t k = 0; k < count; ++k)
        store(to + k * step, load_stored_lanes(base + offset + rows[k].offset, run,
                                               run & 1 ? Vec<T>{} : load(to + k * step)));
    });
  }

  // Lanes that are not wanted are zero.
  template <class Stored>
  PK_INLINE Vec<T> read(const Stored* base, LaneMask wanted) const {
    return is_one_run() ? load_stored_lanes(base + offset_, wanted) : read_runs(base, wanted);
  }

  template <class Stored>
  PK_INLINE void write(Stored* base, Vec<T> vector) const {
    if (is_one_run()) return store_stored_lanes(base + offset_, lanes_, vector);
    if (is_scattered_) {
      Stored all[kLanes<T>];
      store_stored(all, vector);
      for (int lane = 0; lane < count_; ++lane) base[places_[lane].offset] = all[lane];
    } else {
      for_each_run([&](int64_t offset, LaneMask run) { store_stored_lanes(base + offset, run, vector); });
    }
  }

 private:
  void set(const Place* places, int count, bool clipped) {
    places_ = places;
    offset_ = places->offset;
    count_ = count;
    lanes_ = first_lanes(count);
    LaneMask starts = 1;
    for (int lane = 1; lane < count; ++lane)
      starts |= LaneMask{places[lane].offset != places[lane - 1].offset + 1} << lane;
    run_starts_ = starts;
    is_scattered_ = starts != 1 && __builtin_popcount(starts) * 2 > count;
    if (!clipped) return;
    bounds_ = Bounds::around(places, count);
    is_one_pixel_ = bounds_.top == bounds_.bottom && bounds_.left == bounds_.right;
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      y_[lane] = places[std::min(lane, count - 1)].y;
      x_[lane] = places[std::min(lane, count - 1)].x;
    }
  }

  // Passes the offset that lane 0 would have if the run reached back to it.
  template <class Visit>
  PK_INLINE void for_each_run(const Visit& visit) const {
    for (LaneMask starts = run_starts_; starts;) {
      const int first = __builtin_ctz(starts);
      starts &= starts - 1;
      const LaneMask before_next = starts ? first_lanes(__builtin_ctz(starts)) : lanes_;
      visit(places_[first].offset - first, before_next & ~first_lanes(first));
    }
  }

  template <class Stored>
  __attribute__((noinline)) Vec<T> read_runs(const Stored* base, LaneMask wanted) const {
    if (!is_scattered_ && (!kIsShort<Stored> || kHasShortMaskedLoads)) {
      Vec<T> vector{};
      for_each_run([&](int64_t offset, LaneMask run) {
        vector = load_stored_lanes(base + offset, run & wanted, vector);
      });
      return vector;
    }
    return gather(base, wanted, std::make_integer_sequence<int, kLanes<T>>{});
  }

  template <class Stored, int... Lane>
  PK_INLINE Vec<T> gather(const Stored* base, LaneMask wanted, std::integer_sequence<int, Lane...>) const {
    using Raw = std::conditional_t<kIsShort<Stored>, Shorts<Stored>, Vec<T>>;
    using Item = std::decay_t<decltype(Raw{}[0])>;
    const auto at = [&](int lane) { return bits_as<Item>(base[places_[lane].offset]); };
    const Raw raw =
        wanted == kAllLanes<T> ? Raw{at(Lane)...} : Raw{(wanted >> Lane & 1 ? at(Lane) : Item{})...};
    if constexpr (kIsShort<Stored>) {
      return widened<Stored>(raw);
    } else {
      return raw;
    }
  }

  const Place* places_;
  int64_t offset_;
  int count_;
  LaneMask lanes_, run_starts_;
  bool is_scattered_, is_one_pixel_;
  Bounds bounds_;
  int64_t y_[kLanes<T>], x_[kLanes<T>];
};

}  // namespace pk::cpu::PK_ISA
