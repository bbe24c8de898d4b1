// Runs the pipeline on a real GPU.
#include <cuda_runtime.h>

#include <cub/device/device_radix_sort.cuh>

#include "tf_sparse_ops/cuda/cuda.h"
#include "tf_sparse_ops/cuda/hashes.h"
#include "tf_sparse_ops/cuda/lookups.h"
#include "tf_sparse_ops/cuda/updates.h"

namespace tso::cuda {
namespace {

constexpr int kLargestBlock = 256;
constexpr int64_t kLargestGrid = 0x7fffffff;
constexpr unsigned kWholeWarp = 0xffffffff;

Status Check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // Clears it, or CUB would report it again from the next sort.
  std::string message = std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInsufficientDriver ||
      error == cudaErrorUnsupportedPtxVersion) {
    message +=
        ". tf_sparse_ops was built for another GPU or a newer driver. Build it on this "
        "machine, or keep its variables on the CPU.";
  }
  return {Status::kDeviceFailure, message};
}

cudaStream_t Native(Stream& stream) { return static_cast<cudaStream_t>(stream.Handle()); }

// __grid_constant__ keeps the body in constant memory where a kernel indexes into its arrays.
template <typename Body>
__global__ void __launch_bounds__(kLargestBlock)
    RunGrid(const __grid_constant__ Body body, int64_t items) {
  RunThread(body, items, static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x,
            static_cast<int64_t>(gridDim.x) * blockDim.x);
}

// Every thread of a warp takes part in each shuffle, also one past the last team.
template <typename Body>
__global__ void __launch_bounds__(kLargestBlock)
    RunTeams(const __grid_constant__ Body body, int64_t teams, int lanes) {
  const int64_t thread = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  const int64_t team = thread >> (__ffs(lanes) - 1);
  const int lane = threadIdx.x & (lanes - 1);
  typename Body::Share share;
  typename Body::Real sum = team < teams ? body.Gather(team, lane, lanes, share) : 0;
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  }
  const double own = team < teams && lane == 0 ? body.Lead(share, sum) : 0;
  const double context = __shfl_sync(kWholeWarp, own, 0, lanes);
  if (team < teams) body.Finish(share, context);
}

class Gpu {
 public:
  explicit Gpu(Stream& stream) : stream_(stream) {}

  // CUDA 12.1 has raised the limit, in both the toolkit and the driver.
  static constexpr int kLongArguments = CUDART_VERSION >= 12010 ? 32764 : kShortArguments;
  static bool TakesLongArguments() {
    int driver;
    return cudaDriverGetVersion(&driver) == cudaSuccess && driver >= 12010;
  }

  template <typename T>
  Status Allocate(int64_t count, T** memory) {
    *memory = static_cast<T*>(stream_.Allocate(count * sizeof(T)));
    return *memory ? Status{} : OutOfMemory(count * sizeof(T));
  }

  template <typename Body>
  Status Launch(const Body& body, int64_t items) {
    void* arguments[] = {const_cast<Body*>(&body), &items};
    return Enqueue(reinterpret_cast<const void*>(RunGrid<Body>), items, arguments);
  }

  template <typename Body>
  Status LaunchTeams(const Body& body, int64_t teams, int lanes) {
    if (teams > kLargestGrid * kLargestBlock / lanes) {
      return InvalidArgument("A GPU cannot take ", teams, " rows in one call.");
    }
    void* arguments[] = {const_cast<Body*>(&body), &teams, &lanes};
    return Enqueue(reinterpret_cast<const void*>(RunTeams<Body>), teams * lanes, arguments);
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
  Status Enqueue(const void* kernel, int64_t threads, void** arguments) {
    const int block = Min<int64_t>(kLargestBlock, CeilDiv(threads, kWarp) * kWarp);
    const int grid = Min(kLargestGrid, CeilDiv(threads, block));
    return Check(cudaLaunchKernel(kernel, grid, block, arguments, 0, Native(stream_)),
                 "launch a kernel");
  }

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

Status LookUp(const std::vector<LookupJob>& jobs, Stream& stream) {
  Gpu gpu(stream);
  return RunLookups(jobs, gpu);
}

Status Update(const std::vector<UpdateJob>& jobs, Stream& stream) {
  Gpu gpu(stream);
  return RunUpdates(jobs, gpu);
}

Status HashRows(const HashJob& job, Stream& stream) {
  Gpu gpu(stream);
  return RunHashes(job, gpu);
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
