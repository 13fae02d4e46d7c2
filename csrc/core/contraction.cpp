#include "core/contraction.h"

#include <cstdlib>

namespace pk {
namespace {

void drop_unit_levels(Axis& axis) {
  for (int i = axis.size() - 1; i >= 0; --i)
    if (axis[i].size == 1) axis.erase(i);
}

void drop_idle_window(Factor& factor, Role role, Axis& own, Axis& k) {
  if (!factor.window.clips) return;
  Place low = factor.origin, high = factor.origin;
  for (const Axis* axis : {&own, &k}) {
    for (const Level& level : *axis) {
      const Place reach = level.step[role] * (level.size - 1);
      (reach.y < 0 ? low.y : high.y) += reach.y;
      (reach.x < 0 ? low.x : high.x) += reach.x;
    }
  }
  if (!factor.window.holds(low.y, low.x) || !factor.window.holds(high.y, high.x)) return;
  factor.window.clips = false;
  for (Axis* axis : {&own, &k})
    for (Level& level : *axis) level.step[role].y = level.step[role].x = 0;
}

bool continues(const Level& outer, const Level& inner) {
  for (int role = 0; role < kRoles; ++role)
    if (!(outer.step[role] == inner.step[role] * inner.size)) return false;
  return true;
}

void order_and_join(Axis& axis, Role leader) {
  axis.sort([&](const Level& a, const Level& b) {
    return std::abs(a.step[leader].offset) > std::abs(b.step[leader].offset);
  });
  for (int i = axis.size() - 1; i > 0; --i) {
    if (!continues(axis[i - 1], axis[i])) continue;
    axis[i].size *= axis[i - 1].size;
    axis.erase(i - 1);
  }
}

}  // namespace

int64_t size_of(const Axis& axis) {
  int64_t size = 1;
  for (const Level& level : axis) size *= level.size;
  return size;
}

void tabulate(const Axis& axis, Role role, Place origin, int64_t first, int64_t count, Place* places) {
  const Level& inner = axis.back();
  const Place step = inner.step[role];
  while (count > 0) {
    Place place = origin;
    int64_t rest = first, run = count;
    for (int i = axis.size() - 1; i > 0; --i) {
      const int64_t index = rest % axis[i].size;
      if (i == axis.size() - 1) run = std::min(count, inner.size - index);
      place = place + axis[i].step[role] * index;
      rest /= axis[i].size;
    }
    place = place + axis[0].step[role] * rest;
    for (int64_t i = 0; i < run; ++i, place = place + step) *places++ = place;
    first += run;
    count -= run;
  }
}

void Contraction::simplify() {
  if (epilogue.alpha.is_zero() || size_of(k) == 0) {
    k = {Level{0, {}}};
    epilogue.alpha = Scalar::of(1);  // An empty sum is 0 even when alpha is infinite.
  }
  for (Axis* axis : {&batch, &m, &n, &k}) drop_unit_levels(*axis);
  drop_idle_window(a, kA, m, k);
  drop_idle_window(b, kB, n, k);
  order_and_join(batch, kOut);
  order_and_join(m, kOut);
  order_and_join(n, kOut);
  order_and_join(k, kA);
  for (Axis* axis : {&m, &n, &k})
    if (axis->empty()) axis->push_back({1, {}});
}

void Contraction::walk_a_forwards() {
  for (Level& level : k) {
    if (level.step[kA].offset >= 0) continue;
    a.origin = a.origin + level.step[kA] * (level.size - 1);
    b.origin = b.origin + level.step[kB] * (level.size - 1);
    for (Place& step : level.step) step = step * -1;
  }
}

void Contraction::transpose() {
  std::swap(m, n);
  std::swap(a, b);
  for (Axis* axis : {&batch, &m, &n, &k})
    for (Level& level : *axis) std::swap(level.step[kA], level.step[kB]);
}

Contraction Contraction::into_dense(int64_t row_length) const {
  Contraction dense = *this;
  dense.out_origin = 0;
  dense.has_bias = false;
  dense.epilogue = {};
  const auto lay_out = [](Axis& axis, int64_t stride) {
    for (int i = axis.size() - 1; i >= 0; stride *= axis[i--].size) axis[i].step[kOut] = {stride, 0, 0};
  };
  lay_out(dense.n, 1);
  lay_out(dense.m, row_length);
  lay_out(dense.batch, row_length * size_of(m));
  return dense;
}

}  // namespace pk
