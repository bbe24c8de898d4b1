// Stands in for TensorFlow's thread pool.
#pragma once

#include <mutex>
#include <thread>
#include <vector>

#include "tf_sparse_ops/cpu/threads.h"

namespace tso::test {

// Gives each task a thread of its own. A task may schedule others.
class Pool {
 public:
  explicit Pool(int count) : count_(count) {}
  ~Pool() {
    for (std::thread& helper : helpers_) helper.join();
  }

  cpu::Threads threads() {
    return {count_, [this](std::function<void()> task) {
              const std::lock_guard<std::mutex> lock(mutex_);
              helpers_.emplace_back(std::move(task));
            }};
  }
  size_t tasks() const { return helpers_.size(); }

 private:
  const int count_;
  std::mutex mutex_;
  std::vector<std::thread> helpers_;
};

}  // namespace tso::test
