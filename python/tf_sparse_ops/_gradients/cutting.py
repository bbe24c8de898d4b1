"""Cuts a slice's gradient out of its parent's."""

from __future__ import annotations

import math

import tensorflow as tf

from tf_sparse_ops._backends import id_ops, id_padding, shape_checks
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._geometry.sizes import as_shape, reshape
from tf_sparse_ops._gradients import recording, stand_ins, transfers
from tf_sparse_ops._gradients.forms import Rows
from tf_sparse_ops._gradients.parts.solving import Solver
from tf_sparse_ops._gradients.terms import Piece, Term, terms_of
from tf_sparse_ops._private import costs, tf_names
from tf_sparse_ops._private.aliases import AnyVariable, TapeGradient
from tf_sparse_ops._private.costs import Cost

# Each part of a product reads one of its operands in full. With more parts of one weight than
# this, the whole product is the faster.
_MOST_PARTS = 32

_EAGER = Cost("An eager tape computes its whole gradient.", "Put the step in a tf.function.")
_FROM_OUTSIDE = Cost(
    "Its whole gradient is passed into the branch or function that applies it, as by Keras's "
    "LossScaleOptimizer.",
    "Use tso.optimizers.LossScaleOptimizer, or apply the gradient where it is computed.",
)
_GATED = Cost(
    "Other gradients wait for the whole of its own.",
    "Pass gate_gradients=GATE_NONE to the v1 optimizer.",
)
_DENSIFIED = Cost(
    "Its gradient is sparse, but that of a large slice of it is made dense.",
    "Make the slice with sparse_gradient=True.",
)


def cut(
    gradient: TapeGradient,
    region: Region,
    weight: AnyVariable | None = None,
    *,
    sparse: bool = False,
    parts: int = 1,
) -> TapeGradient:
    """The part of a parent's gradient that lies in `region`.

    Args:
        gradient: The parent's gradient, dense or sparse.
        region: The slice's elements.
        weight: The parent, if work of its size is to be reported.
        sparse: Whether a gradient that lists rows stays such a list.
        parts: How many parts are being cut from this gradient.
    """
    terms = terms_of(gradient)
    found = [_as_piece(term, region) for term in terms.meeting(region)]
    found = [term for term in found if not (isinstance(term, Piece) and term.region.is_empty)]
    if sparse and not found:  # Dense zeros would make an optimizer decay every row.
        no_rows = tf.zeros([0, *region.shape[1:]], _dtype_of(terms.all[0]))
        return tf.IndexedSlices(no_rows, tf.zeros([0], tf.int64), as_shape(region.shape))
    rows = [term for term in found if isinstance(term, Piece) and _lists_rows(term.region)]
    if rows and len(rows) == len(found):
        if sparse:
            return _rows_in(rows, region)
        if weight is not None and region.is_static and math.prod(region.shape) >= costs.LARGE:
            costs.report(weight, _DENSIFIED)
    values = [_part_of(term, region, weight, parts) for term in found]
    values = values or [_zeros(terms.all[0], region)]
    return id_padding.trim(values[0] if len(values) == 1 else tf.add_n(values), region)


def _as_piece(term: Term, region: Region) -> Piece | tf.Tensor:
    if not isinstance(term, tf.IndexedSlices):
        return term
    shape = region.parent_shape
    form = stand_ins.form_behind(term, shape) or Rows.of(term, shape, skips_bad_ids=True)
    rows = form.to_rows()
    taken = id_ops.take(Region.whole(shape), rows.ids.values, skips_bad_ids=True)
    return Piece(taken, tf.cast(rows.values, term.dtype))


def _part_of(
    term: Piece | tf.Tensor, region: Region, weight: AnyVariable | None, parts: int
) -> tf.Tensor:
    if isinstance(term, Piece):
        return transfers.transfer(term.values, term.region, region)
    solver = Solver()
    values = solver.region_of(term, region) if parts <= _MOST_PARTS else None
    if weight is not None and costs.matters(weight) and _is_small(region, parts):
        whole = [term] if values is None else [op.outputs[0] for op in solver.computed_whole]
        for cost in filter(None, [*map(_why_whole, whole), _GATED if _is_gated(term) else None]):
            costs.report(weight, cost)
    if values is None:
        values = recording.gather(shape_checks.ensure(term, region.parent_shape), region)
    return transfers.first_copies(values, region)


def _is_small(region: Region, parts: int) -> bool:
    size = math.prod(size or 1 for size in region.shape)
    return 4 * parts * size <= math.prod(region.parent_shape)


def _is_gated(term: tf.Tensor) -> bool:
    """Whether v1's `compute_gradients` has tied `term` to the gradient of its layer's input."""
    return tf.is_symbolic_tensor(term) and "/tuple/control_dependency" in term.name


def _why_whole(tensor: tf.Tensor) -> Cost | None:
    if not tf.is_symbolic_tensor(tensor):
        return _EAGER if tf.executing_eagerly() else None
    if tensor.op.type == "Placeholder":
        return _FROM_OUTSIDE if tf_names.is_captured_from_a_graph(tensor) else None
    if "While" in tensor.op.type:
        return Cost("Its gradient is summed in a loop.", "Unroll the loop, if it is short.")
    return Cost(
        f"Its gradient comes out of {tensor.op.type}, of which this part cannot be computed alone.",
        "Use the weight through the ops that can be cut, which the manual lists under 'Part-sized "
        "gradients'. A use in a tf.cond or an inner tf.function must move out of it.",
    )


def _dtype_of(term: Term) -> tf.DType:
    return (term.values if isinstance(term, Piece) else term).dtype


def _zeros(like: Term, region: Region) -> tf.Tensor:
    return reshape(tf.zeros(as_shape(region.op_shape()), _dtype_of(like)), region.shape)


def _lists_rows(region: Region) -> bool:
    return region.index_axes == (0,) and not region.is_static


def _rows_in(pieces: list[Piece], region: Region) -> tf.IndexedSlices:
    """The gradient of a slice whose first axis is rows of the parent, as a list of its own rows."""
    values, places = [], []
    for piece in pieces:
        places.append(id_ops.locate(region.coordinates(0), piece.region.ids()))
        moved = transfers.transfer_rows(piece.values, piece.region, region)
        values.append(reshape(moved, (None, *region.shape[1:])))
    rows = Rows.skipping(tf.concat(values, 0), tf.concat(places, 0), region.shape[0] or 0)
    return stand_ins.standing_for(rows, region.shape, rows.values.dtype)
