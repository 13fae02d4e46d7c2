// cuDNN's three convolutions. To find callers out, the algorithms that are not deterministic rank first,
// every algorithm needs workspace and spoils it, float32 is cut to TF32 unless told otherwise, and float64
// has no channels-last algorithm.
#include <cmath>
#include <cstring>
#include <set>

#include "cudnn/descriptors.h"
#include "instructions/floats.h"

namespace emulator::cudnn {
namespace {

enum Kind { kForward, kBackwardData, kBackwardFilter };

struct Ranking {
  int algorithm, status;
  float time;
  size_t memory;
  int is_deterministic, math, reserved[3];
};

bool is_deterministic(Kind kind, int algorithm) {
  return kind == kForward || (algorithm != 0 && !(kind == kBackwardFilter && algorithm == 3));
}

std::set<std::string>& problems_seen() {
  static std::set<std::string> seen;
  return seen;
}

double load(const std::byte* data, int type, int64_t index) {
  if (type == kDouble) return reinterpret_cast<const double*>(data)[index];
  if (type == kFloat) return reinterpret_cast<const float*>(data)[index];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(data)[index];
  return type == kHalf ? from_f16(bits) : from_bf16(bits);
}

void store(std::byte* data, int type, int64_t index, double value) {
  if (type == kDouble) {
    reinterpret_cast<double*>(data)[index] = value;
  } else if (type == kFloat) {
    reinterpret_cast<float*>(data)[index] = float(value);
  } else {
    reinterpret_cast<uint16_t*>(data)[index] = nearest_16_bits(value, type == kHalf ? Type::f16 : Type::bf16);
  }
}

struct Problem {
  Kind kind;
  Array arrays[3];  // x, w and y.
  Convolution conv;

  // The arguments are in cuDNN's order: two operands, then the result.
  Problem(Kind kind, Session* session, const Array* first, const Array* second, const Convolution* conv,
          const Array* out)
      : kind(kind), conv(*conv) {
    demand(session->claim(), "a handle belongs to one thread");
    demand(session->context == &current_context(), "a handle belongs to one context");
    arrays[role(0)] = *first, arrays[role(1)] = *second, arrays[role(2)] = *out;
    const auto& [x, w, y] = arrays;
    demand(!x.is_filter && w.is_filter && !y.is_filter, "the operands are in the wrong order");
    demand(x.type == w.type && x.type == y.type, "the data types differ");
    demand(conv->compute_type == (x.type == kDouble ? kDouble : kFloat),
           "the compute type does not suit the data");
    demand(x.size[0] == y.size[0] && x.size[1] == w.size[1] * conv->groups && y.size[1] == w.size[0],
           "the sizes disagree");
    for (int side = 0; side < 2; ++side) {
      const int64_t room =
          x.size[2 + side] + 2 * conv->padding[side] - (w.size[2 + side] - 1) * conv->dilation[side] - 1;
      demand(room >= 0 && y.size[2 + side] == room / conv->stride[side] + 1,
             "y is not the size of the convolution");
    }
    problems_seen().insert(as_json());
    require(x.format == w.format && x.format == y.format && !(x.type == kDouble && x.format == kNhwc),
            CUDA_ERROR_NOT_SUPPORTED);
  }

  int role(int argument) const {
    constexpr int kRoles[3][3] = {{0, 1, 2}, {1, 2, 0}, {0, 2, 1}};
    return kRoles[kind][argument];
  }

  size_t workspace_bytes(int algorithm) const { return arrays[1].bytes() + 256 * algorithm; }

  std::string as_json() const {
    std::string text = "[";
    for (const Array& array : arrays)
      text += format("[%d,%d,%ld,%ld,%ld,%ld],", array.type, array.format, array.size[0], array.size[1],
                     array.size[2], array.size[3]);
    return text + format("[%d,%d,%d,%d,%d,%d,%d,%d,%d]]", conv.padding[0], conv.padding[1], conv.stride[0],
                         conv.stride[1], conv.dilation[0], conv.dilation[1], conv.compute_type, conv.groups,
                         conv.math);
  }

  // Calls visit with the indices, in x, w and y, of each three elements that meet.
  template <class Visit>
  void for_each_meeting(const Visit& visit) const {
    const auto& [x, w, y] = arrays;
    for (int64_t at = 0; at < y.elements(); ++at) {
      const int64_t column = at % y.size[3], row = at / y.size[3] % y.size[2];
      const int64_t filter = at / y.size[3] / y.size[2] % y.size[1],
                    image = at / y.size[3] / y.size[2] / y.size[1];
      const int64_t first_channel = filter / (w.size[0] / conv.groups) * w.size[1];
      for (int64_t tap = 0; tap < w.size[2] * w.size[3]; ++tap) {
        const int64_t down = row * conv.stride[0] - conv.padding[0] + tap / w.size[3] * conv.dilation[0];
        const int64_t across = column * conv.stride[1] - conv.padding[1] + tap % w.size[3] * conv.dilation[1];
        if (down < 0 || down >= x.size[2] || across < 0 || across >= x.size[3]) continue;
        for (int64_t channel = 0; channel < w.size[1]; ++channel) {
          visit({x.index(image, first_channel + channel, down, across),
                 w.index(filter, channel, tap / w.size[3], tap % w.size[3]),
                 y.index(image, filter, row, column)});
        }
      }
    }
  }

