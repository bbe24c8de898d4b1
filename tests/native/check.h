// A minimal test registry, so that these tests need nothing but a compiler.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace tso::test {

bool Register(const char* name, void (*body)());

// Printed with a failure, to say which of a test's many cases was running.
extern std::string current_case;

template <typename... Parts>
std::string Join(const Parts&... parts) {
  std::ostringstream text;
  text.precision(17);
  (text << ... << parts);
  return text.str();
}

}  // namespace tso::test

#define TEST(group, name)                                      \
  static void group##_##name();                                \
  static const bool group##_##name##_known =                   \
      ::tso::test::Register(#group "." #name, group##_##name); \
  static void group##_##name()

#define CHECK(condition, ...)                                                              \
  do {                                                                                     \
    if (!(condition)) {                                                                    \
      throw std::runtime_error(                                                            \
          ::tso::test::Join(__FILE__, ":", __LINE__, ": " #condition " ", ##__VA_ARGS__)); \
    }                                                                                      \
  } while (false)

#define CHECK_OK(...)                         \
  do {                                        \
    const ::tso::Status result = __VA_ARGS__; \
    CHECK(result.ok(), result.message);       \
  } while (false)
