// A C interface to the back ends, for layer.py.
#include <algorithm>

#include "tf_sparse_ops/core/region_spec.h"
#include "tf_sparse_ops/cpu/cpu.h"
#include "tf_sparse_ops/cuda/cuda.h"

namespace tso {

constexpr int kMaxRank = 4;
constexpr int64_t kRead = -1, kWrite = -2;

// layer.py mirrors this field for field.
struct Request {
  int64_t rule;  // A RuleId, kRead or kWrite. Copies use `grad` as their dense array.
  int64_t on_cpu, slots_like_parent, flags[kMaxFlags];
  int64_t rank, shape[kMaxRank], begin[kMaxRank], end[kMaxRank], strides[kMaxRank];
  int64_t ids, first_index_axis, coordinates;
  Buffer indices, var, slots[kMaxSlots], row_slot, grad, preview;
  Buffer scalars[kMaxScalars], weight_decay;
  rules::History history;
  void* stream;
  void* (*allocate)(size_t bytes);
};

namespace {

class CallerStream : public cuda::Stream {
 public:
  explicit CallerStream(const Request& request) : request_(request) {}
  void* Handle() override { return request_.stream; }
  void* Allocate(size_t bytes) override { return request_.allocate(bytes); }

 private:
  const Request& request_;
};

Status Resolve(const Request& r, Region* region) {
  const auto list = [&](const int64_t* values) { return Shape(values, values + r.rank); };
  RegionSpec spec;
  spec.begin = list(r.begin);
  spec.end = list(r.end);
  spec.strides = list(r.strides);
  if (r.coordinates > 0) spec.indices_shape = {r.ids, r.coordinates};
  for (int c = 0; c < r.coordinates; ++c) spec.index_axes.push_back(r.first_index_axis + c);
  spec.by_rows = r.rule >= 0 && kRules[r.rule].by_rows;
  Shape shape;
  return ResolveRegion(list(r.shape), spec, region, &shape);
}

Status Run(const Request& r) {
  CallerStream stream(r);
  UpdateJob job;
  TSO_RETURN_IF_ERROR(Resolve(r, &job.region));
  if (r.rule == kRead || r.rule == kWrite) {
    const CopyJob copy{job.region, r.indices, r.var, r.grad, r.rule == kWrite, true};
    return r.on_cpu ? cpu::Copy(copy, {}) : cuda::Copy(copy, stream);
  }
  job.rule = static_cast<RuleId>(r.rule);
  job.indices = r.indices;
  job.var = r.var;
  std::copy_n(r.slots, kMaxSlots, job.slots);
  job.row_slot = r.row_slot;
  job.grad = r.grad;
  job.preview = r.preview;
  std::copy_n(r.scalars, kMaxScalars, job.arguments.scalars);
  std::copy_n(r.flags, kMaxFlags, job.arguments.flags);
  job.arguments.weight_decay = r.weight_decay;
  job.arguments.history = r.history;
  job.slots_like_parent = r.slots_like_parent;
  job.skip_bad_ids = true;
  return r.on_cpu ? cpu::Update({job}, {}) : cuda::Update({job}, stream);
}

}  // namespace

extern "C" size_t tso_request_size() { return sizeof(Request); }

// Returns null, or a message that lasts until the next call.
extern "C" const char* tso_run(const Request* request) {
  static Status status;
  status = Run(*request);
  return status.ok() ? nullptr : status.message.c_str();
}

// A line for each rule, in the order of RuleId: its name, slots, row slots and inputs.
extern "C" const char* tso_rules() {
  static std::string text;
  const auto add = [](const std::string& name, const RuleInfo& rule) {
    text += name + " " + ToText(rule.slots) + " " + ToText(rule.by_rows) + " " +
            std::string(rule.signature.inputs) + "\n";
  };
  text.clear();
#define TSO_ADD_RULE(Name) add(#Name, InfoOf(RuleId::k##Name));
  TSO_FOR_EACH_RULE(TSO_ADD_RULE)
#undef TSO_ADD_RULE
  return text.c_str();
}

}  // namespace tso
