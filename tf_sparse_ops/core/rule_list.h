// The list of rules. A name added here gets an op, a CPU kernel and a GPU kernel.
#pragma once

#include <type_traits>

#include "tf_sparse_ops/core/row_rules.h"
#include "tf_sparse_ops/core/rules.h"

// clang-format off
#define TSO_FOR_EACH_RULE(X)          \
  X(Add)                              \
  X(Subtract)                         \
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
  X(AdamCatchUp)                      \
  X(AverageCatchUp)
// clang-format on

namespace tso {

#define TSO_RULE_ID(Name) k##Name,
enum class RuleId : int { TSO_FOR_EACH_RULE(TSO_RULE_ID) kCount };
#undef TSO_RULE_ID

// What the code around a rule must know of it.
struct RuleInfo {
  RuleId id;
  Signature signature;
  int slots;  // Element-wise ones.
  bool by_rows, has_gradient;
  int scalars, flags;
  int lr;  // The place of the learning rate among the scalars, or -1.

  constexpr int Variables() const { return 1 + slots + by_rows; }
  constexpr bool HasOp() const { return !signature.name.empty(); }
};

template <typename Rule, typename = void>
constexpr bool kIsRowRule = false;
template <typename Rule>
constexpr bool kIsRowRule<Rule, std::void_t<typename Rule::Element>> = true;

template <typename Rule>
constexpr RuleInfo Describe(RuleId id = RuleId::kCount) {
  constexpr Signature signature = Rule::kSignature;
  RuleInfo info{id, signature, Rule::kSlots, kIsRowRule<Rule>, false, 0, 0, -1};
  for (int i = info.Variables(); i < CountWords(signature.inputs); ++i) {
    const bool is_gradient = Signature::IsGradient(Word(signature.inputs, i));
    info.has_gradient |= is_gradient;
    info.scalars += !is_gradient;
  }
  info.flags = CountWords(signature.flags);
  info.lr = signature.FindScalar("lr", info.Variables());
  if (info.lr < 0) info.lr = signature.FindScalar("alpha", info.Variables());
  return info;
}

#define TSO_RULE_INFO(Name) Describe<rules::Name<float>>(RuleId::k##Name),
inline constexpr RuleInfo kRules[] = {TSO_FOR_EACH_RULE(TSO_RULE_INFO)};
#undef TSO_RULE_INFO

constexpr const RuleInfo& InfoOf(RuleId id) { return kRules[static_cast<int>(id)]; }

}  // namespace tso
