// The traversal for the commonest job: short, contiguous rows at ids, in float arithmetic.
//
// Such a job waits for memory. One loop prefetches a later row while it sums, converts and updates
// the present one, so that the arithmetic hides in that wait. The fewer instructions a row takes,
// the more rows the processor has under way. So the loop is compiled for each rule, and calls out
// for what is rare. It gives the general traversal's bits.
#include <algorithm>

#include "tf_sparse_ops/cpu/gradient.h"
#include "tf_sparse_ops/cpu/isa.h"
#include "tf_sparse_ops/cpu/sweep.h"
#include "tf_sparse_ops/cpu/traversal.h"

namespace tso::cpu {
namespace {

constexpr int64_t kWidest = 256;  // As the general traversal's block, so that sums agree.
constexpr int64_t kNarrowest = 8;
constexpr int64_t kUsualWidth = 64;
constexpr int64_t kPagesAhead = 16;

// The loop is compiled for any job, and again for the usual ones. Those have the usual width, a
// gradient of the variable's dtype that is not altered, and slots that are indexed as the variable
// is.
enum class Kind { kAny, kUsualFloat, kUsual16Bit };

Kind KindOf(const UpdateJob& job) {
  const RuleInfo& rule = InfoOf(job.rule);
  const bool is_usual =
      job.region.inner.count == kUsualWidth && job.slots_like_parent && !IsAltered(job) &&
      (!rule.has_gradient || job.grad.dtype == job.var.dtype) &&
      (rule.row_state != RowState::kSquares || job.row_slot.dtype == DType::kFloat);
  if (!is_usual) return Kind::kAny;
  return job.var.dtype == DType::kFloat ? Kind::kUsualFloat : Kind::kUsual16Bit;
}

// Rounds a row that will be stored as halves at offset `at`.
TSO_HOST_DEVICE void RoundHalves(float* row, uint32_t width, uint32_t key, uint32_t at) {
  for (uint32_t i = 0; i < width; ++i) row[i] = RoundAtRandom(DType::kHalf, row[i], key, at + i);
}

template <typename To, typename From>
TSO_HOST_DEVICE void Convert(const From* __restrict from, To* __restrict to, int64_t count) {
  TSO_INDEPENDENT_ITERATIONS
  for (int64_t i = 0; i < count; ++i) to[i] = To(from[i]);
}

// All that is the same for every rule.
class RowTraversal final : public Traversal {
 public:
  RowTraversal(const UpdateJob& job, const Entries& entries);

  Status Prepare(const Threads& threads) override {
    return InfoOf(job_.rule).has_gradient ? gradient_.SumTiles(threads) : Status{};
  }
  int64_t Items() const override { return entries_.count; }
  int64_t ItemsPerPiece() const override { return 32768 / Max<int64_t>(width_, 32); }
  void Update(int64_t begin, int64_t end) const override { update_(*this, begin, end); }
  bool GoesByEntries() const override { return true; }

 private:
  template <typename Bound, Kind kKind>
  class Loop;

  // The gradient of the key whose first entry is j, in any dtype and with any repeats.
  __attribute__((noinline)) void Sum(int64_t j, float* sum) const {
    gradient_.Sum(0, j, 0, width_, sum);
  }

  __attribute__((noinline)) void PreviewZeros(int64_t position) const {
    const int64_t bytes = width_ * SizeOf(job_.var.dtype);
    std::fill_n(job_.preview.As<char>() + position * bytes, bytes, 0);
  }

  const UpdateJob& job_;
  const Entries entries_;
  const int64_t width_;
  SummedGradient<float> gradient_;
  const Staging<float> staging_;
  const bool rounds_;
  const uint32_t rounding_key_;
  void (*const round_halves_)(float*, uint32_t, uint32_t, uint32_t) = PerIsa<RoundHalves>::Pick();
  void (*update_)(const RowTraversal&, int64_t, int64_t);
};

// The members are copies, which the compiler can keep in registers while the loop writes to
// memory. For a usual job, many are constants.
template <typename Bound, Kind kKind>
class RowTraversal::Loop {
 public:
  static TSO_HOST_DEVICE void Update(const RowTraversal& rows, int64_t begin, int64_t end) {
    Loop(rows, rows.job_).Walk(begin, end);
  }

