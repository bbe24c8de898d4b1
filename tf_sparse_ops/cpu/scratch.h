// Uninitialized memory whose allocation fails with a Status.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>

#include "tf_sparse_ops/core/status.h"

namespace tso::cpu {

template <typename T>
class Scratch {
 public:
  Status Allocate(int64_t count) {
    int64_t bytes;
    if (__builtin_mul_overflow(count + 1, sizeof(T), &bytes)) return OutOfMemory(INT64_MAX);
    data_.reset(static_cast<T*>(std::malloc(bytes)));
    return data_ ? Status{} : OutOfMemory(bytes);
  }
  T* get() const { return data_.get(); }

 private:
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };
  std::unique_ptr<T, Free> data_;
};

}  // namespace tso::cpu
