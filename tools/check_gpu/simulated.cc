// Takes the place of cuda.cu under --simulate.
#include <cstring>

#include "tests/native/simulated_device.h"
#include "tf_sparse_ops/cuda/cuda.h"
#include "tf_sparse_ops/cuda/hashes.h"
#include "tf_sparse_ops/cuda/lookups.h"
#include "tf_sparse_ops/cuda/updates.h"

namespace tso::cuda {
namespace {

// Takes memory from the caller, as the real device does. No two calls order their threads alike.
class Grid : public test::SimulatedDevice {
 public:
  explicit Grid(Stream& stream) : SimulatedDevice(calls_++), stream_(stream) {}

  template <typename T>
  Status Allocate(int64_t count, T** memory) {
    *memory = static_cast<T*>(stream_.Allocate(count * sizeof(T)));
    return *memory ? Status{} : OutOfMemory(count * sizeof(T));
  }

 private:
  static inline uint64_t calls_ = 0;
  Stream& stream_;
};

}  // namespace

Status Copy(const CopyJob& job, Stream& stream) {
  Grid grid(stream);
  return RunCopy(job, grid);
}

Status Pool(const BagJob& job, Stream& stream) {
  Grid grid(stream);
  return RunPool(job, grid);
}

Status LookUp(const std::vector<LookupJob>& jobs, Stream& stream) {
  Grid grid(stream);
  return RunLookups(jobs, grid);
}

Status Update(const std::vector<UpdateJob>& jobs, Stream& stream) {
  Grid grid(stream);
  return RunUpdates(jobs, grid);
}

Status HashRows(const HashJob& job, Stream& stream) {
  Grid grid(stream);
  return RunHashes(job, grid);
}

Status CopyBytes(void* to, const void* from, size_t bytes, Stream&) {
  std::memcpy(to, from, bytes);
  return {};
}

Status CopyToHost(void* to, const void* from, size_t bytes, Stream& stream) {
  return CopyBytes(to, from, bytes, stream);
}

Status ZeroBytes(void* to, size_t bytes, Stream&) {
  std::memset(to, 0, bytes);
  return {};
}

}  // namespace tso::cuda
