// The kernels that run rules. They lock the variables, and leave all checks to core/update_spec.h.
#include <algorithm>
#include <memory>
#include <mutex>

#include "tf_sparse_ops/core/call.h"
#include "tf_sparse_ops/kernels/slice_kernel.h"
#include "tf_sparse_ops/kernels/variables.h"

namespace tso {
namespace {

constexpr std::string_view kApplyPrefix = "ResourceSliceApply";

// Gives each variable a buffer of its own if `writes`, and appends its array.
absl::Status AppendVariables(const LockedVariables& variables, bool writes, Device& device,
                             Arrays* arrays) {
  for (int i = 0; i < variables.size(); ++i) {
    TF_RETURN_IF_ERROR(ToArray(variables.Name(i), variables[i], &arrays->emplace_back()));
    if (writes) TF_RETURN_IF_ERROR(device.Unshare(&variables[i]));
    arrays->back().buffer = ToBuffer(variables[i]);
  }
  return absl::OkStatus();
}

// An op that runs one rule, and names its inputs as the rule does.
class RuleKernel : public SliceKernel {
 public:
  RuleKernel(OpKernelConstruction* context, const RuleInfo& rule, std::string_view more_inputs)
      : SliceKernel(context, CountWords(rule.signature.inputs) + CountWords(more_inputs)),
        names_(std::string(rule.signature.inputs) + (more_inputs.empty() ? "" : " ") +
               std::string(more_inputs) + " begin end strides indices weight_decay") {
    spec_.rule = &rule;
  }

 protected:
  // Lists an array for each input. Slots that were not locked get empty ones.
  absl::Status Gather(OpKernelContext* context, const LockedVariables& variables, bool writes,
                      Device& device, UpdateSpec* spec, Arrays* arrays) const {
    *spec = spec_;
    spec->skip_bad_ids = device.ignores_bad_ids();
    TF_RETURN_IF_ERROR(ReadRegion(context, &spec->region));
    TF_RETURN_IF_ERROR(AppendVariables(variables, writes, device, arrays));
    arrays->resize(spec_.rule->Variables());
    for (int i = arrays->size(); i < num_inputs(); ++i) {
      TF_RETURN_IF_ERROR(ToArray(Word(names_, i), context->input(i), &arrays->emplace_back()));
    }
    return absl::OkStatus();
  }

  FindArray Among(const Arrays& arrays) const {
    return [&](std::string_view name) -> const Array* {
      const int place = FindWord(names_, name);
      return place >= 0 && place < num_inputs() ? &arrays[place] : nullptr;
    };
  }

  const std::string names_;
  UpdateSpec spec_;
};

// Serves every ResourceSliceApply* op.
class Apply : public RuleKernel {
 public:
  explicit Apply(OpKernelConstruction* context)
      : RuleKernel(context, *FindRule(context->def().op().substr(kApplyPrefix.size())), "") {
    std::string layout;
    OP_REQUIRES_OK(context, context->GetAttr("slot_layout", &layout));
    spec_.slots_like_parent = layout == "parent";
    for (int i = 0; i < spec_.rule->flags; ++i) {
      const std::string flag(spec_.rule->signature.FlagName(i));
      OP_REQUIRES_OK(context, context->GetAttr(flag, &spec_.flags[i]));
    }
  }

  absl::Status Run(OpKernelContext* context, Device& device) override {
    LockedVariables variables(names_, /*exclusive=*/true);
    TF_RETURN_IF_ERROR(variables.Lock(context, spec_.rule->Variables()));
    UpdateSpec spec;
    Arrays arrays;
    UpdateJob job;
    Shape shape;
    TF_RETURN_IF_ERROR(Gather(context, variables, /*writes=*/true, device, &spec, &arrays));
    TF_RETURN_IF_ERROR(ToAbsl(BindUpdate(spec, Among(arrays), &job, &shape)));
    return device.Run(std::vector{job});
  }
};

// ResourceSliceAdamCatchUp, and the op that outputs the rows and writes nothing.
class CatchUp : public RuleKernel {
 public:
  explicit CatchUp(OpKernelConstruction* context)
      : RuleKernel(context, InfoOf(RuleId::kAdamCatchUp), "history ratios") {
    OP_REQUIRES_OK(context, context->GetAttr("dtype", &dtype_));
    spec_.slots_like_parent = true;
  }

