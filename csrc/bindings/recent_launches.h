// The launches that one operation was last prepared for. Preparing takes longer than a tiny product does.
// Only a thread that holds the GIL may use this.
#pragma once

#include "core/launch.h"

namespace pk::bindings {

class RecentLaunches {
 public:
  RecentLaunches() = default;
  RecentLaunches(const RecentLaunches&) {}  // A copy of an operation may be changed.
  RecentLaunches& operator=(const RecentLaunches&) = delete;

  // All that `prepare` depends on, apart from the operation.
  struct Key {
    const void* backend;            // A CPU's, or a GPU's context.
    int setting, count;             // The setting is the CPU's threads, or the context's epoch.
    const Tensor* const* operands;  // The inputs, and then out.
  };

  std::shared_ptr<const Launch> find(const Key& key) const {
    for (const Entry& entry : entries_) {
      if (entry.backend != key.backend || entry.setting != key.setting) continue;
      if (std::equal(entry.operands.begin(), entry.operands.end(), key.operands, key.operands + key.count,
                     [](const Tensor& kept, const Tensor* given) { return is_same(kept, *given); }))
        return entry.launch;
    }
    return nullptr;
  }

  void add(const Key& key, std::shared_ptr<const Launch> launch) {
    if (entries_.size() == kMost) entries_.pop_back();
    Entry& entry = *entries_.insert(entries_.begin(), {key.backend, key.setting, {}, std::move(launch)});
    for (int i = 0; i < key.count; ++i) entry.operands.push_back(*key.operands[i]);
  }

 private:
  static constexpr size_t kMost = 8;

  static bool is_same(const Tensor& a, const Tensor& b) {
    return a.shape == b.shape && a.strides == b.strides && a.dtype == b.dtype && a.aligned == b.aligned &&
           a.vector_aligned == b.vector_aligned && a.overlap == b.overlap;
  }

  struct Entry {
    const void* backend;
    int setting;
    Tensors operands;
    std::shared_ptr<const Launch> launch;
  };

  std::vector<Entry> entries_;
};

}  // namespace pk::bindings
