// Takes the place of cuda.cu under --simulate.
#include "tests/native/simulated_device.h"
#include "tf_sparse_ops/cuda/cuda.h"
#include "tf_sparse_ops/cuda/pipeline.h"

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

Status Update(const std::vector<UpdateJob>& jobs, Stream& stream) {
  Grid grid(stream);
  for (const UpdateJob& job : jobs) TSO_RETURN_IF_ERROR(RunUpdate(job, grid));
  return {};
}

}  // namespace tso::cuda
