// Moves elements between an array of any storage type and a contiguous block of Real.
#pragma once

#include <cstdint>

#include "tf_sparse_ops/core/dtype.h"

namespace tso::cpu {

// A fixed number of lanes keeps the order of the sum the same on every instruction set.
template <typename Real>
TSO_HOST_DEVICE Real SumSquares(const Real* block, int64_t count) {
  constexpr int kLanes = 32 / sizeof(Real);
  typedef Real Lanes __attribute__((vector_size(32)));
  Lanes lanes = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Lanes values;
    memcpy(&values, block + i, sizeof(values));
    lanes += values * values;
  }
  Real sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
  for (; i < count; ++i) sum += block[i] * block[i];
  return sum;
}

// The vectorized routines for one storage type. `at` and `stride` are in elements.
template <typename Real>
struct Staging {
  void (*load)(const void* array, int64_t at, int64_t stride, Real* block, int64_t count);
  void (*store)(void* array, int64_t at, int64_t stride, const Real* block, int64_t count);
  void (*gather)(const void* array, int64_t at, const int64_t* offsets, Real* block, int64_t count);
  void (*scatter)(void* array, int64_t at, const int64_t* offsets, const Real* block,
                  int64_t count);
  void (*add)(const void* array, int64_t at, Real* block, int64_t count);  // block += array
  // block = scale * array if `first`, and otherwise block += scale * array
  void (*add_scaled)(const void* array, int64_t at, Real scale, bool first, Real* block,
                     int64_t count);
  Real (*sum_squares)(const Real* block, int64_t count);

  static Staging For(DType dtype);
};

}  // namespace tso::cpu
