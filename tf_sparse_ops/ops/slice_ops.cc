// The definition, shape function and doc string of every op.
#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tf_sparse_ops/core/rule_list.h"
#include "tf_sparse_ops/ops/dtypes.h"
#include "tf_sparse_ops/ops/region_attrs.h"

namespace tso {
namespace {

using tensorflow::OpDefBuilder;
using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ShapeHandle;

constexpr char kPolicyAttr[] = "bad_indices_policy: {'DEFAULT', 'ERROR', 'IGNORE'} = 'DEFAULT'";

constexpr char kRegionDoc[] = R"doc(
begin: With `end` and `strides`, a Python slice of each leading axis. Other axes are taken whole.
indices: Ids into the sliced `index_axes`: `[n]` for one axis, `[n, k]` for `k`, `[0]` for none.
index_axes: The axes that `indices` selects along, in increasing order.
index_position: Which axis of the region the ids make. -1 follows NumPy.
region_shape: If given, the region is reshaped to this. One size may be unknown.
bad_indices_policy: What an id out of range does. `ERROR` raises, which makes a GPU wait. `IGNORE`
  skips it, and reads it as zeros. `DEFAULT` is `ERROR` on a CPU and `IGNORE` on a GPU.
)doc";

OpDefBuilder& AddRegion(OpDefBuilder& op) {
  return op.Input("begin: int64")
      .Input("end: int64")
      .Input("strides: int64")
      .Input("indices: Tindices")
      .Attr("Tindices: {int32, int64} = DT_INT64")
      .Attr("index_axes: list(int) = []")
      .Attr("index_position: int = -1")
      .Attr("region_shape: shape = { unknown_rank: true }")
      .Attr(kPolicyAttr);
}

Shape Sizes(InferenceContext* c, ShapeHandle shape) {
  Shape sizes;
  for (int i = 0; i < c->Rank(shape); ++i) sizes.push_back(c->Value(c->Dim(shape, i)));
  return sizes;
}

ShapeHandle VariableShape(InferenceContext* c, int input) {
  const auto* data = c->input_handle_shapes_and_types(input);
  return data && !data->empty() ? data->front().shape : c->UnknownShape();
}

// As much of the region's shape as is known. `first` is the input `begin`.
absl::Status InferRegion(InferenceContext* c, ShapeHandle parent, int first, ShapeHandle* out) {
  RegionSpec spec;
  TF_RETURN_IF_ERROR(ReadRegionAttrs(*c, &spec));
  std::vector<int64_t>* const bounds[] = {&spec.begin, &spec.end, &spec.strides};
  bool bounds_known = true;
  for (int i = 0; i < 3; ++i) {
    ShapeHandle vector;
    TF_RETURN_IF_ERROR(c->WithRank(c->input(first + i), 1, &vector));
    const tensorflow::Tensor* value = c->input_tensor(first + i);
    if (value) *bounds[i] = ToVector(*value);
    bounds_known &= value || c->Value(c->Dim(vector, 0)) == 0;
  }
  std::optional<Shape> sizes = spec.region_shape;
  if (c->RankKnown(parent) && c->RankKnown(c->input(first + 3))) {
    Shape parent_sizes = Sizes(c, parent);
    if (!bounds_known) {
      for (auto* bound : bounds) bound->clear();
      std::fill(parent_sizes.begin(), parent_sizes.end(), -1);
    }
    spec.indices_shape = Sizes(c, c->input(first + 3));
    TF_RETURN_IF_ERROR(ToAbsl(RegionShape(parent_sizes, spec, &sizes.emplace())));
  }
  *out = c->UnknownShape();
  if (!sizes) return absl::OkStatus();
  tensorflow::PartialTensorShape partial;
  TF_RETURN_IF_ERROR(tensorflow::PartialTensorShape::BuildPartialTensorShape(*sizes, &partial));
  return c->MakeShapeFromPartialTensorShape(partial, out);
}

absl::Status OutputRegion(InferenceContext* c, ShapeHandle parent, int first) {
  ShapeHandle region;
  TF_RETURN_IF_ERROR(InferRegion(c, parent, first, &region));
  c->set_output(0, region);
  return absl::OkStatus();
}

absl::Status MatchRegion(InferenceContext* c, ShapeHandle parent, int first, int dense,
                         absl::string_view name) {
  ShapeHandle region, merged;
  TF_RETURN_IF_ERROR(InferRegion(c, parent, first, &region));
  if (c->Merge(region, c->input(dense), &merged).ok()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " has shape ", c->DebugString(c->input(dense)),
                   ", but the region has shape ", c->DebugString(region), "."));
}

void Register(const OpDefBuilder& op) {
  tensorflow::OpRegistry::Global()->Register(
      [op](tensorflow::OpRegistrationData* data) { return op.Finalize(data); });
}

