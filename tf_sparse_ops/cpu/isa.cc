#include "tf_sparse_ops/cpu/isa.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

namespace tso::cpu {
namespace {

Isa Supported() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return Isa::kAvx512;
  }
  if (__builtin_cpu_supports("avx2")) return Isa::kAvx2;  // F16C came before AVX2.
#endif
  return Isa::kBaseline;
}

Isa Allowed() {
  const char* setting = std::getenv("TSO_MAX_ISA");
  const std::string_view name = setting ? setting : "";
  return name == "baseline" ? Isa::kBaseline : (name == "avx2" ? Isa::kAvx2 : Isa::kAvx512);
}

}  // namespace

Isa ActiveIsa() {
  static const Isa isa = std::min(Supported(), Allowed());
  return isa;
}

}  // namespace tso::cpu
