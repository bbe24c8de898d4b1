// The traversal for the commonest job: short, contiguous rows at ids, in float arithmetic.
//
// Such a job waits for memory. One loop prefetches a later row while it sums, converts and updates
// the present one, so that the arithmetic hides in that wait. It gives the general traversal's
// bits.
#include <algorithm>

#include "tf_sparse_ops/cpu/gradient.h"
#include "tf_sparse_ops/cpu/isa.h"
#include "tf_sparse_ops/cpu/rule_loops.h"
#include "tf_sparse_ops/cpu/traversal.h"

namespace tso::cpu {
namespace {

constexpr int64_t kWidest = 256;  // As the general traversal's block, so that sums agree.
constexpr int64_t kNarrowest = 8;

// `count` is an integer, or a type that stands for a constant.
template <typename Count>
TSO_HOST_DEVICE void Widen(const Buffer& buffer, const Staging<float>& staging, int64_t at,
                           float* __restrict to, Count count) {
  if (buffer.dtype == DType::kHalf) return staging.load(buffer.data, at, 1, to, count);
  if (buffer.dtype == DType::kFloat) {
    for (int64_t i = 0; i < count; ++i) to[i] = buffer.As<float>()[at + i];
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = buffer.As<Bfloat16>()[at + i];
  }
}

class RowTraversal final : public Traversal {
 public:
  RowTraversal(const UpdateJob& job, const Entries& entries)
      : job_(job),
        entries_(entries),
        info_(InfoOf(job.rule)),
        loop_(job.rule, job.arguments),
        gradient_(job, entries),
        staging_(Staging<float>::For(job.var.dtype)),
        rounds_(job.rounding.AppliesTo(job.var.dtype)),
        rounding_key_(rounds_ ? job.rounding.Key() : 0),
        update_(job.region.inner.count == 64 ? PerIsa<UpdateRows<64>>::Pick()
                                             : PerIsa<UpdateRows<0>>::Pick()) {}

  Status Prepare(const Threads& threads) override {
    return info_.has_gradient ? gradient_.SumTiles(threads) : Status{};
  }
  int64_t Items() const override { return entries_.count; }
  int64_t ItemsPerPiece() const override {
    return 32768 / Max<int64_t>(job_.region.inner.count, 32);
  }
  void Update(int64_t begin, int64_t end) const override { update_(this, begin, end); }

 private:
  // Compiled for the most usual width, and for any with `kWidth` of 0.
  template <int64_t kWidth>
  static TSO_HOST_DEVICE void UpdateRows(const RowTraversal* self, int64_t begin, int64_t end) {
    if constexpr (kWidth > 0) {
      self->Loop(begin, end, std::integral_constant<int64_t, kWidth>());
    } else {
      self->Loop(begin, end, self->job_.region.inner.count);
    }
  }

  template <typename Count>
  TSO_HOST_DEVICE void Loop(int64_t begin, int64_t end, Count width) const {
    const UpdateJob& job = job_;
    const Entries entries = entries_;
    const int64_t keys = job.region.keyed.count, first = job.region.offset;
    const int64_t pitch = job.region.keyed.stride[0], var_size = SizeOf(job.var.dtype);
    const int slots = info_.slots;
    const int64_t ahead = slots > 0 ? 8 : 12;
    const auto slot_at = [&](int64_t parent, int64_t position) __attribute__((always_inline)) {
      return job.slots_like_parent ? parent : job.SlotOffset(0, position);
    };
    alignas(64) float var[kWidest], sum[kWidest];
    for (int64_t j = begin - ahead; j < end; ++j) {
      if (const int64_t later = j + ahead; later < end && entries.Key(later) < keys) {
        const int64_t key = entries.Key(later), position = entries.Position(later);
        const int64_t parent = first + key * pitch;
        PrefetchBytes(job.var.data, parent * var_size, width * var_size);
        for (int s = 0; s < slots; ++s) {
          PrefetchBytes(job.slots[s].data, slot_at(parent, position) * 4, width * 4);
        }
        if (info_.by_rows) Prefetch(job.row_slot, job.RowSlotOffset(key, position), 1);
        if (info_.has_gradient) Prefetch(job.grad, entries.GradientRow(later) * width, width);
      }
      if (j < begin) continue;
      const int64_t key = entries.Key(j), position = entries.Position(j);
      if (key >= keys && job.preview.data) {
        std::fill_n(job.preview.As<char>() + position * width * var_size, width * var_size, 0);
      }
      if (key >= keys || !entries.IsFirst(j)) continue;

      const int64_t parent = first + key * pitch;
      const float* grad = info_.has_gradient ? Gradient(entries, j, sum, width) : nullptr;
      Run<float> run{{var}, grad, width, 0};
      if (info_.by_rows) run.context = BeginRow(job.RowSlotOffset(key, position), grad, width);
      for (int s = 0; s < slots; ++s) {
        run.arrays[1 + s] = job.slots[s].As<float>() + slot_at(parent, position);
      }
      if (job.preview.data) {
        Preview(run, parent, position, width);
      } else if (var_size == 4) {
        run.arrays[0] = job.var.As<float>() + parent;
        loop_.UpdateOne(run);
      } else {
        Widen(job.var, staging_, parent, var, width);
        loop_.UpdateOne(run);
        Narrow(var, parent, width);
      }
    }
  }

