// A C interface to the back ends, for layer.py. It takes the calls that the XLA handler takes.
#include "tf_sparse_ops/cuda/cuda.h"
#include "tf_sparse_ops/ffi/actions.h"

namespace tso {

// layer.py mirrors these two field for field.
struct RawArray {
  Buffer buffer;
  int64_t rank, shape[4];
};

struct Request {
  const char *action, *text;
  const RawArray* arrays;  // The variables, the inputs and the results.
  int64_t counts[3], on_cpu;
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

// XLA copies with its own code. The text is that of an Add, whose `grad` is the dense array.
template <typename On>
Status RunCopy(const Call& call, On& on) {
  UpdateLine line;
  UpdateJob job;
  Shape shape;
  TSO_RETURN_IF_ERROR(line.Parse(call.text, call.variables.size(), call.inputs.size()));
  TSO_RETURN_IF_ERROR(
      BindUpdate(line.spec(), line.Among(call.variables, call.inputs), &job, &shape));
  return Copy(CopyJob{job.region, job.indices, job.var, job.grad, call.action == "write", true},
              on);
}

Status RunOnBytes(const Call& call, cuda::Stream& stream) {
  const Array& to = call.results[0];
  const size_t bytes = to.Count() * SizeOf(to.buffer.dtype);
  if (call.action == "zero_bytes") return cuda::ZeroBytes(to.buffer.data, bytes, stream);
  const auto copy = call.action == "copy_bytes" ? cuda::CopyBytes : cuda::CopyToHost;
  return copy(to.buffer.data, call.inputs[0].buffer.data, bytes, stream);
}

// The text is the salt. The input and the results are those of the op TensorHashRows.
Status RunHashes(const Call& call, cuda::Stream& stream) {
  const Array& rows = call.inputs[0];
  const int size = SizeOf(rows.buffer.dtype);
  int64_t salt;
  TSO_RETURN_IF_ERROR(ParseNumber("The salt", call.text, &salt));
  return cuda::HashRows({rows.buffer.data, rows.shape[0], rows.shape[1] * size, Min(size, 4),
                         static_cast<uint64_t>(salt), call.results[0].buffer.As<uint64_t>(),
                         call.results[1].buffer.As<uint64_t>()},
                        stream);
}

template <typename On>
Status RunAny(const Call& call, On& on) {
  return call.action == "read" || call.action == "write" ? RunCopy(call, on) : Run(call, on);
}

Status Serve(const Request& request) {
  Call call{request.action, request.text, {}, {}, {}};
  Arrays* const lists[] = {&call.variables, &call.inputs, &call.results};
  const RawArray* next = request.arrays;
  for (int list = 0; list < 3; ++list) {
    for (int64_t i = 0; i < request.counts[list]; ++i, ++next) {
      lists[list]->push_back({next->buffer, Shape(next->shape, next->shape + next->rank)});
    }
  }
  const cpu::Threads threads;
  if (request.on_cpu) return RunAny(call, threads);
  CallerStream stream(request);
  if (call.action == "hash_rows") return RunHashes(call, stream);
  const bool on_bytes = FindWord("zero_bytes copy_bytes bytes_to_host", call.action) >= 0;
  return on_bytes ? RunOnBytes(call, stream) : RunAny<cuda::Stream>(call, stream);
}

}  // namespace

extern "C" size_t tso_layout_size() { return sizeof(Request) + sizeof(RawArray); }

// Returns null, or a message that lasts until the next call.
extern "C" const char* tso_run(const Request* request) {
  static Status status;
  status = Serve(*request);
  return status.ok() ? nullptr : status.message.c_str();
}

// A line for each rule: its name; its numbers of slots, row slots and histories; inputs; flags.
extern "C" const char* tso_rules() {
  static std::string text;
  const auto add = [](const RuleInfo& rule) {
    text += std::string(rule.name) + ";" + ToText(rule.slots) + " " + ToText(rule.by_rows) + " " +
            ToText(rule.uses_history) + ";" + std::string(rule.signature.inputs) + ";" +
            std::string(rule.signature.flags) + "\n";
  };
  text.clear();
#define TSO_ADD_RULE(Name) add(InfoOf(RuleId::k##Name));
  TSO_FOR_EACH_RULE(TSO_ADD_RULE)
#undef TSO_ADD_RULE
  return text.c_str();
}

}  // namespace tso
