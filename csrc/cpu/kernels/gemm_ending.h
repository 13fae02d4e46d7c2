// Sets the epilogue up for a call's types and scalars.
#pragma once

#include "cpu/kernels/gemm_epilogue.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {

struct Range {
  int64_t first, end;

  int64_t size() const { return end - first; }
  Range piece(int64_t from, int64_t most) const { return {from, std::min(end, from + most)}; }
  bool operator==(const Range& other) const { return first == other.first && end == other.end; }
};

// Part `index` of `total`, cut on multiples of `unit`.
inline Range even_part(int64_t total, int64_t parts, int64_t index, int64_t unit = 1) {
  if (parts == 1) return {0, total};
  const int64_t units = ceil_div(total, unit);
  return {share_start(units, parts, index) * unit,
          std::min(total, share_start(units, parts, index + 1) * unit)};
}

// The types at the far end of a task. Without an epilogue they are those of the sums.
template <class T>
struct Ending {
  DType out, bias;
  Finisher<T> finisher;
  bool is_direct;  // Sums and out are of one type.
};

// It is in gemm.cpp, so that the finishers are compiled once.
template <class T>
Ending<T> ending_for(DType operands, DType out, DType bias);

template <class T>
void set_up(Destination<T>& to, const Epilogue& epilogue, const Ending<T>& ending, bool has_bias,
            int64_t residual_shift) {
  const auto factor = [&](const Scalar& scalar) {
    if constexpr (sizeof(T) == 4) {
      if (ending.out == DType::Int32) return bits_as<T>(scalar.as<int32_t>());
    }
    return scalar.as<T>();
  };
  to.alpha = factor(epilogue.alpha), to.beta = factor(epilogue.beta);
  to.out_scale = static_cast<T>(epilogue.out_scale);
  to.residual_shift = residual_shift, to.activation = epilogue.activation;
  to.finisher = ending.finisher, to.is_direct = ending.is_direct && epilogue.activation != Activation::Gelu;
  to.is_bare = epilogue.alpha.is_one() && epilogue.beta.is_zero() && !has_bias && !epilogue.has_scale &&
               epilogue.activation == Activation::None;
}

}  // namespace pk::cpu::PK_ISA
