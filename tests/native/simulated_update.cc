// The bodies of update jobs, compiled apart so that a planted error rebuilds only these.
#include "tests/native/simulated_device.h"
#include "tf_sparse_ops/cuda/updates.h"

namespace tso::test {

Status SimulatedDevice::Update(const std::vector<UpdateJob>& jobs) {
  return cuda::RunUpdates(jobs, *this);
}

}  // namespace tso::test
