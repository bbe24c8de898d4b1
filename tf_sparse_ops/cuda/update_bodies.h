// What each GPU thread does in an update. threads.h has the rules that a body keeps.
#pragma once

#include <new>

#include "tf_sparse_ops/core/bound_rule.h"
#include "tf_sparse_ops/cuda/records.h"

namespace tso::cuda {

// Item: an id.
struct PackEntries {
  Records records;

  TSO_HOST_DEVICE void operator()(int64_t position) const {
    const Record& record = records.first[records.Locate(kEntries, position)];
    const UpdateJob& job = record.job;
    const uint64_t word = record.entries.Pack(job.region.Key(job.indices, position), position);
    if (record.entries.bag_of) {
      const_cast<int32_t*>(record.entries.bag_of)[position] = job.GradientRow(position);
    }
    record.unsorted[position] = word;
  }
};

// Item: an id. It sorts short lists in one launch: a word's place is the number of smaller ones.
struct RankEntries {
  Records records;

  TSO_HOST_DEVICE void operator()(int64_t position) const {
    const Record& record = records.first[records.Locate(kEntries, position)];
    if (!record.entries.may_repeat) return;
    const uint64_t *const words = record.unsorted, own = words[position];
    int rank = 0;
    for (int j = 0, count = record.entries.count; j < count; ++j) rank += words[j] < own;
    const_cast<uint64_t*>(record.entries.words)[rank] = own;
  }
};

// A pack of the term of `level` at entry j. entries.h defines the terms and their order.
template <typename Real, int kWidth>
TSO_HOST_DEVICE Pack<Real, kWidth> Term(const Record& record, const Tiling::Place& place, int64_t j,
                                        int level) {
  const UpdateJob& job = record.job;
  const int64_t offset = record.entries.TermOffset(job.region, place.outer, j, level) + place.index;
  if (level > 0) return Pack<Real, kWidth>::At(record.sums, offset);
  Pack<Real, kWidth> term = Load<Real, kWidth>(job.grad, offset);
  if (job.bags.weights.data) term.Scale(job.bags.weights.As<Real>()[record.entries.Position(j)]);
  return term;
}

// A pack of the gradient of the key whose first entry `place` has.
template <typename Bound, int kWidth, typename Real = typename Bound::Real>
TSO_HOST_DEVICE Pack<Real, kWidth> SummedGradient(const Record& record,
                                                  const Tiling::Place& place) {
  const Entries& entries = record.entries;
  const bool is_alone = !kSumsRepeats<typename Bound::Rule> || entries.IsLast(place.entry);
  Pack<Real, kWidth> sum;
  int64_t j = place.entry;
  do {
    const int level = is_alone ? 0 : entries.TermLevel(j);
    const Pack<Real, kWidth> term = Term<Real, kWidth>(record, place, j, level);
    if (j == place.entry) {
      sum = term;
    } else {
      sum.Add(term);
    }
    j += Entries::TileSize(level);
  } while (!is_alone && j < entries.count && !entries.IsFirst(j));
  if (record.job.clip_value.data) sum.ClipTo(record.job.clip_value.Get(0));
  return sum;
}

// Item: a pack of a tile of `level`.
template <typename Real, int kWidth>
struct SumTile {
  Records records;
  int level;

  TSO_HOST_DEVICE void operator()(int64_t item) const {
    const Record& record = records.first[records.Locate(kTiles + level - 1, item)];
    const Entries& entries = record.entries;
    const Tiling::Place place = Tiling{entries.Tiles(level), record.packs, 0, kWidth}.Locate(item);
    const int64_t first = place.entry * Entries::TileSize(level);
    if (!entries.StartsTile(first, level)) return;
    Pack<Real, kWidth> sum = Term<Real, kWidth>(record, place, first, level - 1);
    for (int k = 1; k < kTileFanIn; ++k) {
      const int64_t j = first + k * Entries::TileSize(level - 1);
      sum.Add(Term<Real, kWidth>(record, place, j, level - 1));
    }
    const int64_t offset = entries.TermOffset(record.job.region, place.outer, first, level);
    Pack<Real, kWidth>::At(record.sums, offset + place.index) = sum;
  }
};

// Room for any rule with its hyperparameters.
struct alignas(kAccessBytes) BoundBytes {
  unsigned char bytes[160];

