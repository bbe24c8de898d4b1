#include "tf_sparse_ops/cpu/rule_loops.h"

#include <algorithm>
#include <new>

#include "tf_sparse_ops/cpu/isa.h"
#include "tf_sparse_ops/cpu/walk.h"

namespace tso::cpu {
namespace {

template <typename Bound, typename Real>
TSO_HOST_DEVICE void PrefetchRun(const Run<Real>& run) {
  const auto lines = [&](int64_t i) __attribute__((always_inline)) {
    for (int a = 0; a <= Bound::kSlots; ++a) __builtin_prefetch(run.arrays[a] + i);
    if (Bound::kHasGradient) __builtin_prefetch(run.grad + i);
  };
  const int64_t count = std::min<int64_t>(run.count, kPrefetchBytes / sizeof(Real));
  for (int64_t i = 0; i < count; i += kLineBytes / sizeof(Real)) lines(i);
  if (run.count * sizeof(Real) % kLineBytes != 0) lines(count - 1);
}

template <typename Bound, typename Real = typename Bound::Real>
TSO_HOST_DEVICE void UpdateRuns(const void* storage, const Run<Real>* runs, int count) {
  const Bound bound = *static_cast<const Bound*>(storage);
  // About a kilobyte of each array is on its way at any time. The hardware does better on long
  // runs.
  const int64_t bytes = runs[0].count * sizeof(Real);
  const int ahead = count == 1 || bytes > 2048 ? 0 : (bytes > 512 ? 2 : (bytes > 128 ? 4 : 8));
  for (int r = -ahead; r < count; ++r) {
    if (ahead > 0 && r + ahead < count) PrefetchRun<Bound>(runs[r + ahead]);
    if (r >= 0) RunPasses(bound, runs[r]);
  }
}

}  // namespace

template <typename Real>
RuleLoop<Real>::RuleLoop(RuleId rule, const Arguments& arguments) {
  VisitRule<Real>(rule, [&](auto tag) {
    using Bound = typename decltype(tag)::Type;
    static_assert(sizeof(Bound) <= sizeof(bound_) && std::is_trivially_destructible_v<Bound>);
    new (bound_) Bound(arguments);
    update_ = PerIsa<UpdateRuns<Bound>>::Pick();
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
