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

// What a row rule stores for a row that had `state`, and whose gradient has that mean square.
double NextRowState(const Problem& p, double state, double mean_square) {
  const double beta2 = Scalar(p, "beta2");
  switch (p.rule) {
    case RuleId::kRowwiseAdagrad:
      return state + mean_square;
    case RuleId::kPartialRowwiseAdam:
      return beta2 * state + (1 - beta2) * mean_square;
    case RuleId::kAdamPerRow:
      return state + 1;
    default:
      return std::max(state, Scalar(p, "step") + (p.rule == RuleId::kExactAdam));
  }
}

// One step of a row rule, which takes its row's state from `before` to `after`.
void RowFormula(const Problem& p, double before, double after, Weight& weight, double g) {
  const double lr = Scalar(p, "lr"), epsilon = Scalar(p, "epsilon");
  const double beta1 = Scalar(p, "beta1"), beta2 = Scalar(p, "beta2");
  double &m = weight.slots[0], &v = weight.slots[1];
  const auto adam = [&](double second, double power1, double power2) {
    m = beta1 * m + (1 - beta1) * g;
    weight.var -= lr * std::sqrt(1 - power2) / (1 - power1) * m / (std::sqrt(second) + epsilon);
  };
  switch (p.rule) {
    case RuleId::kRowwiseAdagrad:
      weight.var -= lr * g / (std::sqrt(after) + epsilon);
      return;
    case RuleId::kPartialRowwiseAdam:
      return adam(after, Scalar(p, "beta1_power"), Scalar(p, "beta2_power"));
    case RuleId::kAdamPerRow:
      v = beta2 * v + (1 - beta2) * g * g;
      return adam(v, std::pow(beta1, after), std::pow(beta2, after));
    case RuleId::kAdamCatchUp:
      return CatchUp(p, before, weight);
    case RuleId::kExactAdam:
      CatchUp(p, before, weight);
      weight.var *= 1 - Scalar(p, "shrink");
      v = beta2 * v + (1 - beta2) * g * g;
      return adam(v, Scalar(p, "beta1_power"), Scalar(p, "beta2_power"));
    case RuleId::kAverageCatchUp:
      for (double step = before + 1; step <= Scalar(p, "step"); ++step) {
        const double kept = step == Scalar(p, "restart") ? 0 : Scalar(p, "momentum");
        weight.var = kept * weight.var + (1 - kept) * g;
      }
      return;
    default:
      CHECK(false, "this rule needs a formula here");
  }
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
  const double keep =
      std::isnan(lr) || p.scalars.count("shrink") ? 1 : 1 - lr * p.weight_decay.Get(0);
  const bool has_rows = count > 0 && !p.selection.shape.empty();
  const int64_t width = has_rows ? count / p.selection.shape[0] : 1;
  double row_state = 0, stored = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (!leads[i]) continue;
    if (info.by_rows && i % width == 0) {
      const bool by_parent = p.slots_like_parent && has_rows;
      const int64_t row =
          by_parent ? offsets[i] / (p.var.count() / p.geometry.parent[0]) : i / width;
      row_state = p.row_slot.Get(row);
      double squares = 0;
      for (int64_t k = i; k < i + width; ++k) squares += grad[k] * grad[k];
      stored = NextRowState(p, row_state, squares / width);
      if (!previews) audit.Expect(audit.expected.row_slot, after.row_slot, row, stored);
    }

    const int64_t at = p.slots_like_parent ? offsets[i] : i;
    Weight weight{keep * p.var.Get(offsets[i]), {}};
    for (int s = 0; s < info.slots; ++s) weight.slots[s] = p.slots[s].Get(at);
    info.by_rows ? RowFormula(p, row_state, stored, weight, grad[i]) : formula(weight, grad[i]);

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