  template <typename Bound>
  TSO_HOST_DEVICE const Bound& As() const {
    static_assert(sizeof(Bound) <= sizeof(bytes));
    return *reinterpret_cast<const Bound*>(bytes);
  }
};

// Item: a job. Hyperparameters live on the device, so its rule is made there.
template <typename Bound>
struct BindRule {
  Records records;
  BoundBytes* bounds;

  TSO_HOST_DEVICE void operator()(int64_t job) const {
    new (bounds[job].bytes) Bound(records.first[job].job.arguments);
  }
};

TSO_HOST_DEVICE bool Updates(const Record& record, int64_t entry) {
  return record.entries.IsFirst(entry) && record.entries.Key(entry) < record.job.region.keyed.count;
}

// Advances the state of an entry's row, and returns the rule's context for it.
template <typename Bound>
TSO_HOST_DEVICE double AdvanceRow(const Record& record, const Bound& bound, int64_t entry,
                                  typename Bound::Real mean_square) {
  if (!Updates(record, entry)) return 0;
  const UpdateJob& job = record.job;
  const int64_t at = job.RowSlotOffset(record.entries.Key(entry), record.entries.Position(entry));
  double state = job.row_slot.Get(at);
  const double context = bound.rule.BeginRow(state, mean_square);
  if (!job.preview.data) job.row_slot.Set(at, state);
  return context;
}

// Updates one pack. `known` is its gradient, or null if that is yet to be summed.
template <typename Bound, int kWidth, typename Real = typename Bound::Real>
TSO_HOST_DEVICE void UpdateAt(const Record& record, const Bound& bound, const Tiling::Place& place,
                              double context, const Pack<Real, kWidth>* known) {
  using Values = Pack<Real, kWidth>;
  const UpdateJob& job = record.job;
  const Region& region = job.region;
  const Entries& entries = record.entries;
  const int64_t dense = job.SlotOffset(place.outer, entries.Position(place.entry)) + place.index;
  const bool preview = Bound::kByRows && job.preview.data;
  if (!Updates(record, place.entry)) {
    if (preview) Store(job.preview, dense, Values{});
    return;
  }
  const int64_t parent =
      region.ParentOffset(place.outer, entries.Key(place.entry)) + region.inner.Offset(place.index);
  const int64_t slot_offset = job.slots_like_parent ? parent : dense;

  Values var = Load<Real, kWidth>(job.var, parent), slots[kMaxSlots] = {}, grad = {};
  TSO_UNROLL
  for (int s = 0; s < kMaxSlots; ++s) {
    if (s < Bound::kSlots) slots[s] = Load<Real, kWidth>(job.slots[s], slot_offset);
  }
  if constexpr (Bound::kHasGradient) {
    grad = known ? *known : SummedGradient<Bound, kWidth>(record, place);
  }

  const Bound rule = bound;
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

// Item: a row, under a rule that counts its steps.
template <typename Bound>
struct BeginRow {
  Records records;
  const BoundBytes* bounds;

  TSO_HOST_DEVICE void operator()(int64_t entry) const {
    const int64_t job = records.Locate(kRows, entry);
    const Record& record = records.first[job];
    record.contexts[entry] = AdvanceRow(record, bounds[job].As<Bound>(), entry, 0);
  }
};

// Item: a pack of the region, or with `stage` kSingles an element after the last whole pack.
template <typename Bound, int kWidth>
struct UpdatePack {
  Records records;
  const BoundBytes* bounds;
  int stage, packed_width;

  TSO_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t job = records.Locate(stage, item);
    const Record& record = records.first[job];
    const int64_t first = stage == kPacks ? 0 : record.packs * packed_width;
    const int64_t packs = stage == kPacks ? record.packs : record.job.region.inner.count - first;
    const Tiling::Place place = Tiling{record.entries.count, packs, first, kWidth}.Locate(item);
    const double context = Bound::kByRows ? record.contexts[place.entry] : 0;
    UpdateAt<Bound, kWidth, typename Bound::Real>(record, bounds[job].As<Bound>(), place, context,
                                                  nullptr);
  }
};

// Team: a row, under a rule that needs the mean of its squared gradient. Each lane keeps its first
// two packs of the gradient, so that of a row of up to 64 packs is read once.
template <typename Bound, int kWidth>
struct UpdateRow {
  using Real = typename Bound::Real;
  static constexpr int kKept = 2;

