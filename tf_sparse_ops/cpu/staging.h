// Moves elements between an array of any storage type and a contiguous block of Real.
#pragma once

#include <cstdint>

#include "tf_sparse_ops/core/dtype.h"

namespace tso::cpu {

// The vectorized routines for one storage type. `at` and `stride` are in elements.
template <typename Real>
struct Staging {
  void (*load)(const void* array, int64_t at, int64_t stride, Real* block, int64_t count);
  void (*store)(void* array, int64_t at, int64_t stride, const Real* block, int64_t count);
  void (*gather)(const void* array, int64_t at, const int64_t* offsets, Real* block, int64_t count);
  void (*scatter)(void* array, int64_t at, const int64_t* offsets, const Real* block,
                  int64_t count);
  void (*add)(const void* array, int64_t at, Real* block, int64_t count);  // block += array
  Real (*sum_squares)(const Real* block, int64_t count);

  static Staging For(DType dtype);
};

}  // namespace tso::cpu
