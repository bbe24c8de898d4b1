// The element-wise update rules. Each has a twin of the same name in Python's twins.py.
//
// A constructor takes the op's hyperparameters in order and then its flags. It runs once per
// launch, in double, so that terms such as 1 - beta2 lose nothing before they are rounded to Real.
#pragma once

#include "tf_sparse_ops/core/platform.h"
#include "tf_sparse_ops/core/signature.h"

namespace tso::rules {

// ResourceSliceAssign in the modes "add" and "sub". These two have no op of their own.
template <typename Real>
struct Add {
  static constexpr int kSlots = 0;
  static constexpr Signature kSignature{"var grad"};

  TSO_HOST_DEVICE void operator()(Real& var, Real value) const { var += value; }
};

template <typename Real>
struct Subtract : Add<Real> {
  TSO_HOST_DEVICE void operator()(Real& var, Real value) const { var -= value; }
};

// Clears a sum of gradients. It has no op either.
template <typename Real>
struct Zero {
  static constexpr int kSlots = 0;
  static constexpr Signature kSignature{"var"};

  TSO_HOST_DEVICE void operator()(Real& var, Real) const { var = 0; }
};

template <typename Real>
struct GradientDescent {
  static constexpr int kSlots = 0;
  static constexpr Signature kSignature{"var alpha delta", "", "var -= alpha * delta",
                                        /*rate=*/"alpha"};
  Real lr;

  TSO_HOST_DEVICE explicit GradientDescent(double alpha) : lr(alpha) {}
  TSO_HOST_DEVICE void operator()(Real& var, Real grad) const { var -= lr * grad; }
};

template <typename Real>
struct Momentum {
  static constexpr int kSlots = 1;
  static constexpr Signature kSignature{"var accum lr grad momentum", "use_nesterov=false",
                                        "accum = accum * momentum + grad; var -= lr * accum"};
  Real lr, momentum;
  bool nesterov;

  TSO_HOST_DEVICE Momentum(double lr, double momentum, bool nesterov)
      : lr(lr), momentum(momentum), nesterov(nesterov) {}
  TSO_HOST_DEVICE void operator()(Real& var, Real& accum, Real grad) const {
    accum = accum * momentum + grad;
    var -= lr * (nesterov ? accum * momentum + grad : accum);
  }
};

template <typename Real>
struct KerasMomentum {
  static constexpr int kSlots = 1;
  static constexpr Signature kSignature{"var accum lr grad momentum", "use_nesterov=false",
                                        "accum = accum * momentum - lr * grad; var += accum"};
  Real lr, momentum;
  bool nesterov;

  TSO_HOST_DEVICE KerasMomentum(double lr, double momentum, bool nesterov)
      : lr(lr), momentum(momentum), nesterov(nesterov) {}
  TSO_HOST_DEVICE void operator()(Real& var, Real& accum, Real grad) const {
    accum = accum * momentum - lr * grad;
    var += nesterov ? accum * momentum - lr * grad : accum;
  }
};

template <typename Real>
struct Adam {
  static constexpr int kSlots = 2;
  static constexpr Signature kSignature{
      "var m v beta1_power beta2_power lr beta1 beta2 epsilon grad", "use_nesterov=false",
      "m += (grad - m) * (1 - beta1); v += (grad^2 - v) * (1 - beta2); "
      "var -= lr * sqrt(1 - beta2_power) / (1 - beta1_power) * m / (sqrt(v) + epsilon)"};
  Real step, beta1, rate1, rate2, epsilon;
  bool nesterov;