void RegisterApply(const RuleInfo& rule) {
  OpDefBuilder op(absl::StrCat("ResourceSliceApply", std::string(rule.name)));
  const int inputs = CountWords(rule.signature.inputs);
  int gradient = 0;
  for (int i = 0; i < inputs; ++i) {
    const std::string name(Word(rule.signature.inputs, i));
    const char* type = name == "global_step" ? "int64" : "Thyper";
    if (i < rule.Variables()) type = "resource";
    if (Signature::IsGradient(name)) {
      type = "T";
      gradient = i;
    }
    op.Input(absl::StrCat(name, ": ", type));
  }
  AddRegion(op)
      .Input("weight_decay: Thyper")
      .Attr(TypeAttr("T", FloatTypes()))
      .Attr(TypeAttr("Thyper", FloatTypes()) + " = DT_FLOAT")
      .Attr("slot_layout: {'region', 'parent'} = 'region'")
      .Attr("use_locking: bool = false");
  for (int i = 0; i < rule.flags; ++i) {
    op.Attr(absl::StrCat(std::string(rule.signature.FlagName(i)),
                         ": bool = ", rule.signature.FlagDefault(i) ? "true" : "false"));
  }
  op.SetShapeFn([inputs, gradient](InferenceContext* c) {
    return MatchRegion(c, VariableShape(c, 0), inputs, gradient, "The gradient");
  });
  op.Doc(absl::StrCat("Updates a region of `var` in place by the ", std::string(rule.name),
                      " rule.\n\n", std::string(rule.signature.formula),
                      ".\nThe gradients of a repeated id are summed first.\n", kRegionDoc, R"doc(
weight_decay: Before the update, the region loses this fraction times the learning rate.
slot_layout: Whether the slots are shaped like the `region`, or like the `parent` and indexed as it.
use_locking: Has no effect: the variables are always locked.
)doc"));
  Register(op);
}

void RegisterReadsAndWrites() {
  OpDefBuilder read("ResourceSliceRead");
  Register(AddRegion(read.Input("var: resource"))
               .Output("output: dtype")
               .Attr(TypeAttr("dtype", StoredTypes()))
               .SetShapeFn([](auto* c) { return OutputRegion(c, VariableShape(c, 0), 1); })
               .Doc(absl::StrCat("Copies a region of `var`, and reads no more.\n", kRegionDoc)));

  OpDefBuilder assign("ResourceSliceAssign");
  Register(
      AddRegion(assign.Input("var: resource").Input("value: T"))
          .Attr(TypeAttr("T", StoredTypes()))
          .Attr("mode: {'set', 'add', 'sub'} = 'set'")
          .SetShapeFn([](auto* c) { return MatchRegion(c, VariableShape(c, 0), 2, 1, "value"); })
          .Doc(absl::StrCat("Sets, adds to or subtracts from a region of `var` in place.\n\n"
                            "Of repeated ids, `set` keeps the last; the other modes sum.\n",
                            kRegionDoc)));

  OpDefBuilder gather("TensorSliceRead");
  Register(AddRegion(gather.Input("input: T"))
               .Output("output: T")
               .Attr(TypeAttr("T", StoredTypes()))
               .SetShapeFn([](auto* c) { return OutputRegion(c, c->input(0), 1); })
               .Doc(absl::StrCat("Copies a region of a tensor.\n", kRegionDoc)));

  OpDefBuilder scatter("TensorSliceScatter");
  Register(AddRegion(scatter.Input("value: T").Input("shape: int64"))
               .Output("output: T")
               .Attr(TypeAttr("T", NumberTypes()))
               .SetShapeFn([](InferenceContext* c) {
                 ShapeHandle shape;
                 TF_RETURN_IF_ERROR(c->MakeShapeFromShapeTensor(1, &shape));
                 c->set_output(0, shape);
                 return MatchRegion(c, shape, 2, 0, "value");
               })
               .Doc(absl::StrCat("Adds `value` to a region of zeros of the given `shape`.\n\n"
                                 "This and the two read ops are each other's gradient.\n",
                                 kRegionDoc)));

  // Stateful, so that it is kept where only control edges depend on it.
  Register(OpDefBuilder("CheckSliceIndices")
               .Input("indices: Tindices")
               .Output("output: Tindices")
               .Attr("limit: int >= 0")
               .Attr("Tindices: {int32, int64}")
               .Attr(kPolicyAttr)
               .SetIsStateful()
               .SetShapeFn(tensorflow::shape_inference::UnchangedShape)
               .Doc("Passes `indices` on once each is known to be in `[0, limit)`."));
}

OpDefBuilder CatchUpOp(const char* name, absl::string_view summary) {
  OpDefBuilder op(name);
  for (const char* input :
       {"var: resource", "m: resource", "v: resource", "row_step: resource", "step: double",
        "epsilon: double", "history: double", "ratios: double"}) {
    op.Input(input);
  }
  return AddRegion(op)
      .Attr(TypeAttr("dtype", FloatTypes()))
      .Doc(absl::StrCat(summary, R"doc(

With `h = history[step - row_step[row]]`, a row becomes
`h[0] * var - m * sum(h[3:] / (sqrt(v) * ratios + epsilon))`, and `m` and `v` are scaled by `h[1]`
and `h[2]`. A gap of zero or less changes nothing. One past the end of `history` counts as its last.
With an empty `history` there is nothing to catch up, and the slots are not looked at.

row_step: A float64 vector: the step up to which each row of `var` is current.)doc",
                        kRegionDoc));
}

