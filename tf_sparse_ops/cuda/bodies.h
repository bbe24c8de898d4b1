// What each GPU thread does. A body is called once for each item of a launch.
//
// No body uses shared memory, barriers, shuffles or atomics, and no two items of a launch write
// the same place. So results repeat bit for bit, and a host loop can run this same code.
#pragma once

#include <new>

#include "tf_sparse_ops/core/bound_rule.h"
#include "tf_sparse_ops/cuda/pack.h"

namespace tso::cuda {

// One thread's share of a launch.
template <typename Body>
TSO_HOST_DEVICE void RunThread(const Body& body, int64_t items, int64_t thread, int64_t threads) {
  for (int64_t item = thread; item < items; item += threads) body(item);
}

// Item: an id.
struct PackEntry {
  Region region;
  Buffer indices;
  Entries entries;
  uint64_t* words;
  Bags bags;
  int32_t* bag_of;

  TSO_HOST_DEVICE void operator()(int64_t position) const {
    words[position] = entries.Pack(region.Key(indices, position), position);
    if (bag_of) bag_of[position] = bags.Of(position);
  }
};

// Item: a pack of the region.
template <typename Word, int kWidth>
struct CopyPack {
  using Words = Pack<Word, kWidth>;

  CopyJob job;
  Entries entries;
  Tiling tiling;

  TSO_HOST_DEVICE void operator()(int64_t item) const {
    const Region& region = job.region;
    const Tiling::Place place = tiling.Locate(item);
    const int64_t key = entries.Key(place.entry);
    Words& dense =
        Words::At(job.dense.data,
                  region.DenseOffset(place.outer, entries.Position(place.entry)) + place.index);
    if (key >= region.keyed.count) {
      if (!job.to_parent) dense = Words{};
      return;
    }
    Words& parent = Words::At(
        job.parent.data, region.ParentOffset(place.outer, key) + region.inner.Offset(place.index));
    if (!job.to_parent) {
      dense = parent;
    } else if (entries.IsLast(place.entry)) {
      parent = job.sign == 0 ? dense : Added(parent, place);
    }
  }

  // `sum` with the values of every entry of a key, of which `place` has the last.
  TSO_HOST_DEVICE Words Added(Words sum, const Tiling::Place& place) const {
    const uint64_t sign = job.sign;
    int64_t j = place.entry;
    do {
      const int64_t row = job.region.DenseOffset(place.outer, entries.Position(j));
      const Words term = Words::At(job.dense.data, row + place.index);
      TSO_UNROLL
      for (int i = 0; i < kWidth; ++i) sum.value[i] += sign * term.value[i];
    } while (!entries.IsFirst(j--));
    return sum;
  }
};

// The gradient with repeated ids summed, in the order that entries.h defines.
template <typename Real>
struct SummedGradient {
  Entries entries;
  Buffer grad;
  const Real* weights = nullptr;
  Real* sums = nullptr;
  bool sums_repeats = true;  // Or else the first copy of an id stands for all.

  template <int kWidth>
  TSO_HOST_DEVICE Pack<Real, kWidth> Term(const Region& region, const Tiling::Place& place,
                                          int64_t j, int level) const {
    const int64_t offset = entries.TermOffset(region, place.outer, j, level) + place.index;
    if (level > 0) return Pack<Real, kWidth>::At(sums, offset);
    Pack<Real, kWidth> term = Load<Real, kWidth>(grad, offset);
    if (weights) term.Scale(weights[entries.Position(j)]);
    return term;
  }

  template <int kWidth>
  TSO_HOST_DEVICE Pack<Real, kWidth> Read(const Region& region, const Tiling::Place& place) const {
    if (!sums_repeats || entries.IsLast(place.entry)) {
      return Term<kWidth>(region, place, place.entry, 0);
    }
    Pack<Real, kWidth> sum;
    int64_t j = place.entry;
    do {
      const int level = entries.TermLevel(j);
      const Pack<Real, kWidth> term = Term<kWidth>(region, place, j, level);
      if (j == place.entry) {
        sum = term;
      } else {
        sum.Add(term);
      }
      j += Entries::TileSize(level);
    } while (j < entries.count && !entries.IsFirst(j));
    return sum;
  }
};

// Item: a pack of a tile of `level`.
template <typename Real, int kWidth>
struct SumTile {
  Region region;
  SummedGradient<Real> gradient;
  Tiling tiling;
  int level;

