// The choice of instruction set, made at run time.
#pragma once

namespace tso::cpu {

enum class Isa { kBaseline, kAvx2, kAvx512 };

// The best set that this processor has. The environment variable TSO_MAX_ISA (baseline, avx2 or
// avx512), read once, caps it. Every set gives the same bits.
Isa ActiveIsa();

#ifdef __x86_64__
#define TSO_TARGET_AVX2 __attribute__((target("avx2,f16c")))
#define TSO_TARGET_AVX512 __attribute__((target("avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl")))
#else
#define TSO_TARGET_AVX2
#define TSO_TARGET_AVX512
#endif

// Compiles kBody, which must be force-inlined, once for each set.
template <auto kBody>
struct PerIsa;

template <typename Result, typename... Args, Result (*kBody)(Args...)>
struct PerIsa<kBody> {
  static Result Baseline(Args... args) { return kBody(args...); }
  TSO_TARGET_AVX2 static Result Avx2(Args... args) { return kBody(args...); }
  TSO_TARGET_AVX512 static Result Avx512(Args... args) { return kBody(args...); }

  static auto Pick() {
#if defined(__x86_64__) && defined(__OPTIMIZE__)
    const Isa isa = ActiveIsa();
    return isa == Isa::kAvx512 ? Avx512 : (isa == Isa::kAvx2 ? Avx2 : Baseline);
#else  // Nothing would be vectorized for a set, and its copy would only take time to compile.
    return Baseline;
#endif
  }
};

}  // namespace tso::cpu
