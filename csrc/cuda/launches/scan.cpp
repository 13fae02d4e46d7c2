// The launch of the scan kernel, twice if its lines are in pieces.
#include "core/axes.h"
#include "cuda/launches/launches.h"
#include "cuda/launches/shares.h"

namespace pk::cuda {
namespace {

constexpr int64_t kTotalBytes = 16;  // Enough for any type.

ScanArguments describe(const Scan& scan, const Tensor& in, const Tensor& out, int64_t threads) {
  const Nest lines(in.shape, axes_beside(in, scan.axis), {in.strides, out.strides});
  const Shares shares =
      share_out(lines.size(), in.shape[scan.axis], is_innermost(in, scan.axis), threads, true);
  return {nullptr,
          nullptr,
          shares,
          scan.multiplies,
          false,
          lines.shape(),
          {{nullptr, lines.strides(0)}, in.strides[scan.axis]},
          {{nullptr, lines.strides(1)}, out.strides[scan.axis]}};
}

class ScanLaunch final : public Launch {
 public:
  ScanLaunch(Context& context, const Scan& scan, const Tensor& in, const Tensor& out)
      : arguments_(describe(scan, in, out, threads_to_fill(context.multiprocessors()))),
        kernel_(context, "scan", text("scan_", in.dtype), blocks_for(arguments_.shares), kRowThreads) {}

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    ScanArguments job = arguments_;
    job.in.starts.data = pointers[0], job.out.starts.data = pointers[1], job.totals = workspace;
    if (job.shares.pieces > 1) job.only_totals = true, kernel_.launch(job, stream);
    job.only_totals = false;
    kernel_.launch(job, stream);
  }

  int64_t workspace_bytes() const override {
    const Shares& shares = arguments_.shares;
    return shares.pieces > 1 ? shares.results * shares.pieces * kTotalBytes : 0;
  }
  std::string kernel() const override { return kernel_.name(); }

 private:
  ScanArguments arguments_;
  Kernel kernel_;
};

}  // namespace

LaunchPtr prepare(Context& context, const Scan& scan, const Tensors& inputs, const Tensor& out) {
  return std::make_unique<ScanLaunch>(context, scan, inputs[0], out);
}

}  // namespace pk::cuda
