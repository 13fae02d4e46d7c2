// The three convolutions through cuDNN, with its own alpha and beta and only its deterministic algorithms.
// What it cannot take under our contract is copied, or finished by our own epilogue.
#include "cuda/cudnn.h"

#include <dlfcn.h>

#include <map>

#include "core/staging.h"
#include "cuda/backend.h"
#include "cuda/launches/cudnn_api.h"
#include "cuda/launches/launches.h"

namespace pk::cuda {
namespace {

using namespace cudnn;

// An algorithm that wants more is taken only if there is no other.
constexpr size_t kModestWorkspace = size_t{256} << 20;
constexpr size_t kMostChoicesKept = 4096;
constexpr int kStatusesAKind = 1000;

std::mutex loading;
std::atomic<const Library*> loaded{nullptr};
std::string loaded_path;

const Library& library() {
  if (!loaded) throw DeviceError("cuDNN has not been loaded");
  return *loaded;
}

void check(int status, const char* what) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw DeviceError("cuDNN failed to ", what, ": ", library().cudnnGetErrorString(status));
}

using Owned = std::unique_ptr<void, Destroy*>;

Owned create(Create* make, Destroy* destroy) {
  Object object;
  check(make(&object), "make a descriptor");
  return {object, destroy};
}

// A handle belongs to one thread and one context. Destroying it would wait for the device, which spoils any
// capture, so a thread that ends leaves its handles to later ones.
Object handle_for(const Context& context) {
  static std::mutex mutex;
  static auto& spares = *new std::multimap<const Context*, Object>;
  thread_local std::map<const Context*, std::shared_ptr<void>> handles;
  std::shared_ptr<void>& handle = handles[&context];
  if (handle) return handle.get();
  const std::lock_guard lock(mutex);
  const OutsideCapture outside;
  const auto spare = spares.extract(&context);
  Object taken = spare ? spare.mapped() : nullptr;
  if (!taken) check(library().cudnnCreate(&taken), "start");
  handle.reset(taken, [&context](Object left) {
    if (!may_clean_up()) return;
    const std::lock_guard relock(mutex);
    spares.emplace(&context, left);
  });
  return taken;
}

int data_type(DType dtype) {
  return dtype == DType::Float16    ? CUDNN_DATA_HALF
         : dtype == DType::BFloat16 ? CUDNN_DATA_BFLOAT16
         : dtype == DType::Float32  ? CUDNN_DATA_FLOAT
                                    : CUDNN_DATA_DOUBLE;
}

// Its default lets float32 use TF32.
int math_type(DType dtype, bool tf32) {
  return is_narrow(dtype)                   ? CUDNN_TENSOR_OP_MATH
         : dtype == DType::Float32 && !tf32 ? CUDNN_FMA_MATH
                                            : CUDNN_DEFAULT_MATH;
}

bool is_deterministic(ConvKind kind, const Ranking& ranking) {
  if (kind == ConvKind::BackwardData && ranking.algo == CUDNN_CONVOLUTION_BWD_DATA_ALGO_0) return false;
  const bool adds_atomically = ranking.algo == CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0 ||
                               ranking.algo == CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3;
  return ranking.determinism == CUDNN_DETERMINISTIC && !(kind == ConvKind::BackwardFilter && adds_atomically);
}

// For dense operands, all in one format.
class CudnnLaunch final : public Launch {
 public:
  CudnnLaunch(const Context& context, const Conv& conv, const Tensors& inputs, const Tensor& out, int format)
      : context_(context),
        kind_(conv.kind),
        is_swapped_(kind_ != ConvKind::Forward),  // The gradients take dy second.
        is_double_(out.dtype == DType::Float64),
        alpha_(conv.epilogue.alpha.real),
        beta_(conv.epilogue.beta.real),
        first_(describe(inputs[is_swapped_], kind_ == ConvKind::BackwardData, format)),
        second_(describe(inputs[!is_swapped_], kind_ == ConvKind::Forward, format)),
        out_(describe(out, kind_ == ConvKind::BackwardFilter, format)),
        conv_(
            create(library().cudnnCreateConvolutionDescriptor, library().cudnnDestroyConvolutionDescriptor)) {
    const int math = math_type(out.dtype, conv.epilogue.tf32);
    check(library().cudnnSetConvolution2dDescriptor(
              conv_.get(), conv.padding[0], conv.padding[1], conv.stride[0], conv.stride[1], conv.dilation[0],
              conv.dilation[1], CUDNN_CROSS_CORRELATION, data_type(wide_type(out.dtype))),
          "describe the convolution");
    check(library().cudnnSetConvolutionGroupCount(conv_.get(), conv.groups), "set the groups");
    use_math(math);
    const Dims settings{
        context.device(), static_cast<int>(kind_), data_type(out.dtype), format,         math,
        conv.groups,      conv.padding[0],         conv.padding[1],      conv.stride[0], conv.stride[1],
        conv.dilation[0], conv.dilation[1]};
    choice_ = remembered_choice(text(settings, inputs[0].shape, inputs[1].shape, out.shape), math);
    if (choice_) use_math(choice_->math);
  }

