// The list of rules. A name added here gets an op, a CPU kernel and a GPU kernel.
#pragma once

#include <string>
#include <type_traits>

#include "tf_sparse_ops/core/row_rules.h"
#include "tf_sparse_ops/core/rules.h"

// clang-format off
#define TSO_FOR_EACH_RULE(X)          \
  X(Add)                              \
  X(Subtract)                         \
  X(Zero)                             \
  X(GradientDescent)                  \
  X(Momentum)                         \
  X(KerasMomentum)                    \
  X(Adam)                             \
  X(AdamWithAmsgrad)                  \
  X(AdaMax)                           \
  X(Nadam)                            \
  X(Adagrad)                          \
  X(AdagradV2)                        \
  X(AdagradDA)                        \
  X(Adadelta)                         \
  X(RMSProp)                          \
  X(CenteredRMSProp)                  \
  X(RMSPropWithoutMomentum)           \
  X(CenteredRMSPropWithoutMomentum)   \
  X(Ftrl)                             \
  X(FtrlV2)                           \
  X(ProximalGradientDescent)          \
  X(ProximalAdagrad)                  \
  X(AddSign)                          \
  X(PowerSign)                        \
  X(Lion)                             \
  X(RowwiseAdagrad)                   \
  X(PartialRowwiseAdam)               \
  X(AdamPerRow)                       \
  X(AdamCatchUp)                      \
  X(ExactAdam)                        \
  X(AverageCatchUp)
// clang-format on

namespace tso {

#define TSO_RULE_ID(Name) k##Name,
enum class RuleId : int { TSO_FOR_EACH_RULE(TSO_RULE_ID) kCount };
#undef TSO_RULE_ID

// What a rule has declared, for the code around it. That code names no rule.
struct RuleInfo {
  RuleId id;
  std::string_view name;
  Signature signature;
  int slots;  // Element-wise ones.
  RowState row_state;
  bool by_rows, uses_history, sums_repeats, has_gradient;
  int scalars, flags;
  int rate;  // The place of the signature's rate among the scalars, or -1.

  constexpr int Variables() const { return 1 + slots + by_rows; }
  constexpr bool HasOp() const { return !signature.formula.empty(); }
};

// The members that a rule may leave out, with their defaults.
template <typename Rule, typename = void>
constexpr RowState kRowStateOf = RowState::kNone;
template <typename Rule>
constexpr RowState kRowStateOf<Rule, std::void_t<decltype(Rule::kRowState)>> = Rule::kRowState;

template <typename Rule, typename = void>
constexpr bool kSumsRepeats = true;
template <typename Rule>
constexpr bool kSumsRepeats<Rule, std::void_t<decltype(Rule::kSumsRepeats)>> = Rule::kSumsRepeats;

template <typename Rule, typename = void>
constexpr bool kUsesHistory = false;
template <typename Rule>
constexpr bool kUsesHistory<Rule, std::void_t<decltype(Rule::history)>> = true;

template <typename Rule>
constexpr RuleInfo Describe(RuleId id = RuleId::kCount, std::string_view name = "") {
  constexpr Signature signature = Rule::kSignature;
  RuleInfo info{};
  info.id = id;
  info.name = name;
  info.signature = signature;
  info.slots = Rule::kSlots;
  info.row_state = kRowStateOf<Rule>;
  info.by_rows = info.row_state != RowState::kNone;
  info.uses_history = kUsesHistory<Rule>;
  info.sums_repeats = kSumsRepeats<Rule>;
  for (int i = info.Variables(); i < CountWords(signature.inputs); ++i) {
    const bool is_gradient = Signature::IsGradient(Word(signature.inputs, i));
    info.has_gradient |= is_gradient;
    info.scalars += !is_gradient;
  }
  info.flags = CountWords(signature.flags);
  info.rate = signature.FindScalar(signature.rate, info.Variables());
  return info;
}

#define TSO_RULE_INFO(Name) Describe<rules::Name<float>>(RuleId::k##Name, #Name),
inline constexpr RuleInfo kRules[] = {TSO_FOR_EACH_RULE(TSO_RULE_INFO)};
#undef TSO_RULE_INFO

constexpr const RuleInfo& InfoOf(RuleId id) { return kRules[static_cast<int>(id)]; }

// Every declaration as JSON, for the Python package.
std::string DescribeRules();

// The rule called `name`, or null.
constexpr const RuleInfo* FindRule(std::string_view name) {
  for (const RuleInfo& rule : kRules) {
    if (rule.name == name) return &rule;
  }
  return nullptr;
}

}  // namespace tso
