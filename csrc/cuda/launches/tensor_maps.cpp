#include "cuda/launches/tensor_maps.h"

#include "cuda/launches/product_arguments.h"

namespace pk::cuda {

static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));

TensorMaps::TensorMaps(const Contraction& problem, const ProductChoice& choice, DType dtype)
    : type_(dtype == DType::Float16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16),
      gathers_a_(choice.method == Method::TmaGathered),
      assignments_(static_cast<uint32_t>(choice.tiles(problem) * choice.parts)) {
  for (Role role : {kA, kB}) {
    const Level k = level_of(problem.k, 0), side = level_of(role == kA ? problem.m : problem.n, 0);
    const bool along_k = role == kA ? choice.a_along_k : choice.b_along_k;
    const Level levels[kTensorMapRank] = {along_k ? k : side, along_k ? side : k,
                                          gathers_a_ ? level_of(problem.k, 1) : level_of(problem.batch, 0),
                                          gathers_a_ ? level_of(problem.k, 2) : level_of(problem.batch, 1),
                                          level_of(problem.batch, gathers_a_ ? 0 : 2)};
    int64_t span = kChunkBytes;
    for (int axis = 0; axis < kTensorMapRank; ++axis) {
      // An axis of one element is never stepped along, but cuda.h asks that it span the axes before it.
      const int64_t stride = levels[axis].size > 1 ? levels[axis].step[role].offset * size_of(dtype)
                                                   : std::min(span, kLongestTmaStride - kChunkBytes);
      layouts_[role].sizes[axis] = levels[axis].size, layouts_[role].strides[axis] = stride;
      span = std::max(span, round_up(stride * levels[axis].size, kChunkBytes));
    }
  }
}

HopperArguments TensorMaps::beside(const ProductArguments& product) const {
  constexpr cuuint32_t kBox[kTensorMapRank] = {kBoxSide, kBoxSide, 1, 1, 1},
                       kEveryElement[kTensorMapRank] = {1, 1, 1, 1, 1};
  HopperArguments arguments{{}, product, assignments_};
  for (int operand = gathers_a_; operand < 2; ++operand) {
    CUtensorMap map;
    PK_CUDA(cuTensorMapEncodeTiled, &map, type_, kTensorMapRank,
            const_cast<char*>((operand ? product.b : product.a).data), layouts_[operand].sizes,
            layouts_[operand].strides + 1, kBox, kEveryElement, CU_TENSOR_MAP_INTERLEAVE_NONE,
            CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    std::memcpy(&arguments.maps[operand], &map, sizeof map);
  }
  return arguments;
}

}  // namespace pk::cuda
