#include "tf_sparse_ops/core/call.h"

#include <algorithm>
#include <array>

#include "tf_sparse_ops/core/fields.h"

namespace tso {
namespace {

Status ParseList(std::string_view name, std::string_view text, std::vector<int64_t>* numbers) {
  numbers->clear();
  while (!text.empty()) {
    TSO_RETURN_IF_ERROR(ParseNumber(name, Take(text, ','), &numbers->emplace_back()));
  }
  return {};
}

// A clock is a history with one more line: step, epsilon, 0, and the ratios.
constexpr std::string_view kClockParts = "history step epsilon ratios";

bool IsClock(const Array& array) {
  return array.buffer.dtype == DType::kDouble && array.shape.size() == 2 && array.shape[0] > 0 &&
         array.shape[1] > rules::History::kFactors;
}

std::array<Array, 4> SplitClock(const Array& clock) {
  constexpr int kFactors = rules::History::kFactors;
  const int64_t gaps = clock.shape[0] - 1, width = clock.shape[1];
  const auto last = [&](int64_t column) {
    return Buffer{clock.buffer.As<double>() + gaps * width + column, DType::kDouble};
  };
  return {Array{clock.buffer, {gaps, width}}, Array{last(0), {}}, Array{last(1), {}},
          Array{last(kFactors), {width - kFactors}}};
}

// A sum is cleared whenever that suits the device, so nothing else in its call may use it.
Status CheckSumsAreApart(const std::vector<UpdateJob>& jobs) {
  for (const UpdateJob& owner : jobs) {
    if (!owner.grad_like_parent || !owner.grad.data) continue;
    int uses = 0;
    for (const UpdateJob& job : jobs) {
      for (const Buffer& array : {job.var, job.row_slot, job.grad}) {
        uses += array.data == owner.grad.data;
      }
      for (const Buffer& slot : job.slots) uses += slot.data == owner.grad.data;
    }
    if (uses > 1) return InvalidArgument("A ", kSum, " must have no other use in its call.");
  }
  return {};
}

}  // namespace

Status UpdateLine::Parse(std::string_view text, int64_t variables, int64_t inputs) {
  const std::string_view name = Take(text, ' ');
  spec_.rule = FindRule(name);
  if (!spec_.rule) return InvalidArgument("There is no rule \"", name, "\".");
  for (int i = 0; i < spec_.rule->flags; ++i) spec_.flags[i] = spec_.rule->signature.FlagDefault(i);
  operands_.reserve(CountWords(text));
  while (!text.empty()) {
    std::string_view value = Take(text, ' ');
    const std::string_view field = Take(value, '=');
    TSO_RETURN_IF_ERROR(ParseField(field, value, variables, inputs));
  }
  const auto has = [&](auto test) { return std::any_of(operands_.begin(), operands_.end(), test); };
  const auto is_clock = [](const Operand& one) { return one.name == "clock"; };
  const auto is_part = [](const Operand& one) { return FindWord(kClockParts, one.name) >= 0; };
  if (has(is_clock) && (has(is_part) || !spec_.rule->uses_history)) {
    return InvalidArgument("clock is only for a catch-up, in place of ", kClockParts, ".");
  }
  return {};
}

Status UpdateLine::ParseField(std::string_view name, std::string_view value, int64_t variables,
                              int64_t inputs) {
  RegionSpec& region = spec_.region;
  if (name == "begin") return ParseList(name, value, &region.begin);
  if (name == "end") return ParseList(name, value, &region.end);
  if (name == "strides") return ParseList(name, value, &region.strides);
  if (name == "index_axes") return ParseList(name, value, &region.index_axes);
  if (name == "index_position") return ParseNumber(name, value, &region.index_position);
  if (name == "rounding_seed") return ParseNumber(name, value, &spec_.rounding_seed);
  if (name == "region_shape") return ParseList(name, value, &region.region_shape.emplace());
  if (name == "var_shape") return ParseList(name, value, &spec_.var_shape.emplace());
  if (name == "slot_layout") {
    return ParseChoice(name, value, "region", "parent", &spec_.slots_like_parent);
  }
  if (name == "bad_indices_policy") {
    return ParseChoice(name, value, "DEFAULT", "IGNORE", &spec_.skip_bad_ids);
  }
  const RuleInfo& rule = *spec_.rule;
  for (int i = 0; i < rule.flags; ++i) {
    if (name != rule.signature.FlagName(i)) continue;
    return ParseChoice(name, value, "false", "true", &spec_.flags[i]);
  }

  const bool is_sum = name == kSum && rule.has_gradient;
  const int input = FindWord(rule.signature.inputs, name);
  if (input < 0 && !is_sum && FindWord(kOtherInputs, name) < 0) {
    return InvalidArgument(rule.name, " takes no \"", name, "\".");
  }
  Operand operand{std::string(name), is_sum || (input >= 0 && input < rule.Variables()), 0};
  TSO_RETURN_IF_ERROR(ParsePlace(name, value, operand.is_variable ? variables : inputs,
                                 operand.is_variable ? "variables" : "inputs", &operand.place));
  operands_.push_back(std::move(operand));
  return {};
}

FindArray UpdateLine::Among(const Arrays& variables, const Arrays& inputs) const {
  const auto named = [&](std::string_view name) -> const Array* {
    for (const Operand& operand : operands_) {
      if (operand.name == name) return &(operand.is_variable ? variables : inputs)[operand.place];
    }
    return nullptr;
  };
  const Array* clock = named("clock");
  if (!clock || !IsClock(*clock)) return named;
  return [named, parts = SplitClock(*clock)](std::string_view name) {
    const int place = FindWord(kClockParts, name);
    return place >= 0 ? &parts[place] : named(name);
  };
}

Status ParseCall(std::string_view text, int64_t variables, int64_t inputs,
                 std::vector<UpdateLine>* lines) {
  lines->reserve(std::count(text.begin(), text.end(), '\n') + 1);
  while (!text.empty()) {
    TSO_RETURN_IF_ERROR(lines->emplace_back().Parse(Take(text, '\n'), variables, inputs));
  }
  return {};
}

Status BindCall(const std::vector<UpdateLine>& lines, const Arrays& variables, const Arrays& inputs,
                std::vector<UpdateJob>* jobs) {
  jobs->reserve(lines.size());
  for (const UpdateLine& line : lines) {
    const FindArray find = line.Among(variables, inputs);
    if (const Array* clock = find("clock"); clock && !IsClock(*clock)) {
      return InvalidArgument("clock has shape ", clock->shape, " and dtype ",
                             NameOf(clock->buffer.dtype),
                             ", but [1+gaps,3+k] doubles with k > 0 are needed.");
    }
    if (IsIdle(line.spec(), find)) continue;
    Shape shape;
    Status status = BindUpdate(line.spec(), find, &jobs->emplace_back(), &shape);
    if (status.ok()) continue;
    if (lines.size() > 1) status.message += " This is update " + ToText(&line - &lines[0]) + ".";
    return status;
  }
  return CheckSumsAreApart(*jobs);
}

}  // namespace tso
