// The ops of a key map, and those that hash and replace the rows of a delta. See docs/ops.md.
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace tso {
namespace {

using tensorflow::shape_inference::InferenceContext;

// The first `vectors` outputs are shaped like the keys, and any other is a scalar.
auto LikeKeys(int vectors) {
  return [vectors](InferenceContext* c) {
    tensorflow::shape_inference::ShapeHandle keys;
    TF_RETURN_IF_ERROR(c->WithRank(c->input(1), 1, &keys));
    for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, i < vectors ? keys : c->Scalar());
    return absl::OkStatus();
  };
}

#define TSO_REGISTER_KEY_MAP_OP(name) \
  REGISTER_OP(name).Input("key_map: resource").Attr("capacity: int >= 1").Attr("waiting: int = 0")

TSO_REGISTER_KEY_MAP_OP("KeyMapFind")
    .Input("keys: int64")
    .Output("rows: int64")
    .SetShapeFn(LikeKeys(1))
    .Doc("Gives the row of each key, or -1.");

TSO_REGISTER_KEY_MAP_OP("KeyMapAdmit")
    .Input("keys: int64")
    .Output("rows: int64")
    .Output("fresh: int64")
    .Output("fresh_count: int64")
    .Attr("min_count: int >= 1 = 1")
    .Attr("evict: {'none', 'lru', 'lfu'} = 'lru'")
    .Attr("hold: bool = false")
    .Attr("grace: int >= 0 = 0")
    .Attr("mask_zero: bool = false")
    .SetShapeFn(LikeKeys(2))
    .Doc(R"doc(
Counts the keys, and gives a row to each that has been seen `min_count` times.

rows: The row of each key, or -1.
fresh: The first position of each key that got its row now, and then -1.
fresh_count: How many did.
hold: Keeps the keys of this and later calls from eviction, until KeyMapTakeRenewed releases them.
grace: The keys of so many earlier calls are not evicted either.
mask_zero: Whether key 0 is padding, which is not counted and has no row.
)doc");

TSO_REGISTER_KEY_MAP_OP("KeyMapTakeRenewed")
    .Input("release: bool")
    .Output("rows: int64")
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->Vector(c->UnknownDim()));
      return absl::OkStatus();
    })
    .Doc("Gives the rows that have got a new key since the last call. `release` ends the hold.");

TSO_REGISTER_KEY_MAP_OP("KeyMapPlace")
    .Input("rows: int64")
    .Input("keys: int64")
    .Input("scores: int64")
    .Attr("in_waiting_list: bool = false")
    .SetShapeFn(tensorflow::shape_inference::NoOutputs)
    .Doc("Sets the key and the score of some rows, as another map has them.");

TSO_REGISTER_KEY_MAP_OP("KeyMapRemove")
    .Input("keys: int64")
    .Output("rows: int64")
    .Attr("unseen_for: int >= -1 = -1")
    .Attr("evict: {'none', 'lru', 'lfu'} = 'lru'")
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->Vector(c->UnknownDim()));
      return absl::OkStatus();
    })
    .Doc(R"doc(
Forgets the keys, whether they have a row or wait for one.

rows: The rows that this has freed.
unseen_for: Unless -1, also forgets the keys that so many last calls of KeyMapAdmit have not seen.
evict: The same as for KeyMapAdmit.
)doc");

TSO_REGISTER_KEY_MAP_OP("KeyMapReplace")
    .Input("tables: N * resource")
    .Input("rows: int64")
    .Input("keys: int64")
    .Input("scores: int64")
    .Input("values: T")
    .Attr("N: int >= 1")
    .Attr("T: list({half, bfloat16, float, double, int8})")
    .SetShapeFn(tensorflow::shape_inference::NoOutputs)
    .Doc("KeyMapPlace and ResourceReplaceRows in one. No other op sees a part of that.");

REGISTER_OP("ResourceReplaceRows")
    .Input("tables: N * resource")
    .Input("rows: int64")
    .Input("values: T")
    .Attr("N: int >= 1")
    .Attr("T: list({half, bfloat16, float, double, int8})")
    .SetShapeFn(tensorflow::shape_inference::NoOutputs)
    .Doc("Sets the same rows of some variables. No other op sees a part of that.");

REGISTER_OP("TensorHashRows")
    .Input("input: T")
    .Input("salt: int64")
    .Output("hashes: int64")
    .Output("digest: int64")
    .Attr("T: type")
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->Vector(c->UnknownDim()));
      c->set_output(1, c->Scalar());
      return absl::OkStatus();
    })
    .Doc("Gives a hash of the bits of each row, and a digest of all rows and their positions.");

}  // namespace
}  // namespace tso
