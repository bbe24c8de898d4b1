// Runs XLA's GPU compiler for an H100, as far as it goes without one: through all passes on the
// HLO.
#include "xla/service/compiler.h"

#include <string>

#include "xla/backends/gpu/target_config/target_config.h"
#include "xla/debug_options_flags.h"
#include "xla/hlo/parser/hlo_parser.h"
#include "xla/service/gpu_topology.h"
#include "xla/stream_executor/cuda/cuda_platform_id.h"

namespace {

absl::StatusOr<std::string> Optimize(const char* text) {
  xla::DebugOptions flags = xla::GetDebugOptionsFromFlags();
  flags.set_xla_gpu_autotune_level(0);  // That would time kernels.
  xla::HloModuleConfig config;
  config.set_debug_options(flags);
  TF_ASSIGN_OR_RETURN(auto module, xla::ParseAndReturnUnverifiedModule(text, config));
  TF_ASSIGN_OR_RETURN(auto card, xla::gpu::GetGpuTargetConfig(xla::gpu::GpuModel::H100_SXM));
  TF_ASSIGN_OR_RETURN(auto target, xla::gpu::GpuTargetConfig::FromProto(card));
  TF_ASSIGN_OR_RETURN(auto compiler,
                      xla::Compiler::GetForPlatform(stream_executor::cuda::kCudaPlatformId));
  xla::Compiler::CompileOptions options;
  options.gpu_topology = xla::GetSingleDeviceGpuTopology("", target);
  TF_ASSIGN_OR_RETURN(module, compiler->RunHloPasses(std::move(module), nullptr, options));
  return module->ToString(
      xla::HloPrintOptions(xla::HloPrintOptions::Default()).set_print_operand_shape(true));
}

}  // namespace

// Returns the optimized module, or else the error. The text lasts until the next call.
extern "C" const char* optimize(const char* text) {
  static std::string result;
  const absl::StatusOr<std::string> optimized = Optimize(text);
  return (result = optimized.ok() ? *optimized : optimized.status().ToString()).c_str();
}
