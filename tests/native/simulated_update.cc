// The bodies of update jobs, compiled apart so that a planted error rebuilds only these.
#include "tests/native/simulated_device.h"
#include "tf_sparse_ops/cuda/pipeline.h"

namespace tso::test {

Status SimulatedDevice::Update(const std::vector<UpdateJob>& jobs) {
  for (const UpdateJob& job : jobs) TSO_RETURN_IF_ERROR(cuda::RunUpdate(job, *this));
  return {};
}

}  // namespace tso::test