  bool is_possible() const { return choice_.has_value(); }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    const Object handle = handle_for(context_);
    const float narrow_alpha = static_cast<float>(alpha_), narrow_beta = static_cast<float>(beta_);
    const void* const alpha = is_double_ ? static_cast<const void*>(&alpha_) : &narrow_alpha;
    const void* const beta = is_double_ ? static_cast<const void*>(&beta_) : &narrow_beta;
    const OutsideCapture outside;  // Its first call may load kernels and allocate.
    check(library().cudnnSetStream(handle, stream.handle), "take the stream");
    Convolve* const convolve =
        by_kind(library().cudnnConvolutionForward, library().cudnnConvolutionBackwardData,
                library().cudnnConvolutionBackwardFilter);
    check(convolve(handle, alpha, first_.get(), pointers[is_swapped_], second_.get(), pointers[!is_swapped_],
                   conv_.get(), choice_->algorithm, workspace, choice_->workspace_bytes, beta, out_.get(),
                   pointers[2]),
          "run the convolution");
  }

  int64_t workspace_bytes() const override { return static_cast<int64_t>(choice_->workspace_bytes); }
  bool joins_graphs() const override { return false; }
  std::string kernel() const override { return text("cudnn algorithm ", choice_->algorithm); }

 private:
  struct Choice {
    int algorithm, math;
    size_t workspace_bytes;
  };

  void use_math(int math) const {
    check(library().cudnnSetConvolutionMathType(conv_.get(), math), "set the math type");
  }

  template <class Function>
  Function by_kind(Function forward, Function data, Function filter) const {
    return kind_ == ConvKind::Forward ? forward : kind_ == ConvKind::BackwardData ? data : filter;
  }

  static Owned describe(const Tensor& tensor, bool is_filter, int format) {
    const Library& calls = library();
    const Dims& size = tensor.shape;
    const int type = data_type(tensor.dtype);
    Owned made = is_filter ? create(calls.cudnnCreateFilterDescriptor, calls.cudnnDestroyFilterDescriptor)
                           : create(calls.cudnnCreateTensorDescriptor, calls.cudnnDestroyTensorDescriptor);
    check(
        is_filter
            ? calls.cudnnSetFilter4dDescriptor(made.get(), type, format, size[0], size[1], size[2], size[3])
            : calls.cudnnSetTensor4dDescriptor(made.get(), format, type, size[0], size[1], size[2], size[3]),
        "describe an array");
    return made;
  }

  // Its heuristics take longer than most convolutions.
  std::optional<Choice> remembered_choice(const std::string& problem, int math) const {
    static std::mutex mutex;
    static auto& known = *new std::map<std::string, std::optional<Choice>>;
    const std::lock_guard lock(mutex);
    if (known.size() >= kMostChoicesKept) known.clear();
    const auto found = known.find(problem);
    return found != known.end() ? found->second : known[problem] = choose(math);
  }