  // The summed gradient of the key at entry j: in place if it can be, and otherwise in `sum`.
  template <typename Count>
  TSO_HOST_DEVICE const float* Gradient(const Entries& entries, int64_t j, float* __restrict sum,
                                        Count width) const {
    const Buffer& grad = job_.grad;
    const float* const weights = job_.bags.weights.As<float>();
    const bool alone = !info_.sums_repeats || entries.IsLast(j);
    if (alone && !weights) {
      const int64_t at = entries.GradientRow(j) * width;
      if (grad.dtype == DType::kFloat) return grad.As<float>() + at;
      Widen(grad, gradient_.staging(), at, sum, width);
      return sum;
    }
    // A run that is shorter than a tile has no tile in it.
    const int64_t key = entries.Key(j), limit = j + kTileFanIn - 1;
    if (grad.dtype != DType::kFloat || weights ||
        (limit < entries.count && entries.Key(limit) == key)) {
      gradient_.Sum(0, j, 0, width, sum);
      return sum;
    }
    Widen(grad, gradient_.staging(), entries.GradientRow(j) * width, sum, width);
    while (++j < entries.count && entries.Key(j) == key) {
      const float* const term = grad.As<float>() + entries.GradientRow(j) * width;
      for (int64_t i = 0; i < width; ++i) sum[i] += term[i];
    }
    return sum;
  }

  template <typename Count>
  TSO_HOST_DEVICE double BeginRow(int64_t at, const float* grad, Count width) const {
    const float squares = info_.row_state == RowState::kSquares ? SumSquares(grad, width) : 0;
    double state = job_.row_slot.Get(at);
    const double context = loop_.BeginRow(state, squares / static_cast<float>(width));
    if (!job_.preview.data) job_.row_slot.Set(at, state);
    return context;
  }

  template <typename Count>
  TSO_HOST_DEVICE void Narrow(float* __restrict values, int64_t at, Count width) const {
    if (job_.var.dtype == DType::kHalf) {
      for (int64_t i = 0; rounds_ && i < width; ++i) {
        values[i] = RoundAtRandom(DType::kHalf, values[i], rounding_key_, at + i);
      }
      return staging_.store(job_.var.data, at, 1, values, width);
    }
    Bfloat16* const to = job_.var.As<Bfloat16>() + at;
    if (!rounds_) {
      for (int64_t i = 0; i < width; ++i) to[i] = Bfloat16(values[i]);
      return;
    }
    const uint32_t key = rounding_key_, low = at;
    for (uint32_t i = 0; i < width; ++i) {
      to[i] = Bfloat16(RoundAtRandom(DType::kBfloat16, values[i], key, low + i));
    }
  }

  // Runs the rule on copies of the row and of its slots.
  template <typename Count>
  TSO_HOST_DEVICE void Preview(Run<float> run, int64_t parent, int64_t position,
                               Count width) const {
    alignas(64) float copies[kMaxSlots][kWidest];
    Widen(job_.var, staging_, parent, run.arrays[0], width);
    for (int s = 0; s < info_.slots; ++s) {
      std::copy_n(run.arrays[1 + s], int64_t{width}, copies[s]);
      run.arrays[1 + s] = copies[s];
    }
    loop_.UpdateOne(run);
    staging_.store(job_.preview.data, position * width, 1, run.arrays[0], width);
  }

  const UpdateJob& job_;
  const Entries entries_;
  const RuleInfo& info_;
  const RuleLoop<float> loop_;
  SummedGradient<float> gradient_;
  const Staging<float> staging_;
  const bool rounds_;
  const uint32_t rounding_key_;
  void (*const update_)(const RowTraversal*, int64_t, int64_t);
};

}  // namespace

std::unique_ptr<Traversal> Traversal::ForRows(const UpdateJob& job, const Entries& entries) {
  const Region& region = job.region;
  const int64_t width = region.inner.count;
  bool fits = region.gathered && region.outer.count == 1 && region.keyed.rank <= 1 &&
              region.inner.rank == 1 && region.inner.RunStride() == 1 && width >= kNarrowest &&
              width <= kWidest && job.var.dtype != DType::kDouble;
  for (int s = 0; s < InfoOf(job.rule).slots; ++s) fits &= job.slots[s].dtype == DType::kFloat;
  return fits ? std::make_unique<RowTraversal>(job, entries) : nullptr;
}

}  // namespace tso::cpu
