#include "tf_sparse_ops/core/lookup_spec.h"

#include "tf_sparse_ops/core/bag_spec.h"
#include "tf_sparse_ops/core/fields.h"
#include "tf_sparse_ops/core/signature.h"

namespace tso {
namespace {

// The first two are variables, and the others inputs.
constexpr std::string_view kOperandNames = "var scales table indices splits weights";
enum Operand { kVar, kScales, kTable, kIndices, kSplits, kWeights, kOperands };

struct Line {
  const Array* operands[kOperands] = {};
  LookupJob job;
};

Status ParseField(std::string_view name, std::string_view value, const Arrays& variables,
                  const Arrays& inputs, Line* line) {
  LookupJob& job = line->job;
  if (const int operand = FindWord(kOperandNames, name); operand >= 0) {
    const bool is_variable = operand < kTable;
    const Arrays& arrays = is_variable ? variables : inputs;
    int64_t place;
    TSO_RETURN_IF_ERROR(
        ParsePlace(name, value, arrays.size(), is_variable ? "variables" : "inputs", &place));
    line->operands[operand] = &arrays[place];
    return {};
  }
  if (name == "limit") return ParseNumber(name, value, &job.limit);
  if (name == "first_id") return ParseNumber(name, value, &job.first_id);
  if (name == "mask_zero") return ParseChoice(name, value, "false", "true", &job.mask_zero);
  if (name == "from_end") return ParseChoice(name, value, "false", "true", &job.from_end);
  if (name == "bad_indices_policy") {
    return ParseChoice(name, value, "DEFAULT", "IGNORE", &job.skip_bad_ids);
  }
  if (name == "name") return {};
  if (name != "combiner") return InvalidArgument("A lookup takes no \"", name, "\".");
  const int combiner = FindWord("sum mean sqrtn", value);
  if (combiner < 0) {
    return InvalidArgument("combiner = ", value, ", but it must be sum, mean or sqrtn.");
  }
  job.combiner = static_cast<Combiner>(combiner);
  return {};
}

Status BindTable(const Array& table, const Array* scales, LookupJob* job) {
  if (table.shape.size() != 2) {
    return InvalidArgument("The table has shape ", table.shape, ", but a matrix is needed.");
  }
  BagJob& sum = job->sum;
  sum.table = table.buffer;
  sum.rows = table.shape[0];
  sum.width = table.shape[1];
  if (job->limit == 0) job->limit = sum.rows;
  if (job->first_id < 0 || job->limit < sum.rows || job->first_id > job->limit - sum.rows) {
    return InvalidArgument("The table has ", sum.rows, " rows from first_id = ", job->first_id,
                           ", which do not lie below limit = ", job->limit, ".");
  }
  const Array& floats = scales ? *scales : table;
  if (!IsFloat(floats.buffer.dtype)) {
    return CheckDType(scales ? "scales" : "The table", floats.buffer.dtype, DType::kFloat);
  }
  if (!scales) return {};
  sum.scales = scales->buffer;
  TSO_RETURN_IF_ERROR(CheckDType("A table with scales", table.buffer.dtype, DType::kInt8));
  return CheckShape("scales", scales->shape, {sum.rows}, "one number per row");
}

Status BindIds(const Array& ids, const Array* splits, const Array* weights, LookupJob* job) {
  TSO_RETURN_IF_ERROR(CheckIsIds("indices", ids.buffer.dtype));
  BagJob& sum = job->sum;
  job->ids = ids.buffer;
  sum.ids = ids.Count();
  const size_t rank = ids.shape.size();
  if (rank != 1 && (splits || rank != 2 || ids.shape[0] >= INT32_MAX)) {
    return InvalidArgument("indices has shape ", ids.shape,
                           ", but it must be a vector, or without splits a matrix.");
  }
  if (splits) {
    TSO_RETURN_IF_ERROR(BindBags(*splits, nullptr, sum.ids, sum.table.dtype, &job->given));
  } else {
    job->given.count = ids.shape[0];
    job->length = rank == 2 ? ids.shape[1] : 1;
  }
  sum.bags.count = job->given.count;
  sum.skip_bad_ids = true;
  if (weights && job->combiner != Combiner::kSum) {
    return InvalidArgument("weights needs combiner=sum.");
  }
  return BindWeights(weights, sum.ids, sum.table.dtype, &sum.bags);
}

Status BindLookup(std::string_view text, const Arrays& variables, const Arrays& inputs,
                  int64_t number, const FindResult& find, LookupJob* job) {
  Line line;
  while (!text.empty()) {
    std::string_view value = Take(text, ' ');
    const std::string_view name = Take(value, '=');
    TSO_RETURN_IF_ERROR(ParseField(name, value, variables, inputs, &line));
  }
  const auto& [var, scales, table, indices, splits, weights] = line.operands;
  if (!indices || !var == !table) {
    return InvalidArgument("A lookup needs indices, and either var or table.");
  }
  *job = line.job;
  TSO_RETURN_IF_ERROR(BindTable(var ? *var : *table, scales, job));
  TSO_RETURN_IF_ERROR(BindIds(*indices, splits, weights, job));

  BagJob& sum = job->sum;
  const DType real = ArithmeticType(sum.table.dtype);
  const int64_t bags = sum.bags.count, factors = job->combiner == Combiner::kSum ? 0 : bags;
  TSO_RETURN_IF_ERROR(find(number, kSums, real, {bags, sum.width}, &sum.pooled));
  TSO_RETURN_IF_ERROR(find(number, kFactors, real, {factors, 1}, &sum.factors));
  if (factors == 0) sum.factors = {};
  TSO_RETURN_IF_ERROR(find(number, kRowsFound, DType::kInt64, {sum.ids}, &sum.indices));
  return find(number, kSplitsFound, DType::kInt64, {bags + 1}, &sum.bags.splits);
}

}  // namespace

Status BindLookups(std::string_view text, const Arrays& variables, const Arrays& inputs,
                   const FindResult& find_result, std::vector<LookupJob>* jobs) {
  for (std::string_view rest = text; !rest.empty();) {
    const int64_t number = jobs->size();
    const Status status =
        BindLookup(Take(rest, '\n'), variables, inputs, number, find_result, &jobs->emplace_back());
    if (!status.ok()) return NamingLookup(status, text, number);
  }
  return {};
}

Status NamingLookup(Status status, std::string_view text, int64_t lookup) {
  for (int64_t i = 0; i < lookup; ++i) Take(text, '\n');
  std::string name = "number " + ToText(lookup);
  for (std::string_view line = Take(text, '\n'); !line.empty();) {
    std::string_view value = Take(line, ' ');
    if (Take(value, '=') == "name") name = "for " + ToText(value);
  }
  status.message += " This is the lookup " + name + ".";
  return status;
}

}  // namespace tso
