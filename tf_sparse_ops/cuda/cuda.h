// The GPU back end. Calls enqueue work on a stream and never wait for it.
//
// Ids out of range are skipped. Where slots are shaped like the region, a repeated id uses the
// slots of its first position.
#pragma once

#include <cstddef>
#include <vector>

#include "tf_sparse_ops/core/hashing.h"
#include "tf_sparse_ops/core/job.h"
#include "tf_sparse_ops/core/lookup.h"
#include "tf_sparse_ops/core/status.h"

// This layer is a shared library of its own, which every TensorFlow version's ops load.
#define TSO_CUDA_EXPORT __attribute__((visibility("default")))

namespace tso::cuda {

class Stream {
 public:
  virtual ~Stream() = default;

  // The cudaStream_t.
  virtual void* Handle() = 0;

  // Device memory, aligned to 16 bytes or more, that stays valid for the work enqueued by the
  // current call. Null if there is none.
  virtual void* Allocate(size_t bytes) = 0;
};

TSO_CUDA_EXPORT Status Copy(const CopyJob& job, Stream& stream);
TSO_CUDA_EXPORT Status Pool(const BagJob& job, Stream& stream);
TSO_CUDA_EXPORT Status LookUp(const std::vector<LookupJob>& jobs, Stream& stream);
TSO_CUDA_EXPORT Status Update(const std::vector<UpdateJob>& jobs, Stream& stream);
TSO_CUDA_EXPORT Status HashRows(const HashJob& job, Stream& stream);

TSO_CUDA_EXPORT Status CopyBytes(void* to, const void* from, size_t bytes, Stream& stream);
TSO_CUDA_EXPORT Status ZeroBytes(void* to, size_t bytes, Stream& stream);

// The one call that waits for the stream.
TSO_CUDA_EXPORT Status CopyToHost(void* to, const void* from, size_t bytes, Stream& stream);

}  // namespace tso::cuda
