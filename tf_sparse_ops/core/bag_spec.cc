#include "tf_sparse_ops/core/bag_spec.h"

namespace tso {

Status BindWeights(const Array* weights, int64_t ids, DType table, Bags* bags) {
  if (!weights) return {};
  bags->weights = weights->buffer;
  TSO_RETURN_IF_ERROR(CheckDType("weights", weights->buffer.dtype, ArithmeticType(table)));
  return CheckShape("weights", weights->shape, {ids}, "indices");
}

Status BindBags(const Array& splits, const Array* weights, int64_t ids, DType table, Bags* bags) {
  TSO_RETURN_IF_ERROR(CheckIsIds("splits", splits.buffer.dtype));
  if (splits.shape.size() != 1 || splits.Count() < 1 + (ids > 0) || splits.Count() > INT32_MAX) {
    return InvalidArgument("splits has shape ", splits.shape, ", but for ", ids,
                           " ids it must be a vector of one more than the bags, below 2^31.");
  }
  *bags = {splits.buffer, {}, splits.Count() - 1};
  return BindWeights(weights, ids, table, bags);
}

Status BindBagJob(const Array& table, const Array& indices, const Array& splits,
                  const Array* weights, BagJob* job, Shape* pooled) {
  if (!IsFloat(table.buffer.dtype)) return CheckDType("table", table.buffer.dtype, DType::kFloat);
  TSO_RETURN_IF_ERROR(CheckIsIds("indices", indices.buffer.dtype));
  if (table.shape.size() != 2 || indices.shape.size() != 1) {
    return InvalidArgument("table has shape ", table.shape, " and indices has shape ",
                           indices.shape, ", but a matrix and a vector are needed.");
  }
  job->table = table.buffer;
  job->indices = indices.buffer;
  job->rows = table.shape[0];
  job->width = table.shape[1];
  job->ids = indices.Count();
  if (weights && weights->shape == Shape{0}) weights = nullptr;
  TSO_RETURN_IF_ERROR(BindBags(splits, weights, job->ids, table.buffer.dtype, &job->bags));
  *pooled = {job->bags.count, job->width};
  return {};
}

Status CheckPooledDType(std::string_view name, DType pooled, DType table) {
  return pooled == table ? Status{} : CheckDType(name, pooled, ArithmeticType(table));
}

}  // namespace tso
