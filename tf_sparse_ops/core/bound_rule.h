// A rule with its hyperparameters and weight decay bound, in the one form that traversals call.
#pragma once

#include <type_traits>
#include <utility>

#include "tf_sparse_ops/core/job.h"

namespace tso {

template <typename Rule, typename = void>
constexpr bool kHasCommonCase = false;
template <typename Rule>
constexpr bool kHasCommonCase<Rule, std::void_t<decltype(&Rule::IsCommonCase)>> = true;

template <template <typename> class RuleTemplate, typename RealType>
struct BoundRule {
  using Real = RealType;
  using Rule = RuleTemplate<Real>;
  static constexpr int kSlots = Rule::kSlots;
  static constexpr bool kByRows = Describe<Rule>().by_rows;
  static constexpr bool kNeedsSquares = kRowStateOf<Rule> == RowState::kSquares;
  static constexpr bool kHasGradient = Describe<Rule>().has_gradient;
  static constexpr int kScalars = Describe<Rule>().scalars;
  static constexpr int kFlags = Describe<Rule>().flags;
  static constexpr int kRate = Describe<Rule>().rate;
  static_assert(kSlots <= kMaxSlots && kScalars <= kMaxScalars && kFlags <= kMaxFlags);

  Rule rule;
  Real decay = 0;

  TSO_HOST_DEVICE explicit BoundRule(const Arguments& arguments)
      : rule(Make(arguments, std::make_index_sequence<kScalars>(),
                  std::make_index_sequence<kFlags>())) {
    if constexpr (kRate >= 0) {
      const Buffer& weight_decay = arguments.weight_decay;
      if (weight_decay.data) decay = weight_decay.Get(0) * arguments.scalars[kRate].Get(0);
    }
    if constexpr (kUsesHistory<Rule>) rule.history = arguments.history;
  }

  TSO_HOST_DEVICE int64_t Passes([[maybe_unused]] double context) const {
    if constexpr (kByRows) {
      return rule.Passes(context);
    } else {
      return 1;
    }
  }

  TSO_HOST_DEVICE auto At([[maybe_unused]] double context, [[maybe_unused]] int64_t pass) const {
    if constexpr (kByRows) {
      return rule.At(context, pass);
    } else {
      return rule;
    }
  }

  // Decays one weight and updates it. `element` comes from At. Unused slots are left alone.
  template <typename Element>
  TSO_HOST_DEVICE void Apply(const Element& element, Real& var, Real (&slots)[kMaxSlots],
                             Real grad) const {
    // Multiplying by 1 - decay instead would round a small rate of decay by a percent or more.
    if constexpr (kRate >= 0) var -= decay == 0 ? 0 : var * decay;
    Call(element, var, slots, grad, std::make_index_sequence<kSlots>());
  }

 private:
  template <typename Element, size_t... kSlot>
  TSO_HOST_DEVICE static void Call(const Element& element, Real& var,
                                   [[maybe_unused]] Real (&slots)[kMaxSlots], Real grad,
                                   std::index_sequence<kSlot...>) {
    element(var, slots[kSlot]..., grad);
  }

  template <size_t... kScalar, size_t... kFlag>
  TSO_HOST_DEVICE static Rule Make([[maybe_unused]] const Arguments& arguments,
                                   std::index_sequence<kScalar...>, std::index_sequence<kFlag...>) {
    return Rule(arguments.scalars[kScalar].Get(0)..., arguments.flags[kFlag]...);
  }
};

template <typename T>
struct Tag {
  using Type = T;
};

// Returns visit(Tag<BoundRule<the rule `id`, Real>>()).
template <typename Real, typename Visitor>
auto VisitRule(RuleId id, Visitor visit) {
  switch (id) {
#define TSO_RULE_CASE(Name) \
  case RuleId::k##Name:     \
    return visit(Tag<BoundRule<rules::Name, Real>>());
    TSO_FOR_EACH_RULE(TSO_RULE_CASE)
#undef TSO_RULE_CASE
    case RuleId::kCount:
      break;
  }
  __builtin_unreachable();
}

}  // namespace tso
