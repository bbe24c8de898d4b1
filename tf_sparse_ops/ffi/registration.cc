// Registers the handlers with the XLA inside TensorFlow, when the op library is loaded.
#include <dlfcn.h>

#include "tf_sparse_ops/ffi/handlers.h"

namespace tso {
namespace {

// From TensorFlow 2.22 it has a C name in the library that we link. Before, it is
// xla::ffi::GetXlaFfiApi in one that we do not link, but that TensorFlow has loaded.
const XLA_FFI_Api* FindApi() {
  constexpr const char* kPlaces[][2] = {{"libtensorflow_framework.so.2", "XLA_FFI_GetApi"},
                                        {"libtensorflow_cc.so.2", "_ZN3xla3ffi12GetXlaFfiApiEv"}};
  for (const auto& [file, name] : kPlaces) {
    void* library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
    if (void* function = library ? dlsym(library, name) : nullptr) {
      return reinterpret_cast<const XLA_FFI_Api* (*)()>(function)();
    }
  }
  return nullptr;
}

[[maybe_unused]] const bool kRegistered = [] {
  const XLA_FFI_Api* api = FindApi();
  if (!api) return false;  // A program without XLA can still use the ops.
  xla::ffi::Ffi::RegisterStaticHandler(api, "tf_sparse_ops", "Host", TsoCallOnCpu);
#ifdef TSO_WITH_CUDA
  xla::ffi::Ffi::RegisterStaticHandler(api, "tf_sparse_ops", "CUDA", TsoCallOnGpu);
#endif
  return true;
}();

}  // namespace
}  // namespace tso