  TSO_HOST_DEVICE void operator()(int64_t item) const {
    const Tiling::Place place = tiling.Locate(item);
    const int64_t first = place.entry * Entries::TileSize(level);
    if (!gradient.entries.StartsTile(first, level)) return;
    auto sum = gradient.template Term<kWidth>(region, place, first, level - 1);
    for (int k = 1; k < kTileFanIn; ++k) {
      const int64_t j = first + k * Entries::TileSize(level - 1);
      sum.Add(gradient.template Term<kWidth>(region, place, j, level - 1));
    }
    const int64_t offset = gradient.entries.TermOffset(region, place.outer, first, level);
    Pack<Real, kWidth>::At(gradient.sums, offset + place.index) = sum;
  }
};

// One item. Hyperparameters live on the device, so the rule is made there, once per job.
template <typename Bound>
struct BindRule {
  Arguments arguments;
  Bound* bound;

  TSO_HOST_DEVICE void operator()(int64_t) const { new (bound) Bound(arguments); }
};

TSO_HOST_DEVICE bool Updates(const Region& region, const Entries& entries, int64_t entry) {
  return entries.IsFirst(entry) && entries.Key(entry) < region.keyed.count;
}

// Item: one of the `lanes` interleaved parts of a row.
template <typename Real>
struct SumSquares {
  Region region;
  SummedGradient<Real> gradient;
  int64_t lanes;
  Real* squares;

  TSO_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t entry = item / lanes;
    if (!Updates(region, gradient.entries, entry)) return;
    Real sum = 0;
    for (int64_t index = item - entry * lanes; index < region.inner.count; index += lanes) {
      const Real grad = gradient.template Read<1>(region, {0, entry, index}).value[0];
      sum += grad * grad;
    }
    squares[item] = sum;
  }
};

// Item: a row.
template <typename Bound, typename Real = typename Bound::Real>
struct BeginRow {
  UpdateJob job;
  Entries entries;
  const Bound* bound;
  int64_t lanes;
  const Real* squares;
  double* contexts;

  TSO_HOST_DEVICE void operator()(int64_t entry) const {
    if (!Updates(job.region, entries, entry)) return;
    Real sum = 0;
    for (int64_t lane = 0; lane < lanes; ++lane) sum += squares[entry * lanes + lane];
    const int64_t at = job.RowSlotOffset(entries.Key(entry), entries.Position(entry));
    double state = job.row_slot.Get(at);
    contexts[entry] = bound->rule.BeginRow(state, sum / static_cast<Real>(job.region.inner.count));
    if (!job.preview.data) job.row_slot.Set(at, state);
  }
};

// Item: a pack of the region.
template <typename Bound, int kWidth, typename Real = typename Bound::Real>
struct UpdatePack {
  UpdateJob job;
  SummedGradient<Real> gradient;
  const Bound* bound;
  const double* contexts;
  Tiling tiling;

  TSO_HOST_DEVICE void operator()(int64_t item) const {
    using Values = Pack<Real, kWidth>;
    const Region& region = job.region;
    const Entries& entries = gradient.entries;
    const Tiling::Place place = tiling.Locate(item);
    const int64_t dense = job.SlotOffset(place.outer, entries.Position(place.entry)) + place.index;
    const bool preview = Bound::kByRows && job.preview.data;
    if (!Updates(region, entries, place.entry)) {
      if (preview) Store(job.preview, dense, Values{});
      return;
    }
    const int64_t parent = region.ParentOffset(place.outer, entries.Key(place.entry)) +
                           region.inner.Offset(place.index);
    const int64_t slot_offset = job.slots_like_parent ? parent : dense;

    Values var = Load<Real, kWidth>(job.var, parent), slots[kMaxSlots] = {}, grad = {};
    TSO_UNROLL
    for (int s = 0; s < kMaxSlots; ++s) {
      if (s < Bound::kSlots) slots[s] = Load<Real, kWidth>(job.slots[s], slot_offset);
    }
    if constexpr (Bound::kHasGradient) grad = gradient.template Read<kWidth>(region, place);

    const Bound rule = *bound;
    const double context = Bound::kByRows ? contexts[place.entry] : 0;
    for (int64_t pass = 0, passes = rule.Passes(context); pass < passes; ++pass) {
      const auto element = rule.At(context, pass);
      TSO_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        Real state[kMaxSlots];
        TSO_UNROLL
        for (int s = 0; s < kMaxSlots; ++s) state[s] = slots[s].value[i];
        rule.Apply(element, var.value[i], state, grad.value[i]);
        TSO_UNROLL
        for (int s = 0; s < kMaxSlots; ++s) slots[s].value[i] = state[s];
      }
    }

    if (preview) return Store(job.preview, dense, var);
    if (kMayConvert<Real, kWidth> && job.rounding.AppliesTo(job.var.dtype)) {
      const uint32_t key = job.rounding.Key();
      TSO_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        var.value[i] = RoundAtRandom(job.var.dtype, var.value[i], key, parent + i);
      }
    }
    Store(job.var, parent, var);
    TSO_UNROLL
    for (int s = 0; s < kMaxSlots; ++s) {
      if (s < Bound::kSlots) Store(job.slots[s], slot_offset, slots[s]);
    }
  }
};

}  // namespace tso::cuda