  struct Share {
    int64_t job, entry;
    int first, step;  // The lane's packs start at the elements first, first + step, ...
    Pack<Real, kWidth> kept[kKept];
  };

  Records records;
  const BoundBytes* bounds;

  TSO_HOST_DEVICE Real Gather(int64_t entry, int lane, int lanes, Share& share) const {
    const int64_t job = records.Locate(kRows, entry);
    share = {job, entry, lane * kWidth, lanes * kWidth, {}};
    const Record& record = records.first[job];
    const int64_t width = Updates(record, entry) ? record.job.region.inner.count : 0;
    Real sum = 0;
    int64_t index = share.first;
    TSO_UNROLL
    for (int k = 0; k < kKept; ++k, index += share.step) {
      if (index < width) share.kept[k] = SummedGradient<Bound, kWidth>(record, {0, entry, index});
      sum += share.kept[k].Dot(share.kept[k]);
    }
    for (; index < width; index += share.step) {
      const Pack<Real, kWidth> grad = SummedGradient<Bound, kWidth>(record, {0, entry, index});
      sum += grad.Dot(grad);
    }
    return sum;
  }

  TSO_HOST_DEVICE double Lead(const Share& share, Real sum) const {
    const Record& record = records.first[share.job];
    const Real mean = sum / static_cast<Real>(record.job.region.inner.count);
    return AdvanceRow(record, bounds[share.job].template As<Bound>(), share.entry, mean);
  }

  TSO_HOST_DEVICE void Finish(const Share& share, double context) const {
    const Record& record = records.first[share.job];
    const Bound& bound = bounds[share.job].template As<Bound>();
    const int64_t width = record.job.region.inner.count;
    int64_t index = share.first;
    TSO_UNROLL
    for (int k = 0; k < kKept; ++k, index += share.step) {
      if (index < width) UpdateAt(record, bound, {0, share.entry, index}, context, &share.kept[k]);
    }
    for (; index < width; index += share.step) {
      UpdateAt<Bound, kWidth, Real>(record, bound, {0, share.entry, index}, context, nullptr);
    }
  }
};

// Team: an id of a job that asks for a norm. Its context gets the squares of its summed gradient.
template <typename Bound, int kWidth>
struct SquareRow {
  using Real = typename Bound::Real;
  struct Share {
    double* squares;
  };

  Records records;

  TSO_HOST_DEVICE Real Gather(int64_t entry, int lane, int lanes, Share& share) const {
    const Record& record = records.first[records.Locate(kRows, entry)];
    share.squares = record.contexts + entry;
    const int64_t width = Updates(record, entry) ? record.job.region.inner.count : 0;
    Real sum = 0;
    for (int64_t index = lane * kWidth; index < width; index += lanes * kWidth) {
      const Pack<Real, kWidth> grad = SummedGradient<Bound, kWidth>(record, {0, entry, index});
      sum += grad.Dot(grad);
    }
    return sum;
  }
  TSO_HOST_DEVICE double Lead(const Share& share, Real sum) const { return *share.squares = sum; }
  TSO_HOST_DEVICE void Finish(const Share&, double) const {}
};

// Team: such a job. It adds up those squares.
struct AddSquares {
  using Real = double;
  struct Share {
    double* norm;
  };

  Records records;

  TSO_HOST_DEVICE double Gather(int64_t job, int lane, int lanes, Share& share) const {
    const Record& record = records.first[job];
    share.norm = record.job.norm.As<double>();
    double sum = 0;
    for (int64_t j = lane; j < record.entries.count; j += lanes) sum += record.contexts[j];
    return sum;
  }
  TSO_HOST_DEVICE double Lead(const Share& share, double sum) const { return *share.norm = sum; }
  TSO_HOST_DEVICE void Finish(const Share&, double) const {}
};

}  // namespace tso::cuda
