// What every kernel shares: its attributes, its region, the checks on its inputs, its registration.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tensorflow/core/framework/kernel_def_builder.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tf_sparse_ops/core/array.h"
#include "tf_sparse_ops/kernels/device.h"
#include "tf_sparse_ops/ops/dtypes.h"
#include "tf_sparse_ops/ops/region_attrs.h"

namespace tso {

using tensorflow::DataType;
using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;

// A complex tensor counts as its real numbers, two to an element.
inline Buffer ToBuffer(const Tensor& tensor) {
  switch (tensor.dtype()) {
    case tensorflow::DT_HALF:
      return {tensor.data(), DType::kHalf};
    case tensorflow::DT_BFLOAT16:
      return {tensor.data(), DType::kBfloat16};
    case tensorflow::DT_FLOAT:
    case tensorflow::DT_COMPLEX64:
      return {tensor.data(), DType::kFloat};
    case tensorflow::DT_DOUBLE:
    case tensorflow::DT_COMPLEX128:
      return {tensor.data(), DType::kDouble};
    default:  // Callers have checked that it is an integer or a boolean.
      const int size = tensorflow::DataTypeSize(tensor.dtype());
      if (size <= 2) return {tensor.data(), size == 1 ? DType::kInt8 : DType::kInt16};
      return {tensor.data(), size == 4 ? DType::kInt32 : DType::kInt64};
  }
}

// For the arrays of an update, which hold floats or ids.
inline absl::Status ToArray(std::string_view name, const Tensor& tensor, Array* array) {
  using namespace tensorflow;
  for (DataType dtype : {DT_FLOAT, DT_DOUBLE, DT_HALF, DT_BFLOAT16, DT_INT32, DT_INT64}) {
    if (tensor.dtype() != dtype) continue;
    *array = {ToBuffer(tensor), ToShape(tensor.shape())};
    return absl::OkStatus();
  }
  return ToAbsl(InvalidArgument(name, " has dtype ", DataTypeString(tensor.dtype()),
                                ", which an update cannot take."));
}

inline absl::Status CheckShape(std::string_view name, const Tensor& tensor, const Shape& shape,
                               const char* owner) {
  return ToAbsl(CheckShape(name, ToShape(tensor.shape()), shape, owner));
}

inline absl::Status CheckDType(const std::string& name, DataType actual, DataType wanted) {
  if (actual == wanted) return absl::OkStatus();
  return ToAbsl(InvalidArgument(name, " has dtype ", tensorflow::DataTypeString(actual), ", but ",
                                tensorflow::DataTypeString(wanted), " is needed."));
}

// What is added to a variable has its dtype, or float32 beside a 16-bit variable.
inline absl::Status CheckCompanion(const std::string& name, DataType actual, DataType var) {
  const bool is_narrow = var == tensorflow::DT_HALF || var == tensorflow::DT_BFLOAT16;
  if (actual == var || (is_narrow && actual == tensorflow::DT_FLOAT)) return absl::OkStatus();
  return ToAbsl(InvalidArgument(name, " has dtype ", tensorflow::DataTypeString(actual),
                                ", but var has dtype ", tensorflow::DataTypeString(var), "."));
}

inline absl::Status AllocateOutput(OpKernelContext* context, const Shape& sizes, Tensor** output,
                                   int index = 0) {
  tensorflow::TensorShape shape;
  TF_RETURN_IF_ERROR(tensorflow::TensorShape::BuildTensorShape(sizes, &shape));
  if (shape.num_elements() > INT64_MAX / 16) {
    return ToAbsl(InvalidArgument("An output of shape ", sizes, " is too large."));
  }
  return context->allocate_output(index, shape, output);
}

// The strings of a tensor, each followed by a newline.
inline std::string JoinLines(const Tensor& strings) {
  const auto* lines = static_cast<const tensorflow::tstring*>(strings.data());
  std::string text;
  for (int64_t i = 0; i < strings.NumElements(); ++i) {
    text.append(lines[i].data(), lines[i].size()) += '\n';
  }
  return text;
}

class DeviceKernel : public tensorflow::OpKernel {
 public:
  explicit DeviceKernel(OpKernelConstruction* context)
      : OpKernel(context), is_gpu_(context->device_type() == tensorflow::DEVICE_GPU) {
    std::string policy = "DEFAULT";
    tensorflow::TryGetNodeAttr(context->def(), "bad_indices_policy", &policy);
    if (policy != "DEFAULT") bad_ids_ = policy == "ERROR" ? BadIds::kError : BadIds::kIgnore;
  }

