// What a call from XLA can ask for, on plain arrays. The GPU check makes the same calls without
// XLA.
#pragma once

#include <algorithm>

#include "tf_sparse_ops/core/bag_spec.h"
#include "tf_sparse_ops/core/call.h"
#include "tf_sparse_ops/core/fields.h"
#include "tf_sparse_ops/core/lookup_spec.h"
#include "tf_sparse_ops/cpu/cpu.h"
#include "tf_sparse_ops/cpu/grouping.h"
#include "tf_sparse_ops/cpu/key_map.h"

namespace tso {

struct Call {
  std::string_view action, text;
  Arrays variables, inputs, results;

  // The results start with the variables, in their own memory.
  Status CheckInPlace() const {
    for (size_t i = 0; i < variables.size(); ++i) {
      if (i < results.size() && results[i].buffer.data == variables[i].buffer.data) continue;
      return InvalidArgument("Result ", i, " must be an alias of operand ", i, ".");
    }
    return {};
  }
};

// In the functions below, `on` is the CPU's threads or the GPU's stream. The back end's Copy and
// Update are found in the namespace of its type.

template <typename On>
Status RunUpdates(const Call& call, On& on) {
  std::vector<UpdateLine> lines;
  std::vector<UpdateJob> jobs;
  TSO_RETURN_IF_ERROR(call.CheckInPlace());
  TSO_RETURN_IF_ERROR(ParseCall(call.text, call.variables.size(), call.inputs.size(), &lines));
  TSO_RETURN_IF_ERROR(BindCall(lines, call.variables, call.inputs, &jobs));
  return Update(jobs, on);
}

// The one result gets the values that one update of a row rule would give its region.
template <typename On>
Status RunPreview(const Call& call, On& on) {
  UpdateLine line;
  UpdateJob job;
  Shape shape;
  TSO_RETURN_IF_ERROR(line.Parse(call.text, call.variables.size(), call.inputs.size()));
  const FindArray find = line.Among(call.variables, call.inputs);
  if (!line.spec().rule->by_rows || find("slot_indices") || call.results.size() != 1) {
    return InvalidArgument("A preview takes a row rule without slot_indices, and has one result.");
  }
  const bool idle = IsIdle(line.spec(), find);
  const Array& result = call.results[0];
  TSO_RETURN_IF_ERROR((idle ? BindRegion : BindUpdate)(line.spec(), find, &job, &shape));
  TSO_RETURN_IF_ERROR(CheckDType("The result", result.buffer.dtype, job.var.dtype));
  TSO_RETURN_IF_ERROR(CheckShape("The result", result.shape, shape, "the region"));
  if (result.Count() == 0) return {};
  job.preview = result.buffer;
  if (!idle) return Update(std::vector{job}, on);
  return Copy(CopyJob{job.region, job.indices, job.var, job.preview, false, job.skip_bad_ids}, on);
}

// The first inputs are those of the op TensorSumBags or TensorDotBags. Bad ids are skipped.
template <typename On>
Status RunBags(const Call& call, bool dots, On& on) {
  const Arrays& in = call.inputs;
  if (in.size() < 4 || call.results.size() != 1) {
    return InvalidArgument(call.action, " needs four inputs and one result.");
  }
  BagJob job;
  Shape shape;
  TSO_RETURN_IF_ERROR(BindBagJob(in[0], in[1], in[2], dots ? nullptr : &in[3], &job, &shape));
  const Array &result = call.results[0], &pooled = dots ? in[3] : result;
  TSO_RETURN_IF_ERROR(CheckShape("The array of bags", pooled.shape, shape, "their sum"));
  TSO_RETURN_IF_ERROR(CheckPooledDType("The array of bags", pooled.buffer.dtype, job.table.dtype));
  if (dots) {
    TSO_RETURN_IF_ERROR(CheckShape("The result", result.shape, {job.ids}, "indices"));
    TSO_RETURN_IF_ERROR(
        CheckDType("The result", result.buffer.dtype, ArithmeticType(job.table.dtype)));
    job.dots = result.buffer;
  }
  job.pooled = pooled.buffer;
  job.skip_bad_ids = true;
  return result.Count() == 0 ? Status{} : Pool(job, on);
}

// The results are those of the op ResourceLookUpMany. On a CPU one more follows, of int64: an id
// that is out of range does not fail the call, but leaves its message there for `check` to raise.
template <typename On>
Status RunLookUp(const Call& call, On& on) {
  constexpr bool kOnCpu = std::is_same_v<On, const cpu::Threads>;
  const size_t count = std::count(call.text.begin(), call.text.end(), '\n') + 1;
  if (call.results.size() != count * kLookupResults + kOnCpu) {
    return InvalidArgument("look_up needs four results for each line, and on a CPU one more.");
  }
  const auto find = [&](int64_t lookup, LookupResult kind, DType dtype, const Shape& shape,
                        Buffer* memory) {
    const Array& result = call.results[kind * count + lookup];
    *memory = result.buffer;
    TSO_RETURN_IF_ERROR(CheckDType("A result", result.buffer.dtype, dtype));
    return CheckShape("A result", result.shape, shape, "that of the lookup");
  };
  std::vector<LookupJob> jobs;
  TSO_RETURN_IF_ERROR(BindLookups(call.text, call.variables, call.inputs, find, &jobs));
  for (LookupJob& job : jobs) job.may_be_padded = true;
  if constexpr (kOnCpu) {
    cpu::Words error;
    TSO_RETURN_IF_ERROR(cpu::Words::Of("The last result", call.results.back(), &error));
    std::fill_n(error.data, error.count, 0);
    int64_t failed;
    const Status status = LookUp(jobs, on, &failed);
    if (status.ok()) return {};
    for (const Array& result : call.results) {
      std::fill_n(result.buffer.As<char>(), result.Count() * SizeOf(result.buffer.dtype), 0);
    }
    NamingLookup(status, call.text, failed)
        .message.copy(reinterpret_cast<char*>(error.data), 8 * error.count);
    return {};
  } else {
    return LookUp(jobs, on);
  }
}

// The inputs and the result are those of the op TensorBagNorms, and the text lists its `rows`.
template <typename On>
Status RunNorms(const Call& call, On& on) {
  Shape rows;
  for (std::string_view text = call.text; !text.empty();) {
    TSO_RETURN_IF_ERROR(ParseNumber("rows", Take(text, ' '), &rows.emplace_back()));
  }
  if (call.results.size() != 1) return InvalidArgument("bag_norms has one result.");
  std::vector<UpdateJob> jobs;
  TSO_RETURN_IF_ERROR(BindNorms(rows, call.inputs, call.results[0], &jobs));
  return Update(jobs, on);
}

// The text has a line for each check, and each check has two inputs: a vector of ids, and two
// numbers, which say how many of those are no padding and what the limit is. Further inputs are
// ignored. The line says what to raise for an id that is out of range:
//   ids    the error that names the id;
//   text   the bytes of the first input, which holds zeros if there is no error;
// and any other line is itself the message. The one result tells whether a check has failed, which
// only the action `any_fails` lives to report.
inline Status RunChecks(const Call& call) {
  cpu::Words numbers, fails;
  const size_t checks = std::count(call.text.begin(), call.text.end(), '\n');
  if (call.inputs.size() < 2 * checks || call.results.size() != 1) {
    return InvalidArgument(call.action, " needs two inputs for each line, and one result.");
  }
  TSO_RETURN_IF_ERROR(cpu::Words::Of("A result", call.results[0], &fails));
  if (fails.count != 1) return InvalidArgument("The result must hold one number.");
  fails[0] = 0;
  std::string_view text = call.text;
  for (size_t i = 0; i < checks; ++i) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(line.size() + 1);
    const Array& ids = call.inputs[2 * i];
    TSO_RETURN_IF_ERROR(CheckIsIds("indices", ids.buffer.dtype));
    TSO_RETURN_IF_ERROR(cpu::Words::Of("An input", call.inputs[2 * i + 1], &numbers));
    if (numbers.count != 2 || numbers[1] < 0) {
      return InvalidArgument("A check needs a count, and a limit that is not negative.");
    }
    const int64_t count = Min(Max<int64_t>(numbers[0], 0), ids.Count());
    const Status status = cpu::CheckIds(ListOfIds(count, numbers[1]), ids.buffer);
    if (status.ok()) continue;
    fails[0] = 1;
    if (call.action == "any_fails") break;
    if (line != "text") return line == "ids" ? status : InvalidArgument(line);
    const std::string_view bytes(ids.buffer.As<char>(), SizeOf(ids.buffer.dtype) * ids.Count());
    return InvalidArgument(bytes.substr(0, bytes.find('\0')));
  }
  return {};
}

