// The kernels that run a rule. One class serves every ResourceSliceApply* op.
#include "tf_sparse_ops/kernels/slice_kernel.h"
#include "tf_sparse_ops/kernels/variables.h"

namespace tso {
namespace {

class RuleKernel : public SliceKernel {
 public:
  RuleKernel(OpKernelConstruction* context, const RuleInfo& rule, int first_region_input)
      : SliceKernel(context, first_region_input, rule.by_rows), rule_(rule) {
    std::vector<int64_t> axes;
    OP_REQUIRES_OK(context, context->GetAttr("index_axes", &axes));
    indexes_rows_only_ = axes.empty() || axes == std::vector<int64_t>{0};
  }

 protected:
  // Checks the slots and the hyperparameters, and fills in all of `job` but its variables.
  absl::Status Describe(OpKernelContext* context, const LockedVariables& variables,
                        const Shape& parent, Selection* selection, UpdateJob* job) const {
    TF_RETURN_IF_ERROR(Select(context, parent, variables[0].dtype(), selection));
    job->rule = rule_.id;
    job->region = selection->region;
    job->indices = selection->indices;
    job->slots_like_parent = slots_like_parent_;

    for (int i = 1; i <= rule_.slots; ++i) {
      const std::string name = variables.Name(i);
      TF_RETURN_IF_ERROR(CheckCompanion(name, variables[i].dtype(), variables[0].dtype()));
      TF_RETURN_IF_ERROR(slots_like_parent_
                             ? CheckShape(name, variables[i], parent, "var")
                             : CheckShape(name, variables[i], selection->shape, "the region"));
    }
    if (rule_.by_rows) TF_RETURN_IF_ERROR(CheckRowSlot(variables, parent, selection->region));

    Buffer* scalar = job->arguments.scalars;
    for (int i = rule_.Variables(); i < CountWords(rule_.signature.inputs); ++i) {
      const std::string name(Word(rule_.signature.inputs, i));
      if (Signature::IsGradient(name)) {
        TF_RETURN_IF_ERROR(CheckCompanion(name, context->input_dtype(i), variables[0].dtype()));
        TF_RETURN_IF_ERROR(CheckShape(name, context->input(i), selection->shape, "the region"));
        job->grad = ToBuffer(context->input(i));
      } else {
        TF_RETURN_IF_ERROR(CheckShape(name, context->input(i), {}, "a scalar"));
        *scalar++ = ToBuffer(context->input(i));
      }
    }
    return absl::OkStatus();
  }

  absl::Status RunJob(const LockedVariables& variables, UpdateJob& job, Device& device) const {
    for (int i = 0; i < rule_.Variables(); ++i) {
      if (!job.preview.data) TF_RETURN_IF_ERROR(device.Unshare(&variables[i]));
      Buffer& buffer = i == 0 ? job.var : (i <= rule_.slots ? job.slots[i - 1] : job.row_slot);
      buffer = ToBuffer(variables[i]);
    }
    return device.Run(job);
  }

  const RuleInfo& rule_;
  bool slots_like_parent_ = true;

 private:
  absl::Status CheckRowSlot(const LockedVariables& variables, const Shape& parent,
                            const Region& region) const {
    const int i = rule_.Variables() - 1;
    const std::string name = variables.Name(i);
    TF_RETURN_IF_ERROR(rule_.HasOp()
                           ? CheckCompanion(name, variables[i].dtype(), variables[0].dtype())
                           : CheckDType(name, variables[i].dtype(), tensorflow::DT_DOUBLE));
    if (!region.gathered && parent.empty()) return CheckShape(name, variables[i], {}, "var");
    if (!slots_like_parent_) {
      return CheckShape(name, variables[i], {region.ids}, "one number per row of the region");
    }
    if (!indexes_rows_only_ || region.coordinates != 1) {
      return absl::InvalidArgumentError(
          absl::StrCat(name, " holds a number per row of var, so index_axes must be [0]."));
    }
    return CheckShape(name, variables[i], {parent[0]}, "one number per row of var");
  }

  bool indexes_rows_only_;
};

const RuleInfo& RuleOfOp(const std::string& op) {
  return *std::find_if(std::begin(kRules), std::end(kRules), [&](const RuleInfo& rule) {
    return op == "ResourceSliceApply" + std::string(rule.signature.name);
  });
}

class Apply : public RuleKernel {
 public:
  explicit Apply(OpKernelConstruction* context) : Apply(context, RuleOfOp(context->def().op())) {}

  absl::Status Run(OpKernelContext* context, Device& device) override {
    LockedVariables variables(rule_.signature.inputs, /*exclusive=*/true);
    TF_RETURN_IF_ERROR(variables.Lock(context, rule_.Variables()));
    Selection selection;
    UpdateJob job;
    TF_RETURN_IF_ERROR(
        Describe(context, variables, ToShape(variables[0].shape()), &selection, &job));
    const Tensor& weight_decay = context->input(num_inputs() - 1);
    TF_RETURN_IF_ERROR(CheckShape("weight_decay", weight_decay, {}, "a scalar"));
    job.arguments.weight_decay = ToBuffer(weight_decay);
    std::copy_n(flags_, kMaxFlags, job.arguments.flags);
    return RunJob(variables, job, device);
  }