  void compute(const std::array<std::byte*, 3>& data, double alpha, double beta) const {
    const int type = arrays[0].type;
    const auto operand = [&](int argument, int64_t index) {
      const double value = load(data[argument], type, index);
      return type == kFloat && conv.math != kFmaMath
                 ? bit_cast<float>(bit_cast<uint32_t>(float(value)) & ~0x1fffu)
                 : value;
    };
    std::vector<double> sums(arrays[role(2)].elements());
    for_each_meeting([&](const std::array<int64_t, 3>& at) {
      sums[at[role(2)]] += operand(0, at[role(0)]) * operand(1, at[role(1)]);
    });
    for (size_t i = 0; i < sums.size(); ++i)
      store(data[2], type, i, alpha * sums[i] + (beta == 0 ? 0 : beta * load(data[2], type, i)));
  }
};

// Algorithm 1 is offered only without tensor cores, so that a caller must take the math type that is ranked.
int math_for(const Problem& problem, int algorithm) {
  constexpr int kDefault = 0, kTensorOps = 1;
  return algorithm == 1 && problem.conv.math == kTensorOps ? kDefault : problem.conv.math;
}

int rank(const Problem& problem, int room, Ranking* rankings) {
  int count = 0;
  for (const int algorithm : {0, 3, 1}) {
    if (count < room)
      rankings[count++] = {algorithm,
                           kSuccess,
                           -1,
                           problem.workspace_bytes(algorithm),
                           is_deterministic(problem.kind, algorithm),
                           math_for(problem, algorithm),
                           {}};
  }
  return count;
}

void convolve(const Problem& problem, Handle stream, int algorithm, const void* alpha, const void* beta,
              std::array<uint64_t, 3> addresses, uint64_t workspace, size_t workspace_bytes) {
  demand(is_deterministic(problem.kind, algorithm), "that algorithm is not deterministic");
  demand(problem.conv.math == math_for(problem, algorithm), "that algorithm has another math type");
  demand(workspace_bytes >= problem.workspace_bytes(algorithm), "the workspace is too small");
  for (const uint64_t address : addresses)
    demand(address % 16 == 0 && workspace % 16 == 0, "arrays must be aligned to 16 bytes");
  const auto scalar = [&](const void* pointer) {
    return problem.arrays[0].type == kDouble ? *static_cast<const double*>(pointer)
                                             : *static_cast<const float*>(pointer);
  };
  submit(open_stream(stream), [=, alpha = scalar(alpha), beta = scalar(beta)] {
    std::memset(reach(workspace, workspace_bytes), kPoisonByte, workspace_bytes);
    std::array<std::byte*, 3> data;
    for (int argument = 0; argument < 3; ++argument)
      data[argument] = reach(addresses[argument], problem.arrays[problem.role(argument)].bytes());
    problem.compute(data, alpha, beta);
  });
}

}  // namespace

#define CONVOLUTION_CALLS(Name)                                                                              \
  EXPORTED int cudnnGetConvolution##Name##Algorithm_v7(Session* session, Array* first, Array* second,        \
                                                       Convolution* conv, Array* out, int room, int* count,  \
                                                       Ranking* rankings) {                                  \
    return attempt(__func__,                                                                                 \
                   [&] { put(count, rank({k##Name, session, first, second, conv, out}, room, rankings)); }); \
  }                                                                                                          \
  EXPORTED int cudnnGetConvolution##Name##WorkspaceSize(Session* session, Array* first, Array* second,       \
                                                        Convolution* conv, Array* out, int algorithm,        \
                                                        size_t* bytes) {                                     \
    return attempt(__func__, [&] {                                                                           \
      put(bytes, Problem(k##Name, session, first, second, conv, out).workspace_bytes(algorithm));            \
    });                                                                                                      \
  }                                                                                                          \
  EXPORTED int cudnnConvolution##Name(                                                                       \
      Session* session, const void* alpha, Array* first, uint64_t first_data, Array* second,                 \
      uint64_t second_data, Convolution* conv, int algorithm, uint64_t workspace, size_t workspace_bytes,    \
      const void* beta, Array* out, uint64_t out_data) {                                                     \
    return attempt(__func__, [&] {                                                                           \
      convolve({k##Name, session, first, second, conv, out}, session->stream, algorithm, alpha, beta,        \
               {first_data, second_data, out_data}, workspace, workspace_bytes);                             \
    });                                                                                                      \
  }
CONVOLUTION_CALLS(Forward)
CONVOLUTION_CALLS(BackwardData)
CONVOLUTION_CALLS(BackwardFilter)

// Every set of descriptors that it has been given, for the real library to judge.
EXPORTED const char* pykernelsEmulatorCudnnProblems() {
  thread_local std::string text;
  attempt(nullptr, [] {
    text = "[";
    for (const std::string& problem : problems_seen()) text += (text.size() > 1 ? "," : "") + problem;
    text += "]";
  });
  return text.c_str();
}

}  // namespace emulator::cudnn
