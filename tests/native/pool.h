// Stands in for TensorFlow's thread pool.
#pragma once

#include <thread>
#include <vector>

#include "tf_sparse_ops/cpu/threads.h"

namespace tso::test {

// Gives each task a thread of its own. Use it from one thread.
class Pool {
 public:
  explicit Pool(int count) : count_(count) {}
  ~Pool() {
    for (std::thread& helper : helpers_) helper.join();
  }

  cpu::Threads threads() {
    return {count_, [this](std::function<void()> task) { helpers_.emplace_back(std::move(task)); }};
  }
  size_t tasks() const { return helpers_.size(); }

 private:
  const int count_;
  std::vector<std::thread> helpers_;
};

}  // namespace tso::test
