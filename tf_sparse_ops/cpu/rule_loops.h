// A rule as a vectorized loop over contiguous arrays, behind an interface that names no rule.
//
// It lets a traversal be compiled once. That hands the loop either the variable's own memory or a
// converted copy of it.
#pragma once

#include "tf_sparse_ops/cpu/sweep.h"

namespace tso::cpu {

template <typename Real>
class RuleLoop {
 public:
  RuleLoop(RuleId rule, const Arguments& arguments);

  // Updates the runs in order, and prefetches each while it works on earlier ones.
  void Update(const Run<Real>* runs, int count) const { update_(bound_, runs, count); }

  // For row rules only.
  double BeginRow(double& state, Real mean_square) const {
    return begin_row_(bound_, state, mean_square);
  }

 private:
  alignas(8) unsigned char bound_[160];
  void (*update_)(const void*, const Run<Real>*, int);
  double (*begin_row_)(const void*, double&, Real) = nullptr;
};

}  // namespace tso::cpu
