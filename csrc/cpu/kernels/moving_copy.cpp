// A copy whose ends move with the counts of loops.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/walk.h"

namespace pk::cpu::PK_ISA {
namespace {

constexpr int64_t kMostBytesForOneThread = 64 << 10;

class MovingCopy final : public Launch {
 public:
  MovingCopy(const Tensor& from, const Tensor& to, const RoundSteps& steps)
      : steps_(steps), bytes_(to.elements() * size_of(to.dtype)) {
    if (!from.is_contiguous() || !to.is_contiguous() || bytes_ > kMostBytesForOneThread)
      strided_ = prepare(Map::copy_of(to.dtype), {from}, to);
  }

  void run(char* const* pointers, char*, const Stream& stream) const override {
    char *from = pointers[0], *to = pointers[steps_.size() + 1];
#pragma GCC unroll 1
    for (int i = 0; i < steps_.size(); ++i) {
      const int64_t count = *reinterpret_cast<const int64_t*>(pointers[i + 1]);
      from += count * steps_[i].from, to += count * steps_[i].to;
    }
    if (!strided_) return copy_bytes(to, from, bytes_);
    char* const ends[] = {from, to};
    strided_->run(ends, nullptr, stream);
  }

  std::string kernel() const override { return "copy"; }

 private:
  RoundSteps steps_;
  int64_t bytes_;
  LaunchPtr strided_;
};

}  // namespace

LaunchPtr prepare_moving_copy(const Tensor& from, const Tensor& to, const RoundSteps& steps) {
  return std::make_unique<MovingCopy>(from, to, steps);
}

}  // namespace pk::cpu::PK_ISA
