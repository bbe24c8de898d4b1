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

// The place of `word` in `list`, or -1.
constexpr int FindWord(std::string_view list, std::string_view word) {
  for (int place = 0;; ++place) {
    const size_t end = list.find(' ');
    if (list.substr(0, end) == word) return place;
    if (end == list.npos) return -1;
    list.remove_prefix(end + 1);
  }
}

// What a rule keeps for each row, in a slot after the element-wise ones.
enum class RowState {
  kNone,
  kSquares,  // A statistic of the mean of the row's squared gradient, in the dtype of a slot.
  kSteps,    // A number of steps, in float64.
};

struct Signature {
  // `var`, the slots, then the gradient and the hyperparameters in the stock op's order.
  std::string_view inputs = "";
  // Boolean attributes, as `name=default`.
  std::string_view flags = "";
  // The update, for the doc string. A rule that has one gets an op, ResourceSliceApply<Rule>.
  std::string_view formula = "";
  // The hyperparameter that weight decay is multiplied by. Without it there is no decay.
  std::string_view rate = "lr";

  constexpr std::string_view FlagName(int i) const {
    return Word(flags, i).substr(0, Word(flags, i).find('='));
  }
  constexpr bool FlagDefault(int i) const {
    return Word(flags, i).substr(FlagName(i).size()) == "=true";
  }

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
