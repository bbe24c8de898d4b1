// What shape functions and kernels share: reading a RegionSpec from a node.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "tensorflow/core/framework/tensor.h"
#include "tensorflow/core/framework/tensor_shape.h"
#include "tensorflow/core/platform/errors.h"
#include "tf_sparse_ops/core/region_spec.h"

namespace tso {

inline absl::Status ToAbsl(const Status& status) {
  if (status.ok()) return absl::OkStatus();
  if (status.code == Status::kInvalidArgument) return absl::InvalidArgumentError(status.message);
  if (status.code == Status::kOutOfMemory) return absl::ResourceExhaustedError(status.message);
  return absl::InternalError(status.message);
}

inline std::vector<int64_t> ToVector(const tensorflow::Tensor& int64s) {
  const int64_t* values = static_cast<const int64_t*>(int64s.data());
  return {values, values + int64s.NumElements()};
}

template <typename TensorShape>
Shape ToShape(const TensorShape& shape) {
  const auto sizes = shape.dim_sizes();
  return {sizes.begin(), sizes.end()};
}

// `context` is an InferenceContext or an OpKernelConstruction.
template <typename Context>
absl::Status ReadRegionAttrs(const Context& context, RegionSpec* spec) {
  tensorflow::PartialTensorShape shape;
  TF_RETURN_IF_ERROR(context.GetAttr("index_axes", &spec->index_axes));
  TF_RETURN_IF_ERROR(context.GetAttr("index_position", &spec->index_position));
  TF_RETURN_IF_ERROR(context.GetAttr("region_shape", &shape));
  if (!shape.unknown_rank()) spec->region_shape = ToShape(shape);
  return absl::OkStatus();
}

}  // namespace tso
