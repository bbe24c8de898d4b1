// The kernels that read tables: lookups of many at once, their gradients' norms, and hashes.
#include "tf_sparse_ops/core/lookup_spec.h"
#include "tf_sparse_ops/core/update_spec.h"
#include "tf_sparse_ops/kernels/slice_kernel.h"
#include "tf_sparse_ops/kernels/variables.h"
#include "tf_sparse_ops/kernels/words.h"

namespace tso {
namespace {

// A table may also hold int8.
absl::Status Append(std::string_view name, const Tensor& tensor, Arrays* arrays) {
  if (tensor.dtype() != tensorflow::DT_INT8) return ToArray(name, tensor, &arrays->emplace_back());
  arrays->push_back({ToBuffer(tensor), ToShape(tensor.shape())});
  return absl::OkStatus();
}

class LookUpMany : public DeviceKernel {
 public:
  explicit LookUpMany(OpKernelConstruction* context) : DeviceKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("N", &variables_));
    const bool fit = num_outputs() % kLookupResults == 0 &&
                     tensorflow::DataTypeIsFloating(output_type(num_outputs() / 2 - 1)) &&
                     output_type(num_outputs() / 2) == tensorflow::DT_INT64;
    OP_REQUIRES(context, fit, absl::InvalidArgumentError("Tsums must list M dtypes."));
  }

  absl::Status Run(OpKernelContext* context, Device& device) override {
    const int count = num_outputs() / kLookupResults;
    const Tensor& lines = context->input(num_inputs() - 1);
    TF_RETURN_IF_ERROR(CheckShape("lookups", lines, {count}, "a line for each of M"));
    const std::string text = JoinLines(lines);
    if (std::count(text.begin(), text.end(), '\n') != count) {
      return absl::InvalidArgumentError("A lookup must be described on one line.");
    }
    LockedVariables locked(/*names=*/"", /*exclusive=*/false);
    TF_RETURN_IF_ERROR(locked.Lock(context, variables_));
    Arrays variables, inputs;
    for (int i = 0; i < num_inputs() - 1; ++i) {
      TF_RETURN_IF_ERROR(i < variables_ ? Append("A variable", locked[i], &variables)
                                        : Append("An input", context->input(i), &inputs));
    }
    absl::Status allocated;
    const auto allocate = [&](int64_t lookup, LookupResult result, DType dtype, const Shape& shape,
                              Buffer* memory) -> Status {
      Tensor* output;
      allocated = AllocateOutput(context, shape, &output, result * count + lookup);
      if (!allocated.ok()) return InvalidArgument("");
      *memory = ToBuffer(*output);
      return CheckDType("Tsums", memory->dtype, dtype);
    };
    std::vector<LookupJob> jobs;
    const Status bound = BindLookups(text, variables, inputs, allocate, &jobs);
    TF_RETURN_IF_ERROR(allocated);
    TF_RETURN_IF_ERROR(ToAbsl(bound));
    return device.Run(jobs, text);
  }

 private:
  int variables_;
};

class BagNorms : public DeviceKernel {
 public:
  explicit BagNorms(OpKernelConstruction* context) : DeviceKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("rows", &rows_));
  }

  absl::Status Run(OpKernelContext* context, Device& device) override {
    Arrays inputs(num_inputs());
    for (int i = 0; i < num_inputs(); ++i) {
      TF_RETURN_IF_ERROR(ToArray("An input", context->input(i), &inputs[i]));
    }
    const Shape shape = {static_cast<int64_t>(rows_.size())};
    Tensor* output;
    TF_RETURN_IF_ERROR(AllocateOutput(context, shape, &output));
    std::vector<UpdateJob> jobs;
    TF_RETURN_IF_ERROR(ToAbsl(BindNorms(rows_, inputs, {ToBuffer(*output), shape}, &jobs)));
    return device.Run(jobs);
  }

 private:
  Shape rows_;
};

class HashRows : public DeviceKernel {
 public:
  using DeviceKernel::DeviceKernel;

  absl::Status Run(OpKernelContext* context, Device& device) override {
    const Tensor& values = context->input(0);
    const int size = tensorflow::DataTypeSize(values.dtype());
    if (size == 0 || !tensorflow::DataTypeCanUseMemcpy(values.dtype())) {
      return ToAbsl(InvalidArgument("Only numbers can be hashed, but input has dtype ",
                                    tensorflow::DataTypeString(values.dtype()), "."));
    }
    TF_RETURN_IF_ERROR(CheckShape("salt", context->input(1), {}, "a scalar"));
    HashJob job{values.data(), values.dims() ? values.dim_size(0) : 1};
    job.row_bytes = values.TotalBytes() / Max<int64_t>(job.rows, 1);
    job.word_bytes = Min(size, 4);
    job.salt = *static_cast<const int64_t*>(context->input(1).data());
    cpu::Words hashes, digest;
    TF_RETURN_IF_ERROR(Output(context, 0, {job.rows}, &hashes));
    TF_RETURN_IF_ERROR(Output(context, 1, {}, &digest));
    job.hashes = reinterpret_cast<uint64_t*>(hashes.data);
    job.digest = reinterpret_cast<uint64_t*>(digest.data);
    return device.Run(job);
  }
};

[[maybe_unused]] const bool kRegistered = [] {
  RegisterKernels("TensorHashRows", /*type_attr=*/nullptr, "salt", Create<HashRows>,
                  {tensorflow::DT_INVALID});
  RegisterKernels("ResourceLookUpMany", /*type_attr=*/nullptr, "variables lookups",
                  Create<LookUpMany>, {tensorflow::DT_INVALID});
  RegisterKernels("TensorBagNorms", /*type_attr=*/nullptr, "", Create<BagNorms>,
                  {tensorflow::DT_INVALID});
  return true;
}();

}  // namespace
}  // namespace tso
