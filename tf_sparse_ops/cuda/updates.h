// Which bodies a list of updates launches. All jobs share one sort, and like jobs their launches.
#pragma once

#include <algorithm>
#include <tuple>
#include <unordered_map>

#include "tf_sparse_ops/cuda/pipeline.h"
#include "tf_sparse_ops/cuda/update_bodies.h"

namespace tso::cuda {

constexpr int64_t kLongestRanked = 2048;

// Jobs of one kind share their launches.
struct Kind {
  int wave;  // A job is in a later wave than each earlier one that shares a variable with it.
  bool is_double;
  RuleId rule;
  int width;  // Elements in a pack.
  int lanes;  // Of a team, if the rule needs one.

  auto Fields() const { return std::tie(wave, is_double, rule, width, lanes); }
};

// A pack is 16 bytes of the variable, which is the job's narrowest array.
inline Kind KindOf(const UpdateJob& job, int wave) {
  const int64_t length = job.region.inner.count;
  const bool in_teams = InfoOf(job.rule).row_state == RowState::kSquares || job.norm.data;
  int width = kAccessBytes / SizeOf(job.var.dtype);
  const bool packed =
      CanPack(job.region, width,
              {job.var, job.slots[0], job.slots[1], job.slots[2], job.grad, job.preview});
  // Slots and bags that ids select may start at any row, even if there is only one id.
  const bool needs_whole_packs = in_teams || job.slot_indices.data || job.SharesGradientRows();
  if (!packed || (needs_whole_packs && length % width != 0)) width = 1;
  return {wave, job.var.dtype == DType::kDouble, job.rule, width,
          in_teams ? LanesFor(length / width) : 0};
}

// The jobs that have work, in the order in which they run.
inline std::vector<std::pair<Kind, const UpdateJob*>> Schedule(const std::vector<UpdateJob>& jobs) {
  std::vector<std::pair<Kind, const UpdateJob*>> order;
  std::unordered_map<const void*, int> free_from;
  for (const UpdateJob& job : jobs) {
    if (job.region.Count() == 0 && !job.norm.data) continue;
    const Buffer sum = job.grad_like_parent ? job.grad : Buffer{};
    const Buffer arrays[] = {job.var, job.row_slot, job.slots[0], job.slots[1], job.slots[2], sum};
    int wave = 0;
    for (const Buffer& array : arrays) wave = Max(wave, array.data ? free_from[array.data] : 0);
    for (const Buffer& array : arrays) free_from[array.data] = wave + 1;
    order.emplace_back(KindOf(job, wave), &job);
  }
  std::stable_sort(order.begin(), order.end(), [](const auto& a, const auto& b) {
    return a.first.Fields() < b.first.Fields();
  });
  return order;
}

// The jobs, and then one more for each gradient that must be cleared.
inline std::vector<UpdateJob> WithClearing(const std::vector<UpdateJob>& jobs) {
  std::vector<UpdateJob> all = jobs;
  for (const UpdateJob& job : jobs) {
    if (!job.grad_like_parent) continue;
    UpdateJob& clearing = all.emplace_back();
    clearing.rule = RuleId::kZero;
    clearing.region = job.region;
    clearing.indices = job.indices;
    clearing.var = job.grad;
  }
  return all;
}

template <typename Device>
class UpdateCall {
 public:
  UpdateCall(const std::vector<UpdateJob>& jobs, Device& device) : device_(device) {
    const std::vector<UpdateJob> all = WithClearing(jobs);
    for (const auto& [kind, job] : Schedule(all)) {
      kinds_.push_back(kind);
      records_.emplace_back().job = *job;
    }
  }

  // Every allocation comes before the first launch that writes to a variable.
  Status Run() {
    if (records_.empty()) return {};
    TSO_RETURN_IF_ERROR(PlanEntries());
    TSO_RETURN_IF_ERROR(PlanScratch());
    CountItems();
    TSO_RETURN_IF_ERROR(UploadRecords(records_, on_device_, device_));
    TSO_RETURN_IF_ERROR(SortEntries());
    for (size_t first = 0, end; first < records_.size(); first = end) {
      for (end = first + 1; end < records_.size() && SharesLaunches(end);) ++end;
      TSO_RETURN_IF_ERROR(kinds_[first].is_double ? RunKind<double>(first, end)
                                                  : RunKind<float>(first, end));
    }
    return {};
  }