  // The heuristics run nothing, so no data is touched.
  std::optional<Choice> choose(int math) const {
    const Library& calls = library();
    const Object handle = handle_for(context_);
    const OutsideCapture outside;
    Ranking rankings[16];
    int count = 0;
    RankAlgorithms* const rank = by_kind(calls.cudnnGetConvolutionForwardAlgorithm_v7,
                                         calls.cudnnGetConvolutionBackwardDataAlgorithm_v7,
                                         calls.cudnnGetConvolutionBackwardFilterAlgorithm_v7);
    SizeWorkspace* const size = by_kind(calls.cudnnGetConvolutionForwardWorkspaceSize,
                                        calls.cudnnGetConvolutionBackwardDataWorkspaceSize,
                                        calls.cudnnGetConvolutionBackwardFilterWorkspaceSize);
    const int status = rank(handle, first_.get(), second_.get(), conv_.get(), out_.get(), std::size(rankings),
                            &count, rankings);
    if (status / kStatusesAKind * kStatusesAKind == CUDNN_STATUS_NOT_SUPPORTED) return std::nullopt;
    check(status, "rank its algorithms");
    std::optional<Choice> smallest;
    for (const Ranking* each = rankings; each != rankings + count; ++each) {
      if (each->status != CUDNN_STATUS_SUCCESS || !is_deterministic(kind_, *each)) continue;
      // What is ranked is an algorithm with a math type. Only for float32 would another change the precision.
      Choice choice{each->algo, math == CUDNN_TENSOR_OP_MATH ? each->mathType : math, 0};
      use_math(choice.math);
      if (size(handle, first_.get(), second_.get(), conv_.get(), out_.get(), each->algo,
               &choice.workspace_bytes) != CUDNN_STATUS_SUCCESS)
        continue;
      if (choice.workspace_bytes <= kModestWorkspace) return choice;
      if (!smallest || choice.workspace_bytes < smallest->workspace_bytes) smallest = choice;
    }
    return smallest;
  }

  const Context& context_;
  ConvKind kind_;
  bool is_swapped_, is_double_;
  double alpha_, beta_;
  Owned first_, second_, out_, conv_;
  std::optional<Choice> choice_;
};

// cuDNN's part, and then our epilogue on out for the bias and the activation.
class FinishedLaunch final : public Launch {
 public:
  FinishedLaunch(LaunchPtr sums, LaunchPtr epilogue, size_t out_index)
      : sums_(std::move(sums)), epilogue_(std::move(epilogue)), out_index_(out_index) {}

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    char* const without_bias[] = {pointers[0], pointers[1], pointers[out_index_]};
    sums_->run(without_bias, workspace, stream);
    epilogue_->run(pointers, nullptr, stream);
  }

  int64_t workspace_bytes() const override { return sums_->workspace_bytes(); }
  bool joins_graphs() const override { return false; }
  std::string kernel() const override { return sums_->kernel() + ", then the epilogue"; }

 private:
  LaunchPtr sums_, epilogue_;
  size_t out_index_;
};

// The operands that are not already dense, aligned, of `dtype` and in `format`.
std::vector<StandIn> copies_for(const Conv& conv, const Tensors& inputs, const Tensor& out, DType dtype,
                                int format) {
  std::vector<StandIn> copies;
  for (int operand : {0, 1, static_cast<int>(inputs.size())}) {
    const bool is_out = operand > 1;
    const Tensor& given = is_out ? out : inputs[operand];
    if (given.elements() > INT32_MAX)
      throw ValueError(name_of(conv.kind), ": cuDNN takes at most ", INT32_MAX, " elements, not ",
                       given.shape, "; use engine='native'");
    const Tensor dense = Tensor{dtype, given.shape, {1, 1, 1, 1}}.laid_out(
        dtype, format == CUDNN_TENSOR_NHWC ? Axes{0, 2, 3, 1} : Axes{0, 1, 2, 3});
    bool suits = given.dtype == dtype && given.vector_aligned && !(is_out && conv.guard_out);
    for (int axis = 0; axis < 4; ++axis)
      suits &= given.shape[axis] == 1 || given.strides[axis] == dense.strides[axis];
    if (!suits) copies.push_back({operand, dense});
  }
  return copies;
}

