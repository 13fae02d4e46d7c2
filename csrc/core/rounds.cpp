#include "core/rounds.h"

namespace pk {
namespace {

class RoundWrite final : public Launch {
 public:
  RoundWrite(LaunchPtr carry, LaunchPtr write, size_t out_at)
      : carry_(std::move(carry)), write_(std::move(write)), out_at_(out_at) {}

  void run(char* const* pointers, char*, const Stream& stream) const override {
    if (carry_) {
      char* const tables[] = {pointers[0], pointers[out_at_]};
      carry_->run(tables, nullptr, stream);
    }
    write_->run(pointers + 1, nullptr, stream);
  }

  std::string kernel() const override { return write_->kernel() + (carry_ ? ", table copied" : ""); }

 private:
  LaunchPtr carry_, write_;
  size_t out_at_;
};

// The part of the first round, aligned only as well as every round's is.
Tensor first_part(const Tensor& table, int loops) {
  Tensor part{table.dtype, {}, {}, table.aligned, table.vector_aligned};
  for (int axis = 0; axis < table.rank(); ++axis) {
    if (axis < loops) {
      part.vector_aligned &= table.strides[axis] % kVectorAlignment == 0;
    } else {
      part.shape.push_back(table.shape[axis]), part.strides.push_back(table.strides[axis]);
    }
  }
  return part;
}

}  // namespace

LaunchPtr prepare_round_copy(const Backend& backend, const RoundCopy& copy, const Tensors& inputs,
                             const Tensor& out) {
  if (out.elements() == 0) return std::make_unique<NothingToDo>();
  const Tensor& table = copy.writes ? out : inputs[0];
  const int loops = static_cast<int>(inputs.size()) - 1 - copy.writes;
  RoundSteps steps;
  for (int axis = 0; axis < loops; ++axis)
    steps.push_back(copy.writes ? RoundStep{0, table.strides[axis]} : RoundStep{table.strides[axis], 0});
  if (!copy.writes) return backend.prepare_moving_copy(first_part(table, loops), out, steps);
  LaunchPtr carry;
  if (inputs[0].overlap != Overlap::Identical)
    carry = backend.prepare(Map::copy_of(out.dtype), {inputs[0]}, out);
  return std::make_unique<RoundWrite>(std::move(carry),
                                      backend.prepare_moving_copy(inputs[1], first_part(table, loops), steps),
                                      inputs.size());
}

}  // namespace pk
