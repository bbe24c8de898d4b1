#include "tests/native/simulated_device.h"

#include <algorithm>
#include <numeric>

namespace tso::test {

// Exactly the size asked for, and full of NaNs, so that a read of unwritten memory shows.
void* SimulatedDevice::AllocateBytes(int64_t bytes) {
  return memory_.size() < allocations_ ? memory_.emplace_back(bytes, 0xff).data() : nullptr;
}

Status SimulatedDevice::RunGrid(const void* body, int64_t items, Kernel kernel) {
  if (items <= 0) return {Status::kDeviceFailure, "A GPU refuses an empty grid."};
  ++launches_;
  last_items_ = items;
  // Either whole blocks, whose last threads have no item, or so few threads that each has many.
  std::vector<int64_t> order(random_.OneIn(3) ? random_.Int(1, CeilDiv(items, 2))
                                              : CeilDiv(items, 32) * 32);
  std::iota(order.begin(), order.end(), 0);
  const int64_t arrangement = random_.Int(0, 3);
  if (arrangement == 1) std::reverse(order.begin(), order.end());
  if (arrangement > 1) random_.Shuffle(order);
  for (int64_t thread : order) kernel(body, items, thread, order.size());
  return {};
}

Status SimulatedDevice::Sort(const uint64_t* from, uint64_t* to, int64_t count, int low_bit,
                             int high_bit) {
  if (low_bit < 0 || low_bit >= high_bit || high_bit > 64 || from == to) {
    return {Status::kDeviceFailure, "CUB does not accept this sort."};
  }
  char* scratch;
  TSO_RETURN_IF_ERROR(Allocate(1, &scratch));  // CUB needs some, so this too can fail.
  const auto digits = [&](uint64_t word) {
    return word << (64 - high_bit) >> (64 - high_bit + low_bit);
  };
  std::copy_n(from, count, to);
  std::stable_sort(to, to + count, [&](uint64_t a, uint64_t b) { return digits(a) < digits(b); });
  return {};
}

}  // namespace tso::test
