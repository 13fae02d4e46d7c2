// Random numbers, for dropout.
#include "core/random.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/walk.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

constexpr int64_t kTile = 512;

class UniformLaunch final : public Launch {
 public:
  explicit UniformLaunch(const Tensor& out) : out_(out, {0}), threads_(threads_worth(out.elements())) {}

  void run(char* const* pointers, char*, const Stream&) const override {
    const int64_t key = *reinterpret_cast<const int64_t*>(pointers[0]);
    parallel_ranges(out_.size(), threads_, [&](int64_t first, int64_t end) {
      float values[kTile];
      for (; first < end; first += kTile) {
        const int64_t count = std::min(kTile, end - first);
        for (int64_t i = 0; i < count; ++i) values[i] = uniform_at(key, first + i);
        out_.write<float>(pointers[1], first, count, values);
      }
    });
  }

  std::string kernel() const override { return "uniform"; }

 private:
  Walk out_;
  int threads_;
};

}  // namespace

LaunchPtr prepare(const Uniform&, const Tensors&, const Tensor& out) {
  return std::make_unique<UniformLaunch>(out);
}

}  // namespace pk::cpu::PK_ISA
