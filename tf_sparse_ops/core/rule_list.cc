#include "tf_sparse_ops/core/rule_list.h"

namespace tso {
namespace {

std::string Quoted(std::string_view word) {
  return word.empty() ? "null" : '"' + std::string(word) + '"';
}

std::string Field(std::string_view name, const std::string& value) {
  return Quoted(name) + ":" + value;
}

std::string Field(std::string_view name, bool value) {
  return Field(name, std::string(value ? "true" : "false"));
}

void Append(std::string& list, const std::string& item) {
  list += list.empty() ? item : "," + item;
}

std::string ToJson(const RuleInfo& rule) {
  const Signature& signature = rule.signature;
  std::string variables, flags, fields;
  std::string_view gradient;
  for (int i = 0; i < CountWords(signature.inputs); ++i) {
    const std::string_view name = Word(signature.inputs, i);
    if (i < rule.Variables()) Append(variables, Quoted(name));
    if (Signature::IsGradient(name)) gradient = name;
  }
  for (int i = 0; i < rule.flags; ++i) {
    Append(flags, Field(signature.FlagName(i), signature.FlagDefault(i)));
  }
  Append(fields, Field("variables", "[" + variables + "]"));
  Append(fields, Field("gradient", Quoted(gradient)));
  Append(fields, Field("flags", "{" + flags + "}"));
  Append(fields, Field("rate", Quoted(rule.rate < 0 ? "" : signature.rate)));
  Append(fields, Field("by_rows", rule.by_rows));
  Append(fields, Field("uses_history", rule.uses_history));
  Append(fields, Field("sums_repeats", rule.sums_repeats));
  return "{" + fields + "}";
}

}  // namespace

std::string DescribeRules() {
  std::string rules;
  for (const RuleInfo& rule : kRules) Append(rules, Field(rule.name, ToJson(rule)));
  return "{" + rules + "}";
}

}  // namespace tso
