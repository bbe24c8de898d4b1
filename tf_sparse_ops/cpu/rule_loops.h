// A rule as a vectorized loop over contiguous arrays.
//
// This is the only CPU code compiled per rule. The traversal is compiled once, and hands the loop
// either the variable's own memory or a converted copy of it.
#pragma once

#include <cstdint>

#include "tf_sparse_ops/core/job.h"

namespace tso::cpu {

// `count` contiguous elements of the variable, of each slot and of the gradient. None overlap.
template <typename Real>
struct Run {
  Real* arrays[1 + kMaxSlots];
  const Real* grad;
  int64_t count;
  double context;
};

template <typename Real>
class RuleLoop {
 public:
  RuleLoop(RuleId rule, const Arguments& arguments);

  // Updates the runs in order, and prefetches each while it works on earlier ones.
  void Update(const Run<Real>* runs, int count) const { update_(bound_, runs, count); }

  // The same for one run, without prefetching. For float only.
  void UpdateOne(const Run<Real>& run) const { update_one_(bound_, run); }

  // For row rules only.
  double BeginRow(double& state, Real mean_square) const {
    return begin_row_(bound_, state, mean_square);
  }

 private:
  alignas(8) unsigned char bound_[160];
  void (*update_)(const void*, const Run<Real>*, int);
  void (*update_one_)(const void*, const Run<Real>&) = nullptr;
  double (*begin_row_)(const void*, double&, Real) = nullptr;
};

}  // namespace tso::cpu
