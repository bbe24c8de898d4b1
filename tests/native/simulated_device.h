// A Device for cuda/pipeline.h that runs a grid's threads one after another on the host.
#pragma once

#include <vector>

#include "tests/native/random.h"
#include "tf_sparse_ops/core/hashing.h"
#include "tf_sparse_ops/core/job.h"
#include "tf_sparse_ops/core/lookup.h"
#include "tf_sparse_ops/core/status.h"
#include "tf_sparse_ops/cuda/threads.h"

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
  Status LookUp(const std::vector<LookupJob>& jobs);
  Status HashRows(const HashJob& job);
  Status Update(const std::vector<UpdateJob>& jobs);

  static constexpr int kLongArguments = 32764;
  bool TakesLongArguments() { return random_.OneIn(2); }

  template <typename T>
  Status Allocate(int64_t count, T** memory) {
    *memory = static_cast<T*>(AllocateBytes(count * sizeof(T)));
    return *memory ? Status{} : OutOfMemory(count * sizeof(T));
  }

  template <typename Body>
  Status Launch(const Body& body, int64_t items) {
    return RunGrid(&body, items, [](const void* body, int64_t items, int64_t thread, int64_t all) {
      cuda::RunThread(*static_cast<const Body*>(body), items, thread, all);
    });
  }

  // The lanes' numbers are added in the order of a GPU's shuffles.
  template <typename Body>
  Status LaunchTeams(const Body& body, int64_t teams, int lanes) {
    const auto team = [&](int64_t number) {
      typename Body::Share shares[cuda::kWarp];
      typename Body::Real sums[cuda::kWarp];
      for (int l = 0; l < lanes; ++l) sums[l] = body.Gather(number, l, lanes, shares[l]);
      for (int distance = lanes / 2; distance > 0; distance /= 2) {
        for (int l = 0; l < distance; ++l) sums[l] += sums[l + distance];
      }
      const double context = body.Lead(shares[0], sums[0]);
      for (int l = lanes - 1; l >= 0; --l) body.Finish(shares[l], context);
    };
    return Launch(team, teams);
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
