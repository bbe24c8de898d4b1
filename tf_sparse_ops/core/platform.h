// Macros and arithmetic that compile for both the host and the device.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define TSO_HOST_DEVICE __host__ __device__ __forceinline__
#define TSO_UNROLL _Pragma("unroll")
#define TSO_NO_UNROLL _Pragma("unroll 1")
#else
// Forced inlining lets one body be compiled into a loop for each instruction set. A build that is
// not optimized has only one, and would take several times as long.
#ifdef __OPTIMIZE__
#define TSO_HOST_DEVICE inline __attribute__((always_inline))
#else
#define TSO_HOST_DEVICE inline
#endif
#define TSO_UNROLL
#define TSO_NO_UNROLL
#endif

namespace tso {

TSO_HOST_DEVICE float Sqrt(float x) { return sqrtf(x); }
TSO_HOST_DEVICE double Sqrt(double x) { return sqrt(x); }
TSO_HOST_DEVICE float Abs(float x) { return fabsf(x); }
TSO_HOST_DEVICE double Abs(double x) { return fabs(x); }
TSO_HOST_DEVICE double Exp(double x) { return exp(x); }
TSO_HOST_DEVICE double Log(double x) { return log(x); }
TSO_HOST_DEVICE float Pow(float x, float y) { return powf(x, y); }
TSO_HOST_DEVICE double Pow(double x, double y) { return pow(x, y); }

// Max and Min return `a` when either is NaN.
template <typename T>
TSO_HOST_DEVICE T Max(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
TSO_HOST_DEVICE T Min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
TSO_HOST_DEVICE T Clip(T x, T limit) {
  return Max(Min(x, limit), -limit);
}

// Keeps NaN, so that a broken gradient shows in the weights.
template <typename T>
TSO_HOST_DEVICE T Sign(T x) {
  return x > 0 ? T(1) : (x < 0 ? T(-1) : x);
}

TSO_HOST_DEVICE int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

TSO_HOST_DEVICE int CountOnes(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

// The number of bits that can hold every value from 0 to `largest`.
inline int BitsFor(uint64_t largest) { return largest == 0 ? 0 : 64 - __builtin_clzll(largest); }

}  // namespace tso
