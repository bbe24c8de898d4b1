// The kernels that read a table by bags.
#include "tf_sparse_ops/core/bag_spec.h"
#include "tf_sparse_ops/kernels/slice_kernel.h"
#include "tf_sparse_ops/kernels/variables.h"

namespace tso {
namespace {

// Each op takes `table`, `indices` and `splits`, and then one more input.
template <bool kDots>
class BagKernel : public DeviceKernel {
 public:
  explicit BagKernel(tensorflow::OpKernelConstruction* context) : DeviceKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("T", &table_type_));
  }

  absl::Status Run(OpKernelContext* context, Device& device) override {
    LockedVariables variables("table", /*exclusive=*/false);
    if (input_type(0) == tensorflow::DT_RESOURCE) {
      TF_RETURN_IF_ERROR(variables.Lock(context, 1));
      TF_RETURN_IF_ERROR(CheckDType("table", variables[0].dtype(), table_type_));
    }
    Array arrays[4];
    for (int i = 0; i < 4; ++i) {
      const Tensor& input = i < variables.size() ? variables[i] : context->input(i);
      TF_RETURN_IF_ERROR(ToArray("An input", input, &arrays[i]));
    }
    const auto& [table, indices, splits, last] = arrays;
    BagJob job;
    Shape pooled;
    TF_RETURN_IF_ERROR(
        ToAbsl(BindBagJob(table, indices, splits, kDots ? nullptr : &last, &job, &pooled)));
    if (kDots) {
      TF_RETURN_IF_ERROR(ToAbsl(CheckShape("grad", last.shape, pooled, "the sum of the bags")));
      TF_RETURN_IF_ERROR(ToAbsl(CheckDType("Treal", ToBuffer(Tensor(output_type(0))).dtype,
                                           ArithmeticType(table.buffer.dtype))));
    }
    Tensor* output;
    TF_RETURN_IF_ERROR(AllocateOutput(context, kDots ? indices.shape : pooled, &output));
    if (kDots && job.ids == 0) return absl::OkStatus();
    job.pooled = kDots ? last.buffer : ToBuffer(*output);
    TF_RETURN_IF_ERROR(ToAbsl(CheckPooledDType("Treal", job.pooled.dtype, table.buffer.dtype)));
    if (kDots) job.dots = ToBuffer(*output);
    return device.Run(job);
  }

 private:
  tensorflow::DataType table_type_;
};

[[maybe_unused]] const bool kRegistered = [] {
  RegisterKernels("TensorSumBags", "T", "", Create<BagKernel<false>>);
  RegisterKernels("ResourceSumBags", "T", "table", Create<BagKernel<false>>);
  RegisterKernels("TensorDotBags", "T", "", Create<BagKernel<true>>);
  RegisterKernels("TensorSumBagsV2", "T", "", Create<BagKernel<false>>);
  RegisterKernels("ResourceSumBagsV2", "T", "table", Create<BagKernel<false>>);
  RegisterKernels("TensorDotBagsV2", "T", "", Create<BagKernel<true>>);
  return true;
}();

}  // namespace
}  // namespace tso
