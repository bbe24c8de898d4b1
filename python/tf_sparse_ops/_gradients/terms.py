"""A parent's gradient as a sum of terms, each of which is cheaper than the whole.

The gradient that flows to a variable has the variable's shape. To keep that from costing what the
parent costs, it carries a note of the `Piece`s whose sum it is. Cutting uses the pieces, and the
full-sized tensor is then pruned from the graph or, in eager mode, never computed.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_sparse_ops._geometry.overlaps import RegionIndex
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._geometry.sizes import as_shape
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import TapeGradient


@dataclasses.dataclass(frozen=True)
class Piece:
    """An array that is zero but for `values`, added at `region`."""

    region: Region
    values: tf.Tensor


Term: TypeAlias = Piece | TapeGradient


class Terms:
    """A parent's gradient as a sum of pieces, tensors and `tf.IndexedSlices`."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self.all = list(terms)
        self._others = [term for term in terms if not isinstance(term, Piece)]
        by_hull: dict[Region, list[Piece]] = {}
        for term in terms:
            if isinstance(term, Piece) and not term.region.is_empty:
                by_hull.setdefault(term.region.hull, []).append(term)
        self._hulls, self._pieces = list(by_hull), list(by_hull.values())

    @functools.cached_property
    def _index(self) -> RegionIndex:
        return RegionIndex(self._hulls)

    def meeting(self, region: Region) -> list[Term]:
        """The terms that may hold something in `region`."""
        if region.is_empty:
            return []
        alone = self._hulls in ([], [region.hull])
        found = range(len(self._hulls)) if alone else self._index.meeting(region.hull)
        return [*(piece for i in found for piece in self._pieces[i]), *self._others]


def note(gradient: TapeGradient, terms: Sequence[Term]) -> Terms:
    """Records that `gradient` is the sum of `terms`.

    Tensors never change, but the fields of a `tf.IndexedSlices` can be replaced. So its note is
    kept on its indices, which must be its own, and holds only beside the same values.
    """
    known = Terms(terms)
    if isinstance(gradient, tf.IndexedSlices):
        gradient.indices._tso_note = (gradient.values, known)
    else:
        gradient._tso_note = (None, known)
    return known


def _noted(tensor: tf.Tensor, values: tf.Tensor | None = None) -> Terms | None:
    beside, terms = getattr(tensor, "_tso_note", (None, None))
    return terms if beside is values else None


class Unevaluated(tf.IndexedSlices):
    """A gradient whose values and indices are computed only if someone looks at them.

    A graph would drop the ops that are not used, but to make them takes time too.
    """

    def __init__(
        self,
        meaning: object,
        shape: Sequence[int],
        dtype: tf.DType,
        compute: Callable[[], tuple[tf.Tensor, tf.Tensor]],
    ) -> None:
        self.sizes, self._dense_shape = tuple(shape), as_shape(shape)
        self._meaning, self._dtype, self._compute = meaning, dtype, functools.cache(compute)
        self._scope = tf_names.present_scope()

    @property
    def dtype(self) -> tf.DType:
        """That of the values, which are not computed for the sake of it."""
        return self.values.dtype if "_values" in vars(self) else self._dtype

    @functools.cached_property
    def _values(self) -> tf.Tensor:
        with self._scope():
            return self._compute()[0]

    @functools.cached_property
    def _indices(self) -> tf.Tensor:
        with self._scope():
            return self._compute()[1]


def meaning_of(gradient: object) -> object:
    """What an `Unevaluated` stands for, as long as nobody can have changed it. Otherwise None."""
    if isinstance(gradient, Unevaluated) and not {"_values", "_indices"} & vars(gradient).keys():
        return gradient._meaning
    return None


def is_dense(gradient: object) -> bool:
    """Whether `gradient` is a tensor, or a dense gradient that is not computed yet."""
    return not isinstance(gradient, tf.IndexedSlices) or isinstance(meaning_of(gradient), Terms)


def terms_of(gradient: TapeGradient) -> Terms:
    """`gradient` as a sum, as far as notes and the ops that made it tell."""
    if isinstance(meaning := meaning_of(gradient), Terms):
        return meaning
    if isinstance(gradient, tf.IndexedSlices):
        return _noted(gradient.indices, gradient.values) or _joined_rows(gradient)
    if (terms := _noted(gradient)) is not None:
        return terms
    op = gradient.op if tf.is_symbolic_tensor(gradient) else None
    if op is None or op.control_inputs:  # An assertion among them must not be skipped.
        return Terms([gradient])
    if (source := tf_names.before_remat(gradient)) is not gradient:
        return terms_of(source)
    if op.type in ("AddN", "Identity") and "_gradient_op_type" not in op.node_def.attr:
        return note(gradient, [x for term in op.inputs for x in terms_of(term).all])
    if op.type == "UnsortedSegmentSum" and op.inputs[1].shape.rank == 1:
        return terms_of(tf.IndexedSlices(op.inputs[0], op.inputs[1]))
    return Terms([gradient])


def joined_parts(gradient: tf.IndexedSlices) -> list[tf.IndexedSlices]:
    """Undoes the concatenation by which a graph sums sparse gradients. Empty if there is none."""
    ops = [x.op for x in (gradient.values, gradient.indices) if tf.is_symbolic_tensor(x)]
    joined = [op for op in ops if op.type == "ConcatV2" and tf.get_static_value(op.inputs[-1]) == 0]
    if len(joined) != 2 or len(ops[0].inputs) != len(ops[1].inputs):
        return []
    return [
        tf.IndexedSlices(
            values, ids.op.inputs[0] if ids.op.type == "Cast" and ids.dtype == tf.int64 else ids
        )
        for values, ids in zip(ops[0].inputs[:-1], ops[1].inputs[:-1], strict=True)
    ]


def _joined_rows(gradient: tf.IndexedSlices) -> Terms:
    parts = joined_parts(gradient)
    if any(_noted(part.indices, part.values) for part in parts):
        return note(gradient, [term for part in parts for term in terms_of(part).all])
    return Terms([gradient])
