// Checks of what a job may have beyond its rule and region. Each runs on the CPU and on the grid.
#pragma once

#include "tests/native/problem.h"

namespace tso::test {

using RunUpdates = std::function<Status(const std::vector<UpdateJob>&)>;
using RunPool = std::function<Status(const BagJob&)>;

// A gradient with a row for each bag gives the bits of the same with a row for each id.
void CheckBagGradients(const RunUpdates& run);

// So does a gradient that is shaped like the variable.
void CheckWholeGradients(const RunUpdates& run);

// Slots that `slot_indices` selects give the bits of slots shaped like the parent.
void CheckSlotIndices(const RunUpdates& run);

// The one run starts on a pack's boundary in the variable, but not in its bag or its slots.
void CheckOneIdOnSomeColumns(const RunUpdates& run);

// Each weight becomes a neighbour of the exact result, and their mean is that result.
void CheckStochasticRounding(const RunUpdates& run);

// A list of jobs gives the bits of one after another, also where some share their variables.
void CheckManyJobs(const RunUpdates& run);

// Sums and dot products of bags, against float64.
void CheckPooling(const RunPool& run);

}  // namespace tso::test