  TSO_HOST_DEVICE Adam(double beta1_power, double beta2_power, double lr, double beta1,
                       double beta2, double epsilon, bool nesterov = false)
      : step(lr * Sqrt(1 - beta2_power) / (1 - beta1_power)),
        beta1(beta1),
        rate1(1 - beta1),
        rate2(1 - beta2),
        epsilon(epsilon),
        nesterov(nesterov) {}
  TSO_HOST_DEVICE void UpdateMoments(Real& m, Real& v, Real grad) const {
    m += (grad - m) * rate1;
    v += (grad * grad - v) * rate2;
  }
  TSO_HOST_DEVICE void operator()(Real& var, Real& m, Real& v, Real grad) const {
    UpdateMoments(m, v, grad);
    var -= step * (nesterov ? m * beta1 + grad * rate1 : m) / (Sqrt(v) + epsilon);
  }
};

template <typename Real>
struct AdamWithAmsgrad : Adam<Real> {
  static constexpr int kSlots = 3;
  static constexpr Signature kSignature{
      "var m v vhat beta1_power beta2_power lr beta1 beta2 epsilon grad", "",
      "Adam, dividing by vhat = max(vhat, v) in place of v"};

  using Adam<Real>::Adam;
  TSO_HOST_DEVICE void operator()(Real& var, Real& m, Real& v, Real& vhat, Real grad) const {
    this->UpdateMoments(m, v, grad);
    vhat = Max(v, vhat);
    var -= this->step * m / (Sqrt(vhat) + this->epsilon);
  }
};

template <typename Real>
struct AdaMax {
  static constexpr int kSlots = 2;
  static constexpr Signature kSignature{
      "var m v beta1_power lr beta1 beta2 epsilon grad", "",
      "m += (grad - m) * (1 - beta1); v = max(beta2 * v, abs(grad)); "
      "var -= lr / (1 - beta1_power) * m / (v + epsilon)"};
  Real step, rate1, beta2, epsilon;

  TSO_HOST_DEVICE AdaMax(double beta1_power, double lr, double beta1, double beta2, double epsilon)
      : step(lr / (1 - beta1_power)), rate1(1 - beta1), beta2(beta2), epsilon(epsilon) {}
  TSO_HOST_DEVICE void operator()(Real& var, Real& m, Real& v, Real grad) const {
    m += (grad - m) * rate1;
    v = Max(Abs(grad), beta2 * v);
    var -= step * m / (v + epsilon);
  }
};

template <typename Real>
struct Nadam {
  static constexpr int kSlots = 2;
  static constexpr Signature kSignature{
      "var m v mu mu_next mu_product beta2_power lr beta1 beta2 epsilon grad", "",
      "m and v as in Adam; var -= lr * (mu_next * m / (1 - mu_product * mu_next) + "
      "(1 - mu) * grad / (1 - mu_product)) / (sqrt(v / (1 - beta2_power)) + epsilon)"};
  Real m_step, grad_step, v_scale, rate1, rate2, epsilon;

  TSO_HOST_DEVICE Nadam(double mu, double mu_next, double mu_product, double beta2_power, double lr,
                        double beta1, double beta2, double epsilon)
      : m_step(lr * mu_next / (1 - mu_product * mu_next)),
        grad_step(lr * (1 - mu) / (1 - mu_product)),
        v_scale(1 / (1 - beta2_power)),
        rate1(1 - beta1),
        rate2(1 - beta2),
        epsilon(epsilon) {}
  TSO_HOST_DEVICE void operator()(Real& var, Real& m, Real& v, Real grad) const {
    m += (grad - m) * rate1;
    v += (grad * grad - v) * rate2;
    var -= (m_step * m + grad_step * grad) / (Sqrt(v * v_scale) + epsilon);
  }
};

template <typename Real>
struct AdagradV2 {
  static constexpr int kSlots = 1;
  static constexpr Signature kSignature{
      "var accum lr epsilon grad", "update_slots=true epsilon_inside_sqrt=false",
      "accum += grad^2; var -= lr * grad / (sqrt(accum) + epsilon)"};
  Real lr, inside, outside;
  bool update_slots;

  TSO_HOST_DEVICE AdagradV2(double lr, double epsilon, bool update_slots, bool epsilon_inside)
      : lr(lr),
        inside(epsilon_inside ? epsilon : 0),
        outside(epsilon_inside ? 0 : epsilon),
        update_slots(update_slots) {}
  TSO_HOST_DEVICE void operator()(Real& var, Real& accum, Real grad) const {
    accum += update_slots ? grad * grad : 0;
    var -= lr * grad / (Sqrt(accum + inside) + outside);
  }
};

template <typename Real>
struct Adagrad : AdagradV2<Real> {
  static constexpr Signature kSignature{"var accum lr grad", "update_slots=true",
                                        "accum += grad^2; var -= lr * grad / sqrt(accum)"};

