// Hands a job to the back end of the device that a kernel runs on.
#pragma once

#include <string>
#include <vector>

#include "tensorflow/core/framework/op_kernel.h"
#include "tf_sparse_ops/core/hashing.h"
#include "tf_sparse_ops/core/job.h"
#include "tf_sparse_ops/core/lookup.h"
#include "tf_sparse_ops/cpu/threads.h"

namespace tso {

// The attribute `bad_indices_policy`.
enum class BadIds { kDefault, kError, kIgnore };

cpu::Threads IntraOpThreads(tensorflow::OpKernelContext* context);

// Lives for one call of Compute.
class Device {
 public:
  Device(tensorflow::OpKernelContext* context, bool is_gpu, BadIds bad_ids)
      : context_(context), is_gpu_(is_gpu), bad_ids_(bad_ids) {}

  absl::Status Run(CopyJob job);
  absl::Status Run(BagJob job);
  absl::Status Run(const HashJob& job);
  absl::Status Run(const std::vector<UpdateJob>& jobs);

  // An error names its job as `text`, which describes them all, does.
  absl::Status Run(const std::vector<LookupJob>& jobs, std::string_view text);

  bool ignores_bad_ids() const { return bad_ids_ == BadIds::kIgnore; }

  // Raises for an id out of range, if the policy says so on this device.
  absl::Status CheckIds(const Region& region, const Buffer& indices);

  absl::Status Zero(tensorflow::Tensor* tensor);

  // Gives `tensor` a buffer of its own if an earlier read still holds the present one.
  //
  // TensorFlow's helpers either put the variable in copy-on-read mode, after which every whole
  // read copies it, or copy it at each update once it is in that mode. This leaves the mode alone.
  absl::Status Unshare(tensorflow::Tensor* tensor);

 private:
  tensorflow::OpKernelContext* const context_;
  const bool is_gpu_;
  const BadIds bad_ids_;
};

}  // namespace tso
