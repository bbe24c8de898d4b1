#include "tf_sparse_ops/ffi/handlers.h"

#include "tf_sparse_ops/ffi/actions.h"

#ifdef TSO_WITH_CUDA
#include "tf_sparse_ops/cuda/cuda.h"
#endif

namespace tso {
namespace {

namespace ffi = xla::ffi;

Status Append(const ffi::AnyBuffer& buffer, Arrays* arrays) {
  constexpr std::pair<ffi::DataType, DType> kTypes[] = {
      {ffi::F16, DType::kHalf},   {ffi::BF16, DType::kBfloat16}, {ffi::F32, DType::kFloat},
      {ffi::F64, DType::kDouble}, {ffi::S32, DType::kInt32},     {ffi::S64, DType::kInt64},
      {ffi::S8, DType::kInt8}};
  for (const auto& [theirs, ours] : kTypes) {
    if (buffer.element_type() != theirs) continue;
    const auto sizes = buffer.dimensions();
    arrays->push_back({{buffer.untyped_data(), ours}, Shape(sizes.begin(), sizes.end())});
    return {};
  }
  return InvalidArgument("An array holds neither floats nor integers of 8, 32 or 64 bits.");
}

Status Read(int64_t variables, ffi::RemainingArgs operands, ffi::RemainingRets results,
            Call* call) {
  for (int64_t i = 0; i < static_cast<int64_t>(operands.size()); ++i) {
    TSO_RETURN_IF_ERROR(
        Append(*operands.get<ffi::AnyBuffer>(i), i < variables ? &call->variables : &call->inputs));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    TSO_RETURN_IF_ERROR(Append(**results.get<ffi::AnyBuffer>(i), &call->results));
  }
  return {};
}

template <typename On>
ffi::Error Handle(On& on, std::string_view action, std::string_view text, int64_t variables,
                  ffi::RemainingArgs operands, ffi::RemainingRets results) {
  Call call{action, text, {}, {}, {}};
  Status status = Read(variables, operands, results, &call);
  if (status.ok()) status = Run(call, on);
  if (status.ok()) return ffi::Error::Success();
  if (status.code == Status::kInvalidArgument) return ffi::Error::InvalidArgument(status.message);
  if (status.code == Status::kDeviceFailure) return ffi::Error::Internal(status.message);
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, status.message);
}

template <typename Binding>
auto WithCall(Binding binding) {
  return std::move(binding)
      .template Attr<std::string_view>("action")
      .template Attr<std::string_view>("text")
      .template Attr<int64_t>("variables")
      .RemainingArgs()
      .RemainingRets();
}

ffi::Error OnCpu(ffi::ThreadPool pool, std::string_view action, std::string_view text,
                 int64_t variables, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  const cpu::Threads threads{static_cast<int>(pool.num_threads()),
                             [&](std::function<void()> task) { pool.Schedule(std::move(task)); }};
  return Handle(threads, action, text, variables, operands, results);
}

#ifdef TSO_WITH_CUDA
// XLA's allocator reuses memory in stream order, as TensorFlow's does.
class XlaStream : public cuda::Stream {
 public:
  XlaStream(void* handle, ffi::ScratchAllocator& scratch) : handle_(handle), scratch_(scratch) {}
  void* Handle() override { return handle_; }
  void* Allocate(size_t bytes) override { return scratch_.Allocate(bytes, 16).value_or(nullptr); }

 private:
  void* const handle_;
  ffi::ScratchAllocator& scratch_;
};

ffi::Error OnGpu(void* handle, ffi::ScratchAllocator scratch, std::string_view action,
                 std::string_view text, int64_t variables, ffi::RemainingArgs operands,
                 ffi::RemainingRets results) {
  XlaStream stream(handle, scratch);
  return Handle<cuda::Stream>(stream, action, text, variables, operands, results);
}
#endif

}  // namespace
}  // namespace tso

XLA_FFI_DEFINE_HANDLER_SYMBOL(TsoCallOnCpu, tso::OnCpu,
                              tso::WithCall(xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>()));
#ifdef TSO_WITH_CUDA
XLA_FFI_DEFINE_HANDLER_SYMBOL(TsoCallOnGpu, tso::OnGpu,
                              tso::WithCall(xla::ffi::Ffi::Bind()
                                                .Ctx<xla::ffi::PlatformStream<void*>>()
                                                .Ctx<xla::ffi::ScratchAllocator>()));
#endif