int64_t bytes_of(const std::vector<StandIn>& copies) {
  int64_t bytes = 0;
  for (const StandIn& each : copies) bytes += each.copy.span();
  return bytes;
}

// Null if cuDNN has no deterministic algorithm for that format.
LaunchPtr prepare_in_format(Context& context, const Conv& conv, const Tensors& inputs, const Tensor& out,
                            DType dtype, int format) {
  bool is_possible = false;
  const auto on_dense = [&](const Tensors& dense, Outs outs) -> LaunchPtr {
    const Tensor& to = outs[0];
    auto sums = std::make_unique<CudnnLaunch>(context, conv, dense, to, format);
    is_possible = sums->is_possible();
    if (dense.size() == 2 && conv.epilogue.activation == Activation::None) return sums;
    Conv rest = conv;
    rest.epilogue.alpha = Scalar::of(0), rest.epilogue.beta = Scalar::of(1);
    Tensors operands = dense;
    if (dense.size() > 2) operands[0].dtype = operands[1].dtype = inputs[0].dtype;  // Only the bias is read.
    return std::make_unique<FinishedLaunch>(std::move(sums), prepare_product(context, {}, rest, operands, to),
                                            dense.size());
  };
  LaunchPtr launch =
      stage(CudaBackend(context), conv, inputs, out, copies_for(conv, inputs, out, dtype, format), on_dense);
  return is_possible ? std::move(launch) : nullptr;
}

}  // namespace

std::string load_cudnn(const std::vector<std::pair<std::string, bool>>& paths) {
  const std::lock_guard lock(loading);
  std::string failure;
  for (auto path = paths.begin(); !loaded && path != paths.end(); ++path) {
    const auto& [name, only_if_loaded] = *path;
    void* const file = dlopen(name.c_str(), RTLD_NOW | (only_if_loaded ? RTLD_NOLOAD : 0));
    if (!file) {
      if (const char* cause = dlerror()) failure = cause;
      continue;
    }
    static Library calls;
#define PK_FIND(name, ...)                                                 \
  calls.name = reinterpret_cast<decltype(calls.name)>(dlsym(file, #name)); \
  if (!calls.name) throw DeviceError("the cuDNN at ", path->first, " has no " #name "; version 9 is needed");
    PK_CUDNN_CALLS(PK_FIND)
    Dl_info found;
    loaded_path = dladdr(reinterpret_cast<void*>(calls.cudnnCreate), &found) ? found.dli_fname : name;
    loaded = &calls;
  }
  if (!loaded)
    throw DeviceError("cuDNN was not found (", failure, "); install it with: pip install 'pykernels[cudnn]'");
  return loaded_path;
}

LaunchPtr prepare_cudnn(Context& context, const Conv& given, const Tensors& inputs, const Tensor& out) {
  if (given.epilogue.alpha.is_zero() || inputs[0].elements() == 0 || inputs[1].elements() == 0)
    return prepare_product(context, {}, given, inputs, out);  // There is nothing to multiply.

  // cuDNN would round 16-bit sums before our epilogue saw them. TF32 holds every 16-bit value exactly.
  Conv conv = given;
  const bool is_finished_by_us =
      inputs.size() > 2 || conv.epilogue.activation != Activation::None || out.dtype != inputs[0].dtype;
  const DType dtype = is_finished_by_us ? wide_type(inputs[0].dtype) : inputs[0].dtype;
  conv.epilogue.tf32 |= dtype != inputs[0].dtype;

  int formats[] = {CUDNN_TENSOR_NHWC, CUDNN_TENSOR_NCHW};
  const auto bytes_copied = [&](int format) {
    return bytes_of(copies_for(conv, inputs, out, dtype, format));
  };
  if (bytes_copied(formats[1]) < bytes_copied(formats[0])) std::swap(formats[0], formats[1]);
  for (int format : formats)
    if (LaunchPtr launch = prepare_in_format(context, conv, inputs, out, dtype, format)) return launch;
  throw DeviceError(name_of(conv.kind),
                    ": cuDNN has no deterministic algorithm for this convolution; use engine='native'");
}

}  // namespace pk::cuda
