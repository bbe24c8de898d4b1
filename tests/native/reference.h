// Checks a finished job against a naive one. What the job should leave alone must keep its bits.
#pragma once

#include "tests/native/problem.h"

namespace tso::test {

void CheckUpdate(const Problem& before, const Problem& after);
void CheckCopy(const Problem& before, const Problem& after, bool to_parent, int sign);

}  // namespace tso::test
