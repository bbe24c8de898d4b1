// Storage types, and their conversion to and from the type that arithmetic is done in.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "tf_sparse_ops/core/platform.h"

namespace tso {

// Booleans and unsigned integers count as the signed integer of their size.
enum class DType : int32_t { kHalf, kBfloat16, kFloat, kDouble, kInt32, kInt64, kInt8, kInt16 };

TSO_HOST_DEVICE int SizeOf(DType dtype) {
  if (dtype == DType::kInt8) return 1;
  if (dtype == DType::kHalf || dtype == DType::kBfloat16 || dtype == DType::kInt16) return 2;
  return dtype == DType::kFloat || dtype == DType::kInt32 ? 4 : 8;
}

// Returns visit(an unsigned integer of the size of `dtype`).
template <typename Visitor>
auto VisitWord(DType dtype, Visitor visit) {
  const int size = SizeOf(dtype);
  if (size <= 2) return size == 1 ? visit(uint8_t{}) : visit(uint16_t{});
  return size == 4 ? visit(uint32_t{}) : visit(uint64_t{});
}

template <typename Real>
constexpr DType kDTypeOf = sizeof(Real) == 8 ? DType::kDouble : DType::kFloat;

template <typename To, typename From>
TSO_HOST_DEVICE To BitCast(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Both 16-bit types round to nearest, ties to even.
struct Bfloat16 {
  uint16_t bits;

  Bfloat16() = default;
  TSO_HOST_DEVICE explicit Bfloat16(float value) {
    const uint32_t wide = BitCast<uint32_t>(value);
    const uint32_t rounded = wide + 0x7fff + ((wide >> 16) & 1);
    bits = (value != value ? wide | 0x400000 : rounded) >> 16;
  }
  TSO_HOST_DEVICE operator float() const { return BitCast<float>(uint32_t{bits} << 16); }
};

// The host conversions use no subnormal float, since TensorFlow's threads flush those to zero.
struct Half {
  uint16_t bits;

  Half() = default;
  TSO_HOST_DEVICE explicit Half(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
#else
    const uint32_t magnitude = BitCast<uint32_t>(Abs(value));
    // Next to 0.5 a float's spacing is 2^-24, that of subnormal halves, so the addition rounds.
    const uint32_t small = BitCast<uint32_t>(Abs(value) + 0.5f) - 0x3f000000;
    const uint32_t normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    const uint32_t large = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    bits = (magnitude < (113u << 23) ? small : (magnitude < (143u << 23) ? normal : large)) |
           ((BitCast<uint32_t>(value) >> 16) & 0x8000);
#endif
  }
  TSO_HOST_DEVICE operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const int32_t magnitude = bits & 0x7fff;
    const uint32_t small = BitCast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
    return BitCast<float>((magnitude < 0x400 ? small : normal) | ((bits & 0x8000u) << 16));
#endif
  }
};

// An array in the memory of the device that does the work.
struct Buffer {
  void* data = nullptr;
  DType dtype = DType::kFloat;
  int32_t padding = 0;  // So that equal buffers have equal bytes, which cuda/records.h relies on.

  template <typename T>
  TSO_HOST_DEVICE T* As() const {
    return static_cast<T*>(data);
  }

  // Get and Set are for single values such as hyperparameters; loops dispatch on `dtype` once.
  TSO_HOST_DEVICE double Get(int64_t i) const {
    if (dtype == DType::kFloat) return As<float>()[i];
    if (dtype == DType::kDouble) return As<double>()[i];
    if (dtype == DType::kHalf) return As<Half>()[i];
    if (dtype == DType::kBfloat16) return As<Bfloat16>()[i];
    return static_cast<double>(GetInteger(i));
  }

  TSO_HOST_DEVICE int64_t GetInteger(int64_t i) const {
    return dtype == DType::kInt32 ? As<int32_t>()[i] : As<int64_t>()[i];
  }

  TSO_HOST_DEVICE void Set(int64_t i, double value) const {
    if (dtype == DType::kDouble) As<double>()[i] = value;
    if (dtype == DType::kFloat) As<float>()[i] = static_cast<float>(value);
    if (dtype == DType::kHalf) As<Half>()[i] = Half(static_cast<float>(value));
    if (dtype == DType::kBfloat16) As<Bfloat16>()[i] = Bfloat16(static_cast<float>(value));
  }
};

}  // namespace tso
