// The launch for int8 matmul and convolution, which have one kernel. It takes a depthwise layer as a batch.
#include "cuda/launches/launches.h"
#include "cuda/launches/product_arguments.h"

namespace pk::cuda {
namespace {

class Int8Launch final : public Launch {
 public:
  Int8Launch(Context& context, const std::vector<Contraction>& problems, const Tensors& inputs,
             const Tensor& out)
      : out_index_(inputs.size()) {
    for (const Contraction& problem : problems) {
      const auto is_in_words = [&](const Factor& factor, Role role) {
        return inputs[factor.input].vector_aligned && factor.origin.offset % 4 == 0 &&
               lies_in_chunks(problem, role, problem.k, 4, false);
      };
      ProductChoice choice{Method::Elementwise, is_in_words(problem.a, kA), is_in_words(problem.b, kB)};
      choice.tile_rows = choice.tile_columns = kInt8TileSide;
      choice.along =
          std::abs(problem.n.back().step[kOut].offset) <= std::abs(problem.m.back().step[kOut].offset);
      const Int8Arguments arguments{arguments_for(problem, choice, DType::Int8, out, inputs.back().dtype),
                                    nullptr, static_cast<float>(problem.epilogue.out_scale), out.dtype};
      pieces_.push_back(
          {problem, arguments, Kernel(context, "int8", kernel(), choice.tiles(problem), kProductThreads)});
    }
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    run_with_residual(pointers, pointers[out_index_], workspace, stream);
  }

  void run_with_residual(char* const* pointers, const char* residual, char*,
                         const Stream& stream) const override {
    for (const auto& [problem, prepared, kernel] : pieces_) {
      Int8Arguments arguments = prepared;
      arguments.a.data = pointers[problem.a.input] + problem.a.origin.offset;
      arguments.b.data = pointers[problem.b.input] + problem.b.origin.offset;
      arguments.scale = problem.epilogue.has_scale ? pointers[2] : nullptr;
      arguments.out.bias = problem.has_bias ? pointers[problem.epilogue.bias_input()] : nullptr;
      arguments.out.data = pointers[out_index_] + problem.out_origin * size_of(arguments.out_dtype);
      arguments.out.residual_shift = residual - pointers[out_index_];
      kernel.launch(arguments, stream);
    }
  }

  bool takes_residual() const override { return true; }
  std::string kernel() const override { return "dp4a_int8"; }

 private:
  struct Piece {
    Contraction problem;
    Int8Arguments arguments;
    Kernel kernel;
  };

  std::vector<Piece> pieces_;
  size_t out_index_;
};

}  // namespace

LaunchPtr prepare_int8_product(Context& context, std::vector<Contraction> problems, const Tensors& inputs,
                               const Tensor& out) {
  for (Contraction& problem : problems) {
    if (!std::exchange(problem.lanewise, false)) continue;
    for (const Level& channels : std::exchange(problem.n, {Level{1, {}}})) problem.batch.push_back(channels);
  }
  return std::make_unique<Int8Launch>(context, cut_to_fit(std::move(problems)), inputs, out);
}

}  // namespace pk::cuda
