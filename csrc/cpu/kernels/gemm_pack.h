// Copies a block of an operand into panels, each [depth][panel width], with zeros for padding and for the
// lanes past the edge. This is where a convolution's tiles are fetched differently from a matmul's.
#pragma once

#include "cpu/kernels/lane_group.h"
#include "cpu/tiling.h"

namespace pk::cpu::PK_ISA {

template <class T>
struct PackJob {
  const T* source;
  Window window;
  const Place* across;  // Indices of m or of n.
  int64_t width;
  const Place* along;  // Indices of k.
  int64_t depth;
  T* panels;
  int panel_width;
  LaneGroup<T>* groups;     // Room for the longer side.
  bool is_one_run = false;  // Whether the elements across follow one another.

  T* column(int64_t index) const {
    return panels + index / panel_width * panel_width * depth + index % panel_width;
  }
};

// Rows are read this many at a time: few enough to stay in the first-level cache when their addresses
// share a set, and to be prefetched while the ones before are copied.
constexpr int64_t kRowsAtOnce = 8;

// Whole panels from rows that are contiguous, a cache line at a time. Each starts `Advance` elements after
// the last, which is less than its width if it is padded.
template <class T, int64_t Width, int64_t Advance = Width>
void pack_whole_panels(const PackJob<T>& job, int64_t panels) {
  constexpr int64_t width = Width, rows_at_once = 4;
  for (int64_t first = 0; first < job.depth; first += rows_at_once) {
    const int64_t start = std::min(first, job.depth - rows_at_once);
    const int64_t ahead =
        job.along[std::min(start + 2 * rows_at_once, job.depth - 1)].offset - job.along[start].offset;
    const T* rows[rows_at_once];
    for (int k = 0; k < rows_at_once; ++k)
      rows[k] = job.source + job.across->offset + job.along[start + k].offset;
    T* to = job.panels + start * width;
    for (int64_t at = 0, panel_step = width * job.depth; at < panels * Advance;
         at += Advance, to += panel_step) {
      PK_UNROLL
      for (int k = 0; k < rows_at_once; ++k) {
        PK_UNROLL
        for (int lane = 0; lane < width; lane += kLanes<T>) {
          if (lane * sizeof(T) % 64 == 0) __builtin_prefetch(rows[k] + at + lane + ahead);
          store(to + k * width + lane, load(rows[k] + at + lane));
        }
      }
    }
  }
}

template <class T>
void pack_copied(PackJob<T> job) {
  constexpr int64_t full_width = kTileVectors * kLanes<T>;
  if (job.is_one_run && job.panel_width == full_width && !job.window.clips && job.depth >= 4) {
    const int64_t whole = job.width / full_width * full_width;
    if (whole > 0) pack_whole_panels<T, full_width>(job, whole / full_width);
    job.across += whole, job.width -= whole, job.panels += whole * job.depth;
    if (job.width == 0) return;
  }
  const int64_t groups = LaneGroup<T>::cover(job.across, job.width, job.window.clips, job.groups);
  const Window window = job.window;
  const int64_t step = job.panel_width;
  for (int64_t first = 0; first < job.depth; first += kRowsAtOnce) {
    const int64_t count = std::min(kRowsAtOnce, job.depth - first);
    const Place* rows = job.along + first;
    const Place* ahead = job.along + std::min(first + 2 * kRowsAtOnce, job.depth - count);
    const Bounds shifts = window.clips ? Bounds::around(rows, static_cast<int>(count)) : Bounds{};
    T* panel = job.panels + first * step;
    for (int64_t g = 0, lane = 0; g < groups; ++g, lane += kLanes<T>) {
      if (lane == step) lane = 0, panel += step * job.depth;
      const LaneGroup<T>& group = job.groups[g];
      const T* start = job.source + group.offset();
      T* to = panel + lane;
      const bool is_inside = !window.clips || group.stays_inside(window, shifts);
      if (is_inside && !group.is_plain()) {
        group.copy_rows(job.source, rows, count, to, step);
        continue;
      }
      if (is_inside) {
        for (int64_t k = 0; k < count; ++k) {
          __builtin_prefetch(start + ahead[k].offset);
          store(to + k * step, load(start + rows[k].offset));
        }
        continue;
      }
      for (int64_t k = 0; k < count; ++k) {
        __builtin_prefetch(start + ahead[k].offset);
        store(to + k * step, group.read(job.source + rows[k].offset, group.lanes_inside(window, rows[k])));
      }
    }
  }
}

template <class T>
void pack_transposed(const PackJob<T>& job) {
  constexpr int lanes = kLanes<T>;
  const int64_t groups = LaneGroup<T>::cover(job.along, job.depth, job.window.clips, job.groups);
  const int64_t step = job.panel_width;
  for (int64_t first = 0; first < job.width; first += lanes) {
    const int count = static_cast<int>(std::min<int64_t>(lanes, job.width - first));
    const Place* columns = job.across + first;
    const Place* ahead = job.across + std::min<int64_t>(first + lanes, job.width - count);
    T* to = job.column(first);
    for (int64_t g = 0; g < groups; ++g, to += lanes * step) {
      const LaneGroup<T>& group = job.groups[g];
      if (group.is_plain() && count == lanes && !job.window.clips) {
        const T* start = job.source + group.offset();
        Vec<T> square[lanes];
        PK_UNROLL
        for (int i = 0; i < lanes; ++i) {
          __builtin_prefetch(start + ahead[i].offset, 0, 2);
          square[i] = load(start + columns[i].offset);
        }
        transpose<T>(square);
        PK_UNROLL
        for (int k = 0; k < lanes; ++k) store(to + k * step, square[k]);
        continue;
      }
      Vec<T> square[lanes];
      for (int i = 0; i < count; ++i)
        square[i] = group.read(job.source + columns[i].offset, group.lanes_inside(job.window, columns[i]));
      for (int i = count; i < lanes; ++i) square[i] = Vec<T>{};
      transpose<T>(square);
      const int64_t rows = std::min<int64_t>(lanes, job.depth - g * lanes);
      for (int64_t k = 0; k < rows; ++k) store(to + k * step, square[k]);
    }
  }
}

template <class T>
void pack(Fetch fetch, const PackJob<T>& job) {
  fetch == Fetch::Transposed ? pack_transposed(job) : pack_copied(job);
}

}  // namespace pk::cpu::PK_ISA
