// Runs the pipeline on a real GPU.
#include <cuda_runtime.h>

#include <cub/device/device_radix_sort.cuh>

#include "tf_sparse_ops/cuda/cuda.h"
#include "tf_sparse_ops/cuda/pipeline.h"

namespace tso::cuda {
namespace {

constexpr int kLargestBlock = 256;
constexpr int64_t kLargestGrid = 0x7fffffff;

Status Check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // Clears it, or CUB would report it again from the next sort.
  return {Status::kDeviceFailure,
          std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(error)};
}

cudaStream_t Native(Stream& stream) { return static_cast<cudaStream_t>(stream.Handle()); }

// __grid_constant__ keeps the body in constant memory where a kernel indexes into its arrays.
template <typename Body>
__global__ void __launch_bounds__(kLargestBlock)
    RunGrid(const __grid_constant__ Body body, int64_t items) {
  RunThread(body, items, static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x,
            static_cast<int64_t>(gridDim.x) * blockDim.x);
}

class Gpu {
 public:
  explicit Gpu(Stream& stream) : stream_(stream) {}

  template <typename T>
  Status Allocate(int64_t count, T** memory) {
    *memory = static_cast<T*>(stream_.Allocate(count * sizeof(T)));
    return *memory ? Status{} : OutOfMemory(count * sizeof(T));
  }

  template <typename Body>
  Status Launch(const Body& body, int64_t items) {
    const int block = Min<int64_t>(kLargestBlock, CeilDiv(items, 32) * 32);
    const int grid = Min(kLargestGrid, CeilDiv(items, block));
    void* arguments[] = {const_cast<Body*>(&body), &items};
    return Check(cudaLaunchKernel(reinterpret_cast<const void*>(RunGrid<Body>), grid, block,
                                  arguments, 0, Native(stream_)),
                 "launch a kernel");
  }

  Status Sort(const uint64_t* from, uint64_t* to, int64_t count, int low_bit, int high_bit) {
    char* scratch = nullptr;
    size_t bytes = 0;
    const auto sort = [&] {
      return Check(cub::DeviceRadixSort::SortKeys(scratch, bytes, from, to, count, low_bit,
                                                  high_bit, Native(stream_)),
                   "sort ids");
    };
    TSO_RETURN_IF_ERROR(sort());  // With no scratch space, this only sizes it.
    TSO_RETURN_IF_ERROR(Allocate(bytes + 1, &scratch));
    return sort();
  }

 private:
  Stream& stream_;
};

}  // namespace

Status Copy(const CopyJob& job, Stream& stream) {
  Gpu gpu(stream);
  return RunCopy(job, gpu);
}

Status Pool(const BagJob& job, Stream& stream) {
  Gpu gpu(stream);
  return RunPool(job, gpu);
}

Status Update(const std::vector<UpdateJob>& jobs, Stream& stream) {
  Gpu gpu(stream);
  for (const UpdateJob& job : jobs) TSO_RETURN_IF_ERROR(RunUpdate(job, gpu));
  return {};
}

Status CopyBytes(void* to, const void* from, size_t bytes, Stream& stream) {
  return Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, Native(stream)), "copy");
}

Status ZeroBytes(void* to, size_t bytes, Stream& stream) {
  return Check(cudaMemsetAsync(to, 0, bytes, Native(stream)), "clear memory");
}

Status CopyToHost(void* to, const void* from, size_t bytes, Stream& stream) {
  TSO_RETURN_IF_ERROR(
      Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, Native(stream)),
            "copy to the host"));
  return Check(cudaStreamSynchronize(Native(stream)), "finish its work");
}

}  // namespace tso::cuda
