// Runs the tests whose names start with one of the arguments. `--isa` prints the active set.
#include <cstdio>
#include <map>

#include "tests/native/check.h"
#include "tf_sparse_ops/cpu/isa.h"

namespace tso::test {
namespace {

std::map<std::string, void (*)()>& Tests() {
  static std::map<std::string, void (*)()> tests;
  return tests;
}

bool Passes(const std::string& name, void (*body)()) {
  current_case.clear();
  try {
    body();
  } catch (const std::exception& error) {
    std::printf("FAIL %s\n  %s\n  %s\n", name.c_str(), error.what(), current_case.c_str());
    return false;
  }
  std::printf("ok %s\n", name.c_str());
  return true;
}

}  // namespace

std::string current_case;

bool Register(const char* name, void (*body)()) { return Tests().emplace(name, body).second; }

}  // namespace tso::test

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // A sanitizer may end the process at any time.
  if (argc == 2 && std::string(argv[1]) == "--isa") {
    const char* const names[] = {"baseline", "avx2", "avx512"};
    std::puts(names[static_cast<int>(tso::cpu::ActiveIsa())]);
    return 0;
  }
  bool passed = argc > 1;
  for (int i = 1; i < argc; ++i) {
    bool matched = false;
    for (const auto& [name, body] : tso::test::Tests()) {
      if (name.rfind(argv[i], 0) != 0) continue;
      matched = true;
      passed &= tso::test::Passes(name, body);
    }
    if (!matched) std::printf("FAIL no test starts with %s\n", argv[i]);
    passed &= matched;
  }
  return passed ? 0 : 1;
}
