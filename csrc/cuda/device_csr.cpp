#include "cuda/device_sparse.h"
#include "cuda/runtime/kernel.h"

namespace pk::cuda {
namespace {

int64_t tiles_for(const Sparse& matrix) {
  return ceil_div(matrix.rows() + matrix.entries(), kMergeTileItems);
}

uint8_t index_bytes_of(const Sparse& matrix) {
  return static_cast<uint8_t>(size_of(csr_index_dtype(matrix)));
}

std::vector<int64_t> fetch_integers(IntegerArray array, int64_t count, CUstream stream) {
  const auto fetch_as = [&](auto zero) {
    std::vector<decltype(zero)> items(count);
    download(items.data(), array.data, count * sizeof zero, stream);
    return std::vector<int64_t>(items.begin(), items.end());
  };
  return array.item_bytes == 8   ? fetch_as(int64_t{})
         : array.item_bytes == 4 ? fetch_as(int32_t{})
                                 : fetch_as(uint16_t{});
}

// This checks the indices again, and throws if one is bad.
std::shared_ptr<HostCsr> fetch(const DeviceRows& matrix, CUstream stream) {
  const size_t size = size_of(matrix.dtype);
  std::vector<char> values(matrix.entries * size);
  download(values.data(), matrix.values, matrix.shares_value ? size : values.size(), stream);
  for (size_t at = size; matrix.shares_value && at < values.size(); ++at) values[at] = values[at - size];
  return std::make_shared<HostCsr>(matrix.rows, matrix.columns, matrix.dtype, matrix.entries,
                                   fetch_integers(matrix.row_starts, matrix.rows + 1, stream).data(),
                                   fetch_integers(matrix.indices, matrix.entries, stream).data(),
                                   values.data());
}

}  // namespace

DeviceCsr::DeviceCsr(Context& context, const HostCsr& host, bool compact, bool is_pattern)
    : DeviceSparse(host.rows(), host.columns(), host.entries(), host.dtype()) {
  const OutsideCapture outside;
  const OwnStream stream;
  const bool has_short_indices = compact && columns() <= UINT16_MAX + 1;
  const bool shares_value =
      compact && entries() > 1 && (is_pattern || all_alike(host.values(), entries(), size_of(dtype())));
  allocate_arrays(context, has_short_indices ? 2 : index_bytes_of(host), shares_value, stream);
  std::vector<uint16_t> shortened;
  if (has_short_indices)
    host.with_indices(
        [&](const auto*, const auto* indices) { shortened.assign(indices, indices + entries()); });
  upload(arguments_.row_starts.data, host.row_starts(), (rows() + 1) * index_bytes_of(host), stream);
  upload(arguments_.indices.data, has_short_indices ? shortened.data() : host.indices(),
         entries() * arguments_.indices.item_bytes, stream);
  upload(arguments_.values, host.values(), (shares_value ? 1 : entries()) * size_of(dtype()), stream);
  longest_row_ = host.longest_row();
  find_tiles(stream);
}

DeviceCsr::DeviceCsr(Context& context, const DeviceRows& given, CUstream stream)
    : DeviceSparse(given.rows, given.columns, given.entries, given.dtype) {
  if (is_capturing(stream))
    throw DeviceError("SparseMatrix: a matrix cannot be built during a graph capture");
  const OutsideCapture outside;
  allocate_arrays(context, index_bytes_of(*this), false, stream);
  const Scratch on_card(context, sizeof(CsrSummary), stream);
  CsrIntakeArguments intake{given.row_starts,
                            given.indices,
                            arguments_.row_starts,
                            arguments_.indices,
                            rows(),
                            columns(),
                            entries(),
                            reinterpret_cast<CsrSummary*>(on_card.data())};
  PK_CUDA(cuMemsetD8Async, on_device(on_card.data()), 0, sizeof(CsrSummary), stream);
  Kernel(context, "csr", "csr_intake", ceil_div(std::max(rows() + 1, entries()), kSparseThreads),
         kSparseThreads)
      .launch_as_given(&intake, {stream});
  if (entries())
    PK_CUDA(cuMemcpyDtoDAsync, on_device(arguments_.values), on_device(given.values),
            entries() * size_of(dtype()), stream);
  CsrSummary summary;
  download(&summary, on_card.data(), sizeof summary, stream);
  if (summary.faults) {
    fetch(given, stream);  // The host's check names the fault.
    throw ValueError("SparseMatrix: the indices changed while they were being copied");
  }
  longest_row_ = static_cast<int64_t>(summary.longest_row);
  find_tiles(stream);
}

void DeviceCsr::allocate_arrays(Context& context, uint8_t index_bytes, bool shares_value, CUstream stream) {
  const uint8_t start_bytes = index_bytes_of(*this);
  const std::vector<char*> parts = allocate(
      context,
      {(rows() + 1) * start_bytes, entries() * index_bytes, (shares_value ? 1 : entries()) * size_of(dtype()),
       (tiles_for(*this) + 1) * size_of(DType::Int64)},
      stream);
  arguments_.row_starts = {parts[0], start_bytes}, arguments_.indices = {parts[1], index_bytes};
  arguments_.values = parts[2], arguments_.shares_value = shares_value;
  arguments_.tile_rows = reinterpret_cast<int64_t*>(parts[3]);
  arguments_.rows = rows(), arguments_.entries = entries();
}

void DeviceCsr::find_tiles(CUstream stream) {
  arguments_.tiles = tiles_for(*this);
  CsrTileArguments tiling{arguments_.row_starts, arguments_.tile_rows, rows(), arguments_.tiles};
  Kernel(context(), "csr", "csr_tiles", ceil_div(tiling.tiles + 1, kSparseThreads), kSparseThreads)
      .launch_as_given(&tiling, {stream});
  PK_CUDA(cuStreamSynchronize, stream);
}

std::shared_ptr<const HostCsr> DeviceCsr::to_csr() const {
  const Entered entered(context());
  const OwnStream stream;
  return fetch({rows(), columns(), entries(), dtype(), arguments_.row_starts, arguments_.indices,
                arguments_.values, arguments_.shares_value},
               stream);
}

std::string DeviceCsr::form() const {
  return text("compressed rows", arguments_.indices.item_bytes == 2 ? ", with 16-bit indices" : "",
              arguments_.shares_value ? ", with a shared value" : "");
}

}  // namespace pk::cuda
