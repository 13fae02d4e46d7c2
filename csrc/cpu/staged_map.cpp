#include "cpu/staged_map.h"

#include <numeric>

#include "cpu/thread_pool.h"

namespace pk::cpu {
namespace {

class StagedMapLaunch final : public Launch {
 public:
  StagedMapLaunch(const StagedMap& map, StagedFunction function, std::shared_ptr<void> owner, int64_t length,
                  int threads)
      : map_(map), function_(function), owner_(std::move(owner)), length_(length), threads_(threads) {}

  void run(char* const* pointers, char* workspace, const Stream&) const override {
    const double total =
        threads_ == 1 ? function_(pointers, 0, map_.units, length_) : in_parts(pointers, workspace);
    if (map_.sum) store(pointers[map_.operands], total * map_.sum->factor);
  }

  int64_t workspace_bytes() const override {
    return map_.sum && threads_ > 1 ? threads_ * sizeof(double) : 0;
  }
  std::string kernel() const override { return "staged map"; }

 private:
  double in_parts(char* const* pointers, char* workspace) const {
    double* const sums = reinterpret_cast<double*>(workspace);
    parallel_for(threads_, threads_, [&](int64_t part) {
      const double sum = function_(pointers, share_start(map_.units, threads_, part),
                                   share_start(map_.units, threads_, part + 1), length_);
      if (map_.sum) sums[part] = sum;
    });
    return map_.sum ? std::accumulate(sums, sums + threads_, 0.0) : 0;
  }

  void store(char* to, double value) const {
    with_type(map_.sum->dtype, [&](auto zero) {
      using T = decltype(zero);
      if constexpr (kIsNarrow<T>) *reinterpret_cast<T*>(to) = T::nearest(to_sticky_float(value));
      if constexpr (std::is_floating_point_v<T>) *reinterpret_cast<T*>(to) = static_cast<T>(value);
    });
  }

  StagedMap map_;
  StagedFunction function_;
  std::shared_ptr<void> owner_;
  int64_t length_;
  int threads_;
};

}  // namespace

LaunchPtr prepare_staged(const StagedMap& map, StagedFunction function, std::shared_ptr<void> owner,
                         int64_t length, double cycles) {
  const auto threads = static_cast<int>(std::min<int64_t>(threads_worth(cycles), map.units));
  return std::make_unique<StagedMapLaunch>(map, function, std::move(owner), length, threads);
}

}  // namespace pk::cpu