  TSO_HOST_DEVICE Adagrad(double lr, bool update_slots)
      : AdagradV2<Real>(lr, 0, update_slots, false) {}
};

// Moves x towards zero by `amount`, and no further.
template <typename Real>
TSO_HOST_DEVICE Real Shrink(Real x, Real amount) {
  return x - Min(Max(x, -amount), amount);
}

template <typename Real>
struct AdagradDA {
  static constexpr int kSlots = 2;
  static constexpr Signature kSignature{
      "var gradient_accumulator gradient_squared_accumulator grad lr l1 l2 global_step", "",
      "With g and gg the sums of grad and grad^2: "
      "var = -lr * shrink(g, l1 * global_step) / (l2 * global_step * lr + sqrt(gg))"};
  Real lr, threshold, ridge;

  TSO_HOST_DEVICE AdagradDA(double lr, double l1, double l2, double global_step)
      : lr(lr), threshold(Max(l1, 0.0) * global_step), ridge(l2 * global_step * lr) {}
  TSO_HOST_DEVICE void operator()(Real& var, Real& sum, Real& squares, Real grad) const {
    sum += grad;
    squares += grad * grad;
    var = -lr * Shrink(sum, threshold) / (ridge + Sqrt(squares));
  }
};

template <typename Real>
struct Adadelta {
  static constexpr int kSlots = 2;
  static constexpr Signature kSignature{
      "var accum accum_update lr rho epsilon grad", "",
      "accum averages grad^2; update = sqrt(accum_update + epsilon) / sqrt(accum + epsilon) * "
      "grad; accum_update averages update^2; var -= lr * update"};
  Real lr, rho, rate, epsilon;

  TSO_HOST_DEVICE Adadelta(double lr, double rho, double epsilon)
      : lr(lr), rho(rho), rate(1 - rho), epsilon(epsilon) {}
  TSO_HOST_DEVICE void operator()(Real& var, Real& accum, Real& accum_update, Real grad) const {
    accum = accum * rho + grad * grad * rate;
    const Real update = Sqrt(accum_update + epsilon) * grad / Sqrt(accum + epsilon);
    accum_update = accum_update * rho + update * update * rate;
    var -= lr * update;
  }
};

// What the four RMSProp rules share. Keras keeps no momentum slot unless there is momentum.
template <typename Real>
struct RootMeanSquare {
  Real lr, rate, momentum, epsilon;

  TSO_HOST_DEVICE RootMeanSquare(double lr, double rho, double momentum, double epsilon)
      : lr(lr), rate(1 - rho), momentum(momentum), epsilon(epsilon) {}
  TSO_HOST_DEVICE RootMeanSquare(double lr, double rho, double epsilon)
      : RootMeanSquare(lr, rho, 0, epsilon) {}
  TSO_HOST_DEVICE Real Step(Real& ms, Real grad) const {
    ms += (grad * grad - ms) * rate;
    return lr * grad / Sqrt(ms + epsilon);
  }
  TSO_HOST_DEVICE Real CenteredStep(Real& mg, Real& ms, Real grad) const {
    mg += (grad - mg) * rate;
    ms += (grad * grad - ms) * rate;
    return lr * grad / Sqrt(ms - mg * mg + epsilon);
  }
};

template <typename Real>
struct RMSProp : RootMeanSquare<Real> {
  static constexpr int kSlots = 2;
  static constexpr Signature kSignature{
      "var ms mom lr rho momentum epsilon grad", "",
      "ms averages grad^2; mom = mom * momentum + lr * grad / sqrt(ms + epsilon); var -= mom"};

