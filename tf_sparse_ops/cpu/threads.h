// Splits a loop over a thread pool that belongs to the caller.
#pragma once

#include <cstdint>
#include <functional>

namespace tso::cpu {

struct Threads {
  int count = 1;
  std::function<void(std::function<void()>)> schedule;

  // Calls work(begin, end) on pieces of `grain` that cover [0, total). `work` must not throw.
  //
  // The calling thread works too, and waits only for pieces that a helper has begun. So a busy
  // pool cannot block a kernel that holds a variable's lock, and a slow wake-up costs nothing.
  // Subnormal numbers are flushed to zero in every piece, as they are in TensorFlow's own kernels.
  void For(int64_t total, int64_t grain, const std::function<void(int64_t, int64_t)>& work) const;
};

}  // namespace tso::cpu