  void Compute(OpKernelContext* context) final {
    Device device(context, is_gpu_, bad_ids_);
    const absl::Status status = Run(context, device);
    if (!status.ok()) context->SetStatus(status);
  }

 protected:
  virtual absl::Status Run(OpKernelContext* context, Device& device) = 0;

 private:
  const bool is_gpu_;
  BadIds bad_ids_ = BadIds::kDefault;
};

// The region that a kernel's inputs select in its parent.
struct Selection {
  Region region;
  Shape shape;
  Buffer indices;
};

class SliceKernel : public DeviceKernel {
 public:
  // The inputs `begin`, `end`, `strides` and `indices` start at `first_input`.
  SliceKernel(OpKernelConstruction* context, int first_input)
      : DeviceKernel(context), first_input_(first_input) {
    OP_REQUIRES_OK(context, ReadRegionAttrs(*context, &attrs_));
  }

 protected:
  // The attributes, with the inputs `begin`, `end` and `strides`.
  absl::Status ReadRegion(OpKernelContext* context, RegionSpec* spec) const {
    *spec = attrs_;
    TF_RETURN_IF_ERROR(ReadVector("begin", context->input(first_input_), &spec->begin));
    TF_RETURN_IF_ERROR(ReadVector("end", context->input(first_input_ + 1), &spec->end));
    return ReadVector("strides", context->input(first_input_ + 2), &spec->strides);
  }

  absl::Status Select(OpKernelContext* context, const Shape& parent, DataType dtype,
                      Selection* selection) const {
    RegionSpec spec;
    TF_RETURN_IF_ERROR(ReadRegion(context, &spec));
    const Tensor& indices = context->input(first_input_ + 3);
    spec.indices_shape = ToShape(indices.shape());
    selection->indices = ToBuffer(indices);
    spec.reals_per_element = tensorflow::DataTypeIsComplex(dtype) ? 2 : 1;
    return ToAbsl(ResolveRegion(parent, spec, &selection->region, &selection->shape));
  }

  // Copies the region of `parent` to the kernel's output.
  absl::Status Output(OpKernelContext* context, Device& device, const Tensor& parent) const {
    Selection selection;
    Tensor* output;
    TF_RETURN_IF_ERROR(Select(context, ToShape(parent.shape()), parent.dtype(), &selection));
    TF_RETURN_IF_ERROR(AllocateOutput(context, selection.shape, &output));
    return device.Run(
        CopyJob{selection.region, selection.indices, ToBuffer(parent), ToBuffer(*output)});
  }

  static absl::Status ReadVector(const char* name, const Tensor& tensor, Shape* values) {
    if (tensor.dims() != 1) {
      return ToAbsl(
          InvalidArgument(name, " must be a vector, but has shape ", ToShape(tensor.shape()), "."));
    }
    *values = ToVector(tensor);
    return absl::OkStatus();
  }

 private:
  const int first_input_;
  RegionSpec attrs_;
};

using KernelFactory = tensorflow::OpKernel* (*)(OpKernelConstruction*);

template <typename Kernel>
tensorflow::OpKernel* Create(OpKernelConstruction* context) {
  return new Kernel(context);
}

// Registers `op` on each device for each of `dtypes`, which constrain `type_attr` unless that is
// null. `host_inputs` stay in host memory on a GPU.
inline void RegisterKernels(const std::string& op, const char* type_attr,
                            const std::string& host_inputs, KernelFactory factory,
                            const std::vector<DataType>& dtypes = FloatTypes()) {
#ifdef TSO_WITH_CUDA
  const char* const devices[] = {tensorflow::DEVICE_CPU, tensorflow::DEVICE_GPU};
#else
  const char* const devices[] = {tensorflow::DEVICE_CPU};
#endif
  for (const char* device : devices) {
    for (DataType dtype : dtypes) {
      tensorflow::KernelDefBuilder kernel(op.c_str());
      kernel.Device(device);
      if (type_attr) kernel.TypeConstraint(type_attr, dtype);
      for (int i = 0; device != devices[0] && i < CountWords(host_inputs); ++i) {
        kernel.HostMemory(std::string(Word(host_inputs, i)).c_str());
      }
      tensorflow::kernel_factory::OpKernelRegistrar(kernel.Build(), op, factory);
    }
  }
}

}  // namespace tso
