// The launch of the sparse kernels. The matrix's form and its longest row choose between them.
#include "core/sparse/generated.h"
#include "core/staging.h"
#include "cuda/backend.h"
#include "cuda/device_sparse.h"
#include "cuda/launches/launches.h"
#include "cuda/launches/nest.h"

namespace pk::cuda {
namespace {

// A lane keeps this many gathers in flight, and more lanes than a row can feed would idle.
constexpr int64_t kEntriesPerLane = 4;

// A row this many times the mean, and this long, keeps its warp busy long after its neighbours have finished.
constexpr int64_t kSkew = 4, kShortRow = 32;
// A tile of a block's product has room for a row this long beside its own entries.
constexpr int64_t kLongestWholeRow = 1024;
constexpr int64_t kPieceEntries = 2048;  // A band of up to 8 diagonals is then one tile.
constexpr int64_t kTilesPerSeamLane = 16;

// Whether each lane's vectors are one aligned word, or several chunks.
bool is_in_words(const Tensor& block) {
  const int64_t word = std::min<int64_t>(kChunkBytes, kVectorsPerLane * size_of(block.dtype));
  return block.vector_aligned && block.step(1) == 1 && block.shape[1] % kVectorsPerLane == 0 &&
         block.strides[0] % word == 0;
}

class SpmvLaunch final : public Launch {
 public:
  SpmvLaunch(Context& context, const Spmv& spmv, const Tensor& x, const Tensor& out)
      : matrix_(std::static_pointer_cast<const DeviceSparse>(spmv.matrix)),
        csr_(dynamic_cast<const DeviceCsr*>(matrix_.get())),
        has_values_(spmv.kind == SpmvKind::Given) {
    const Epilogue& epilogue = spmv.epilogue;
    SpmvArguments& job = arguments_;
    job = matrix_->arguments();
    if (has_values_) job.shares_value = false;
    job.x_step = x.strides[0], job.out_step = out.strides[0], job.vectors = 1;
    if (x.rank() == 2)
      rounds_ = x.shape[1], job.x_vector_step = x.strides[1], job.out_vector_step = out.strides[1];
    job.alpha = number_of(epilogue.alpha, x.dtype), job.beta = number_of(epilogue.beta, x.dtype);
    job.out_is_wide = !is_narrow(out.dtype);
    // The kernel for blocks keeps indices in 32 bits.
    rounds_ > 1 && matrix_->columns() <= UINT32_MAX ? choose_for_block(context, x, out)
                                                    : choose_for_vector(context, epilogue.alpha.is_zero());
    if (!arguments_.has_seams) return;
    const int64_t lanes =
        job.vectors == 1 ? kWarp : csr_->longest_row() / (kMergeTileItems * kTilesPerSeamLane);
    job.log_row_lanes = log_ceiling(std::min<int64_t>(kWarp, lanes));
    job.seam_vectors = divisor_of<uint64_t>(job.vectors);
    seams_.emplace(context, "spmv", text("spmv_seams_", x.dtype),
                   ceil_div(job.tiles * job.vectors << job.log_row_lanes, kSparseThreads), kSparseThreads);
    workspace_bytes_ = 2 * job.tiles * job.vectors * size_of(wide_type(x.dtype));
  }

  // A kernel that takes only SpmvArguments reads the start of these.
  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    SpmvBlockArguments job = arguments_;
    job.tile_sums = workspace;
    if (has_values_) job.values = pointers[1];
    for (int64_t round = 0; round < rounds_; ++round) {
      job.x = pointers[0] + round * job.x_vector_step,
      job.out = pointers[1 + has_values_] + round * job.out_vector_step;
      kernel_->launch(job, stream);
      if (seams_) seams_->launch(job, stream);
    }
  }

  int64_t workspace_bytes() const override { return workspace_bytes_; }
  std::string kernel() const override { return kernel_->name(); }

 private:
  int64_t pieces() const { return static_cast<const DeviceStructured&>(*matrix_).pieces(); }

  // A few long rows, however even, cannot fill the card with a warp each.
  bool needs_tiles() const {
    const int64_t longest = csr_->longest_row();
    return longest > kMergeTileItems ||
           (longest > kShortRow && longest > kSkew * csr_->entries() / csr_->rows());
  }

  void choose_for_vector(Context& context, bool reads_nothing) {
    const std::string type = name_of(matrix_->dtype());
    if (!csr_) {
      kernel_.emplace(context, "spmv", "spmv_pieces_" + type, pieces(), kSparseThreads);
    } else if (reads_nothing || !needs_tiles()) {
      arguments_.log_row_lanes =
          log_ceiling(std::min<int64_t>(kWarp, ceil_div(csr_->entries(), csr_->rows() * kEntriesPerLane)));
      kernel_.emplace(context, "spmv", "spmv_rows_" + type,
                      ceil_div(csr_->rows() << arguments_.log_row_lanes, kSparseThreads), kSparseThreads);
    } else {
      kernel_.emplace(context, "spmv", "spmv_merge_" + type, arguments_.tiles, kSparseThreads);
      arguments_.has_seams = true;
    }
  }

