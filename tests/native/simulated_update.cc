// The bodies of update jobs, compiled apart so that a planted error rebuilds only these.
#include "tests/native/simulated_device.h"
#include "tf_sparse_ops/cuda/pipeline.h"

namespace tso::test {

Status SimulatedDevice::Update(const UpdateJob& job) { return cuda::RunUpdate(job, *this); }

}  // namespace tso::test
