// The 16-bit conversions against the definition of the formats.
#include <atomic>
#include <cmath>

#include "tests/native/check.h"
#include "tests/native/pool.h"
#include "tests/native/problem.h"
#include "tf_sparse_ops/cpu/cpu.h"

namespace tso::test {
namespace {

struct Format {
  DType dtype;
  int fraction_bits, bias;

  uint32_t Infinity() const { return 0x7fff >> fraction_bits << fraction_bits; }

  // For Infinity(), the power of two that would follow the largest finite value.
  double Value(uint32_t bits) const {
    const int exponent = bits >> fraction_bits, fraction = bits & ((1 << fraction_bits) - 1);
    if (exponent == 0) return std::ldexp(fraction, 1 - bias - fraction_bits);
    return std::ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
  }

  // The bits of the least positive float that rounds to `bits` or above. Ties go to even.
  uint32_t Threshold(uint32_t bits) const {
    if (bits == 0) return 0;
    if (bits > Infinity()) return 0x7f800001;
    return BitCast<uint32_t>(static_cast<float>((Value(bits - 1) + Value(bits)) / 2)) + bits % 2;
  }
};

constexpr Format kHalf{DType::kHalf, 10, 15}, kBfloat16{DType::kBfloat16, 7, 127};

template <typename T>
void CheckWidening(const Format& format) {
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    const float value = BitCast<T>(static_cast<uint16_t>(bits));
    const uint32_t magnitude = bits & 0x7fff;
    CHECK(std::signbit(value) == bits >> 15, bits);
    CHECK(std::isnan(value) == (magnitude > format.Infinity()), bits);
    CHECK(std::isinf(value) == (magnitude == format.Infinity()), bits);
    if (magnitude < format.Infinity()) CHECK(std::fabs(value) == format.Value(magnitude), bits);
  }
}

// All 2^32 floats, inside Threads::For, where subnormals are flushed as they are in a kernel.
template <typename T>
void CheckNarrowing(const Format& format) {
  std::vector<uint32_t> thresholds;
  for (uint32_t bits = 0; bits <= format.Infinity() + 1; ++bits) {
    thresholds.push_back(format.Threshold(bits));
  }
  std::atomic<int64_t> wrong{-1};
  Pool pool(2);
  pool.threads().For(format.Infinity() + 1, 1, [&](int64_t bits, int64_t) {
    uint32_t errors = 0;
    for (uint32_t sign : {0, 1}) {
      const uint32_t expected = bits | sign << 15, end = thresholds[bits + 1];
      for (uint32_t wide = thresholds[bits]; wide < end; ++wide) {
        errors |= T(BitCast<float>(wide | sign << 31)).bits ^ expected;
      }
    }
    if (errors) wrong = bits;
  });
  CHECK(wrong < 0, "near bits ", wrong.load());
  for (uint32_t nan = 0x7f800001; nan <= 0x7fffffff; ++nan) {
    for (uint32_t sign : {0u, 1u << 31}) {
      CHECK((T(BitCast<float>(nan | sign)).bits & 0x7fffu) > format.Infinity(), nan);
    }
  }
}

// The CPU back end has conversions of its own for each instruction set.
void CheckBackEnd(const Format& format) {
  std::vector<std::pair<uint32_t, float>> sums;  // Of a 16-bit value and a float.
  std::vector<uint32_t> expected;
  // The back end flushes subnormal floats, and so subnormal bfloat16 values.
  const uint32_t least = format.dtype == DType::kHalf ? 1 : (1 << format.fraction_bits) + 1;
  for (uint32_t sign : {0, 1}) {
    for (uint32_t bits = least; bits <= format.Infinity(); ++bits) {
      const uint32_t at = format.Threshold(bits) | sign << 31, value = bits | sign << 15;
      sums.insert(sums.end(), {{value, 0}, {0, BitCast<float>(at)}, {0, BitCast<float>(at - 1)}});
      expected.insert(expected.end(), {value, value, value - 1});
    }
  }
  Random random(1);
  const int64_t count = sums.size();
  for (int64_t step : {1, 2}) {
    Problem p(RuleId::kAdd, {{count * step}, {{0}, {count * step}, {step}}, {}},
              {format.dtype, format.dtype, DType::kFloat}, true, random);
    for (int64_t i = 0; i < count; ++i) {
      p.var.SetBits(i * step, sums[i].first);
      p.grad.Set(i, sums[i].second);
    }
    CHECK_OK(cpu::Update({p.Update()}, {}));
    for (int64_t i = 0; i < count; ++i) CHECK(p.var.Bits(i * step) == expected[i], expected[i]);
  }
}

TEST(exhaustive, float16_to_float) { CheckWidening<Half>(kHalf); }
TEST(exhaustive, bfloat16_to_float) { CheckWidening<Bfloat16>(kBfloat16); }
TEST(exhaustive, float_to_float16) { CheckNarrowing<Half>(kHalf); }
TEST(exhaustive, float_to_bfloat16) { CheckNarrowing<Bfloat16>(kBfloat16); }
TEST(cpu, float16_rounds_to_nearest_even) { CheckBackEnd(kHalf); }
TEST(cpu, bfloat16_rounds_to_nearest_even) { CheckBackEnd(kBfloat16); }

}  // namespace
}  // namespace tso::test