 private:
  static constexpr bool kUsual = kKind != Kind::kAny;
  // Of 16-bit arrays, this tells only the size.
  static constexpr DType kDType = kKind == Kind::kUsualFloat ? DType::kFloat : DType::kBfloat16;
  static constexpr DType kStateDType = Bound::kNeedsSquares ? DType::kFloat : DType::kDouble;
  static constexpr int64_t kAhead = Bound::kSlots > 0 ? 8 : 24;  // Rows to prefetch.
  using Block = float[kWidest];

  TSO_HOST_DEVICE Loop(const RowTraversal& rows, const UpdateJob& job)
      : rows_(rows),
        bound_(job.arguments),
        entries_(rows.entries_),
        width_(kUsual ? kUsualWidth : rows.width_),
        first_(job.region.offset),
        pitch_(job.region.keyed.stride[0]),
        first_row_(job.region.first_row),
        row_step_(job.region.row_step),
        var_{job.var.data, kUsual ? kDType : job.var.dtype},
        grad_{job.grad.data, kUsual ? kDType : job.grad.dtype},
        row_slot_{job.row_slot.data, kUsual ? kStateDType : job.row_slot.dtype},
        weights_(kUsual ? nullptr : job.bags.weights.As<float>()),
        preview_(Bound::kByRows ? job.preview.As<float>() : nullptr),
        like_parent_(kUsual || job.slots_like_parent),
        clips_(!kUsual && job.clip_value.data),
        is_half_(job.var.dtype == DType::kHalf) {
    for (int s = 0; s < Bound::kSlots; ++s) slots_[s] = job.slots[s].As<float>();
    if (!entries_.words || entries_.first_key != 0) __builtin_unreachable();  // See ForRows.
  }

  TSO_HOST_DEVICE void Walk(int64_t begin, int64_t end) const {
    // Prefetching a gradient would otherwise wait for its bag, one id at a time.
    for (int64_t j = begin; entries_.bag_of && j < end; ++j) {
      __builtin_prefetch(entries_.bag_of + entries_.Position(j));
      if (weights_) __builtin_prefetch(weights_ + entries_.Position(j));
    }
    alignas(64) Block sum, copies[1 + Bound::kSlots];
    const int64_t keys = rows_.job_.region.keyed.count;
    int64_t done = entries_.may_repeat && begin > 0 ? entries_.Key(begin - 1) : -1;
    for (int64_t j = begin - kAhead; j < end; ++j) {
      const int64_t later = j + kAhead;
      if ((later - begin) % kPagesAhead == 0) FindPages(later, Min(end, later + kPagesAhead));
      if (later < end) PrefetchRow(later);
      if (j < begin) continue;
      const int64_t key = entries_.Key(j);
      if (key >= keys && preview_) rows_.PreviewZeros(entries_.Position(j));
      if (key >= keys || key == done) continue;
      if (entries_.may_repeat) done = key;
      UpdateRow(key, entries_.Position(j), Bound::kHasGradient ? Gradient(j, sum) : nullptr,
                copies);
    }
  }

  TSO_HOST_DEVICE int64_t SlotAt(int64_t key, int64_t position) const {
    return like_parent_ ? first_ + key * pitch_ : rows_.job_.SlotRow(position) * width_;
  }

  TSO_HOST_DEVICE int64_t StateAt(int64_t key, int64_t position) const {
    return like_parent_ ? first_row_ + key * row_step_ : rows_.job_.SlotRow(position);
  }

