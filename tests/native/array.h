// An array that ends where its allocation ends, so that AddressSanitizer sees any overrun.
#pragma once

#include <vector>

#include "tf_sparse_ops/core/dtype.h"

namespace tso::test {

class Array {
 public:
  Array() = default;

  // The array starts `shift` elements after a 16-byte boundary.
  Array(DType dtype, int64_t count, int shift = 0)
      : dtype_(dtype),
        count_(count),
        shift_(shift),
        bytes_((shift + count) * SizeOf(dtype), 0x5a) {}

  DType dtype() const { return dtype_; }
  int64_t count() const { return count_; }
  const std::vector<unsigned char>& bytes() const { return bytes_; }

  Buffer buffer() const { return {count_ ? Address(0) : nullptr, dtype_}; }
  double Get(int64_t i) const { return buffer().Get(i); }
  void Set(int64_t i, double value) { buffer().Set(i, value); }

  uint64_t Bits(int64_t i) const {
    uint64_t bits = 0;
    memcpy(&bits, Address(i), SizeOf(dtype_));
    return bits;
  }
  void SetBits(int64_t i, uint64_t bits) { memcpy(Address(i), &bits, SizeOf(dtype_)); }

 private:
  static_assert(__STDCPP_DEFAULT_NEW_ALIGNMENT__ >= 16);

  void* Address(int64_t i) const {
    return const_cast<unsigned char*>(bytes_.data()) + (shift_ + i) * SizeOf(dtype_);
  }

  DType dtype_ = DType::kFloat;
  int64_t count_ = 0;
  int shift_ = 0;
  std::vector<unsigned char> bytes_;
};

}  // namespace tso::test