void RegisterCatchUp() {
  Register(CatchUpOp("ResourceSliceAdamCatchUp",
                     "Applies to some rows the steps of dense Adam that they missed.")
               .SetShapeFn([](InferenceContext* c) {
                 ShapeHandle region;
                 return InferRegion(c, VariableShape(c, 0), 8, &region);
               }));
  Register(CatchUpOp("ResourceSliceReadAdamCatchUp",
                     "Reads rows as ResourceSliceAdamCatchUp would leave them, and writes nothing.")
               .Output("output: dtype")
               .SetShapeFn([](auto* c) { return OutputRegion(c, VariableShape(c, 0), 8); }));
}

OpDefBuilder BagOp(const std::string& name, const char* table, absl::string_view summary) {
  return OpDefBuilder(name)
      .Input(table)
      .Input("indices: Tindices")
      .Input("splits: Tsplits")
      .Attr(TypeAttr("T", FloatTypes()))
      .Attr("Treal: {float, double} = DT_FLOAT")
      .Attr("Tindices: {int32, int64}")
      .Attr("Tsplits: {int32, int64}")
      .Attr(kPolicyAttr)
      .Doc(absl::StrCat(summary, R"doc(

table: A matrix.
indices: A vector of its rows.
splits: Bag `b` holds `indices[splits[b]:splits[b + 1]]`.
Treal: float64 beside a float64 table, and otherwise float32.
)doc"));
}

absl::Status OutputRowPerBag(InferenceContext* c, ShapeHandle table) {
  ShapeHandle splits;
  tensorflow::shape_inference::DimensionHandle bags;
  TF_RETURN_IF_ERROR(c->WithRank(table, 2, &table));
  TF_RETURN_IF_ERROR(c->WithRank(c->input(2), 1, &splits));
  TF_RETURN_IF_ERROR(c->Subtract(c->Dim(splits, 0), 1, &bags));
  c->set_output(0, c->Matrix(bags, c->Dim(table, 1)));
  return absl::OkStatus();
}

// `pooled` names the type of the array that has a row for each bag.
void RegisterBags(const std::string& suffix, const std::string& pooled) {
  Register(BagOp("TensorSumBags" + suffix, "table: T",
                 "Sums the rows of each bag, times `weights` unless that is empty.")
               .Input("weights: Treal")
               .Output("output: " + pooled)
               .SetShapeFn([](auto* c) { return OutputRowPerBag(c, c->input(0)); }));
  Register(
      BagOp("ResourceSumBags" + suffix, "table: resource",
            "`TensorSumBags" + suffix + "` on a variable, which it neither copies nor holds on to.")
          .Input("weights: Treal")
          .Output("output: " + pooled)
          .SetShapeFn([](auto* c) { return OutputRowPerBag(c, VariableShape(c, 0)); }));
  Register(BagOp("TensorDotBags" + suffix, "table: T",
                 "For each id, the dot product of its row and its bag's `grad`.")
               .Input("grad: " + pooled)
               .Output("output: Treal")
               .SetShapeFn([](InferenceContext* c) {
                 c->set_output(0, c->input(1));
                 return absl::OkStatus();
               }));
}

void RegisterUpdateMany() {
  Register(OpDefBuilder("ResourceSliceUpdateMany")
               .Input("variables: N * resource")
               .Input("inputs: Tinputs")
               .Input("updates: string")
               .Attr("N: int >= 1")
               .Attr("Tinputs: list({half, bfloat16, float, double, int32, int64})")
               .SetShapeFn(tensorflow::shape_inference::NoOutputs)
               .Doc(R"doc(
Runs any number of updates in place, and checks all of them before it writes for any.

Updates that share a variable run in their order. The others share the threads.

variables: Every variable and slot of the updates, once.
inputs: Their gradients, ids and hyperparameters.
updates: For each update, the name of a rule and then fields such as `var=0` or `begin=2,0`, with
  spaces between. The fields are named as the inputs and attributes of the rule's own op. That of
  a variable or slot gives its place in `variables`, and that of a tensor its place in `inputs`.
)doc"));
}

[[maybe_unused]] const bool kRegistered = [] {
  for (const RuleInfo& rule : kRules) {
    if (rule.HasOp()) RegisterApply(rule);
  }
  RegisterReadsAndWrites();
  RegisterCatchUp();
  RegisterBags("", "T");
  RegisterBags("V2", "Treal");
  RegisterUpdateMany();
  return true;
}();

}  // namespace
}  // namespace tso

extern "C" __attribute__((visibility("default"))) const char* TsoDescribeRules() {
  static const std::string json = tso::DescribeRules();
  return json.c_str();
}