 private:
  bool SharesLaunches(size_t i) const {
    return i > 0 && kinds_[i].Fields() == kinds_[i - 1].Fields();
  }

  static int64_t Ids(const Record& record) {
    return record.job.region.gathered ? record.job.region.ids : 0;
  }

  static bool SumsTiles(const Record& record) {
    const RuleInfo& rule = InfoOf(record.job.rule);
    return rule.has_gradient && rule.sums_repeats && record.entries.may_repeat;
  }

  template <typename T>
  Status Allocate(int64_t count, T** memory) {
    *memory = nullptr;
    return count > 0 ? device_.Allocate(count, memory) : Status{};
  }

  // The lists that need a sort lie in one array, and each has keys above those of the one before.
  Status PlanEntries() {
    int64_t ids = 0, in_bags = 0, longest = 1;
    for (Record& record : records_) {
      Entries& entries = record.entries;
      entries.count = record.job.region.ids;
      // To find out whether any id repeats would need a round trip to the host.
      entries.may_repeat = Ids(record) > 1 && !record.job.preview.data;
      ids += Ids(record);
      in_bags += record.job.SharesGradientRows() ? Ids(record) : 0;
      longest = Max(longest, Ids(record));
      if (!entries.may_repeat) continue;
      entries.first_key = keys_;
      keys_ += record.job.region.keyed.count + 1;
      to_sort_ += entries.count;
      longest_to_sort_ = Max(longest_to_sort_, entries.count);
    }
    position_bits_ = BitsFor(longest - 1);
    if (position_bits_ + BitsFor(keys_) > 64) {
      return InvalidArgument("A GPU cannot sort ", longest, " ids among ", keys_, " rows at once.");
    }
    int32_t* bag_of;
    TSO_RETURN_IF_ERROR(Allocate(ids, &unsorted_));
    TSO_RETURN_IF_ERROR(Allocate(to_sort_, &sorted_));
    TSO_RETURN_IF_ERROR(Allocate(in_bags, &bag_of));
    int64_t next[2] = {to_sort_, 0};
    for (Record& record : records_) {
      if (Ids(record) == 0) continue;
      Entries& entries = record.entries;
      const int64_t start =
          std::exchange(next[entries.may_repeat], next[entries.may_repeat] + entries.count);
      record.unsorted = unsorted_ + start;
      entries.words = (entries.may_repeat ? sorted_ : unsorted_) + start;
      entries.position_bits = position_bits_;
      if (record.job.SharesGradientRows())
        entries.bag_of = std::exchange(bag_of, bag_of + entries.count);
    }
    return {};
  }

  Status PlanScratch() {
    using Unit = Pack<char, kAccessBytes>;
    const auto units = [](const Record& record) {
      const int64_t size = record.job.var.dtype == DType::kDouble ? 8 : 4;
      const int64_t sums = SumsTiles(record) ? record.entries.TileSumCount(record.job.region) : 0;
      return CeilDiv(sums * size, sizeof(Unit));
    };
    const auto rows = [](const Record& record) {
      const bool counts_steps = InfoOf(record.job.rule).row_state == RowState::kSteps;
      return counts_steps || record.job.norm.data ? record.entries.count : 0;
    };
    int64_t all_units = 0, all_rows = 0;
    for (const Record& record : records_) all_units += units(record), all_rows += rows(record);
    Unit* sums;
    double* contexts;
    TSO_RETURN_IF_ERROR(Allocate(all_units, &sums));
    TSO_RETURN_IF_ERROR(Allocate(all_rows, &contexts));
    for (Record& record : records_) {
      if (units(record)) record.sums = std::exchange(sums, sums + units(record));
      if (rows(record)) record.contexts = std::exchange(contexts, contexts + rows(record));
    }
    TSO_RETURN_IF_ERROR(Allocate(records_.size(), &bounds_));
    return Allocate(records_.size(), &on_device_);
  }

