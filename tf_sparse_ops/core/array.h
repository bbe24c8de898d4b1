// An array with its shape, as TensorFlow's kernels and XLA's handlers both describe their inputs.
#pragma once

#include <string>
#include <string_view>

#include "tf_sparse_ops/core/region_spec.h"

namespace tso {

struct Array {
  Buffer buffer;
  Shape shape;

  int64_t Count() const {
    int64_t count = 1;
    for (int64_t size : shape) count *= size;
    return count;
  }
};

using Arrays = std::vector<Array>;

// TensorFlow's name for it.
inline const char* NameOf(DType dtype) {
  constexpr const char* kNames[] = {"half",  "bfloat16", "float", "double",
                                    "int32", "int64",    "int8",  "int16"};
  return kNames[static_cast<int>(dtype)];
}

inline bool IsFloat(DType dtype) { return dtype <= DType::kDouble; }

// `owner` is what has the wanted shape, as in "the region".
inline Status CheckShape(std::string_view name, const Shape& actual, const Shape& wanted,
                         const char* owner) {
  if (actual == wanted) return {};
  return InvalidArgument(name, " has shape ", actual, ", but ", owner, " has shape ", wanted, ".");
}

inline Status CheckDType(std::string_view name, DType actual, DType wanted) {
  if (actual == wanted) return {};
  return InvalidArgument(name, " has dtype ", NameOf(actual), ", but ", NameOf(wanted),
                         " is needed.");
}

inline Status CheckIsIds(std::string_view name, DType actual) {
  return actual == DType::kInt32 ? Status{} : CheckDType(name, actual, DType::kInt64);
}

// A gradient or slot has its variable's dtype, or float32 beside a 16-bit variable.
inline Status CheckCompanion(std::string_view name, DType actual, DType var) {
  if (actual == var || (SizeOf(var) == 2 && actual == DType::kFloat)) return {};
  return InvalidArgument(name, " has dtype ", NameOf(actual), ", but var has dtype ", NameOf(var),
                         ".");
}

}  // namespace tso
