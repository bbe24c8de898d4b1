// Rules that keep one number per row, in a slot that follows the element-wise ones.
//
// BeginRow advances that number and returns a context. The row's elements then go through
// At(context, pass), an element-wise rule, once for each pass.
#pragma once

#include "tf_sparse_ops/core/platform.h"
#include "tf_sparse_ops/core/rules.h"

namespace tso::rules {

template <typename Real>
struct RowwiseAdagrad {
  static constexpr int kSlots = 0;
  static constexpr RowState kRowState = RowState::kSquares;
  static constexpr Signature kSignature{
      "var accum lr epsilon grad", "",
      "Per row, accum += mean(grad^2); var -= lr * grad / (sqrt(accum) + epsilon)"};
  Real lr, epsilon;

  struct Element {
    Real step;
    TSO_HOST_DEVICE void operator()(Real& var, Real grad) const { var -= step * grad; }
  };

  TSO_HOST_DEVICE RowwiseAdagrad(double lr, double epsilon) : lr(lr), epsilon(epsilon) {}
  TSO_HOST_DEVICE double BeginRow(double& accum, Real mean_square) const {
    const Real sum = static_cast<Real>(accum) + mean_square;
    accum = sum;
    return lr / (Sqrt(sum) + epsilon);
  }
  TSO_HOST_DEVICE int64_t Passes(double) const { return 1; }
  TSO_HOST_DEVICE Element At(double step, int64_t) const { return {static_cast<Real>(step)}; }
};

template <typename Real>
struct PartialRowwiseAdam {
  static constexpr int kSlots = 1;
  static constexpr RowState kRowState = RowState::kSquares;
  static constexpr Signature kSignature{
      "var m v beta1_power beta2_power lr beta1 beta2 epsilon grad", "",
      "Adam, with one v per row, which averages mean(grad^2)"};
  Adam<Real> adam;

  struct Element {
    Real step, rate;
    TSO_HOST_DEVICE void operator()(Real& var, Real& m, Real grad) const {
      m += (grad - m) * rate;
      var -= step * m;
    }
  };

  TSO_HOST_DEVICE PartialRowwiseAdam(double beta1_power, double beta2_power, double lr,
                                     double beta1, double beta2, double epsilon)
      : adam(beta1_power, beta2_power, lr, beta1, beta2, epsilon) {}
  TSO_HOST_DEVICE double BeginRow(double& stored, Real mean_square) const {
    Real v = stored;
    v += (mean_square - v) * adam.rate2;
    stored = v;
    return adam.step / (Sqrt(v) + adam.epsilon);
  }
  TSO_HOST_DEVICE int64_t Passes(double) const { return 1; }
  TSO_HOST_DEVICE Element At(double step, int64_t) const {
    return {static_cast<Real>(step), adam.rate1};
  }
};

// Adam whose bias correction goes by the number of updates that a row has had.
template <typename Real>
struct AdamPerRow {
  static constexpr int kSlots = 2;
  static constexpr RowState kRowState = RowState::kSteps;
  static constexpr Signature kSignature{"var m v row_count lr beta1 beta2 epsilon grad"};
  using Element = Adam<Real>;
  Element adam;
  double lr, log_beta1, log_beta2;

  TSO_HOST_DEVICE AdamPerRow(double lr, double beta1, double beta2, double epsilon)
      : adam(0, 0, lr, beta1, beta2, epsilon),
        lr(lr),
        log_beta1(Log(beta1)),
        log_beta2(Log(beta2)) {}
  TSO_HOST_DEVICE double BeginRow(double& count, Real) const {
    count += 1;
    return lr * Sqrt(1 - Exp(count * log_beta2)) / (1 - Exp(count * log_beta1));
  }
  TSO_HOST_DEVICE int64_t Passes(double) const { return 1; }
  TSO_HOST_DEVICE Element At(double step, int64_t) const {
    Element element = adam;
    element.step = step;
    return element;
  }
};

// What the last steps of dense Adam did to a row that had no gradient in any of them.
// Row n of `table` is for a gap of n steps: the factors on var, m and v, then one weight for each
// of `ratios`. docs/exact-adam.md derives it.
struct History {
  static constexpr int kFactors = 3;

  const double* table = nullptr;
  const double* ratios = nullptr;
  int64_t gaps = 0, terms = 0;
};

// Applies the steps that a row missed. Its number is the step up to which it is current.
template <typename Real>
struct AdamCatchUp {
  static constexpr int kSlots = 2;
  static constexpr RowState kRowState = RowState::kSteps;
  static constexpr Signature kSignature{"var m v row_step step epsilon"};
  static constexpr int kTermsPerPass = 4;  // Enough for the default betas in one pass.
  double step;
  Real epsilon;
  History history;

  struct Element {
    Real decay, m_factor, v_factor, epsilon, weight[kTermsPerPass], ratio[kTermsPerPass];

    TSO_HOST_DEVICE void operator()(Real& var, Real& m, Real& v, Real) const {
      const Real root = Sqrt(v);
      Real sum = 0;
      TSO_UNROLL
      for (int k = 0; k < kTermsPerPass; ++k) sum += weight[k] / (root * ratio[k] + epsilon);
      // With an epsilon of zero, `sum` is not finite in a row that was never trained.
      const Real moved = m * sum;
      var -= var * decay + (m == 0 ? 0 : moved);
      m *= m_factor;
      v *= v_factor;
    }
  };

