// Stands in for the CUDA runtime. It runs nothing, and lists what would go to a stream.
#pragma once

#include <string>
#include <vector>

namespace tso::test {

struct StreamOperation {
  std::string name;  // Of the kernel, or of the runtime's function.
  const void* stream;
};

extern std::vector<StreamOperation> recorded;
extern int driver_version;

}  // namespace tso::test
