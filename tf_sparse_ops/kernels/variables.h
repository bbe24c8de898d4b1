// Looks up and locks the variables that are a kernel's first inputs.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tf_sparse_ops/core/signature.h"

namespace tso {

// Holds the locks until it is destroyed.
class LockedVariables {
 public:
  // `names` lists the op's inputs, for messages. Without any, they are called `variables[i]`.
  LockedVariables(std::string_view names, bool exclusive) : names_(names), exclusive_(exclusive) {}
  LockedVariables(const LockedVariables&) = delete;

  ~LockedVariables() TF_NO_THREAD_SAFETY_ANALYSIS {
    for (auto* mutex : locked_) exclusive_ ? mutex->unlock() : mutex->unlock_shared();
  }

  absl::Status Lock(tensorflow::OpKernelContext* context, int count) TF_NO_THREAD_SAFETY_ANALYSIS {
    for (int i = 0; i < count; ++i) TF_RETURN_IF_ERROR(LookUp(context, i));
    // The stock ops lock in order of address too, which rules out a deadlock with them.
    for (const auto& variable : variables_) locked_.push_back(variable->mu());
    std::sort(locked_.begin(), locked_.end(), std::less<>());
    for (auto* mutex : locked_) exclusive_ ? mutex->lock() : mutex->lock_shared();
    for (int i = 0; i < count; ++i) {
      if (!variables_[i]->is_initialized || !variables_[i]->tensor()->IsInitialized()) {
        return absl::FailedPreconditionError(absl::StrCat(Name(i), " is not initialized."));
      }
    }
    return absl::OkStatus();
  }

  tensorflow::Tensor& operator[](int i) const { return *variables_[i]->tensor(); }
  int size() const { return variables_.size(); }
  std::string Name(int i) const {
    return names_.empty() ? absl::StrCat("variables[", i, "]") : std::string(Word(names_, i));
  }

 private:
  absl::Status LookUp(tensorflow::OpKernelContext* context, int i) {
    const tensorflow::Tensor& handle = context->input(i);
    if (handle.NumElements() != 1) {
      return absl::InvalidArgumentError(absl::StrCat(Name(i), " must be one handle, but has shape ",
                                                     handle.shape().DebugString(), "."));
    }
    tensorflow::core::RefCountPtr<tensorflow::Var> variable;
    const absl::Status found = tensorflow::LookupResource(
        context, *static_cast<const tensorflow::ResourceHandle*>(handle.data()), &variable);
    if (absl::IsNotFound(found)) {
      return absl::FailedPreconditionError(
          absl::StrCat(Name(i), " is not initialized, or was deleted: ", found.message()));
    }
    if (!found.ok()) {
      return absl::InvalidArgumentError(
          absl::StrCat(Name(i), " is not a variable on this device: ", found.message()));
    }
    if (const auto [first, is_new] = places_.emplace(variable.get(), i); !is_new) {
      return absl::InvalidArgumentError(
          absl::StrCat(Name(first->second), " and ", Name(i),
                       " are the same variable; each needs one of its own."));
    }
    variables_.push_back(std::move(variable));
    return absl::OkStatus();
  }

  const std::string_view names_;
  const bool exclusive_;
  std::unordered_map<const tensorflow::Var*, int> places_;
  std::vector<tensorflow::core::RefCountPtr<tensorflow::Var>> variables_;
  std::vector<decltype(std::declval<tensorflow::Var>().mu())> locked_;
};

}  // namespace tso
