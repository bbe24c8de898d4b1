// Seeded random numbers that are the same with every standard library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

namespace tso::test {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  // SplitMix64.
  uint64_t Bits() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }
  int64_t Int(int64_t first, int64_t last) { return first + Bits() % (last - first + 1); }
  double Real(double low, double high) { return low + (high - low) * (Bits() >> 11) * 0x1p-53; }
  bool OneIn(int n) { return Bits() % n == 0; }

  template <typename T = int64_t>
  T Pick(std::initializer_list<std::common_type_t<T>> choices) {
    return choices.begin()[Bits() % choices.size()];
  }

  template <typename T>
  void Shuffle(std::vector<T>& values) {
    for (size_t i = values.size(); i > 1; --i) std::swap(values[i - 1], values[Bits() % i]);
  }

 private:
  uint64_t state_;
};

}  // namespace tso::test
