// Asks Linux to keep a large array in huge pages, in which random rows are found much faster.
#pragma once

#include <cstdint>

namespace tso::cpu {

// Called for each use of an array at random places. The first moves it, which takes about as long
// as a copy, and the later ones return at once. No value or address changes. It does nothing where
// transparent huge pages are turned off.
void UseHugePages(const void* array, int64_t bytes);

}  // namespace tso::cpu
