// The record of each job of a call, in device memory, so that one launch can serve many jobs.
#pragma once

#include <cstring>
#include <vector>

#include "tf_sparse_ops/core/job.h"
#include "tf_sparse_ops/core/status.h"
#include "tf_sparse_ops/cuda/pack.h"

namespace tso::cuda {

// The kinds of launch. Level `l` of the tile sums is kTiles + l - 1.
enum Stage { kEntries, kTiles, kRows = kTiles + kTileLevels, kPacks, kSingles, kStages };

struct Record {
  UpdateJob job;
  Entries entries;
  uint64_t* unsorted = nullptr;  // Where the ids are packed.
  void* sums = nullptr;          // Of the tiles, in the arithmetic type.
  double* contexts = nullptr;    // For each entry, what a rule's BeginRow gave.
  int64_t packs = 0;             // In one entry's row. The rest of it is updated singly.
  int64_t end[kStages] = {};     // In each launch, where this job's items end.
};

// The jobs that share a launch.
template <typename Entry>
struct Listed {
  const Entry* first;
  int64_t count;

  // Returns the number of the job that has `item`, which becomes its place among that job's items.
  TSO_HOST_DEVICE int64_t Locate(int stage, int64_t& item) const {
    int64_t low = 0;
    for (int64_t high = count - 1; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (first[middle].end[stage] <= item) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    if (low > 0) item -= first[low - 1].end[stage];
    return low;
  }
};

using Records = Listed<Record>;

constexpr int kShortArguments = 4096;  // In bytes. Any driver takes so many.

// Writes records to the device from a kernel's arguments, since a copy from ordinary host memory
// may wait for the stream. Arguments are short, so a record comes as the words in which it differs
// from the one before, after a mask of their places. Item: one word of every record.
template <typename Entry, int kBytes>
struct Upload {
  static constexpr int kRecordWords = sizeof(Entry) / 8, kMaskWords = (kRecordWords + 63) / 64;
  static constexpr int kWords = kBytes / 8 - 12;  // The kernel has a few other arguments.
  static_assert(sizeof(Entry) % 8 == 0 && kMaskWords + kRecordWords <= kWords);

  uint64_t* to;
  int64_t records = 0;
  uint64_t words[kWords] = {};

  TSO_HOST_DEVICE void operator()(int64_t place) const {
    const uint64_t bit = uint64_t{1} << place % 64;
    uint64_t value = 0;
    for (int64_t record = 0, masks = 0; record < records; ++record) {
      int64_t next = masks + kMaskWords;
      for (int m = 0; m < kMaskWords; ++m) {
        const uint64_t mask = words[masks + m];
        if (m == place / 64 && (mask & bit)) value = words[next + CountOnes(mask & (bit - 1))];
        next += CountOnes(mask);
      }
      to[record * kRecordWords + place] = value;
      masks = next;
    }
  }

  // Takes records from `first` on, for as long as they fit.
  void Fill(const std::vector<Entry>& all, size_t first) {
    uint64_t before[kRecordWords] = {}, now[kRecordWords];
    for (int used = 0; first + records < all.size(); ++records) {
      std::memcpy(now, &all[first + records], sizeof(Entry));
      int next = used + kMaskWords, differing = 0;
      for (int w = 0; w < kRecordWords; ++w) differing += now[w] != before[w];
      if (next + differing > kWords) return;
      for (int w = 0; w < kRecordWords; ++w) {
        if (now[w] == before[w]) continue;
        words[used + w / 64] |= uint64_t{1} << w % 64;
        words[next++] = before[w] = now[w];
      }
      used = next;
    }
  }
};

template <typename Entry, typename Device>
Status UploadRecords(const std::vector<Entry>& records, Entry* to, Device& device) {
  for (size_t done = 0; done < records.size();) {
    const auto launch = [&](const auto& upload) {
      done += upload.records;
      return device.Launch(upload, upload.kRecordWords);
    };
    Upload<Entry, kShortArguments> few{reinterpret_cast<uint64_t*>(to + done)};
    few.Fill(records, done);
    if (done + few.records == records.size() || !device.TakesLongArguments()) {
      TSO_RETURN_IF_ERROR(launch(few));
    } else {
      Upload<Entry, Device::kLongArguments> many{few.to};
      many.Fill(records, done);
      TSO_RETURN_IF_ERROR(launch(many));
    }
  }
  return {};
}

}  // namespace tso::cuda
