// A job together with the memory that it works on. A copy of a problem has memory of its own.
#pragma once

#include <functional>
#include <map>

#include "tests/native/array.h"
#include "tests/native/geometry.h"
#include "tf_sparse_ops/core/job.h"

namespace tso::test {

struct DTypes {
  DType var, slots, grad;
};

// Every combination that the kernels accept.
std::vector<DTypes> AllDTypes();

struct Problem {
  Geometry geometry;
  Selection selection;
  RuleId rule;
  bool slots_like_parent, flags[kMaxFlags];
  Array indices, var, slots[kMaxSlots], row_slot, grad, preview, weight_decay, history, ratios;
  std::map<std::string, Array> scalars;

  // Fills the arrays at random. A row rule gets the nearest geometry and layout that it accepts.
  Problem(RuleId rule, Geometry geometry, DTypes dtypes, bool slots_like_parent, Random& random);

  void AskForPreview(Random& random);

  // The jobs skip bad ids. A copy uses `grad` as its dense array.
  UpdateJob Update();
  CopyJob Copy(bool to_parent, int sign = 0);

  // Whether slots shaped like the region would hold an id's state twice.
  bool HasAmbiguousSlots() const;

  // Every array that a job could write, rightly or wrongly.
  std::vector<std::pair<const char*, const Array*>> Arrays() const;
};

// A copy problem whose arrays hold arbitrary bits, NaNs included.
Problem MakeCopy(Geometry geometry, DType dtype, Random& random);

// Visits every combination of dtypes, slot layout and kind of region, and previews for row rules.
void ForEachSmallProblem(RuleId rule, const std::function<void(Problem&)>& visit);

// Visits a few rules and dtypes on each of LargeGeometries.
void ForEachLargeProblem(const std::function<void(Problem&)>& visit);

// The `to_parent` and `sign` of each kind of copy.
constexpr std::pair<bool, int> kCopyKinds[] = {{false, 0}, {true, 0}, {true, 1}, {true, -1}};

// Visits copies of every size of element on small and large regions.
void ForEachCopy(const std::function<void(Problem&)>& visit);

void CheckSameBits(const Problem& a, const Problem& b);

}  // namespace tso::test
