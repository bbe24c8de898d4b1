// A Device for cuda/pipeline.h that runs a grid's threads one after another on the host.
#pragma once

#include <vector>

#include "tests/native/random.h"
#include "tf_sparse_ops/core/job.h"
#include "tf_sparse_ops/core/status.h"

namespace tso::test {

class SimulatedDevice {
 public:
  // The seed picks the size of each grid and the order of its threads. Allocations fail once
  // `allocations` have been made.
  explicit SimulatedDevice(uint64_t seed, int allocations = 1000)
      : random_(seed), allocations_(allocations) {}

  // The entry points of cuda.h, on this device.
  Status Copy(const CopyJob& job);
  Status Pool(const BagJob& job);
  Status Update(const std::vector<UpdateJob>& jobs);

  template <typename T>
  Status Allocate(int64_t count, T** memory) {
    *memory = static_cast<T*>(AllocateBytes(count * sizeof(T)));
    return *memory ? Status{} : OutOfMemory(count * sizeof(T));
  }

  template <typename Body>
  Status Launch(const Body& body, int64_t items) {
    return RunGrid(&body, items, [](const void* body, int64_t items, int64_t thread, int64_t all) {
      RunThread(*static_cast<const Body*>(body), items, thread, all);
    });
  }

  Status Sort(const uint64_t* from, uint64_t* to, int64_t count, int low_bit, int high_bit);

  int launches() const { return launches_; }
  int64_t last_items() const { return last_items_; }

 private:
  using Kernel = void (*)(const void* body, int64_t items, int64_t thread, int64_t threads);

  void* AllocateBytes(int64_t bytes);
  Status RunGrid(const void* body, int64_t items, Kernel kernel);

  Random random_;
  size_t allocations_;
  int launches_ = 0;
  int64_t last_items_ = 0;
  std::vector<std::vector<unsigned char>> memory_;
};

}  // namespace tso::test
