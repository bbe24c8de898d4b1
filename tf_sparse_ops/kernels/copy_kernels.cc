// The kernels that read, assign and scatter a region.
#include "tf_sparse_ops/kernels/slice_kernel.h"
#include "tf_sparse_ops/kernels/variables.h"

namespace tso {
namespace {

// Adds `value` to the region of `parent` if `sign` is 1, and subtracts it if -1.
absl::Status Accumulate(int sign, const Selection& selection, const Tensor& value,
                        const Tensor& parent, Device& device) {
  if (tensorflow::DataTypeIsInteger(parent.dtype())) {
    return device.Run(CopyJob{selection.region, selection.indices, ToBuffer(parent),
                              ToBuffer(value), /*to_parent=*/true, /*skip_bad_ids=*/false, sign});
  }
  UpdateJob job;
  job.rule = sign > 0 ? RuleId::kAdd : RuleId::kSubtract;
  job.region = selection.region;
  job.indices = selection.indices;
  job.var = ToBuffer(parent);
  job.grad = ToBuffer(value);
  job.skip_bad_ids = device.ignores_bad_ids();
  return device.Run(std::vector{job});
}

class ResourceRead : public SliceKernel {
 public:
  explicit ResourceRead(OpKernelConstruction* context) : SliceKernel(context, 1) {}

  absl::Status Run(OpKernelContext* context, Device& device) override {
    LockedVariables variables("var", /*exclusive=*/false);
    TF_RETURN_IF_ERROR(variables.Lock(context, 1));
    TF_RETURN_IF_ERROR(CheckDType("var", variables[0].dtype(), output_type(0)));
    return Output(context, device, variables[0]);
  }
};

class TensorRead : public SliceKernel {
 public:
  explicit TensorRead(OpKernelConstruction* context) : SliceKernel(context, 1) {}

  absl::Status Run(OpKernelContext* context, Device& device) override {
    return Output(context, device, context->input(0));
  }
};

class ResourceAssign : public SliceKernel {
 public:
  explicit ResourceAssign(OpKernelConstruction* context) : SliceKernel(context, 2) {
    OP_REQUIRES_OK(context, context->GetAttr("mode", &mode_));
  }

  absl::Status Run(OpKernelContext* context, Device& device) override {
    LockedVariables variables("var", /*exclusive=*/true);
    TF_RETURN_IF_ERROR(variables.Lock(context, 1));
    Tensor& var = variables[0];
    const Tensor& value = context->input(1);
    TF_RETURN_IF_ERROR(mode_ == "set" ? CheckDType("var", var.dtype(), value.dtype())
                                      : CheckCompanion("value", value.dtype(), var.dtype()));
    if (mode_ != "set" && var.dtype() == tensorflow::DT_BOOL) {
      return ToAbsl(InvalidArgument("var has dtype bool, so mode must be set, not ", mode_, "."));
    }
    Selection selection;
    TF_RETURN_IF_ERROR(Select(context, ToShape(var.shape()), var.dtype(), &selection));
    TF_RETURN_IF_ERROR(CheckShape("value", value, selection.shape, "the region"));
    TF_RETURN_IF_ERROR(device.Unshare(&var));
    if (mode_ == "set") {
      return device.Run(CopyJob{selection.region, selection.indices, ToBuffer(var), ToBuffer(value),
                                /*to_parent=*/true});
    }
    return Accumulate(mode_ == "add" ? 1 : -1, selection, value, var, device);
  }

 private:
  std::string mode_;
};

class TensorScatter : public SliceKernel {
 public:
  explicit TensorScatter(OpKernelConstruction* context) : SliceKernel(context, 2) {}

  absl::Status Run(OpKernelContext* context, Device& device) override {
    Shape shape;
    TF_RETURN_IF_ERROR(ReadVector("shape", context->input(1), &shape));
    for (int64_t size : shape) {
      if (size < 0) return ToAbsl(InvalidArgument("shape = ", shape, " has a negative size."));
    }
    Selection selection;
    TF_RETURN_IF_ERROR(Select(context, shape, output_type(0), &selection));
    TF_RETURN_IF_ERROR(CheckShape("value", context->input(0), selection.shape, "the region"));
    Tensor* output;
    TF_RETURN_IF_ERROR(AllocateOutput(context, shape, &output));
    TF_RETURN_IF_ERROR(device.Zero(output));
    return Accumulate(1, selection, context->input(0), *output, device);
  }
};

class CheckIndices : public DeviceKernel {
 public:
  explicit CheckIndices(OpKernelConstruction* context) : DeviceKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("limit", &limit_));
  }

  bool IsExpensive() override { return false; }  // Not worth handing to another thread.

  absl::Status Run(OpKernelContext* context, Device& device) override {
    const Region region = ListOfIds(context->input(0).NumElements(), limit_);
    TF_RETURN_IF_ERROR(device.CheckIds(region, ToBuffer(context->input(0))));
    context->set_output(0, context->input(0));
    return absl::OkStatus();
  }

 private:
  int64_t limit_;
};

[[maybe_unused]] const bool kRegistered = [] {
  RegisterKernels("ResourceSliceRead", "dtype", "var begin end strides", Create<ResourceRead>,
                  StoredTypes());
  RegisterKernels("ResourceSliceAssign", "T", "var begin end strides", Create<ResourceAssign>,
                  StoredTypes());
  RegisterKernels("TensorSliceRead", "T", "begin end strides", Create<TensorRead>, StoredTypes());
  RegisterKernels("TensorSliceScatter", "T", "shape begin end strides", Create<TensorScatter>,
                  NumberTypes());
  RegisterKernels("CheckSliceIndices", "Tindices", "", Create<CheckIndices>,
                  {tensorflow::DT_INT32, tensorflow::DT_INT64});
  return true;
}();

}  // namespace
}  // namespace tso
