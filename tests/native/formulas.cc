#include "tests/native/formulas.h"

#include <cmath>

#include "tests/native/check.h"

namespace tso::test {
namespace {

double Signum(double x) { return (x > 0) - (x < 0); }
double SoftThreshold(double x, double by) { return Signum(x) * std::fmax(std::fabs(x) - by, 0); }
void Average(double& mean, double keep, double x) { mean = keep * mean + (1 - keep) * x; }

}  // namespace

double Scalar(const Problem& problem, const char* name) {
  const auto found = problem.scalars.find(name);
  return found == problem.scalars.end() ? NAN : found->second.Get(0);
}

std::function<void(Weight&, double)> Formula(const Problem& problem) {
  using std::sqrt;
  const auto get = [&](const char* name) { return Scalar(problem, name); };
  const double lr = get("lr"), alpha = get("alpha"), epsilon = get("epsilon"), rho = get("rho"),
               momentum = get("momentum"), beta = get("beta"), beta1 = get("beta1"),
               beta2 = get("beta2"), power1 = get("beta1_power"), power2 = get("beta2_power"),
               mu = get("mu"), mu_next = get("mu_next"), mu_product = get("mu_product"),
               l1 = get("l1"), l2 = get("l2"), shrinkage = get("l2_shrinkage"),
               lr_power = get("lr_power"), steps = get("global_step"), logbase = get("logbase"),
               sign_decay = get("sign_decay");
  const bool flag = problem.flags[0], second_flag = problem.flags[1];
  const RuleId rule = problem.rule;

  return [=](Weight& weight, double g) {
    double &x = weight.var, &a = weight.slots[0], &b = weight.slots[1], &c = weight.slots[2];
    switch (rule) {
      case RuleId::kAdd:
        x += g;
        break;
      case RuleId::kSubtract:
        x -= g;
        break;
      case RuleId::kZero:
        x = 0;
        break;
      case RuleId::kGradientDescent:
        x -= alpha * g;
        break;
      case RuleId::kMomentum:
        a = momentum * a + g;
        x -= flag ? lr * g + lr * momentum * a : lr * a;
        break;
      case RuleId::kKerasMomentum:
        a = momentum * a - lr * g;
        x += flag ? momentum * a - lr * g : a;
        break;
      case RuleId::kAdam:
      case RuleId::kAdamWithAmsgrad: {
        const bool amsgrad = rule == RuleId::kAdamWithAmsgrad;
        Average(a, beta1, g);
        Average(b, beta2, g * g);
        c = std::fmax(b, c);
        const double direction = flag && !amsgrad ? beta1 * a + (1 - beta1) * g : a;
        x -= lr * sqrt(1 - power2) / (1 - power1) * direction / (sqrt(amsgrad ? c : b) + epsilon);
        break;
      }
      case RuleId::kAdaMax:
        Average(a, beta1, g);
        b = std::fmax(beta2 * b, std::fabs(g));
        x -= lr / (1 - power1) * a / (b + epsilon);
        break;
      case RuleId::kNadam:
        Average(a, beta1, g);
        Average(b, beta2, g * g);
        x -= lr * (mu_next * a / (1 - mu_product * mu_next) + (1 - mu) * g / (1 - mu_product)) /
             (sqrt(b / (1 - power2)) + epsilon);
        break;
      case RuleId::kAdagrad:
        if (flag) a += g * g;
        x -= lr * g / sqrt(a);
        break;
      case RuleId::kAdagradV2:
        if (flag) a += g * g;
        x -= lr * g / (second_flag ? sqrt(a + epsilon) : sqrt(a) + epsilon);
        break;
      case RuleId::kAdagradDA:
        a += g;
        b += g * g;
        x = -SoftThreshold(a / steps, l1) / (l2 + sqrt(b) / (steps * lr));
        break;
      case RuleId::kAdadelta: {
        Average(a, rho, g * g);
        const double update = sqrt((b + epsilon) / (a + epsilon)) * g;
        Average(b, rho, update * update);
        x -= lr * update;
        break;
      }
      case RuleId::kRMSProp:
        Average(a, rho, g * g);
        b = momentum * b + lr * g / sqrt(a + epsilon);
        x -= b;
        break;
      case RuleId::kCenteredRMSProp:
        Average(a, rho, g);
        Average(b, rho, g * g);
        c = momentum * c + lr * g / sqrt(b - a * a + epsilon);
        x -= c;
        break;
      case RuleId::kRMSPropWithoutMomentum:
        Average(a, rho, g * g);
        x -= lr * g / sqrt(a + epsilon);
        break;
      case RuleId::kCenteredRMSPropWithoutMomentum:
        Average(a, rho, g);
        Average(b, rho, g * g);
        x -= lr * g / sqrt(b - a * a + epsilon);
        break;
      case RuleId::kFtrl:
      case RuleId::kFtrlV2: {
        const double unit = flag ? lr : 1;  // The slot holds `linear` times this.
        const double before = std::pow(a, -lr_power), after = std::pow(a + g * g, -lr_power);
        const double shrunk = rule == RuleId::kFtrlV2 ? g + 2 * shrinkage * x : g;
        const double linear = b / unit + shrunk - (after - before) / lr * x;
        x = -SoftThreshold(linear, l1) / (after / lr + 2 * l2);
        a += g * g;
        b = linear * unit;
        break;
      }
      case RuleId::kProximalGradientDescent:
        x = SoftThreshold(x - alpha * g, alpha * l1) / (1 + alpha * l2);
        break;
      case RuleId::kProximalAdagrad:
        a += g * g;
        x = SoftThreshold(x - lr / sqrt(a) * g, lr / sqrt(a) * l1) / (1 + lr / sqrt(a) * l2);
        break;
      case RuleId::kAddSign:
        Average(a, beta, g);
        x -= lr * (alpha + sign_decay * Signum(g) * Signum(a)) * g;
        break;
      case RuleId::kPowerSign:
        Average(a, beta, g);
        x -= lr * std::exp(logbase * sign_decay * Signum(g) * Signum(a)) * g;
        break;
      case RuleId::kLion:
        x -= lr * Signum(beta1 * a + (1 - beta1) * g);
        Average(a, beta2, g);
        break;
      default:
        CHECK(false, "this rule needs a formula here");
    }
  };
}

}  // namespace tso::test
