// Stochastic rounding to 16 bits: up or down, with the chances that make the mean exact.
//
// The random bits are a hash of the seed, the step and the element's offset in its variable, so
// they are the same on any thread and device. _backends/rounding.py has the twin.
#pragma once

#include "tf_sparse_ops/core/dtype.h"

namespace tso {

// Each output bit depends on every input bit. The constants are those of MurmurHash3's last stage.
TSO_HOST_DEVICE uint32_t Scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

struct Rounding {
  Buffer step;  // A scalar. Without it, rounding is to nearest.
  uint32_t seed = 0;

  TSO_HOST_DEVICE bool AppliesTo(DType dtype) const { return step.data && SizeOf(dtype) == 2; }
  TSO_HOST_DEVICE uint32_t Key() const {
    return Scramble(seed + Scramble(static_cast<uint32_t>(step.GetInteger(0))));
  }
};

// One of the two values of `dtype` next to `value`. Storing it then rounds no further.
TSO_HOST_DEVICE float RoundAtRandom(DType dtype, float value, uint32_t key, int64_t offset) {
  const uint32_t dropped = dtype == DType::kHalf ? 0x1fff : 0xffff;
  // Subnormal halves are spaced like those in [2^-14, 2^-13), so they are rounded there.
  const float shift = dtype == DType::kHalf && Abs(value) < 0x1p-14f ? 0x1p-14f : 0;
  const uint32_t noise = Scramble(static_cast<uint32_t>(offset) ^ key) & dropped;
  const float size = BitCast<float>((BitCast<uint32_t>(Abs(value) + shift) + noise) & ~dropped);
  const uint32_t sign = BitCast<uint32_t>(value) & 0x80000000u;
  return value != value ? value : BitCast<float>(BitCast<uint32_t>(size - shift) | sign);
}

}  // namespace tso
