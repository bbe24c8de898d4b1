// Any number of lookups in three launches: one for their records, and one for each stage.
#pragma once

#include "tf_sparse_ops/core/lookup.h"
#include "tf_sparse_ops/cuda/pipeline.h"
#include "tf_sparse_ops/cuda/records.h"

namespace tso::cuda {

enum LookupStage { kFinding, kSumming, kLookupStages };

struct LookupRecord {
  LookupJob job;
  int64_t width = 0;                // The elements in a pack.
  int64_t end[kLookupStages] = {};  // In each launch, where this job's items end.
};

// Item: an id, and a bag too as far as there are any.
struct FindRows {
  Listed<LookupRecord> records;

  TSO_HOST_DEVICE void operator()(int64_t item) const {
    const LookupJob& job = records.first[records.Locate(kFinding, item)].job;
    const BagJob& sum = job.sum;
    if (item < sum.ids) {
      const bool is_in_a_bag = item < job.Start(sum.bags.count);
      sum.indices.As<int64_t>()[item] = is_in_a_bag ? job.RowOf(job.ids.GetInteger(item)) : -1;
    }
    if (item <= sum.bags.count) sum.bags.splits.As<int64_t>()[item] = job.Start(item);
    if (item < sum.bags.count && sum.factors.data) job.SetFactor(item);
  }
};

// Item: a pack of a bag's sum. The threads of a warp take different branches only where jobs meet.
struct SumBags {
  Listed<LookupRecord> records;

  TSO_HOST_DEVICE void operator()(int64_t item) const {
    const LookupRecord& record = records.first[records.Locate(kSumming, item)];
    const BagJob job = record.job.sum;
    const bool is_packed = record.width > 1;
    if (job.table.dtype == DType::kDouble) {
      return is_packed ? SumPack<double, 2>(job, item) : SumPack<double, 1>(job, item);
    }
    if (job.table.dtype == DType::kInt8) {
      return is_packed ? SumPack<float, 8, true>(job, item) : SumPack<float, 1, true>(job, item);
    }
    if (!is_packed) return SumPack<float, 1>(job, item);
    return record.width == 4 ? SumPack<float, 4>(job, item) : SumPack<float, 8>(job, item);
  }
};

template <typename Device>
Status RunLookups(const std::vector<LookupJob>& jobs, Device& device) {
  if (jobs.empty()) return {};
  std::vector<LookupRecord> records(jobs.size());
  int64_t found = 0, packs = 0;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const BagJob& sum = (records[i].job = jobs[i]).sum;
    records[i].width = PackWidth(sum);
    records[i].end[kFinding] = found += Max(sum.ids, sum.bags.count + 1);
    records[i].end[kSumming] = packs += sum.bags.count * (sum.width / records[i].width);
  }
  LookupRecord* on_device;
  TSO_RETURN_IF_ERROR(device.Allocate(records.size(), &on_device));
  TSO_RETURN_IF_ERROR(UploadRecords(records, on_device, device));
  const Listed<LookupRecord> listed{on_device, static_cast<int64_t>(records.size())};
  TSO_RETURN_IF_ERROR(device.Launch(FindRows{listed}, found));
  return packs > 0 ? device.Launch(SumBags{listed}, packs) : Status{};
}

}  // namespace tso::cuda