  void CountItems() {
    for (size_t i = 0; i < records_.size(); ++i) {
      Record& record = records_[i];
      const Region& region = record.job.region;
      const int64_t width = kinds_[i].width, rows = region.outer.count * region.ids;
      record.packs = region.inner.count / width;
      record.end[kEntries] = Ids(record) + (i > 0 ? records_[i - 1].end[kEntries] : 0);
      for (int level = 1; level <= kTileLevels && SumsTiles(record); ++level) {
        record.end[kTiles + level - 1] =
            region.outer.count * record.entries.Tiles(level) * record.packs;
      }
      record.end[kRows] = InfoOf(record.job.rule).by_rows || record.job.norm.data ? region.ids : 0;
      if (kinds_[i].lanes == 0) {
        record.end[kPacks] = rows * record.packs;
        record.end[kSingles] = rows * (region.inner.count % width);
      }
      for (int stage = kTiles; stage < kStages && SharesLaunches(i); ++stage) {
        record.end[stage] += records_[i - 1].end[stage];
      }
    }
  }

  Status SortEntries() {
    const Records all{on_device_, static_cast<int64_t>(records_.size())};
    const int64_t ids = records_.back().end[kEntries];
    TSO_RETURN_IF_ERROR(Launch(PackEntries{all}, ids));
    if (to_sort_ == 0) return {};
    if (longest_to_sort_ <= kLongestRanked) return Launch(RankEntries{all}, ids);
    return device_.Sort(unsorted_, sorted_, to_sort_, position_bits_,
                        position_bits_ + Max(1, BitsFor(keys_ - 1)));
  }

  template <typename Body>
  Status Launch(const Body& body, int64_t items) {
    return items > 0 ? device_.Launch(body, items) : Status{};
  }

  template <typename Real>
  Status RunKind(size_t first, size_t end) {
    return VisitRule<Real>(kinds_[first].rule, [&](auto tag) {
      using Bound = typename decltype(tag)::Type;
      if constexpr (std::is_same_v<Real, float>) {
        if (kinds_[first].width == 8) return this->template RunRule<Bound, 8>(first, end);
      }
      if (kinds_[first].width == 1) return this->template RunRule<Bound, 1>(first, end);
      return this->template RunRule<Bound, kAccessBytes / sizeof(Real)>(first, end);
    });
  }

  template <typename Bound, int kWidth>
  Status RunRule(size_t first, size_t end) {
    const Records records{on_device_ + first, static_cast<int64_t>(end - first)};
    const int64_t* const items = records_[end - 1].end;
    BoundBytes* const bounds = bounds_ + first;
    for (int level = 1; level <= kTileLevels; ++level) {
      const SumTile<typename Bound::Real, kWidth> body{records, level};
      TSO_RETURN_IF_ERROR(Launch(body, items[kTiles + level - 1]));
    }
    if constexpr (std::is_same_v<typename Bound::Rule, rules::Add<typename Bound::Real>>) {
      if (const int lanes = kinds_[first].lanes) {  // This rule has teams only for a norm.
        const SquareRow<Bound, kWidth> body{records};
        if (items[kRows]) TSO_RETURN_IF_ERROR(device_.LaunchTeams(body, items[kRows], lanes));
        return device_.LaunchTeams(AddSquares{records}, records.count, kWarp);
      }
    }
    TSO_RETURN_IF_ERROR(Launch(BindRule<Bound>{records, bounds}, records.count));
    if constexpr (Bound::kNeedsSquares) {
      const UpdateRow<Bound, kWidth> body{records, bounds};
      return device_.LaunchTeams(body, items[kRows], kinds_[first].lanes);
    } else {
      if constexpr (Bound::kByRows) {
        TSO_RETURN_IF_ERROR(Launch(BeginRow<Bound>{records, bounds}, items[kRows]));
      }
      TSO_RETURN_IF_ERROR(
          Launch(UpdatePack<Bound, kWidth>{records, bounds, kPacks, kWidth}, items[kPacks]));
      return Launch(UpdatePack<Bound, 1>{records, bounds, kSingles, kWidth}, items[kSingles]);
    }
  }

  Device& device_;
  std::vector<Kind> kinds_;
  std::vector<Record> records_;
  Record* on_device_ = nullptr;
  BoundBytes* bounds_ = nullptr;
  uint64_t *unsorted_ = nullptr, *sorted_ = nullptr;
  int64_t keys_ = 0, to_sort_ = 0, longest_to_sort_ = 0;
  int position_bits_ = 0;
};

template <typename Device>
Status RunUpdates(const std::vector<UpdateJob>& jobs, Device& device) {
  return UpdateCall<Device>(jobs, device).Run();
}

}  // namespace tso::cuda
