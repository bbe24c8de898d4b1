// A rule applied to contiguous arrays, as a loop that the compiler vectorizes where it is inlined.
#pragma once

#include <type_traits>

#include "tf_sparse_ops/core/bound_rule.h"

#ifdef __clang__
#define TSO_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define TSO_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

namespace tso::cpu {

// `count` contiguous elements of the variable, of each slot and of the gradient. None overlap.
template <typename Real>
struct Run {
  Real* arrays[1 + kMaxSlots];
  const Real* grad;
  int64_t count;
  double context;
};

// Values go through locals so that a rule's conditions become selects, which vectorize.
template <typename Bound, typename Element, typename Real>
TSO_HOST_DEVICE void Sweep(const Bound& bound, const Element& element, Real* const* arrays,
                           const Real* grad, int64_t count) {
  Real* const vars = arrays[0];
  Real* stored[kMaxSlots] = {};
  for (int s = 0; s < Bound::kSlots; ++s) stored[s] = arrays[1 + s];
  TSO_INDEPENDENT_ITERATIONS
  for (int64_t i = 0; i < count; ++i) {
    Real var = vars[i], slots[kMaxSlots] = {};
    for (int s = 0; s < Bound::kSlots; ++s) slots[s] = stored[s][i];
    bound.Apply(element, var, slots, Bound::kHasGradient ? grad[i] : 0);
    vars[i] = var;
    for (int s = 0; s < Bound::kSlots; ++s) stored[s][i] = slots[s];
  }
}

template <typename Bound, typename Real>
TSO_HOST_DEVICE void RunPasses(const Bound& bound, const Run<Real>& run) {
  for (int64_t pass = 0, passes = bound.Passes(run.context); pass < passes; ++pass) {
    const auto element = bound.At(run.context, pass);
    if constexpr (kHasCommonCase<std::decay_t<decltype(element)>>) {
      if (element.IsCommonCase()) {
        Sweep(bound, element, run.arrays, run.grad, run.count);
        continue;
      }
    }
    Sweep(bound, element, run.arrays, run.grad, run.count);
  }
}

}  // namespace tso::cpu
