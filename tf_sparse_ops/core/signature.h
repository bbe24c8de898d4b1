// How a rule describes its op. The op definition and the kernel are both derived from this.
#pragma once

#include <string_view>

namespace tso {

// Counts and finds words in a list that single spaces separate.
constexpr int CountWords(std::string_view list) {
  int count = !list.empty();
  for (char c : list) count += c == ' ';
  return count;
}

constexpr std::string_view Word(std::string_view list, int index) {
  for (; index > 0; --index) list.remove_prefix(list.find(' ') + 1);
  return list.substr(0, list.find(' '));
}

struct Signature {
  // The op is ResourceSliceApply<name>.
  std::string_view name;
  // `var`, the slots, then the gradient and the hyperparameters in the stock twin's order.
  std::string_view inputs;
  // Boolean attributes, as `name=default`.
  std::string_view flags;
  // The update, for the op's doc string.
  std::string_view formula;

  static constexpr bool IsGradient(std::string_view input) {
    return input == "grad" || input == "delta";
  }

  // The place of `wanted` among the hyperparameters, or -1.
  constexpr int FindScalar(std::string_view wanted, int variables) const {
    for (int i = variables, scalar = 0; i < CountWords(inputs); ++i) {
      if (Word(inputs, i) == wanted) return scalar;
      scalar += !IsGradient(Word(inputs, i));
    }
    return -1;
  }
};

}  // namespace tso
