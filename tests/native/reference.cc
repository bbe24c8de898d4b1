#include "tests/native/reference.h"

#include <algorithm>

#include "tests/native/check.h"
#include "tests/native/formulas.h"

namespace tso::test {
namespace {

// Checks each value that should have been written, and then that there is no other change.
class Audit {
 public:
  Audit(const Problem& before, const Problem& after)
      : expected(before),
        after_(after),
        slack_(before.var.dtype() == DType::kDouble ? 1e-13 : 1e-5) {}

  void Expect(Array& array, const Array& actual, int64_t i, double value) const {
    const double half_ulp = actual.dtype() == DType::kHalf       ? 0x1p-11
                            : actual.dtype() == DType::kBfloat16 ? 0x1p-8
                                                                 : 0;
    CHECK(std::fabs(actual.Get(i) - value) <= (half_ulp + slack_) * std::fabs(value) + slack_,
          "element ", i, " is ", actual.Get(i), ", not ", value);
    array.SetBits(i, actual.Bits(i));
  }

  void Finish() const { CheckSameBits(expected, after_); }

  Problem expected;

 private:
  const Problem& after_;
  const double slack_;  // For rounding in the arithmetic, on values near 1.
};

void CatchUp(const Problem& p, double row_step, Weight& weight) {
  const int64_t terms = p.ratios.count(), columns = 3 + terms;
  const int64_t gap =
      std::min<int64_t>(Scalar(p, "step") - row_step, p.history.count() / columns - 1);
  if (gap <= 0) return;
  const auto table = [&](int64_t column) { return p.history.Get(gap * columns + column); };
  weight.var *= table(0);
  for (int64_t k = 0; k < terms; ++k) {
    weight.var -= table(3 + k) * weight.slots[0] /
                  (std::sqrt(weight.slots[1]) * p.ratios.Get(k) + Scalar(p, "epsilon"));
  }
  weight.slots[0] *= table(1);
  weight.slots[1] *= table(2);
}

}  // namespace

void CheckUpdate(const Problem& p, const Problem& after) {
  const RuleInfo& info = InfoOf(p.rule);
  const std::vector<int64_t>& offsets = p.selection.offsets;
  const int64_t count = offsets.size();
  const bool previews = p.preview.count() > 0;
  Audit audit(p, after);

  // The first of the positions that select one element gets their whole gradient. In a preview,
  // every position stands alone.
  std::vector<int64_t> first(p.var.count(), -1);
  std::vector<double> grad(count);
  std::vector<bool> leads(count);
  for (int64_t i = 0; i < count; ++i) {
    if (offsets[i] < 0) {
      if (previews) audit.expected.preview.SetBits(i, 0);
      continue;
    }
    int64_t& leader = first[offsets[i]];
    if (leader < 0 || previews) leader = i;
    leads[leader] = true;
    if (info.has_gradient && (info.sums_repeats || leader == i)) grad[leader] += p.grad.Get(i);
  }

  const auto formula = Formula(p);
  const double lr = Scalar(p, p.scalars.count("lr") ? "lr" : "alpha");
  const double keep = std::isnan(lr) ? 1 : 1 - lr * p.weight_decay.Get(0);
  const bool has_rows = count > 0 && !p.selection.shape.empty();
  const int64_t width = has_rows ? count / p.selection.shape[0] : 1;
  double row_state = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (!leads[i]) continue;
    if (info.by_rows && i % width == 0) {
      const bool by_parent = p.slots_like_parent && has_rows;
      const int64_t row =
          by_parent ? offsets[i] / (p.var.count() / p.geometry.parent[0]) : i / width;
      row_state = p.row_slot.Get(row);
      const bool counts_steps = p.scalars.count("step");
      for (int64_t k = i; !counts_steps && k < i + width; ++k) {
        row_state += grad[k] * grad[k] / width;
      }
      const double stored = counts_steps ? std::max(row_state, Scalar(p, "step")) : row_state;
      if (!previews) audit.Expect(audit.expected.row_slot, after.row_slot, row, stored);
    }

    const int64_t at = p.slots_like_parent ? offsets[i] : i;
    Weight weight{keep * p.var.Get(offsets[i]), {}};
    for (int s = 0; s < info.slots; ++s) weight.slots[s] = p.slots[s].Get(at);
    if (p.rule == RuleId::kRowwiseAdagrad) {
      weight.var -= lr * grad[i] / (std::sqrt(row_state) + Scalar(p, "epsilon"));
    } else if (p.rule == RuleId::kAdamCatchUp) {
      CatchUp(p, row_state, weight);
    } else if (p.rule == RuleId::kAverageCatchUp) {
      for (double step = row_state + 1; step <= Scalar(p, "step"); ++step) {
        const double kept = step == Scalar(p, "restart") ? 0 : Scalar(p, "momentum");
        weight.var = kept * weight.var + (1 - kept) * grad[i];
      }
    } else {
      formula(weight, grad[i]);
    }

    if (previews) {
      audit.Expect(audit.expected.preview, after.preview, i, weight.var);
      continue;
    }
    audit.Expect(audit.expected.var, after.var, offsets[i], weight.var);
    for (int s = 0; s < info.slots; ++s) {
      audit.Expect(audit.expected.slots[s], after.slots[s], at, weight.slots[s]);
    }
  }
  audit.Finish();
}

void CheckCopy(const Problem& before, const Problem& after, bool to_parent, int sign) {
  Problem expected = before;
  for (size_t i = 0; i < before.selection.offsets.size(); ++i) {
    const int64_t offset = before.selection.offsets[i];
    if (!to_parent) {
      expected.grad.SetBits(i, offset < 0 ? 0 : before.var.Bits(offset));
    } else if (offset >= 0) {
      const uint64_t value = before.grad.Bits(i);
      expected.var.SetBits(offset, sign == 0 ? value : expected.var.Bits(offset) + sign * value);
    }
  }
  CheckSameBits(expected, after);
}

}  // namespace tso::test
