// How a launch runs a body, which says what each GPU thread does.
//
// A plain body is called once for each item. A team's body is run by up to 32 neighbouring threads,
// its lanes, in three steps:
//   Real Gather(team, lane, lanes, Share&)  on each lane, which keeps what it needs in its Share
//   double Lead(Share, Real sum)            on the first, with the sum of what the lanes returned
//   void Finish(Share, double context)      on each lane, with what the first returned
//
// No body uses shared memory, barriers or atomics, and no two threads write the same place. So
// results repeat bit for bit, and a host loop can run this same code.
#pragma once

#include "tf_sparse_ops/core/platform.h"

namespace tso::cuda {

constexpr int kWarp = 32;

// A power of two: one lane for each pack, as far as a warp goes.
inline int LanesFor(int64_t packs) {
  return 1 << BitsFor(Min<int64_t>(Max<int64_t>(packs, 1), kWarp) - 1);
}

// One thread's share of a plain launch.
template <typename Body>
TSO_HOST_DEVICE void RunThread(const Body& body, int64_t items, int64_t thread, int64_t threads) {
  for (int64_t item = thread; item < items; item += threads) body(item);
}

}  // namespace tso::cuda