 private:
  Apply(OpKernelConstruction* context, const RuleInfo& rule)
      : RuleKernel(context, rule, CountWords(rule.signature.inputs)) {
    std::string layout;
    OP_REQUIRES_OK(context, context->GetAttr("slot_layout", &layout));
    slots_like_parent_ = layout == "parent";
    for (int i = 0; i < rule.flags; ++i) {
      const std::string flag(Word(rule.signature.flags, i));
      OP_REQUIRES_OK(context, context->GetAttr(flag.substr(0, flag.find('=')), &flags_[i]));
    }
  }

  bool flags_[kMaxFlags] = {};
};

// ResourceSliceAdamCatchUp, and the twin that outputs the rows and writes nothing.
class CatchUp : public RuleKernel {
 public:
  explicit CatchUp(OpKernelConstruction* context)
      : RuleKernel(context, InfoOf(RuleId::kAdamCatchUp), kRatios + 1) {
    OP_REQUIRES_OK(context, context->GetAttr("dtype", &dtype_));
  }

  absl::Status Run(OpKernelContext* context, Device& device) override {
    const bool reads = num_outputs() == 1;
    const Tensor &history = context->input(kHistory), &ratios = context->input(kRatios);
    const bool idle = history.NumElements() == 0;
    LockedVariables variables(rule_.signature.inputs, /*exclusive=*/!reads);
    TF_RETURN_IF_ERROR(variables.Lock(context, idle ? 1 : rule_.Variables()));
    TF_RETURN_IF_ERROR(CheckDType("var", variables[0].dtype(), dtype_));
    if (idle) return reads ? Output(context, device, variables[0]) : absl::OkStatus();

    if (history.dims() != 2 || ratios.dims() != 1 || ratios.NumElements() == 0 ||
        history.dim_size(1) != rules::History::kFactors + ratios.NumElements()) {
      return ToAbsl(InvalidArgument("history has shape ", ToShape(history.shape()),
                                    " and ratios has shape ", ToShape(ratios.shape()),
                                    ", but [gaps,3+k] and [k] with k > 0 are needed."));
    }
    Selection selection;
    UpdateJob job;
    TF_RETURN_IF_ERROR(
        Describe(context, variables, ToShape(variables[0].shape()), &selection, &job));
    job.arguments.history = {ToBuffer(history).As<double>(), ToBuffer(ratios).As<double>(),
                             history.dim_size(0), ratios.NumElements()};
    if (reads) {
      Tensor* output;
      TF_RETURN_IF_ERROR(AllocateOutput(context, selection.shape, &output));
      if (output->NumElements() == 0) return device.CheckIds(job.region, job.indices);
      job.preview = ToBuffer(*output);
    }
    return RunJob(variables, job, device);
  }

 private:
  static constexpr int kHistory = 6, kRatios = 7;
  DataType dtype_;
};

class AverageCatchUp : public RuleKernel {
 public:
  explicit AverageCatchUp(OpKernelConstruction* context)
      : AverageCatchUp(context, InfoOf(RuleId::kAverageCatchUp)) {}

  absl::Status Run(OpKernelContext* context, Device& device) override {
    LockedVariables variables(rule_.signature.inputs, /*exclusive=*/true);
    TF_RETURN_IF_ERROR(variables.Lock(context, rule_.Variables()));
    const int64_t rows = variables[1].NumElements(), count = variables[0].NumElements();
    if (rows == 0 || count % rows != 0) {
      return ToAbsl(InvalidArgument("var has ", count, " elements, which do not make the ", rows,
                                    " rows that row_step has numbers for."));
    }
    Selection selection;
    UpdateJob job;
    TF_RETURN_IF_ERROR(Describe(context, variables, {rows, count / rows}, &selection, &job));
    return RunJob(variables, job, device);
  }

 private:
  AverageCatchUp(OpKernelConstruction* context, const RuleInfo& rule)
      : RuleKernel(context, rule, CountWords(rule.signature.inputs)) {}
};

std::string HostInputs(const RuleInfo& rule) {
  std::string names = "begin end strides";
  for (int i = 0; i < rule.Variables(); ++i) {
    names += " " + std::string(Word(rule.signature.inputs, i));
  }
  return names;
}

[[maybe_unused]] const bool kRegistered = [] {
  for (const RuleInfo& rule : kRules) {
    if (!rule.HasOp()) continue;
    RegisterKernels("ResourceSliceApply" + std::string(rule.signature.name), "T", HostInputs(rule),
                    Create<Apply>);
  }
  for (const char* op : {"ResourceSliceAdamCatchUp", "ResourceSliceReadAdamCatchUp"}) {
    RegisterKernels(op, "dtype", HostInputs(InfoOf(RuleId::kAdamCatchUp)), Create<CatchUp>);
  }
  RegisterKernels("ResourceSliceAverageCatchUp", "T", HostInputs(InfoOf(RuleId::kAverageCatchUp)),
                  Create<AverageCatchUp>);
  return true;
}();

}  // namespace
}  // namespace tso
