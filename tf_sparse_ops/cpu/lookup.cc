// Runs a list of lookups: the first stage of each, and then all of their sums.
#include <algorithm>

#include "tf_sparse_ops/cpu/bags.h"
#include "tf_sparse_ops/cpu/cpu.h"
#include "tf_sparse_ops/cpu/grouping.h"
#include "tf_sparse_ops/cpu/huge_pages.h"
#include "tf_sparse_ops/cpu/isa.h"

namespace tso::cpu {
namespace {

constexpr int64_t kIdsWorthAThread = 16384;

// Writes the rows of the first `count` ids. Returns whether all of those are in range.
template <typename Id>
TSO_HOST_DEVICE bool FindRows(const LookupJob& given, int64_t count) {
  const LookupJob job = given;
  const Id* __restrict const ids = job.ids.As<Id>();
  int64_t* __restrict const rows = job.sum.indices.As<int64_t>();
  const int64_t least = job.from_end ? -job.limit : 0;
  int64_t bad = 0;
  for (int64_t j = 0; j < count; ++j) {
    bad += (ids[j] < least) | (ids[j] >= job.limit);
    rows[j] = job.RowOf(ids[j]);
  }
  return bad == 0;
}

Status RunFirstStage(const LookupJob& job) {
  const BagJob& sum = job.sum;
  if (job.given.splits.data)
    TSO_RETURN_IF_ERROR(CheckSplits(job.given, sum.ids, job.may_be_padded));
  const int64_t count = job.Start(sum.bags.count);
  const auto find_rows = job.ids.dtype == DType::kInt32 ? PerIsa<FindRows<int32_t>>::Pick()
                                                        : PerIsa<FindRows<int64_t>>::Pick();
  if (!find_rows(job, count) && !job.skip_bad_ids) {
    for (int64_t j = 0; j < count; ++j) {
      const int64_t id = job.ids.GetInteger(j);
      if (id >= (job.from_end ? -job.limit : 0) && id < job.limit) continue;
      return InvalidArgument("indices[", j, "] = ", id, " is not in [0, ", job.limit, ").");
    }
  }
  std::fill(sum.indices.As<int64_t>() + count, sum.indices.As<int64_t>() + sum.ids, -1);
  int64_t* const splits = sum.bags.splits.As<int64_t>();
  for (int64_t bag = 0; bag <= sum.bags.count; ++bag) splits[bag] = job.Start(bag);
  for (int64_t bag = 0; sum.factors.data && bag < sum.bags.count; ++bag) job.SetFactor(bag);
  UseHugePages(sum.table.data, sum.rows * sum.width * SizeOf(sum.table.dtype));
  return {};
}

}  // namespace

Status LookUp(const std::vector<LookupJob>& jobs, const Threads& threads, int64_t* failed) {
  const int64_t count = jobs.size();
  std::vector<Status> statuses(count);
  std::vector<int64_t> ends;  // The number of pieces up to and including each job.
  int64_t ids = 1, pieces = 0;
  for (const LookupJob& job : jobs) {
    ids += job.sum.ids;
    ends.push_back(pieces += CeilDiv(job.sum.bags.count, GrainOf(job.sum)));
  }
  threads.For(count, Max<int64_t>(1, count * kIdsWorthAThread / ids), [&](int64_t i, int64_t end) {
    for (; i < end; ++i) statuses[i] = RunFirstStage(jobs[i]);
  });
  for (*failed = 0; *failed < count; ++*failed) TSO_RETURN_IF_ERROR(statuses[*failed]);

  // A thread takes several pieces at a time if they are small, as those of small jobs are.
  threads.For(pieces, Max<int64_t>(1, pieces * 1024 / ids), [&](int64_t piece, int64_t end) {
    for (; piece < end; ++piece) {
      const size_t i = std::upper_bound(ends.begin(), ends.end(), piece) - ends.begin();
      const BagJob& sum = jobs[i].sum;
      const int64_t grain = GrainOf(sum), begin = (piece - (i ? ends[i - 1] : 0)) * grain;
      LoopFor(sum)(sum, begin, Min(sum.bags.count, begin + grain));
    }
  });
  return {};
}

}  // namespace tso::cpu