  // A prefetch holds the processor up until the address is translated, which for a large table
  // takes longer than the row's arithmetic. In this tight loop, the translations of many rows
  // overlap.
  TSO_HOST_DEVICE void FindPages(int64_t begin, int64_t end) const {
    for (int64_t j = begin; j < end; ++j) {
      const int64_t key = entries_.Key(j), position = entries_.Position(j);
      PrefetchElement(var_, first_ + key * pitch_);
      for (int s = 0; s < Bound::kSlots; ++s) {
        PrefetchElement({slots_[s], DType::kFloat}, SlotAt(key, position));
      }
      if (Bound::kByRows) PrefetchElement(row_slot_, StateAt(key, position));
    }
  }

  TSO_HOST_DEVICE void PrefetchRow(int64_t j) const {
    const int64_t key = entries_.Key(j), position = entries_.Position(j);
    Prefetch(var_, first_ + key * pitch_, width_);
    for (int s = 0; s < Bound::kSlots; ++s) {
      Prefetch({slots_[s], DType::kFloat}, SlotAt(key, position), width_);
    }
    if (Bound::kHasGradient) Prefetch(grad_, entries_.GradientRow(j) * width_, width_);
  }

  // The summed gradient of the key whose first entry is j: in place if it can be, or else in `sum`.
  TSO_HOST_DEVICE const float* Gradient(int64_t j, float* sum) const {
    const auto term = [&](int64_t entry) __attribute__((always_inline)) {
      return grad_.As<float>() + entries_.GradientRow(entry) * width_;
    };
    const bool is_plain = grad_.dtype == DType::kFloat && !clips_;
    if (!weights_ && !clips_ && (!kSumsRepeats<typename Bound::Rule> || entries_.IsLast(j))) {
      if (is_plain) return term(j);
      Widen(grad_, rows_.gradient_.staging(), entries_.GradientRow(j) * width_, sum);
      return sum;
    }
    // A run that is shorter than a tile has no tile in it.
    const int64_t key = entries_.Key(j), limit = j + kTileFanIn - 1;
    if (!is_plain || (limit < entries_.count && entries_.Key(limit) == key)) {
      rows_.Sum(j, sum);
      return sum;
    }
    if (weights_) return WeightedSum(j, key, sum);
    for (const float* so_far = term(j); ++j < entries_.count && entries_.Key(j) == key;) {
      const float* const next = term(j);
      TSO_INDEPENDENT_ITERATIONS
      for (int64_t i = 0; i < width_; ++i) sum[i] = so_far[i] + next[i];
      so_far = sum;
    }
    return sum;
  }

  TSO_HOST_DEVICE const float* WeightedSum(int64_t first, int64_t key, float* sum) const {
    const int64_t end = kSumsRepeats<typename Bound::Rule> ? entries_.count : first + 1;
    for (int64_t j = first; j < end && entries_.Key(j) == key; ++j) {
      const float* const term = grad_.As<float>() + entries_.GradientRow(j) * width_;
      const float weight = weights_[entries_.Position(j)];
      if (j == first) {
        TSO_INDEPENDENT_ITERATIONS
        for (int64_t i = 0; i < width_; ++i) sum[i] = weight * term[i];
      } else {
        TSO_INDEPENDENT_ITERATIONS
        for (int64_t i = 0; i < width_; ++i) sum[i] += weight * term[i];
      }
    }
    return sum;
  }

  TSO_HOST_DEVICE void UpdateRow(int64_t key, int64_t position, const float* grad,
                                 Block* copies) const {
    const int64_t parent = first_ + key * pitch_;
    const bool is_narrow = var_.dtype != DType::kFloat;
    Run<float> run{{is_narrow ? copies[0] : var_.As<float>() + parent}, grad, width_, 0};
    if (is_narrow) Widen(var_, rows_.staging_, parent, copies[0]);
    for (int s = 0; s < Bound::kSlots; ++s) run.arrays[1 + s] = slots_[s] + SlotAt(key, position);
    if constexpr (Bound::kByRows) {
      const float squares = Bound::kNeedsSquares ? SumSquares(grad, width_) : 0;
      double state = row_slot_.Get(StateAt(key, position));
      run.context = bound_.rule.BeginRow(state, squares / static_cast<float>(width_));
      if (!preview_) row_slot_.Set(StateAt(key, position), state);
    }
    if (preview_) {  // The rule runs on copies.
      if (!is_narrow) MoveTo(run.arrays[0], preview_ + position * width_);
      for (int a = 1; a <= Bound::kSlots; ++a) MoveTo(run.arrays[a], copies[a]);
    }
    RunPasses(bound_, run);
    if (is_narrow) Narrow(copies[0], parent, position);
  }

