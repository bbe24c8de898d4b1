// Checks the lookups of a call, each described by a line of text. docs/ops.md has the format.
//
//   var=0 indices=0 combiner=mean mask_zero=true
#pragma once

#include <functional>

#include "tf_sparse_ops/core/array.h"
#include "tf_sparse_ops/core/lookup.h"

namespace tso {

enum LookupResult { kSums, kFactors, kRowsFound, kSplitsFound, kLookupResults };

// Gives the memory for a result of the lookup with some number, or says why it cannot.
using FindResult = std::function<Status(int64_t lookup, LookupResult result, DType dtype,
                                        const Shape& shape, Buffer* memory)>;

// Makes a job of each line of `text`.
Status BindLookups(std::string_view text, const Arrays& variables, const Arrays& inputs,
                   const FindResult& find_result, std::vector<LookupJob>* jobs);

// Adds to an error which of the lookups in `text` it is about.
Status NamingLookup(Status status, std::string_view text, int64_t lookup);

}  // namespace tso
