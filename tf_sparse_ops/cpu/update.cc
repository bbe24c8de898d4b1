// Runs a list of jobs: all of their checks, and then all of their writes.
#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "tf_sparse_ops/cpu/cpu.h"
#include "tf_sparse_ops/cpu/grouping.h"
#include "tf_sparse_ops/cpu/huge_pages.h"
#include "tf_sparse_ops/cpu/norm.h"
#include "tf_sparse_ops/cpu/traversal.h"

namespace tso::cpu {
namespace {

constexpr int64_t kIdsWorthAThread = 4096;
constexpr int64_t kTurns = 16;  // For each thread: enough for all to end at about the same time.

struct Prepared {
  Status status;
  Grouping grouping;
  std::unique_ptr<Traversal> traversal;  // Null for an empty region.
};

// A table whose rows the ids pick, and the slots that are shaped like it.
void UseHugePagesFor(const UpdateJob& job) {
  const Region& region = job.region;
  if (!region.gathered || region.outer.count != 1 || region.keyed.rank != 1) return;
  const int64_t span = (region.keyed.count - 1) * region.keyed.stride[0];
  const auto advise = [&](const Buffer& array) {
    const int size = SizeOf(array.dtype);
    if (array.data) UseHugePages(array.As<char>() + region.offset * size, span * size);
  };
  advise(job.var);
  for (int s = 0; job.slots_like_parent && s < kMaxSlots; ++s) advise(job.slots[s]);
}

Status Prepare(const UpdateJob& job, const Threads& threads, Prepared* prepared) {
  Grouping& grouping = prepared->grouping;
  TSO_RETURN_IF_ERROR(
      grouping.Build(job.region, job.indices, job.skip_bad_ids, /*sort=*/!job.preview.data));
  if (job.norm.data) job.norm.Set(0, 0);
  if (job.region.Count() == 0) return {};
  if (job.bags.splits.data) {
    TSO_RETURN_IF_ERROR(CheckSplits(job.bags, job.region.ids, job.skip_bad_ids));
    TSO_RETURN_IF_ERROR(grouping.AddBags(job.bags));
  }
  if (job.grad_like_parent) TSO_RETURN_IF_ERROR(grouping.AddOwnRows(job.region.keyed.count));
  if (job.norm.data) {
    const Grouping last_use = std::move(grouping);  // So the next job gets memory that is warm.
    return WriteNorm(job, last_use.entries(), threads);
  }
  UseHugePagesFor(job);
  if (job.slot_indices.data) {
    const Region slots = ListOfIds(job.region.ids, job.slot_rows);
    if (!job.skip_bad_ids) TSO_RETURN_IF_ERROR(CheckIds(slots, job.slot_indices));
  } else if (!job.slots_like_parent && InfoOf(job.rule).Variables() > 1) {
    TSO_RETURN_IF_ERROR(grouping.CheckDistinct(job.region, job.indices));
  }
  prepared->traversal = Traversal::For(job, grouping.entries());
  return prepared->traversal->Prepare(threads);
}

// Zeroes the rows of a gradient that is like its parent, for the keys that start in [begin, end).
void ClearGradient(const UpdateJob& job, const Entries& entries, int64_t begin, int64_t end) {
  const int64_t bytes = job.region.inner.count * SizeOf(job.grad.dtype);
  for (int64_t j = begin; j < end; ++j) {
    if (entries.Key(j) >= job.region.keyed.count || !entries.IsFirst(j)) continue;
    std::memset(job.grad.As<char>() + entries.Key(j) * bytes, 0, bytes);
  }
}

// Jobs that share no variable, and so can run at the same time.
class Wave {
 public:
  // Adds the job, after running the wave so far if that has one of its variables.
  void Add(const UpdateJob& job, const Prepared& prepared, const Threads& threads) {
    const Traversal& traversal = *prepared.traversal;
    std::vector<const void*> arrays = {job.var.data, job.row_slot.data};
    for (const Buffer& slot : job.slots) arrays.push_back(slot.data);
    const auto is_taken = [&](const void* array) { return array && written_.count(array); };
    if (std::any_of(arrays.begin(), arrays.end(), is_taken)) Run(threads);
    written_.insert(arrays.begin(), arrays.end());
    jobs_.emplace_back(&job, &prepared);
    ends_.push_back(Pieces() + CeilDiv(traversal.Items(), traversal.ItemsPerPiece()));
    full_pieces_ += static_cast<double>(traversal.Items()) / traversal.ItemsPerPiece();
  }

  // Runs and forgets the jobs.
  void Run(const Threads& threads) {
    // A thread takes several pieces at a time if they are small, as those of small jobs are. It
    // does so too if they are many: then it stays with one job, whose gradient is in its cache.
    const int64_t per_full_piece = Pieces() / std::max(1.0, full_pieces_);
    const int64_t grain =
        std::max<int64_t>({1, per_full_piece / 2, Pieces() / (kTurns * threads.count)});
    threads.For(Pieces(), grain, [&](int64_t begin, int64_t end) {
      for (int64_t piece = begin; piece < end; ++piece) RunPiece(piece);
    });
    for (const auto& one : jobs_) {
      if (!one.first->grad_like_parent || one.second->traversal->GoesByEntries()) continue;
      const Entries& entries = one.second->grouping.entries();
      threads.For(entries.count, kIdsWorthAThread, [&](int64_t begin, int64_t end) {
        ClearGradient(*one.first, entries, begin, end);
      });
    }
    *this = Wave();
  }

 private:
  int64_t Pieces() const { return ends_.empty() ? 0 : ends_.back(); }

  void RunPiece(int64_t piece) const {
    const size_t place = std::upper_bound(ends_.begin(), ends_.end(), piece) - ends_.begin();
    const auto [job, prepared] = jobs_[place];
    const Traversal& traversal = *prepared->traversal;
    const int64_t begin = (piece - (place ? ends_[place - 1] : 0)) * traversal.ItemsPerPiece();
    const int64_t end = std::min(traversal.Items(), begin + traversal.ItemsPerPiece());
    traversal.Update(begin, end);
    if (job->grad_like_parent && traversal.GoesByEntries()) {  // Its rows are still in the cache.
      ClearGradient(*job, prepared->grouping.entries(), begin, end);
    }
  }

  std::unordered_set<const void*> written_;
  std::vector<std::pair<const UpdateJob*, const Prepared*>> jobs_;
  std::vector<int64_t> ends_;  // The number of pieces up to and including each job.
  double full_pieces_ = 0;
};

}  // namespace

Status Update(const std::vector<UpdateJob>& jobs, const Threads& threads) {
  std::vector<Prepared> prepared(jobs.size());
  int64_t ids = 1;
  for (const UpdateJob& job : jobs) ids += job.region.gathered ? job.region.ids : 0;
  const int64_t count = jobs.size(), grain = std::max<int64_t>(1, count * kIdsWorthAThread / ids);
  threads.For(count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      prepared[i].status = Prepare(jobs[i], threads, &prepared[i]);
    }
  });
  for (const Prepared& one : prepared) TSO_RETURN_IF_ERROR(one.status);

  Wave wave;
  for (int64_t i = 0; i < count; ++i) {
    if (prepared[i].traversal) wave.Add(jobs[i], prepared[i], threads);
  }
  wave.Run(threads);
  return {};
}

}  // namespace tso::cpu
