// The launch of the sparse kernels. The matrix chose between them when it was built.
#include "core/sparse/generated.h"
#include "cuda/backend.h"
#include "cuda/device_sparse.h"
#include "cuda/launches/launches.h"
#include "cuda/launches/nest.h"

namespace pk::cuda {
namespace {

// A lane keeps this many gathers in flight, and more lanes than a row can feed would idle.
constexpr int64_t kEntriesPerLane = 4;

class SpmvLaunch final : public Launch {
 public:
  SpmvLaunch(Context& context, std::shared_ptr<const DeviceSparse> matrix, const Epilogue& epilogue,
             const Tensor& x, const Tensor& out)
      : matrix_(std::move(matrix)),
        arguments_(matrix_->arguments()),
        vectors_(x.rank() == 2 ? x.shape[1] : 1),
        x_vector_stride_(x.rank() == 2 ? x.strides[1] : 0),
        out_vector_stride_(x.rank() == 2 ? out.strides[1] : 0) {
    arguments_.x_step = x.strides[0], arguments_.out_step = out.strides[0];
    arguments_.alpha = number_of(epilogue.alpha, x.dtype),
    arguments_.beta = number_of(epilogue.beta, x.dtype);
    arguments_.out_is_wide = !is_narrow(out.dtype);
    const std::string type = name_of(x.dtype);
    if (const auto* structured = dynamic_cast<const DeviceStructured*>(matrix_.get())) {
      kernel_.emplace(context, "spmv", "spmv_pieces_" + type, structured->pieces(), kSparseThreads);
    } else if (arguments_.tiles == 0 || epilogue.alpha.is_zero()) {
      arguments_.log_row_lanes = log_ceiling(
          std::min<int64_t>(kWarp, ceil_div(matrix_->entries(), matrix_->rows() * kEntriesPerLane)));
      kernel_.emplace(context, "spmv", "spmv_rows_" + type,
                      ceil_div(matrix_->rows() << arguments_.log_row_lanes, kSparseThreads), kSparseThreads);
    } else {
      kernel_.emplace(context, "spmv", "spmv_merge_" + type, arguments_.tiles, kSparseThreads);
      seams_.emplace(context, "spmv", "spmv_seams_" + type,
                     ceil_div(arguments_.tiles * kWarp, kSparseThreads), kSparseThreads);
      workspace_bytes_ = 2 * arguments_.tiles * size_of(wide_type(x.dtype));
    }
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    SpmvArguments arguments = arguments_;
    arguments.tile_sums = workspace;
    for (int64_t vector = 0; vector < vectors_; ++vector) {
      arguments.x = pointers[0] + vector * x_vector_stride_;
      arguments.out = pointers[1] + vector * out_vector_stride_;
      kernel_->launch(arguments, stream);
      if (seams_) seams_->launch(arguments, stream);
    }
  }

  int64_t workspace_bytes() const override { return workspace_bytes_; }
  std::string kernel() const override { return kernel_->name(); }

 private:
  std::shared_ptr<const DeviceSparse> matrix_;
  SpmvArguments arguments_;
  int64_t vectors_, x_vector_stride_, out_vector_stride_, workspace_bytes_ = 0;
  std::optional<Kernel> kernel_, seams_;
};

}  // namespace

LaunchPtr prepare(Context& context, const Spmv& spmv, const Tensors& inputs, const Tensor& out) {
  auto matrix = std::dynamic_pointer_cast<const DeviceSparse>(spmv.matrix);
  if (!matrix || matrix->context().device() != context.device()) {
    throw TypeError("spmv: A is on ", matrix ? text("cuda:", matrix->context().device()) : "the CPU",
                    " but x is on cuda:", context.device(), "; build A with device='cuda:", context.device(),
                    "'");
  }
  if (LaunchPtr generated = prepare_generated(CudaBackend(context), spmv, inputs[0], out)) return generated;
  return std::make_unique<SpmvLaunch>(context, std::move(matrix), spmv.epilogue, inputs[0], out);
}

}  // namespace pk::cuda
