#include "tf_sparse_ops/core/update_spec.h"

#include <algorithm>

#include "tf_sparse_ops/core/bag_spec.h"
#include "tf_sparse_ops/core/fields.h"

namespace tso {
namespace {

Status Require(const FindArray& find, std::string_view name, const Array** array) {
  *array = find(name);
  return *array ? Status{} : InvalidArgument("The update needs ", name, ".");
}

Status BindScalar(std::string_view name, const Array& array, Buffer* scalar) {
  *scalar = array.buffer;
  return CheckShape(name, array.shape, {}, "a scalar");
}

Status CheckRowSlot(const UpdateSpec& spec, std::string_view name, const Array& slot,
                    const Shape& parent, const UpdateJob& job) {
  const Region& region = job.region;
  TSO_RETURN_IF_ERROR(spec.rule->row_state == RowState::kSteps
                          ? CheckDType(name, slot.buffer.dtype, DType::kDouble)
                          : CheckCompanion(name, slot.buffer.dtype, job.var.dtype));
  if (!region.gathered && parent.empty()) return CheckShape(name, slot.shape, {}, "var");
  if (!spec.slots_like_parent) {
    const int64_t rows = job.slot_indices.data ? job.slot_rows : region.ids;
    return CheckShape(name, slot.shape, {rows}, "one number per row of the region");
  }
  const std::vector<int64_t>& axes = spec.region.index_axes;
  if (!(axes.empty() || axes == Shape{0}) || region.coordinates != 1) {
    return InvalidArgument(name, " holds a number per row of var, so index_axes must be [0].");
  }
  return CheckShape(name, slot.shape, {parent[0]}, "one number per row of var");
}

// With `slot_indices`, the first slot tells how many rows the slots have, and so their `shape`.
Status BindSlotIndices(const UpdateSpec& spec, const FindArray& find, Shape* shape,
                       UpdateJob* job) {
  const Region& region = job->region;
  const Array *indices = find("slot_indices"), *first;
  if (!indices || spec.rule->Variables() == 1) return {};
  TSO_RETURN_IF_ERROR(Require(find, Word(spec.rule->signature.inputs, 1), &first));
  TSO_RETURN_IF_ERROR(CheckIsIds("slot_indices", indices->buffer.dtype));
  TSO_RETURN_IF_ERROR(CheckShape("slot_indices", indices->shape, {region.ids}, "the list of ids"));
  const int64_t width = spec.rule->slots > 0 ? region.outer.count * region.inner.count : 1;
  job->slot_rows = first->Count() / std::max<int64_t>(width, 1);
  if (spec.slots_like_parent || !region.gathered || job->slot_rows * width != first->Count() ||
      (job->slot_rows == 0 && region.Count() > 0)) {
    return InvalidArgument(
        "slot_indices needs indices, slot_layout=region, and slots with some "
        "rows of ",
        width, " elements, but one has shape ", first->shape, ".");
  }
  job->slot_indices = indices->buffer;
  *shape = first->shape;
  return {};
}

// With `splits`, the gradient has a row for each bag, which changes its `shape`.
Status BindGradientBags(const FindArray& find, Shape* shape, UpdateJob* job) {
  const Region& region = job->region;
  const Array* splits = find("splits");
  for (const char* name : {"weights", "clip_value"}) {
    if (!splits && find(name)) return InvalidArgument(name, " needs splits.");
  }
  if (!splits) return {};
  if (!region.gathered || region.outer.count > 1 || shape->empty() || (*shape)[0] != region.ids) {
    return InvalidArgument("splits needs indices that make the first axis of the region.");
  }
  TSO_RETURN_IF_ERROR(BindBags(*splits, find("weights"), region.ids, job->var.dtype, &job->bags));
  (*shape)[0] = job->bags.count;
  const Array* limit = find("clip_value");
  return limit ? BindScalar("clip_value", *limit, &job->clip_value) : Status{};
}

// With a sum, the gradient has the `shape` of the variable.
Status BindWholeGradient(const UpdateSpec& spec, const FindArray& find, Shape* shape,
                         UpdateJob* job) {
  const RegionSpec& region = spec.region;
  *shape = find("var")->shape;
  if (!job->region.gathered || region.index_axes != Shape{0} || !region.begin.empty() ||
      spec.var_shape || (*shape)[0] > INT32_MAX || find("splits") || find("clip_value")) {
    return InvalidArgument(kSum,
                           " needs indices that pick whole rows of var, which must have fewer than "
                           "2^31. It takes neither splits nor clip_value.");
  }
  job->grad_like_parent = true;
  return BindWeights(find("weights"), job->region.ids, job->var.dtype, &job->bags);
}

Status BindSlots(const UpdateSpec& spec, const FindArray& find, Shape shape, UpdateJob* job) {
  const RuleInfo& rule = *spec.rule;
  TSO_RETURN_IF_ERROR(BindSlotIndices(spec, find, &shape, job));
  const Shape& parent = spec.var_shape ? *spec.var_shape : find("var")->shape;
  for (int i = 1; i < rule.Variables(); ++i) {
    const std::string_view name = Word(rule.signature.inputs, i);
    const Array* slot;
    TSO_RETURN_IF_ERROR(Require(find, name, &slot));
    for (int earlier = 0; earlier < i; ++earlier) {
      const std::string_view other = Word(rule.signature.inputs, earlier);
      if (find(other) != slot) continue;
      return InvalidArgument(other, " and ", name,
                             " are the same variable; each needs one of its own.");
    }
    if (i > rule.slots) {
      job->row_slot = slot->buffer;
      return CheckRowSlot(spec, name, *slot, parent, *job);
    }
    job->slots[i - 1] = slot->buffer;
    TSO_RETURN_IF_ERROR(CheckCompanion(name, slot->buffer.dtype, job->var.dtype));
    TSO_RETURN_IF_ERROR(spec.slots_like_parent
                            ? CheckShape(name, slot->shape, parent, "var")
                            : CheckShape(name, slot->shape, shape, "the region"));
  }
  return {};
}

Status BindHistory(const FindArray& find, rules::History* bound) {
  const Array *history, *ratios;
  TSO_RETURN_IF_ERROR(Require(find, "history", &history));
  TSO_RETURN_IF_ERROR(Require(find, "ratios", &ratios));
  TSO_RETURN_IF_ERROR(CheckDType("history", history->buffer.dtype, DType::kDouble));
  TSO_RETURN_IF_ERROR(CheckDType("ratios", ratios->buffer.dtype, DType::kDouble));
  if (history->shape.size() != 2 || ratios->shape.size() != 1 || ratios->Count() == 0 ||
      history->Count() == 0 || history->shape[1] != rules::History::kFactors + ratios->Count()) {
    return InvalidArgument("history has shape ", history->shape, " and ratios has shape ",
                           ratios->shape, ", but [gaps,3+k] and [k] with k > 0 are needed.");
  }
  *bound = {history->buffer.As<double>(), ratios->buffer.As<double>(), history->shape[0],
            ratios->Count()};
  return {};
}

Status BindInputs(const UpdateSpec& spec, const FindArray& find, Shape shape, UpdateJob* job) {
  const RuleInfo& rule = *spec.rule;
  Arguments& arguments = job->arguments;
  Buffer* scalar = arguments.scalars;
  const Array* const sum = find(kSum);
  TSO_RETURN_IF_ERROR(sum ? BindWholeGradient(spec, find, &shape, job)
                          : BindGradientBags(find, &shape, job));
  std::string_view names = rule.signature.inputs;
  for (int i = 0; i < rule.Variables(); ++i) Take(names, ' ');
  while (!names.empty()) {
    const std::string_view name = Take(names, ' ');
    const Array* input;
    const bool is_sum = sum && Signature::IsGradient(name);
    if (is_sum && find(name)) return InvalidArgument(kSum, " takes the place of ", name, ".");
    TSO_RETURN_IF_ERROR(Require(find, is_sum ? kSum : name, &input));
    if (Signature::IsGradient(name)) {
      TSO_RETURN_IF_ERROR(CheckCompanion(name, input->buffer.dtype, job->var.dtype));
      TSO_RETURN_IF_ERROR(CheckShape(name, input->shape, shape, "the region"));
      job->grad = input->buffer;
    } else {
      TSO_RETURN_IF_ERROR(BindScalar(name, *input, scalar++));
    }
  }
  if (const Array* decay = find("weight_decay")) {
    TSO_RETURN_IF_ERROR(BindScalar("weight_decay", *decay, &arguments.weight_decay));
  }
  if (const Array* step = find("rounding_step")) {
    TSO_RETURN_IF_ERROR(CheckIsIds("rounding_step", step->buffer.dtype));
    TSO_RETURN_IF_ERROR(BindScalar("rounding_step", *step, &job->rounding.step));
    job->rounding.seed = spec.rounding_seed;
  }
  std::copy_n(spec.flags, kMaxFlags, arguments.flags);
  return rule.uses_history ? BindHistory(find, &arguments.history) : Status{};
}

}  // namespace

bool IsIdle(const UpdateSpec& spec, const FindArray& find) {
  const Array* history = spec.rule->uses_history ? find("history") : nullptr;
  return history && history->Count() == 0 && !spec.rule->has_gradient;
}

Status BindRegion(const UpdateSpec& spec, const FindArray& find, UpdateJob* job, Shape* shape) {
  const Array* var;
  TSO_RETURN_IF_ERROR(Require(find, "var", &var));
  if (!IsFloat(var->buffer.dtype)) return CheckDType("var", var->buffer.dtype, DType::kFloat);
  RegionSpec region = spec.region;
  region.by_rows = spec.rule->by_rows;
  if (const Array* indices = find("indices")) {
    TSO_RETURN_IF_ERROR(CheckIsIds("indices", indices->buffer.dtype));
    region.indices_shape = indices->shape;
    job->indices = indices->buffer;
  }
  Shape parent = var->shape;
  if (spec.var_shape) {
    const Shape& wanted = *spec.var_shape;
    RegionSpec reshape;
    reshape.region_shape = wanted;
    if (std::count(wanted.begin(), wanted.end(), -1) ||
        !RegionShape(var->shape, reshape, &parent).ok()) {
      return InvalidArgument("var has shape ", var->shape, ", which var_shape = ", wanted,
                             " does not fit.");
    }
  }
  job->rule = spec.rule->id;
  job->var = var->buffer;
  job->slots_like_parent = spec.slots_like_parent;
  job->skip_bad_ids = spec.skip_bad_ids;
  return ResolveRegion(parent, region, &job->region, shape);
}

Status BindUpdate(const UpdateSpec& spec, const FindArray& find, UpdateJob* job, Shape* shape) {
  TSO_RETURN_IF_ERROR(BindRegion(spec, find, job, shape));
  TSO_RETURN_IF_ERROR(BindSlots(spec, find, *shape, job));
  return BindInputs(spec, find, *shape, job);
}

Status BindNorms(const Shape& rows, const Arrays& inputs, const Array& norms,
                 std::vector<UpdateJob>* jobs) {
  if (inputs.size() != 4 * rows.size() || norms.Count() != static_cast<int64_t>(rows.size())) {
    return InvalidArgument("Each of the ", rows.size(), " norms needs four inputs and a result.");
  }
  TSO_RETURN_IF_ERROR(CheckDType("The result", norms.buffer.dtype, DType::kDouble));
  UpdateSpec spec;
  spec.rule = &InfoOf(RuleId::kAdd);
  spec.region.index_axes = {0};
  spec.skip_bad_ids = true;
  for (size_t i = 0; i < rows.size(); ++i) {
    const Array& grad = inputs[4 * i];
    TSO_RETURN_IF_ERROR(CheckDType("grad", grad.buffer.dtype, ArithmeticType(grad.buffer.dtype)));
    int64_t elements;
    if (grad.shape.size() != 2 || rows[i] < 0 ||
        __builtin_mul_overflow(rows[i], grad.shape[1], &elements)) {
      return InvalidArgument("grad has shape ", grad.shape, ", which fits no table of ", rows[i],
                             " rows.");
    }
    const Array table{{nullptr, grad.buffer.dtype}, {rows[i], grad.shape[1]}};
    const auto find = [&](std::string_view name) -> const Array* {
      const int place = FindWord("grad indices splits weights", name);
      if (place < 0) return name == "var" ? &table : nullptr;
      const Array& input = inputs[4 * i + place];
      return name == "weights" && input.shape == Shape{0} ? nullptr : &input;
    };
    Shape shape;
    TSO_RETURN_IF_ERROR(BindUpdate(spec, find, &jobs->emplace_back(), &shape));
    jobs->back().norm = {norms.buffer.As<double>() + i, DType::kDouble};
  }
  return {};
}

}  // namespace tso
