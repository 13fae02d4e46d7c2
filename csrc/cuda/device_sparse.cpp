#include "cuda/device_sparse.h"

#include "core/sparse/sparse_cost.h"
#include "core/tensor.h"

namespace pk::cuda {
namespace {

// A piece's kernel gives each row one thread. That suits bands, but gathers no better than compressed rows.
constexpr double kLeastShareInBands = 0.9;
constexpr int64_t kLongestRowForOneThread = 64;

}  // namespace

std::vector<char*> DeviceSparse::allocate(Context& context, const std::vector<int64_t>& sizes,
                                          CUstream stream) {
  for (int64_t size : sizes) bytes_ += round_up(size, kWorkspaceAlignment);
  memory_ = std::make_shared<Memory>(context, bytes_, stream);
  std::vector<char*> parts{memory_->data()};
  for (int64_t size : sizes) parts.push_back(parts.back() + round_up(size, kWorkspaceAlignment));
  return parts;
}

DeviceStructured::DeviceStructured(Context& context, std::shared_ptr<const Structured> host)
    : DeviceSparse(host->rows(), host->columns(), host->entries(), host->dtype()), host_(std::move(host)) {
  const OutsideCapture outside;
  const OwnStream stream;
  const auto bytes_of = [](const auto& items) {
    return static_cast<int64_t>(items.size() * sizeof items[0]);
  };
  const void* const arrays[] = {host_->pieces.data(), host_->row_numbers.data(), host_->indices.data(),
                                host_->values.data()};
  const std::vector<int64_t> sizes{bytes_of(host_->pieces), bytes_of(host_->row_numbers),
                                   bytes_of(host_->indices), bytes_of(host_->values)};
  const std::vector<char*> parts = allocate(context, sizes, stream);
  for (size_t i = 0; i < sizes.size(); ++i) upload(parts[i], arrays[i], sizes[i], stream);
  PK_CUDA(cuStreamSynchronize, stream);
  arguments_.pieces = reinterpret_cast<const Piece*>(parts[0]);
  arguments_.row_numbers = reinterpret_cast<const uint16_t*>(parts[1]);
  arguments_.indices.data = parts[2], arguments_.values = parts[3];
}

std::shared_ptr<const Sparse> DeviceStructured::pattern() const {
  const Entered entered(context());
  return std::make_shared<DeviceCsr>(context(), *to_csr(), true, true);
}

std::shared_ptr<const DeviceSparse> in_fastest_form(Context& context, const HostCsr& host) {
  if (host.entries() > 0 && host.longest_row() <= kLongestRowForOneThread) {
    auto structured = structure_of(host);
    if (structured && structured->entries_in_bands() >= kLeastShareInBands * host.entries())
      return std::make_shared<DeviceStructured>(context, std::move(structured));
  }
  return std::make_shared<DeviceCsr>(context, host, true);
}

}  // namespace pk::cuda
