// It answers as an sm_90 card. A function that is not here fails the link, so the CUDA layer can
// neither wait nor allocate unseen.
#include "tests/launches/runtime.h"

#include <cuda_runtime_api.h>

#include <map>

namespace tso::test {

std::vector<StreamOperation> recorded;
int driver_version = 12080;

namespace {

std::map<const void*, std::string>& Kernels() {
  static std::map<const void*, std::string> names;
  return names;
}

cudaError_t Record(std::string name, cudaStream_t stream) {
  recorded.push_back({std::move(name), stream});
  return cudaSuccess;
}

cudaStream_t configured_stream;
void* module;

}  // namespace
}  // namespace tso::test

using namespace tso::test;

extern "C" {

void** __cudaRegisterFatBinary(void*) { return &module; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}
void __cudaRegisterFunction(void**, const char* stub, char*, const char* name, int, uint3*, uint3*,
                            dim3*, dim3*, int*) {
  Kernels()[stub] = name;
}
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  configured_stream = stream;
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void* stream) {
  *grid = *block = {}, *shared = 0;
  *static_cast<cudaStream_t*>(stream) = configured_stream;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* stub, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return Record(Kernels().at(stub), stream);
}
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) {
  return Record("cudaMemsetAsync", stream);
}
cudaError_t cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind kind, cudaStream_t stream) {
  return Record(kind == cudaMemcpyDeviceToDevice ? "cudaMemcpyAsync" : "wait: host copy", stream);
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return Record("wait: stream", stream); }

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "an error"; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = driver_version, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0;
  if (attribute == cudaDevAttrMultiProcessorCount) *value = 132;
  return cudaSuccess;
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return *blocks = 4, cudaSuccess;
}
}