  using RootMeanSquare<Real>::RootMeanSquare;
  TSO_HOST_DEVICE void operator()(Real& var, Real& ms, Real& mom, Real grad) const {
    mom = mom * this->momentum + this->Step(ms, grad);
    var -= mom;
  }
};

template <typename Real>
struct CenteredRMSProp : RootMeanSquare<Real> {
  static constexpr int kSlots = 3;
  static constexpr Signature kSignature{
      "var mg ms mom lr rho momentum epsilon grad", "",
      "RMSProp with ms - mg^2 in place of ms, where mg averages grad"};

  using RootMeanSquare<Real>::RootMeanSquare;
  TSO_HOST_DEVICE void operator()(Real& var, Real& mg, Real& ms, Real& mom, Real grad) const {
    mom = mom * this->momentum + this->CenteredStep(mg, ms, grad);
    var -= mom;
  }
};

template <typename Real>
struct RMSPropWithoutMomentum : RootMeanSquare<Real> {
  static constexpr int kSlots = 1;
  static constexpr Signature kSignature{
      "var ms lr rho epsilon grad", "",
      "ms averages grad^2; var -= lr * grad / sqrt(ms + epsilon)"};

  using RootMeanSquare<Real>::RootMeanSquare;
  TSO_HOST_DEVICE void operator()(Real& var, Real& ms, Real grad) const {
    var -= this->Step(ms, grad);
  }
};

template <typename Real>
struct CenteredRMSPropWithoutMomentum : RootMeanSquare<Real> {
  static constexpr int kSlots = 2;
  static constexpr Signature kSignature{
      "var mg ms lr rho epsilon grad", "",
      "mg averages grad; ms averages grad^2; var -= lr * grad / sqrt(ms - mg^2 + epsilon)"};

  using RootMeanSquare<Real>::RootMeanSquare;
  TSO_HOST_DEVICE void operator()(Real& var, Real& mg, Real& ms, Real grad) const {
    var -= this->CenteredStep(mg, ms, grad);
  }
};

template <typename Real>
struct FtrlV2 {
  static constexpr int kSlots = 2;
  static constexpr Signature kSignature{
      "var accum linear grad lr l1 l2 l2_shrinkage lr_power", "multiply_linear_by_lr=false",
      "Ftrl, with grad + 2 * l2_shrinkage * var in place of grad in the linear term"};
  Real scale, per_lr, l1, ridge, shrinkage, power;
  bool square_root;

  TSO_HOST_DEVICE FtrlV2(double lr, double l1, double l2, double l2_shrinkage, double lr_power,
                         bool by_lr)
      : scale(by_lr ? lr : 1),
        per_lr(by_lr ? 1 : 1 / lr),
        l1(by_lr ? l1 * lr : l1),
        ridge(by_lr ? 2 * l2 * lr : 2 * l2),
        shrinkage(2 * l2_shrinkage),
        power(-lr_power),
        square_root(lr_power == -0.5) {}
  // The usual power gets a loop of its own, since a call to pow keeps a loop scalar.
  TSO_HOST_DEVICE bool IsCommonCase() const { return square_root; }
  TSO_HOST_DEVICE Real Root(Real x) const { return square_root ? Sqrt(x) : Pow(x, power); }
  TSO_HOST_DEVICE void operator()(Real& var, Real& accum, Real& linear, Real grad) const {
    const Real before = Root(accum);
    accum += grad * grad;
    const Real after = Root(accum);
    linear += (grad + shrinkage * var) * scale - (after - before) * per_lr * var;
    const Real moved = -Shrink(linear, l1) / (after * per_lr + ridge);
    var = Abs(linear) <= l1 ? 0 : moved;
  }
};

template <typename Real>
struct Ftrl : FtrlV2<Real> {
  static constexpr Signature kSignature{
      "var accum linear grad lr l1 l2 lr_power", "multiply_linear_by_lr=false",
      "accum += grad^2; q = accum^-lr_power / lr; linear += grad - (q - previous q) * var; "
      "var = -shrink(linear, l1) / (q + 2 * l2)"};