  void choose_for_block(Context& context, const Tensor& x, const Tensor& out) {
    SpmvBlockArguments& job = arguments_;
    job.vectors = std::exchange(rounds_, 1);
    job.log_team = log_ceiling(std::min<int64_t>(kWarp, ceil_div(job.vectors, kVectorsPerLane)));
    job.groups = divisor_of<uint32_t>(ceil_div(job.vectors, kVectorsPerLane << job.log_team));
    job.x_in_words = is_in_words(x), job.out_in_words = job.x_in_words && is_in_words(out);
    job.has_seams = csr_ && csr_->longest_row() > kLongestWholeRow;
    job.most_entries = csr_ ? kMergeTileItems + (job.has_seams ? 0 : csr_->longest_row()) : kPieceEntries;
    // Smaller shares of a tile would not repay the search for where they start.
    const int threads = std::min(kMostBlockThreads, 64 << job.log_team);
    const int64_t sums = kVectorsPerLane * threads + job.most_entries;
    const int64_t integers = job.most_entries + (csr_ ? kMergeTileItems + 1 : kMaxPieceRows);
    kernel_.emplace(context, "spmv_block", text("spmv_block_", x.dtype),
                    (csr_ ? job.tiles : pieces()) * job.groups.value, threads,
                    sums * size_of(wide_type(x.dtype)) + integers * sizeof(int));
  }

  std::shared_ptr<const DeviceSparse> matrix_;
  const DeviceCsr* csr_;  // Null if the matrix is structured, which a pattern never is.
  bool has_values_;
  SpmvBlockArguments arguments_{};
  int64_t rounds_ = 1, workspace_bytes_ = 0;
  std::optional<Kernel> kernel_, seams_;
};

class ValuesGradientLaunch final : public Launch {
 public:
  ValuesGradientLaunch(Context& context, const Spmv& spmv, const Tensor& dy, const Tensor& x,
                       const Tensor& out)
      : matrix_(std::static_pointer_cast<const DeviceSparse>(spmv.matrix)),
        kernel_(context, "spmv_gradient", text("spmv_gradient_", x.dtype), matrix_->arguments().tiles,
                kSparseThreads) {
    SpmvGradientArguments& job = arguments_;
    static_cast<SpmvArguments&>(job) = matrix_->arguments();
    job.dy_step = dy.strides[0], job.x_step = x.strides[0], job.out_step = out.strides[0], job.vectors = 1;
    if (x.rank() == 2)
      job.vectors = x.shape[1], job.dy_vector_step = dy.strides[1], job.x_vector_step = x.strides[1];
    job.alpha = number_of(spmv.epilogue.alpha, x.dtype), job.beta = number_of(spmv.epilogue.beta, x.dtype);
    job.out_is_wide = !is_narrow(out.dtype);
    job.log_row_lanes = log_ceiling(std::clamp<int64_t>(ceil_div(job.vectors, kVectorsPerLane), 1, kWarp));
  }

  void run(char* const* pointers, char*, const Stream& stream) const override {
    SpmvGradientArguments job = arguments_;
    job.dy = pointers[0], job.x = pointers[1], job.out = pointers[2];
    kernel_.launch(job, stream);
  }

  std::string kernel() const override { return kernel_.name(); }

 private:
  std::shared_ptr<const DeviceSparse> matrix_;
  Kernel kernel_;
  SpmvGradientArguments arguments_{};
};

// Where the vectors lie apart, each element that is gathered costs a whole sector. A large product is quicker
// after a transposing copy.
bool repays_transposing(const Sparse& matrix, const Tensor& x) {
  constexpr int64_t kLeastGathers = 1 << 22, kLeastUses = 3;
  return x.rank() == 2 && x.shape[1] > 1 && std::abs(x.strides[1]) > std::abs(x.strides[0]) &&
         x.strides[0] != 0 &&
         matrix.entries() >= std::max(kLeastGathers / x.shape[1], kLeastUses * matrix.columns());
}

}  // namespace

LaunchPtr prepare(Context& context, const Spmv& spmv, const Tensors& inputs, Outs outs) {
  auto matrix = std::dynamic_pointer_cast<const DeviceSparse>(spmv.matrix);
  if (!matrix || matrix->context().device() != context.device()) {
    throw TypeError("spmv: A is on ", matrix ? text("cuda:", matrix->context().device()) : "the CPU",
                    " but x is on cuda:", context.device(), "; build A with device='cuda:", context.device(),
                    "'");
  }
  if (spmv.epilogue.tail.exists()) throw Declined("the sparse kernels of a GPU have no such epilogue");
  if (LaunchPtr generated = prepare_generated(CudaBackend(context), spmv, inputs[0], outs[0]))
    return generated;
  const bool is_gradient = spmv.kind == SpmvKind::ValuesGradient;
  const auto multiply = [&](const Tensors& in, Outs to) -> LaunchPtr {
    if (is_gradient) return std::make_unique<ValuesGradientLaunch>(context, spmv, in[0], in[1], to[0]);
    return std::make_unique<SpmvLaunch>(context, spmv, in[0], to[0]);
  };
  std::vector<StandIn> stand_ins;
  for (int i = 0; i <= is_gradient && !spmv.epilogue.alpha.is_zero(); ++i)
    if (repays_transposing(*matrix, inputs[i]))
      stand_ins.push_back({i, inputs[i].laid_out(inputs[i].dtype, {0, 1})});
  if (spmv.kind == SpmvKind::Given && !inputs[1].is_contiguous())
    stand_ins.push_back({1, Tensor::dense_vector(inputs[1].dtype, inputs[1].shape[0])});
  return stand_ins.empty() ? multiply(inputs, outs)
                           : stage(CudaBackend(context), spmv, inputs, outs, stand_ins, multiply);
}

}  // namespace pk::cuda
