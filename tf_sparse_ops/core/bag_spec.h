// Checks the arrays that describe bags. Every op and XLA handler comes here.
#pragma once

#include "tf_sparse_ops/core/array.h"
#include "tf_sparse_ops/core/bags.h"

namespace tso {

// For `ids` ids into a table of dtype `table`. `weights` may be null.
Status BindWeights(const Array* weights, int64_t ids, DType table, Bags* bags);
Status BindBags(const Array& splits, const Array* weights, int64_t ids, DType table, Bags* bags);

// All of the job but its output, and the shape of `pooled`. Empty `weights` count as none.
Status BindBagJob(const Array& table, const Array& indices, const Array& splits,
                  const Array* weights, BagJob* job, Shape* pooled);

// The array with a row for each bag has the dtype of the table, or its arithmetic type.
Status CheckPooledDType(std::string_view name, DType pooled, DType table);

// The dtype of weights and dot products beside a table of `dtype`.
inline DType ArithmeticType(DType dtype) {
  return dtype == DType::kDouble ? DType::kDouble : DType::kFloat;
}

}  // namespace tso
