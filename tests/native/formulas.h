// The element-wise rules in float64, written as textbooks and TensorFlow's documentation do.
#pragma once

#include "tests/native/problem.h"

namespace tso::test {

struct Weight {
  double var, slots[kMaxSlots];
};

// One step of the problem's rule, without weight decay.
std::function<void(Weight&, double grad)> Formula(const Problem& problem);

// The hyperparameter `name`, or NaN if the rule has none.
double Scalar(const Problem& problem, const char* name);

}  // namespace tso::test
