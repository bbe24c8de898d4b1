// Reads the lines of text that describe the updates or lookups of a call, as `name=value` fields.
#pragma once

#include <algorithm>
#include <charconv>

#include "tf_sparse_ops/core/status.h"

namespace tso {

// Removes and returns the part of `text` before `separator`.
inline std::string_view Take(std::string_view& text, char separator) {
  const std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), first.size() + 1));
  return first;
}

inline Status ParseNumber(std::string_view name, std::string_view text, int64_t* number) {
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, *number);
  if (error == std::errc() && stop == end) return {};
  return InvalidArgument(name, " holds \"", text, "\", which is not an integer.");
}

inline Status ParseChoice(std::string_view name, std::string_view text, std::string_view no,
                          std::string_view yes, bool* choice) {
  *choice = text == yes;
  if (text == yes || text == no) return {};
  return InvalidArgument(name, " = ", text, ", but it must be ", no, " or ", yes, ".");
}

// The place of an array among `count` of them, which are a call's "variables" or "inputs".
inline Status ParsePlace(std::string_view name, std::string_view text, int64_t count,
                         std::string_view among, int64_t* place) {
  TSO_RETURN_IF_ERROR(ParseNumber(name, text, place));
  if (*place >= 0 && *place < count) return {};
  return InvalidArgument(name, " = ", *place, ", but there are ", count, " ", among, ".");
}

}  // namespace tso
