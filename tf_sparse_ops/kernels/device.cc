#include "tf_sparse_ops/kernels/device.h"

#include <cstring>

#include "tensorflow/core/platform/threadpool.h"
#include "tf_sparse_ops/core/lookup_spec.h"
#include "tf_sparse_ops/cpu/cpu.h"
#include "tf_sparse_ops/cpu/grouping.h"
#include "tf_sparse_ops/cpu/row_hashes.h"
#include "tf_sparse_ops/ops/region_attrs.h"

#ifdef TSO_WITH_CUDA
#include "tf_sparse_ops/cuda/cuda.h"
#include "xla/stream_executor/stream.h"
#endif

namespace tso {
namespace {

using tensorflow::OpKernelContext;
using tensorflow::Tensor;

constexpr int64_t kBytesPerPiece = 1 << 18;

#ifdef TSO_WITH_CUDA
// TensorFlow's allocator reuses memory in stream order, so scratch space may be released as soon
// as its work is enqueued.
class OpStream : public cuda::Stream {
 public:
  explicit OpStream(OpKernelContext* context) : context_(context) {}

  void* Handle() override {
    return context_->op_device_context()->stream()->platform_specific_handle().stream;
  }

  void* Allocate(size_t bytes) override {
    Tensor& scratch = scratch_.emplace_back();
    const tensorflow::TensorShape shape({static_cast<int64_t>(bytes)});
    return context_->allocate_temp(tensorflow::DT_INT8, shape, &scratch).ok() ? scratch.data()
                                                                              : nullptr;
  }

 private:
  OpKernelContext* const context_;
  std::vector<Tensor> scratch_;
};

// Returns the result of a call into the GPU back end, if the kernel runs on a GPU.
#define TSO_RETURN_ON_GPU(function, ...)                \
  if (is_gpu_) {                                        \
    OpStream stream(context_);                          \
    return ToAbsl(cuda::function(__VA_ARGS__, stream)); \
  }
#else
#define TSO_RETURN_ON_GPU(function, ...)
#endif

}  // namespace

cpu::Threads IntraOpThreads(OpKernelContext* context) {
  const auto* pool = context->device()->tensorflow_cpu_worker_threads();
  return {pool->num_threads,
          [pool](std::function<void()> task) { pool->workers->Schedule(std::move(task)); }};
}

absl::Status Device::CheckIds(const Region& region, const Buffer& indices) {
  if (bad_ids_ == BadIds::kIgnore) return absl::OkStatus();
#ifdef TSO_WITH_CUDA
  if (is_gpu_) {
    const int64_t count = region.gathered ? region.ids * region.coordinates : 0;
    if (bad_ids_ == BadIds::kDefault || count == 0) return absl::OkStatus();
    cpu::Scratch<int64_t> host;
    OpStream stream(context_);
    TF_RETURN_IF_ERROR(ToAbsl(host.Allocate(count)));
    TF_RETURN_IF_ERROR(
        ToAbsl(cuda::CopyToHost(host.get(), indices.data, count * SizeOf(indices.dtype), stream)));
    return ToAbsl(cpu::CheckIds(region, {host.get(), indices.dtype}));
  }
#endif
  return ToAbsl(cpu::CheckIds(region, indices));
}

// The CPU back end checks ids while it groups them.
absl::Status Device::Run(CopyJob job) {
  job.skip_bad_ids = bad_ids_ == BadIds::kIgnore;
  if (is_gpu_) TF_RETURN_IF_ERROR(CheckIds(job.region, job.indices));
  TSO_RETURN_ON_GPU(Copy, job);
  return ToAbsl(cpu::Copy(job, IntraOpThreads(context_)));
}

absl::Status Device::Run(BagJob job) {
  job.skip_bad_ids = bad_ids_ == BadIds::kIgnore;
  if (is_gpu_) TF_RETURN_IF_ERROR(CheckIds(ListOfIds(job.ids, job.rows), job.indices));
  TSO_RETURN_ON_GPU(Pool, job);
  return ToAbsl(cpu::Pool(job, IntraOpThreads(context_)));
}

absl::Status Device::Run(const std::vector<UpdateJob>& jobs) {
  for (const UpdateJob& job : jobs) {
    if (is_gpu_) TF_RETURN_IF_ERROR(CheckIds(job.region, job.indices));
  }
  TSO_RETURN_ON_GPU(Update, jobs);
  return ToAbsl(cpu::Update(jobs, IntraOpThreads(context_)));
}

absl::Status Device::Run(const std::vector<LookupJob>& jobs, std::string_view text) {
  TSO_RETURN_ON_GPU(LookUp, jobs);
  int64_t failed;
  const Status status = cpu::LookUp(jobs, IntraOpThreads(context_), &failed);
  return ToAbsl(status.ok() ? status : NamingLookup(status, text, failed));
}

absl::Status Device::Run(const HashJob& job) {
  TSO_RETURN_ON_GPU(HashRows, job);
  return ToAbsl(cpu::HashRows(job, IntraOpThreads(context_)));
}

absl::Status Device::Zero(Tensor* tensor) {
  char* const to = static_cast<char*>(tensor->data());
  if (tensor->NumElements() == 0) return absl::OkStatus();
  TSO_RETURN_ON_GPU(ZeroBytes, to, tensor->TotalBytes());
  IntraOpThreads(context_).For(
      tensor->TotalBytes(), kBytesPerPiece,
      [&](int64_t begin, int64_t end) { std::memset(to + begin, 0, end - begin); });
  return absl::OkStatus();
}

absl::Status Device::Unshare(Tensor* tensor) {
  if (tensor->NumElements() == 0 || tensor->RefCountIsOne()) return absl::OkStatus();
  tensorflow::AllocatorAttributes attributes;
  attributes.set_gpu_compatible(true);
  attributes.set_nic_compatible(true);
  Tensor copy;
  TF_RETURN_IF_ERROR(context_->allocate_temp(tensor->dtype(), tensor->shape(), &copy, attributes));
  char* const to = static_cast<char*>(copy.data());
  const char* const from = static_cast<const char*>(tensor->data());
  TF_RETURN_IF_ERROR([&] {
    TSO_RETURN_ON_GPU(CopyBytes, to, from, copy.TotalBytes());
    IntraOpThreads(context_).For(
        copy.TotalBytes(), kBytesPerPiece,
        [&](int64_t begin, int64_t end) { std::memcpy(to + begin, from + begin, end - begin); });
    return absl::OkStatus();
  }());
  *tensor = copy;
  return absl::OkStatus();
}

}  // namespace tso
