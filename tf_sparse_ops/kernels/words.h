// A kernel's int64 inputs and outputs.
#pragma once

#include "tf_sparse_ops/cpu/key_map.h"
#include "tf_sparse_ops/kernels/slice_kernel.h"

namespace tso {

inline absl::Status ToWords(std::string_view name, const Tensor& tensor, cpu::Words* words) {
  Array array;
  TF_RETURN_IF_ERROR(ToArray(name, tensor, &array));
  return ToAbsl(cpu::Words::Of(name, array, words));
}

inline absl::Status Output(OpKernelContext* context, int index,
                           const tensorflow::TensorShape& shape, cpu::Words* words) {
  Tensor* output;
  TF_RETURN_IF_ERROR(context->allocate_output(index, shape, &output));
  *words = {static_cast<int64_t*>(output->data()), output->NumElements()};
  return absl::OkStatus();
}

}  // namespace tso
