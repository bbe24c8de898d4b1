// The ops that take the bags of many tables at once. docs/ops.md describes them.
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace tso {
namespace {

using tensorflow::shape_inference::InferenceContext;

REGISTER_OP("ResourceLookUpMany")
    .Input("variables: N * resource")
    .Input("inputs: Tinputs")
    .Input("lookups: string")
    .Output("sums: Tsums")
    .Output("factors: Tsums")
    .Output("rows: M * int64")
    .Output("splits: M * int64")
    .Attr("N: int >= 0")
    .Attr("M: int >= 1")
    .Attr("Tinputs: list({half, bfloat16, float, double, int8, int32, int64})")
    .Attr("Tsums: list({float, double})")
    .SetShapeFn([](InferenceContext* c) {
      for (int i = 0; i < c->num_outputs(); ++i) {
        c->set_output(i, c->UnknownShapeOfRank(2 * i < c->num_outputs() ? 2 : 1));
      }
      return absl::OkStatus();
    })
    .Doc(R"doc(
Combines the rows of each bag of ids, for `M` lookups in any number of tables.

variables: The tables, and the scales of those that hold int8. Each comes once.
inputs: Their ids, splits and weights.
lookups: For each lookup, fields such as `var=0 indices=1 combiner=mean`, with spaces between.
sums: A row for each bag, times its factor.
factors: A column of what the combiner has multiplied each sum by. For `sum` it has no rows.
rows: The row of the table for each id, or -1 for an id that does not count.
splits: Bag `b` holds `rows[splits[b]:splits[b + 1]]`.
Tsums: float64 beside a float64 table, and otherwise float32.
)doc");

REGISTER_OP("TensorBagNorms")
    .Input("inputs: Tinputs")
    .Output("squares: double")
    .Attr("rows: list(int) >= 1")
    .Attr("Tinputs: list({float, double, int32, int64})")
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->Vector(c->num_inputs() / 4));
      return absl::OkStatus();
    })
    .Doc(R"doc(
Gives the squared norms of the gradients of some tables, each of which has a row for each bag.

inputs: For each table `grad`, `indices`, `splits` and `weights`, which may be empty. An id out of
  range is skipped.
rows: How many rows each table has.
)doc");

}  // namespace
}  // namespace tso
