#include "tf_sparse_ops/cpu/staging.h"

#include <type_traits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "tf_sparse_ops/cpu/isa.h"

namespace tso::cpu {
namespace {

template <typename T, typename Real>
struct Moves {
  static TSO_HOST_DEVICE void Load(const void* array, int64_t at, int64_t stride,
                                   Real* __restrict block, int64_t count) {
    const T* from = static_cast<const T*>(array) + at;
    if (stride == 1) {
      for (int64_t i = 0; i < count; ++i) block[i] = from[i];
    } else if (stride == 2) {
      for (int64_t i = 0; i < count; ++i) block[i] = from[i * 2];
    } else {
      for (int64_t i = 0; i < count; ++i) block[i] = from[i * stride];
    }
  }

  static TSO_HOST_DEVICE void Store(void* array, int64_t at, int64_t stride,
                                    const Real* __restrict block, int64_t count) {
    T* to = static_cast<T*>(array) + at;
    if (stride == 1) {
      for (int64_t i = 0; i < count; ++i) to[i] = T(block[i]);
    } else {
      for (int64_t i = 0; i < count; ++i) to[i * stride] = T(block[i]);
    }
  }

  static void Gather(const void* array, int64_t at, const int64_t* offsets, Real* __restrict block,
                     int64_t count) {
    for (int64_t i = 0; i < count; ++i) block[i] = static_cast<const T*>(array)[at + offsets[i]];
  }

  static void Scatter(void* array, int64_t at, const int64_t* offsets, const Real* __restrict block,
                      int64_t count) {
    for (int64_t i = 0; i < count; ++i) static_cast<T*>(array)[at + offsets[i]] = T(block[i]);
  }

  static TSO_HOST_DEVICE void Add(const void* array, int64_t at, Real* __restrict block,
                                  int64_t count) {
    const T* from = static_cast<const T*>(array) + at;
    for (int64_t i = 0; i < count; ++i) block[i] += from[i];
  }

  static TSO_HOST_DEVICE void AddScaled(const void* array, int64_t at, Real scale, bool first,
                                        Real* __restrict block, int64_t count) {
    const T* from = static_cast<const T*>(array) + at;
    if (first) {
      for (int64_t i = 0; i < count; ++i) block[i] = scale * Real(from[i]);
    } else {
      for (int64_t i = 0; i < count; ++i) block[i] += scale * Real(from[i]);
    }
  }
};

#ifdef __x86_64__
// Compilers do not find the float16 conversion instructions by themselves.
TSO_TARGET_AVX2 inline __m256 Widen(const void* array, int64_t at) {
  const Half* from = static_cast<const Half*>(array) + at;
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

TSO_TARGET_AVX2 void LoadHalves(const void* array, int64_t at, int64_t stride, float* block,
                                int64_t count) {
  int64_t i = 0;
  for (; stride == 1 && i + 8 <= count; i += 8) _mm256_storeu_ps(block + i, Widen(array, at + i));
  for (; i < count; ++i)
    block[i] = _cvtsh_ss(static_cast<const Half*>(array)[at + i * stride].bits);
}

TSO_TARGET_AVX2 void StoreHalves(void* array, int64_t at, int64_t stride, const float* block,
                                 int64_t count) {
  Half* to = static_cast<Half*>(array) + at;
  int64_t i = 0;
  for (; stride == 1 && i + 8 <= count; i += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i),
                     _mm256_cvtps_ph(_mm256_loadu_ps(block + i), _MM_FROUND_TO_NEAREST_INT));
  }
  for (; i < count; ++i) to[i * stride].bits = _cvtss_sh(block[i], _MM_FROUND_TO_NEAREST_INT);
}

TSO_TARGET_AVX2 void AddHalves(const void* array, int64_t at, float* block, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    _mm256_storeu_ps(block + i, _mm256_loadu_ps(block + i) + Widen(array, at + i));
  }
  for (; i < count; ++i) block[i] += _cvtsh_ss(static_cast<const Half*>(array)[at + i].bits);
}
#endif

template <typename T, typename Real>
Staging<Real> Make() {
  using M = Moves<T, Real>;
  Staging<Real> staging{PerIsa<M::Load>::Pick(),
                        PerIsa<M::Store>::Pick(),
                        M::Gather,
                        M::Scatter,
                        PerIsa<M::Add>::Pick(),
                        PerIsa<M::AddScaled>::Pick(),
                        PerIsa<SumSquares<Real>>::Pick()};
#ifdef __x86_64__
  if constexpr (std::is_same_v<T, Half>) {
    if (ActiveIsa() != Isa::kBaseline) {
      staging.load = LoadHalves;
      staging.store = StoreHalves;
      staging.add = AddHalves;
    }
  }
#endif
  return staging;
}

}  // namespace

template <typename Real>
Staging<Real> Staging<Real>::For([[maybe_unused]] DType dtype) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype == DType::kHalf) return Make<Half, float>();
    if (dtype == DType::kBfloat16) return Make<Bfloat16, float>();
  }
  return Make<Real, Real>();
}

template struct Staging<float>;
template struct Staging<double>;

}  // namespace tso::cpu