  absl::Status Run(OpKernelContext* context, Device& device) override {
    const bool reads = num_outputs() == 1;
    const bool idle = context->input(FindWord(names_, "history")).NumElements() == 0;
    LockedVariables variables(names_, /*exclusive=*/!reads);
    TF_RETURN_IF_ERROR(variables.Lock(context, idle ? 1 : spec_.rule->Variables()));
    TF_RETURN_IF_ERROR(CheckDType("var", variables[0].dtype(), dtype_));
    if (idle) return reads ? Output(context, device, variables[0]) : absl::OkStatus();

    UpdateSpec spec;
    Arrays arrays;
    UpdateJob job;
    Shape shape;
    TF_RETURN_IF_ERROR(Gather(context, variables, /*writes=*/!reads, device, &spec, &arrays));
    TF_RETURN_IF_ERROR(ToAbsl(BindUpdate(spec, Among(arrays), &job, &shape)));
    if (reads) {
      Tensor* output;
      TF_RETURN_IF_ERROR(AllocateOutput(context, shape, &output));
      if (output->NumElements() == 0) return device.CheckIds(job.region, job.indices);
      job.preview = ToBuffer(*output);
    }
    return device.Run(std::vector{job});
  }

 private:
  DataType dtype_;
};

// The descriptions are an input and not an attribute, because eager mode takes two long string
// attributes for equal if they start and end alike.
class UpdateMany : public DeviceKernel {
 public:
  explicit UpdateMany(OpKernelConstruction* context) : DeviceKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("N", &variables_));
  }

  absl::Status Run(OpKernelContext* context, Device& device) override {
    std::shared_ptr<const Parsed> call;
    TF_RETURN_IF_ERROR(Parse(context->input(num_inputs() - 1), &call));
    Arrays variables(variables_), inputs;
    for (int i = variables_; i < num_inputs() - 1; ++i) {
      TF_RETURN_IF_ERROR(ToArray("An input", context->input(i), &inputs.emplace_back()));
    }
    // An idle catch-up must not wait for a lock, nor copy a table that is being read.
    const auto is_idle = [&](const UpdateLine& line) {
      return IsIdle(line.spec(), line.Among(variables, inputs));
    };
    if (std::all_of(call->lines.begin(), call->lines.end(), is_idle)) return absl::OkStatus();

    LockedVariables locked(/*names=*/"", /*exclusive=*/true);
    TF_RETURN_IF_ERROR(locked.Lock(context, variables_));
    variables.clear();
    TF_RETURN_IF_ERROR(AppendVariables(locked, /*writes=*/true, device, &variables));
    std::vector<UpdateJob> jobs;
    TF_RETURN_IF_ERROR(ToAbsl(BindCall(call->lines, variables, inputs, &jobs)));
    return device.Run(jobs);
  }

 private:
  struct Parsed {
    std::string text;
    std::vector<UpdateLine> lines;
  };

  // In a graph the text is the same on every step, so the last one is kept.
  absl::Status Parse(const Tensor& updates, std::shared_ptr<const Parsed>* call) {
    Parsed parsed{JoinLines(updates), {}};
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!last_ || last_->text != parsed.text) {
      const int inputs = num_inputs() - 1 - variables_;
      TF_RETURN_IF_ERROR(ToAbsl(ParseCall(parsed.text, variables_, inputs, &parsed.lines)));
      last_ = std::make_shared<const Parsed>(std::move(parsed));
    }
    *call = last_;
    return absl::OkStatus();
  }

  int variables_;
  std::mutex mutex_;
  std::shared_ptr<const Parsed> last_;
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
    RegisterKernels(std::string(kApplyPrefix).append(rule.name), "T", HostInputs(rule),
                    Create<Apply>);
  }
  for (const char* op : {"ResourceSliceAdamCatchUp", "ResourceSliceReadAdamCatchUp"}) {
    RegisterKernels(op, "dtype", HostInputs(InfoOf(RuleId::kAdamCatchUp)), Create<CatchUp>);
  }
  RegisterKernels("ResourceSliceUpdateMany", /*type_attr=*/nullptr, "variables updates",
                  Create<UpdateMany>, {tensorflow::DT_INVALID});
  return true;
}();

}  // namespace
}  // namespace tso
