// The few neighbouring elements that one thread moves with 16-byte accesses.
#pragma once

#include "tf_sparse_ops/core/entries.h"

namespace tso::cuda {

constexpr int kAccessBytes = 16;

template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth < kAccessBytes ? sizeof(T) * kWidth : kAccessBytes) Pack {
  T value[kWidth];

  TSO_HOST_DEVICE static Pack& At(void* array, int64_t offset) {
    return *reinterpret_cast<Pack*>(static_cast<T*>(array) + offset);
  }

  template <typename To>
  TSO_HOST_DEVICE Pack<To, kWidth> Convert() const {
    Pack<To, kWidth> to;
    TSO_UNROLL
    for (int i = 0; i < kWidth; ++i) to.value[i] = To(value[i]);
    return to;
  }

  TSO_HOST_DEVICE void Scale(T factor) {
    TSO_UNROLL
    for (int i = 0; i < kWidth; ++i) value[i] *= factor;
  }

  TSO_HOST_DEVICE void ClipTo(T limit) {
    TSO_UNROLL
    for (int i = 0; i < kWidth; ++i) value[i] = Clip(value[i], limit);
  }

  TSO_HOST_DEVICE T Dot(const Pack& other) const {
    T sum = 0;
    TSO_UNROLL
    for (int i = 0; i < kWidth; ++i) sum += value[i] * other.value[i];
    return sum;
  }

  TSO_HOST_DEVICE void Add(const Pack& other) {
    TSO_UNROLL
    for (int i = 0; i < kWidth; ++i) value[i] += other.value[i];
  }
};

// A job with any 16-bit array uses packs of 8 or 1, so packs of 4 floats need no check of dtype.
template <typename Real, int kWidth>
constexpr bool kMayConvert = sizeof(Real) == 4 && kWidth != 4;

template <typename Real, int kWidth>
TSO_HOST_DEVICE Pack<Real, kWidth> Load(const Buffer& buffer, int64_t offset) {
  if constexpr (kMayConvert<Real, kWidth>) {
    if (buffer.dtype == DType::kHalf) {
      const auto stored = Pack<Half, kWidth>::At(buffer.data, offset);
      return stored.template Convert<Real>();
    }
    if (buffer.dtype == DType::kBfloat16) {
      const auto stored = Pack<Bfloat16, kWidth>::At(buffer.data, offset);
      return stored.template Convert<Real>();
    }
  }
  return Pack<Real, kWidth>::At(buffer.data, offset);
}

template <typename Real, int kWidth>
TSO_HOST_DEVICE void Store(const Buffer& buffer, int64_t offset, const Pack<Real, kWidth>& pack) {
  if constexpr (kMayConvert<Real, kWidth>) {
    if (buffer.dtype == DType::kHalf) {
      Pack<Half, kWidth>::At(buffer.data, offset) = pack.template Convert<Half>();
      return;
    }
    if (buffer.dtype == DType::kBfloat16) {
      Pack<Bfloat16, kWidth>::At(buffer.data, offset) = pack.template Convert<Bfloat16>();
      return;
    }
  }
  Pack<Real, kWidth>::At(buffer.data, offset) = pack;
}

// Deals the packs of [outer, entries, inner] to threads so that neighbours touch neighbours.
struct Tiling {
  int64_t entries = 1;
  int64_t packs = 0;  // Per entry.
  int64_t first = 0;  // The index in the inner box at which the packs start.
  int width = 1;

  struct Place {
    int64_t outer, entry, index;
  };

  TSO_HOST_DEVICE Place Locate(int64_t item) const {
    const int64_t row = item / packs, outer = row < entries ? 0 : row / entries;
    return {outer, row - outer * entries, first + (item - row * packs) * width};
  }
};

}  // namespace tso::cuda
