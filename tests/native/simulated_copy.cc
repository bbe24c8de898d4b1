// The bodies of copy jobs, compiled apart so that a planted error rebuilds only these.
#include "tests/native/simulated_device.h"
#include "tf_sparse_ops/cuda/hashes.h"
#include "tf_sparse_ops/cuda/lookups.h"

namespace tso::test {

Status SimulatedDevice::Copy(const CopyJob& job) { return cuda::RunCopy(job, *this); }

Status SimulatedDevice::Pool(const BagJob& job) { return cuda::RunPool(job, *this); }

Status SimulatedDevice::LookUp(const std::vector<LookupJob>& jobs) {
  return cuda::RunLookups(jobs, *this);
}

Status SimulatedDevice::HashRows(const HashJob& job) { return cuda::RunHashes(job, *this); }

}  // namespace tso::test
