// The error type of the code that knows no TensorFlow. Kernels turn it into an absl::Status.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tso {

struct [[nodiscard]] Status {
  enum Code { kOk, kInvalidArgument, kOutOfMemory, kDeviceFailure };

  Code code = kOk;
  std::string message;

  bool ok() const { return code == kOk; }
};

inline std::string ToText(std::string_view text) { return std::string(text); }
inline std::string ToText(int64_t number) { return std::to_string(number); }

inline std::string ToText(const std::vector<int64_t>& numbers) {
  std::string text;
  for (int64_t number : numbers) text += (text.empty() ? "" : ",") + ToText(number);
  return "[" + text + "]";
}

template <typename... Parts>
Status InvalidArgument(const Parts&... parts) {
  return {Status::kInvalidArgument, (ToText(parts) + ...)};
}

inline Status OutOfMemory(int64_t bytes) {
  return {Status::kOutOfMemory, "Could not allocate " + ToText(bytes) + " bytes of scratch space."};
}

#define TSO_RETURN_IF_ERROR(...)              \
  do {                                        \
    ::tso::Status tso_status = (__VA_ARGS__); \
    if (!tso_status.ok()) return tso_status;  \
  } while (false)

}  // namespace tso
