// The part of cuDNN's C interface that we call, declared here so that building needs no cuDNN.
// tests/cuda/test_cudnn.py compiles it against the real headers.
#pragma once

#include <cstddef>

namespace pk::cuda::cudnn {

// clang-format off
#define PK_CUDNN_CONSTANTS(CONSTANT)                                                                       \
  CONSTANT(CUDNN_STATUS_SUCCESS, 0) CONSTANT(CUDNN_STATUS_NOT_SUPPORTED, 3000)                             \
  CONSTANT(CUDNN_DATA_FLOAT, 0) CONSTANT(CUDNN_DATA_DOUBLE, 1)                                             \
  CONSTANT(CUDNN_DATA_HALF, 2) CONSTANT(CUDNN_DATA_BFLOAT16, 9)                                            \
  CONSTANT(CUDNN_TENSOR_NCHW, 0) CONSTANT(CUDNN_TENSOR_NHWC, 1)                                            \
  CONSTANT(CUDNN_DEFAULT_MATH, 0) CONSTANT(CUDNN_TENSOR_OP_MATH, 1) CONSTANT(CUDNN_FMA_MATH, 3)            \
  CONSTANT(CUDNN_CROSS_CORRELATION, 1) CONSTANT(CUDNN_DETERMINISTIC, 1)                                    \
  CONSTANT(CUDNN_CONVOLUTION_BWD_DATA_ALGO_0, 0)                                                           \
  CONSTANT(CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0, 0) CONSTANT(CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3, 3)

#define PK_CUDNN_CALLS(CALL)                                                                               \
  CALL(cudnnGetErrorString, const char*(int))                                                              \
  CALL(cudnnCreate, Create) CALL(cudnnSetStream, int(Object, Object))                                      \
  CALL(cudnnCreateTensorDescriptor, Create) CALL(cudnnDestroyTensorDescriptor, Destroy)                    \
  CALL(cudnnCreateFilterDescriptor, Create) CALL(cudnnDestroyFilterDescriptor, Destroy)                    \
  CALL(cudnnCreateConvolutionDescriptor, Create) CALL(cudnnDestroyConvolutionDescriptor, Destroy)          \
  CALL(cudnnSetTensor4dDescriptor, SetArray) CALL(cudnnSetFilter4dDescriptor, SetArray)                    \
  CALL(cudnnSetConvolution2dDescriptor, int(Object, int, int, int, int, int, int, int, int))               \
  CALL(cudnnSetConvolutionGroupCount, int(Object, int)) CALL(cudnnSetConvolutionMathType, int(Object, int)) \
  CALL(cudnnGetConvolutionForwardAlgorithm_v7, RankAlgorithms)                                             \
  CALL(cudnnGetConvolutionBackwardDataAlgorithm_v7, RankAlgorithms)                                        \
  CALL(cudnnGetConvolutionBackwardFilterAlgorithm_v7, RankAlgorithms)                                      \
  CALL(cudnnGetConvolutionForwardWorkspaceSize, SizeWorkspace)                                             \
  CALL(cudnnGetConvolutionBackwardDataWorkspaceSize, SizeWorkspace)                                        \
  CALL(cudnnGetConvolutionBackwardFilterWorkspaceSize, SizeWorkspace)                                      \
  CALL(cudnnConvolutionForward, Convolve)                                                                  \
  CALL(cudnnConvolutionBackwardData, Convolve)                                                             \
  CALL(cudnnConvolutionBackwardFilter, Convolve)
// clang-format on

#define PK_DEFINE(name, value) constexpr int name = value;
PK_CUDNN_CONSTANTS(PK_DEFINE)
#undef PK_DEFINE

using Object = void*;  // A handle, a descriptor or a stream.

// The three convolutions each have a struct of this layout.
struct Ranking {
  int algo, status;
  float time;
  size_t memory;
  int determinism, mathType, reserved[3];
};

using Create = int(Object*);
using Destroy = int(Object);
// A tensor takes its format and then its type, and a filter the reverse. Then come the four sizes.
using SetArray = int(Object, int, int, int, int, int, int);
using RankAlgorithms = int(Object handle, Object first, Object second, Object conv, Object out, int room,
                           int* found, Ranking*);
using SizeWorkspace = int(Object handle, Object first, Object second, Object conv, Object out, int algorithm,
                          size_t* bytes);
using Convolve = int(Object handle, const void* alpha, Object first, const void* first_data, Object second,
                     const void* second_data, Object conv, int algorithm, void* workspace,
                     size_t workspace_bytes, const void* beta, Object out, void* out_data);

template <class Function>
using Pointer = Function*;

struct Library {
#define PK_DECLARE(name, ...) Pointer<__VA_ARGS__> name;
  PK_CUDNN_CALLS(PK_DECLARE)
#undef PK_DECLARE
};

}  // namespace pk::cuda::cudnn
