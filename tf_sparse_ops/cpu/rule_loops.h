// A rule as a vectorized loop over contiguous arrays.
//
// This is the only CPU code compiled per rule. The traversal is compiled once, and hands the loop
// either the variable's own memory or a converted copy of it.
#pragma once

#include <cstdint>

#include "tf_sparse_ops/core/job.h"

namespace tso::cpu {

template <typename Real>
class RuleLoop {
 public:
  RuleLoop(RuleId rule, const Arguments& arguments);

  // `arrays` holds the variable and then the slots. None may overlap another.
  void Run(double context, Real* const* arrays, const Real* grad, int64_t count) const {
    run_(bound_, context, arrays, grad, count);
  }

  // For row rules only.
  double BeginRow(double& state, Real mean_square) const {
    return begin_row_(bound_, state, mean_square);
  }

 private:
  alignas(8) unsigned char bound_[128];
  void (*run_)(const void*, double, Real* const*, const Real*, int64_t);
  double (*begin_row_)(const void*, double&, Real) = nullptr;
};

}  // namespace tso::cpu