  TSO_HOST_DEVICE AdamCatchUp(double step, double epsilon) : step(step), epsilon(epsilon) {}
  TSO_HOST_DEVICE double BeginRow(double& row_step, Real) const {
    const double gap = step - row_step;
    // Another thread may have taken the row past `step` since that was read.
    row_step = Max(row_step, step);
    return gap >= 1 ? Min(gap, static_cast<double>(history.gaps - 1)) : 0;
  }
  TSO_HOST_DEVICE int64_t Passes(double gap) const {
    return gap == 0 ? 0 : CeilDiv(history.terms, kTermsPerPass);
  }
  TSO_HOST_DEVICE Element At(double gap, int64_t pass) const {
    const double* row =
        history.table + static_cast<int64_t>(gap) * (History::kFactors + history.terms);
    const bool last = pass + 1 == Passes(gap);
    Element element;
    element.decay = pass == 0 ? 1 - row[0] : 0;
    element.m_factor = last ? row[1] : 1;
    element.v_factor = last ? row[2] : 1;
    element.epsilon = epsilon;
    TSO_UNROLL
    for (int k = 0; k < kTermsPerPass; ++k) {
      const int64_t term = pass * kTermsPerPass + k;
      element.weight[k] = term < history.terms ? row[History::kFactors + term] : 0;
      element.ratio[k] = term < history.terms ? history.ratios[term] : 1;
    }
    return element;
  }
};

// AdamCatchUp, and then Adam as the step after `step`, in one pass over memory. `shrink` is the
// share of a weight that this step's decay takes.
template <typename Real>
struct ExactAdam : AdamCatchUp<Real> {
  using CatchUp = AdamCatchUp<Real>;
  static constexpr Signature kSignature{
      "var m v row_step step beta1_power beta2_power lr beta1 beta2 epsilon shrink grad", "", "",
      /*rate=*/""};
  Adam<Real> adam;
  Real shrink;

  // The last pass is Adam's. Each kind of pass gets a loop of its own.
  struct Element {
    typename CatchUp::Element catch_up;
    Adam<Real> adam;
    Real shrink;
    bool is_last;

    TSO_HOST_DEVICE bool IsCommonCase() const { return is_last; }
    TSO_HOST_DEVICE void operator()(Real& var, Real& m, Real& v, Real grad) const {
      if (!is_last) return catch_up(var, m, v, grad);
      var -= shrink == 0 ? 0 : var * shrink;
      adam(var, m, v, grad);
    }
  };

  TSO_HOST_DEVICE ExactAdam(double step, double beta1_power, double beta2_power, double lr,
                            double beta1, double beta2, double epsilon, double shrink)
      : CatchUp(step, epsilon),
        adam(beta1_power, beta2_power, lr, beta1, beta2, epsilon),
        shrink(shrink) {}
  TSO_HOST_DEVICE double BeginRow(double& row_step, Real) const {
    const double gap = CatchUp::BeginRow(row_step, 0);
    row_step = Max(row_step, this->step + 1);
    return gap;
  }
  TSO_HOST_DEVICE int64_t Passes(double gap) const { return CatchUp::Passes(gap) + 1; }
  TSO_HOST_DEVICE Element At(double gap, int64_t pass) const {
    if (pass == CatchUp::Passes(gap)) return {{}, adam, shrink, true};
    return {CatchUp::At(gap, pass), adam, shrink, false};
  }
};

// Advances a moving average over the steps in which its weights stood still. `var` is the average
// and `grad` the weights. A row's number is the step up to which it is current; an average from
// before the step `restart` counts for nothing.
template <typename Real>
struct AverageCatchUp {
  static constexpr int kSlots = 0;
  static constexpr RowState kRowState = RowState::kSteps;
  static constexpr bool kSumsRepeats = false;  // Each copy of an id brings the same weights.
  static constexpr Signature kSignature{"var row_step step restart momentum grad"};
  double step, restart, momentum;

  struct Element {
    Real kept, taken;

    // Weights that never moved must keep their bits when the average is written back to them.
    TSO_HOST_DEVICE void operator()(Real& average, Real weight) const {
      const Real mixed = kept * average + taken * weight;
      average = kept == 0 || average == weight ? weight : mixed;
    }
  };

  TSO_HOST_DEVICE AverageCatchUp(double step, double restart, double momentum)
      : step(step), restart(restart), momentum(momentum) {}

  // Returns the share of the old average that is kept.
  TSO_HOST_DEVICE double BeginRow(double& row_step, Real) const {
    const double since = row_step;
    if (since >= step) return 1;
    row_step = step;
    return since < restart ? 0 : Pow(momentum, step - since);
  }
  TSO_HOST_DEVICE int64_t Passes(double kept) const { return kept != 1; }
  TSO_HOST_DEVICE Element At(double kept, int64_t) const {
    return {static_cast<Real>(kept), static_cast<Real>(1 - kept)};
  }
};

}  // namespace tso::rules
