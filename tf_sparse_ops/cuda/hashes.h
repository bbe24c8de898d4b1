// Hashes the rows of an array on a GPU. pipeline.h says what a `Device` is.
#pragma once

#include "tf_sparse_ops/core/hashing.h"
#include "tf_sparse_ops/core/status.h"
#include "tf_sparse_ops/cuda/threads.h"

namespace tso::cuda {

// A team's body whose lanes' numbers add up to one result, modulo 2^64.
struct AddsUp {
  using Real = unsigned long long;
  struct Share {
    int64_t team;
  };

  TSO_HOST_DEVICE void Finish(const Share&, double) const {}
};

// Team: a row. Its lanes read neighbouring words.
template <typename Word>
struct HashRow : AddsUp {
  HashJob job;

  TSO_HOST_DEVICE Real Gather(int64_t row, int lane, int lanes, Share& share) const {
    share.team = row;
    const int64_t count = job.row_bytes / sizeof(Word);
    const Word* const words = static_cast<const Word*>(job.data) + row * count;
    Real sum = 0;
    for (int64_t i = lane; i < count; i += lanes) sum += words[i] * HashJob::Factor(i);
    return sum;
  }
  TSO_HOST_DEVICE double Lead(const Share& share, Real sum) const {
    job.hashes[share.team] = sum;
    return 0;
  }
};

// Team: a run of the rows' terms, or if there are `earlier` sums, of those.
struct AddTerms : AddsUp {
  static constexpr int64_t kRun = 4096;

  HashJob job;
  const uint64_t* earlier;
  int64_t count;
  uint64_t* sums;

  TSO_HOST_DEVICE Real Gather(int64_t run, int lane, int lanes, Share& share) const {
    share.team = run;
    Real sum = 0;
    for (int64_t i = run * kRun + lane; i < Min(count, (run + 1) * kRun); i += lanes) {
      sum += earlier ? earlier[i] : job.Term(i);
    }
    return sum;
  }
  TSO_HOST_DEVICE double Lead(const Share& share, Real sum) const {
    sums[share.team] = sum;
    return 0;
  }
};

template <typename Device>
Status RunHashes(const HashJob& job, Device& device) {
  const auto hash = [&](auto word) {
    const int lanes = LanesFor(job.row_bytes / sizeof(word));
    return device.LaunchTeams(HashRow<decltype(word)>{{}, job}, job.rows, lanes);
  };
  if (job.rows > 0) {
    TSO_RETURN_IF_ERROR(job.word_bytes == 1   ? hash(uint8_t{})
                        : job.word_bytes == 2 ? hash(uint16_t{})
                                              : hash(uint32_t{}));
  }
  for (AddTerms add{{}, job, nullptr, job.rows, nullptr};;) {
    const int64_t runs = Max<int64_t>(CeilDiv(add.count, AddTerms::kRun), 1);
    add.sums = job.digest;
    if (runs > 1) TSO_RETURN_IF_ERROR(device.Allocate(runs, &add.sums));
    TSO_RETURN_IF_ERROR(device.LaunchTeams(add, runs, kWarp));
    if (runs == 1) return {};
    add.earlier = add.sums;
    add.count = runs;
  }
}

}  // namespace tso::cuda
