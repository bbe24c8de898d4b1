// The ops that send ids to the workers which have their rows. See docs/ops.md.
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace tso {
namespace {

using tensorflow::shape_inference::InferenceContext;

REGISTER_OP("TensorRouteBags")
    .Input("indices: Tids")
    .Input("splits: N * int64")
    .Output("messages: int64")
    .Output("summary: int64")
    .Output("picks: N * int64")
    .Attr("workers: int >= 1")
    .Attr("limits: list(int)")
    .Attr("mask_zero: list(bool)")
    .Attr("merges: list(bool)")
    .Attr("N: int >= 1")
    .Attr("Tids: list({int32, int64})")
    .SetShapeFn([](InferenceContext* c) {
      int64_t workers;
      TF_RETURN_IF_ERROR(c->GetAttr("workers", &workers));
      c->set_output(0, c->Matrix(workers, c->UnknownDim()));
      c->set_output(1, c->Matrix(3, c->num_outputs() - 2));
      for (int i = 2; i < c->num_outputs(); ++i) c->set_output(i, c->Matrix(5, c->UnknownDim()));
      return absl::OkStatus();
    })
    .Doc(R"doc(
Sorts the bags of some features by the worker that has each id's row.

messages: A row for each worker, filled up with zeros.
summary: For each feature, the most pieces in any message, 1 if an id is out of range, and that id.
picks: For each term of a bag's sum, a column: the bag, the worker, the piece, the position of its
  first id, and the number of its ids.
limits: For each feature, the number that its ids are below, or 0 for keys.
mask_zero: Whether id 0 is padding.
merges: Whether a piece is one id with all its repeats. Otherwise it is a worker's part of a bag.
)doc");

REGISTER_OP("TensorReceiveBags")
    .Input("messages: int64")
    .Input("pieces: int64")
    .Output("indices: N * int64")
    .Output("splits: N * int64")
    .Output("repeats: N * int64")
    .Attr("merges: list(bool)")
    .Attr("N: int >= 1")
    .SetShapeFn([](InferenceContext* c) {
      for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Vector(c->UnknownDim()));
      return absl::OkStatus();
    })
    .Doc(R"doc(
Makes bags of the messages that TensorRouteBags has written for one worker.

messages: A row from each worker.
pieces: For each feature, how many bags each worker gets. Those past its pieces are empty.
repeats: With `merges`, how often each id came. Otherwise empty.
)doc");

}  // namespace
}  // namespace tso
