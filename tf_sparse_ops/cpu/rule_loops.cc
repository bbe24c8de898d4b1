#include "tf_sparse_ops/cpu/rule_loops.h"

#include <new>

#include "tf_sparse_ops/core/bound_rule.h"
#include "tf_sparse_ops/cpu/isa.h"

#ifdef __clang__
#define TSO_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define TSO_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

namespace tso::cpu {
namespace {

// Values go through locals so that a rule's conditions become selects, which vectorize.
template <typename Bound, typename Element, typename Real>
TSO_HOST_DEVICE void Sweep(const Bound& bound, const Element& element, Real* const* arrays,
                           const Real* grad, int64_t count) {
  Real *const vars = arrays[0], *const as = arrays[1], *const bs = arrays[2], *const cs = arrays[3];
  TSO_INDEPENDENT_ITERATIONS
  for (int64_t i = 0; i < count; ++i) {
    Real var = vars[i];
    Real a = Bound::kSlots > 0 ? as[i] : 0;
    Real b = Bound::kSlots > 1 ? bs[i] : 0;
    Real c = Bound::kSlots > 2 ? cs[i] : 0;
    bound.Apply(element, var, a, b, c, Bound::kHasGradient ? grad[i] : 0);
    vars[i] = var;
    if (Bound::kSlots > 0) as[i] = a;
    if (Bound::kSlots > 1) bs[i] = b;
    if (Bound::kSlots > 2) cs[i] = c;
  }
}

template <typename Bound, typename Real = typename Bound::Real>
TSO_HOST_DEVICE void RunPasses(const void* storage, double context, Real* const* arrays,
                               const Real* grad, int64_t count) {
  const Bound bound = *static_cast<const Bound*>(storage);
  for (int64_t pass = 0, passes = bound.Passes(context); pass < passes; ++pass) {
    const auto element = bound.At(context, pass);
    if constexpr (kHasCommonCase<typename Bound::Rule>) {
      if (element.IsCommonCase()) {
        Sweep(bound, element, arrays, grad, count);
        continue;
      }
    }
    Sweep(bound, element, arrays, grad, count);
  }
}

}  // namespace

template <typename Real>
RuleLoop<Real>::RuleLoop(RuleId rule, const Arguments& arguments) {
  VisitRule<Real>(rule, [&](auto tag) {
    using Bound = typename decltype(tag)::Type;
    static_assert(sizeof(Bound) <= sizeof(bound_) && std::is_trivially_destructible_v<Bound>);
    new (bound_) Bound(arguments);
    run_ = PerIsa<RunPasses<Bound>>::Pick();
    if constexpr (Bound::kByRows) {
      begin_row_ = [](const void* bound, double& state, Real mean_square) {
        return static_cast<const Bound*>(bound)->rule.BeginRow(state, mean_square);
      };
    }
  });
}

template class RuleLoop<float>;
template class RuleLoop<double>;

}  // namespace tso::cpu