// Runs the updates unless the last input, a vector of one number, says that a check has failed.
inline Status RunUpdatesUnless(const Call& call, const cpu::Threads& threads) {
  cpu::Words failed;
  if (call.inputs.empty()) return InvalidArgument(call.action, " needs an input.");
  TSO_RETURN_IF_ERROR(cpu::Words::Of("The last input", call.inputs.back(), &failed));
  if (failed.count != 1) return InvalidArgument("The last input must hold one number.");
  return failed[0] ? call.CheckInPlace() : RunUpdates(call, threads);
}

// The text lists the fields of a KeyMapSpec, and the one variable is the map. The first input is a
// vector of one number: how many of the keys in the second are no padding, or for `take_renewed`
// whether to release. The results are those of the op. `take_renewed` also tells how many are left.
// If the keys do not fit, `admit_keys` admits none and does not fail. It writes the message into
// its last result but one, which otherwise holds zeros, for `check` to raise.
inline Status RunKeyMap(const Call& call, const cpu::Threads& threads) {
  cpu::KeyMapSpec spec;
  std::string_view text = call.text;
  for (int64_t* field : {&spec.capacity, &spec.waiting, &spec.min_count, &spec.evict, &spec.hold,
                         &spec.grace, &spec.mask_zero}) {
    TSO_RETURN_IF_ERROR(ParseNumber("The text", Take(text, ' '), field));
  }
  const bool finds = call.action == "find_keys", admits = call.action == "admit_keys";
  const size_t inputs = finds || admits ? 2 : 1, results = finds ? 1 : admits ? 5 : 3;
  if (call.variables.size() != 1 || call.inputs.size() < inputs || call.results.size() != results) {
    return InvalidArgument(call.action, " needs one variable, ", inputs, " inputs and ", results,
                           " results.");
  }
  cpu::Words state, in[2], out[5];
  cpu::KeyMap map;
  TSO_RETURN_IF_ERROR(cpu::Words::Of("key_map", call.variables[0], &state));
  for (size_t i = 0; i < inputs; ++i) {
    TSO_RETURN_IF_ERROR(cpu::Words::Of("An input", call.inputs[i], &in[i]));
  }
  for (size_t i = 0; i < results; ++i) {
    TSO_RETURN_IF_ERROR(cpu::Words::Of("A result", call.results[i], &out[i]));
  }
  const cpu::Words rows = out[!finds], last = out[results - 1];
  if (in[0].count != 1 || (!finds && last.count != 1) ||
      (inputs == 2 && rows.count != in[1].count) ||
      (admits && (out[2].count != rows.count || out[3].count == 0))) {
    return InvalidArgument("The arrays of ", call.action, " do not have the sizes that it needs.");
  }
  TSO_RETURN_IF_ERROR(finds ? Status{} : call.CheckInPlace());
  TSO_RETURN_IF_ERROR(map.Open(spec, state));
  const cpu::Words keys{in[1].data, Min(Max<int64_t>(in[0][0], 0), in[1].count)};
  std::fill(rows.data + keys.count, rows.data + rows.count, -1);
  if (admits) {
    last[0] = 0;
    std::fill_n(out[3].data, out[3].count, 0);
    const Status status = map.Admit(keys, rows, out[2], last.data, threads);
    status.message.copy(reinterpret_cast<char*>(out[3].data), 8 * out[3].count);
    if (!status.ok()) std::fill_n(rows.data, rows.count, -1);
  } else if (finds) {
    map.Find(keys, rows, threads);
  } else {
    map.TakeRenewed(rows, in[0][0]);
    last[0] = map.Renewed();
  }
  return {};
}

template <typename On>
Status Run(const Call& call, On& on) {
  if (call.action == "update") return RunUpdates(call, on);
  if (call.action == "preview") return RunPreview(call, on);
  if (call.action == "sum_bags") return RunBags(call, /*dots=*/false, on);
  if (call.action == "dot_bags") return RunBags(call, /*dots=*/true, on);
  if (call.action == "look_up") return RunLookUp(call, on);
  if (call.action == "bag_norms") return RunNorms(call, on);
  if constexpr (std::is_same_v<On, const cpu::Threads>) {
    if (call.action == "update_unless") return RunUpdatesUnless(call, on);
    if (FindWord("check any_fails", call.action) >= 0) return RunChecks(call);
    if (FindWord("find_keys admit_keys take_renewed", call.action) >= 0) return RunKeyMap(call, on);
  }
  return InvalidArgument("There is no action \"", call.action, "\".");
}

}  // namespace tso
