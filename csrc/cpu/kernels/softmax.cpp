// log_softmax, cross-entropy and their gradients. A row is read in tiles, once for each statistic and once
// to write, so it may be of any length and may be overwritten in place.
#include "cpu/kernels/indices.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/vector_math.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {
namespace {

constexpr int64_t kTile = 512;

template <class T>
struct Row {
  char* start;
  const Walk& walk;

  T& operator[](int64_t index) const { return *reinterpret_cast<T*>(start + walk.offset(index)); }

  // Lanes past the end of the row hold `filler`.
  template <class Visit>
  void for_each_vector(T filler, const Visit& visit) const {
    T spare[kTile];
    for (int64_t first = 0; first < walk.size(); first += kTile) {
      const int count = static_cast<int>(std::min(kTile, walk.size() - first));
      const T* values = walk.fetch(start, first, count, spare);
      for (int i = 0; i < count; i += kLanes<T>)
        visit(load_lanes(values + i, first_lanes(std::min(kLanes<T>, count - i)), splat(filler)));
    }
  }

  // The sum of function(element), where function(filler) is 0.
  template <class Function>
  double sum(T filler, const Function& function) const {
    double total = 0;
    Vec<T> recent{};
    int pending = 0;
    for_each_vector(filler, [&](Vec<T> values) {
      recent += function(values);
      if (++pending == 32) total += sum_lanes<T>(std::exchange(recent, Vec<T>{})), pending = 0;
    });
    return total + sum_lanes<T>(recent);
  }

  template <class Function>
  void assign(const Row& a, const Row& b, const Function& function) const {
    T spare_a[kTile], spare_b[kTile], results[kTile];
    for (int64_t first = 0; first < walk.size(); first += kTile) {
      const int count = static_cast<int>(std::min(kTile, walk.size() - first));
      const T* from_a = a.walk.fetch(a.start, first, count, spare_a);
      const T* from_b = b.walk.fetch(b.start, first, count, spare_b);
      for (int i = 0; i < count; i += kLanes<T>) {
        const LaneMask lanes = first_lanes(std::min(kLanes<T>, count - i));
        store(results + i, function(load_lanes(from_a + i, lanes), load_lanes(from_b + i, lanes)));
      }
      walk.write<T>(start, first, count, results);
    }
  }
};

// log_softmax(x) = (x - largest) - log_total. Keeping the two apart loses nothing when x is large.
template <class T>
struct Normaliser {
  T largest, log_total;

  explicit Normaliser(const Row<T>& row) {
    constexpr T nothing = -std::numeric_limits<T>::infinity();
    Vec<T> top = splat(nothing);
    row.for_each_vector(nothing, [&](Vec<T> x) { top = x > top ? x : top; });
    largest = nothing;
    for (int lane = 0; lane < kLanes<T>; ++lane) largest = std::max<T>(largest, top[lane]);
    log_total = static_cast<T>(std::log(row.sum(nothing, [&](Vec<T> x) { return exp(x - largest); })));
  }

  template <class Value>
  Value operator()(Value x) const {
    return (x - largest) - log_total;
  }
};

template <class T>
class SoftmaxLaunch final : public Launch {
 public:
  SoftmaxLaunch(SoftmaxKind kind, const Tensors& inputs, const Tensor& out)
      : kind_(kind), first_(inputs[0]), out_index_(static_cast<int>(inputs.size())) {
    if (kind == SoftmaxKind::LogBackward) second_ = Rows(inputs[1]);
    if (kind == SoftmaxKind::CrossEntropy || kind == SoftmaxKind::CrossEntropyBackward)
      labels_ = Indices(inputs[1]);
    if (kind != SoftmaxKind::CrossEntropy) out_ = Rows(out);
    threads_ = threads_worth(first_.starts.size() * (100.0 + first_.row.size() * sizeof(T) / 2));
  }

  void run(char* const* pointers, char* workspace, const Stream&) const override {
    const int64_t rows = first_.starts.size();
    if (labels_) labels_->check(pointers[1], "label", first_.row.size());
    T* const losses = reinterpret_cast<T*>(workspace);
    parallel_ranges(rows, threads_, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) run_row(pointers, row, losses);
    });
    if (kind_ != SoftmaxKind::CrossEntropy) return;
    double total = 0;
    for (int64_t row = 0; row < rows; ++row) total += losses[row];
    *reinterpret_cast<T*>(pointers[out_index_]) = static_cast<T>(total / static_cast<double>(rows));
  }

  int64_t workspace_bytes() const override {
    return kind_ == SoftmaxKind::CrossEntropy ? first_.starts.size() * sizeof(T) : 0;
  }
  std::string kernel() const override { return "softmax"; }

 private:
  struct Rows {
    Walk starts, row;

    Rows() = default;
    explicit Rows(const Tensor& tensor)
        : starts(tensor, axes_from(0, tensor.rank() - 1)), row(tensor, {tensor.rank() - 1}) {}
    Row<T> at(char* base, int64_t index) const { return {base + starts.offset(index), row}; }
  };

  void run_row(char* const* pointers, int64_t index, T* losses) const {
    using V = Vec<T>;
    const Row<T> x = first_.at(pointers[0], index);
    if (kind_ == SoftmaxKind::CrossEntropy) {
      losses[index] = -Normaliser<T>(x)(x[labels_->at(pointers[1], index)]);
      return;
    }
    const Row<T> out = out_.at(pointers[out_index_], index);
    if (kind_ == SoftmaxKind::LogBackward) {
      const T total = static_cast<T>(x.sum(0, [](V dy) { return dy; }));
      return out.assign(x, second_.at(pointers[1], index), [&](V dy, V y) { return dy - exp(y) * total; });
    }
    const Normaliser<T> normalise(x);
    if (kind_ == SoftmaxKind::Log) return out.assign(x, x, [&](V logit, V) { return normalise(logit); });
    const T scale = *reinterpret_cast<const T*>(pointers[2]) / static_cast<T>(first_.starts.size());
    out.assign(x, x, [&](V logit, V) { return exp(normalise(logit)) * scale; });
    out[labels_->at(pointers[1], index)] -= scale;
  }

  SoftmaxKind kind_;
  Rows first_, second_, out_;
  std::optional<Indices> labels_;
  int out_index_, threads_;
};

}  // namespace

LaunchPtr prepare(const Softmax& softmax, const Tensors& inputs, const Tensor& out) {
  if (out.dtype == DType::Float32) return std::make_unique<SoftmaxLaunch<float>>(softmax.kind, inputs, out);
  return std::make_unique<SoftmaxLaunch<double>>(softmax.kind, inputs, out);
}

}  // namespace pk::cpu::PK_ISA