  TSO_HOST_DEVICE Ftrl(double lr, double l1, double l2, double lr_power, bool by_lr)
      : FtrlV2<Real>(lr, l1, l2, 0, lr_power, by_lr) {}
};

template <typename Real>
struct ProximalGradientDescent {
  static constexpr int kSlots = 0;
  static constexpr Signature kSignature{
      "var alpha l1 l2 delta", "",
      "var = shrink(var - alpha * delta, alpha * l1) / (1 + alpha * l2)", /*rate=*/"alpha"};
  Real lr, l1, l2;

  TSO_HOST_DEVICE ProximalGradientDescent(double lr, double l1, double l2)
      : lr(lr), l1(Max(l1, 0.0)), l2(l2) {}
  TSO_HOST_DEVICE void Step(Real& var, Real grad, Real rate) const {
    var = Shrink(var - rate * grad, rate * l1) / (1 + rate * l2);
  }
  TSO_HOST_DEVICE void operator()(Real& var, Real grad) const { Step(var, grad, lr); }
};

template <typename Real>
struct ProximalAdagrad : ProximalGradientDescent<Real> {
  static constexpr int kSlots = 1;
  static constexpr Signature kSignature{
      "var accum lr l1 l2 grad", "",
      "accum += grad^2; proximal gradient descent with alpha = lr / sqrt(accum)"};

  using ProximalGradientDescent<Real>::ProximalGradientDescent;
  TSO_HOST_DEVICE void operator()(Real& var, Real& accum, Real grad) const {
    accum += grad * grad;
    this->Step(var, grad, this->lr / Sqrt(accum));
  }
};

// The step size depends on whether the gradient agrees in sign with its average.
template <typename Real>
struct SignAgreement {
  static constexpr int kSlots = 1;
  Real against, neutral, along, beta, rate;

  TSO_HOST_DEVICE SignAgreement(double against, double neutral, double along, double beta)
      : against(against), neutral(neutral), along(along), beta(beta), rate(1 - beta) {}
  TSO_HOST_DEVICE void operator()(Real& var, Real& m, Real grad) const {
    m = m * beta + grad * rate;
    const Real agreement = Sign(m) * grad;
    var -= (agreement > 0 ? along : (agreement < 0 ? against : neutral)) * grad;
  }
};

template <typename Real>
struct AddSign : SignAgreement<Real> {
  static constexpr Signature kSignature{
      "var m lr alpha sign_decay beta grad", "",
      "m averages grad; var -= lr * (alpha + sign_decay * sign(grad) * sign(m)) * grad"};

  TSO_HOST_DEVICE AddSign(double lr, double alpha, double sign_decay, double beta)
      : SignAgreement<Real>(lr * (alpha - sign_decay), lr * alpha, lr * (alpha + sign_decay),
                            beta) {}
};

template <typename Real>
struct PowerSign : SignAgreement<Real> {
  static constexpr Signature kSignature{
      "var m lr logbase sign_decay beta grad", "",
      "m averages grad; var -= lr * exp(logbase * sign_decay * sign(grad) * sign(m)) * grad"};

  TSO_HOST_DEVICE PowerSign(double lr, double logbase, double sign_decay, double beta)
      : SignAgreement<Real>(lr * exp(-logbase * sign_decay), lr, lr * exp(logbase * sign_decay),
                            beta) {}
};

template <typename Real>
struct Lion {
  static constexpr int kSlots = 1;
  static constexpr Signature kSignature{
      "var m lr beta1 beta2 grad", "",
      "var -= lr * sign(beta1 * m + (1 - beta1) * grad); m = beta2 * m + (1 - beta2) * grad"};
  Real lr, beta1, rate1, beta2, rate2;

  TSO_HOST_DEVICE Lion(double lr, double beta1, double beta2)
      : lr(lr), beta1(beta1), rate1(1 - beta1), beta2(beta2), rate2(1 - beta2) {}
  TSO_HOST_DEVICE void operator()(Real& var, Real& m, Real grad) const {
    var -= lr * Sign(m * beta1 + grad * rate1);
    m = m * beta2 + grad * rate2;
  }
};

}  // namespace tso::rules