  TSO_HOST_DEVICE void MoveTo(float*& row, float* to) const {
    Convert(row, to, width_);
    row = to;
  }

  TSO_HOST_DEVICE void Widen(const Buffer& from, const Staging<float>& staging, int64_t at,
                             float* row) const {
    if (kUsual && !is_half_) return Convert(from.As<Bfloat16>() + at, row, width_);
    staging.load(from.data, at, 1, row, width_);
  }

  TSO_HOST_DEVICE void Narrow(float* row, int64_t parent, int64_t position) const {
    void* const array = preview_ ? preview_ : var_.data;
    const int64_t at = preview_ ? position * width_ : parent;
    const uint32_t key = rows_.rounding_key_, low = at;
    if (is_half_) {
      if (rows_.rounds_) rows_.round_halves_(row, width_, key, low);
      return rows_.staging_.store(array, at, 1, row, width_);
    }
    Bfloat16* const to = static_cast<Bfloat16*>(array) + at;
    if (!rows_.rounds_) return Convert(row, to, width_);
    TSO_INDEPENDENT_ITERATIONS
    for (uint32_t i = 0; i < static_cast<uint32_t>(width_); ++i) {
      to[i] = Bfloat16(RoundAtRandom(DType::kBfloat16, row[i], key, low + i));
    }
  }

  const RowTraversal& rows_;
  const Bound bound_;
  const Entries entries_;
  const int64_t width_, first_, pitch_, first_row_, row_step_;
  const Buffer var_, grad_, row_slot_;
  const float* const weights_;
  float* const preview_;
  const bool like_parent_, clips_, is_half_;
  float* slots_[kMaxSlots];
};

RowTraversal::RowTraversal(const UpdateJob& job, const Entries& entries)
    : job_(job),
      entries_(entries),
      width_(job.region.inner.count),
      gradient_(job, entries),
      staging_(Staging<float>::For(job.var.dtype)),
      rounds_(job.rounding.AppliesTo(job.var.dtype) && !job.preview.data),
      rounding_key_(rounds_ ? job.rounding.Key() : 0) {
  update_ = VisitRule<float>(job.rule, [&](auto tag) {
    using Bound = typename decltype(tag)::Type;
    const Kind kind = KindOf(job);
    if (kind == Kind::kAny) return PerIsa<Loop<Bound, Kind::kAny>::Update>::Pick();
    return kind == Kind::kUsualFloat ? PerIsa<Loop<Bound, Kind::kUsualFloat>::Update>::Pick()
                                     : PerIsa<Loop<Bound, Kind::kUsual16Bit>::Update>::Pick();
  });
}

}  // namespace

std::unique_ptr<Traversal> Traversal::ForRows(const UpdateJob& job, const Entries& entries) {
  const Region& region = job.region;
  const int64_t width = region.inner.count;
  bool fits = region.gathered && region.outer.count == 1 && region.keyed.rank <= 1 &&
              region.inner.rank == 1 && region.inner.RunStride() == 1 && width >= kNarrowest &&
              width <= kWidest && job.var.dtype != DType::kDouble;
  fits &= entries.words && entries.first_key == 0;
  for (int s = 0; s < InfoOf(job.rule).slots; ++s) fits &= job.slots[s].dtype == DType::kFloat;
  return fits ? std::make_unique<RowTraversal>(job, entries) : nullptr;
}

}  // namespace tso::cpu
