// How a job is walked on a CPU.
#pragma once

#include <memory>

#include "tf_sparse_ops/core/entries.h"
#include "tf_sparse_ops/core/job.h"
#include "tf_sparse_ops/core/status.h"
#include "tf_sparse_ops/cpu/threads.h"

namespace tso::cpu {

// A job as a range of items. Any threads may update its pieces, in any order.
class Traversal {
 public:
  // The job's region must not be empty. The result refers to both arguments.
  static std::unique_ptr<Traversal> For(const UpdateJob& job, const Entries& entries);
  virtual ~Traversal() = default;

  // Does all that can fail, and writes to no variable.
  virtual Status Prepare(const Threads& threads) = 0;

  virtual int64_t Items() const = 0;
  virtual int64_t ItemsPerPiece() const = 0;

  // `begin` is a multiple of ItemsPerPiece.
  virtual void Update(int64_t begin, int64_t end) const = 0;

  // Whether item j is entry j, and stands for all entries of its key if it is the first.
  virtual bool GoesByEntries() const { return false; }

 private:
  // The faster ones of rows.cc and columns.cc, or null if the job does not suit them.
  static std::unique_ptr<Traversal> ForColumns(const UpdateJob& job, const Entries& entries);
  static std::unique_ptr<Traversal> ForRows(const UpdateJob& job, const Entries& entries);
};

}  // namespace tso::cpu
