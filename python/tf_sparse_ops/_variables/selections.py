"""What the arguments of `SliceVariable` select: a fixed region, or ids that can change."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from tf_sparse_ops._backends import id_ops, shape_checks
from tf_sparse_ops._geometry import numpy_keys
from tf_sparse_ops._geometry.numpy_keys import Key
from tf_sparse_ops._geometry.region import GATHERED, Region
from tf_sparse_ops._private.aliases import AnyVariable, Value


@dataclasses.dataclass(frozen=True)
class Moving:
    """An index set that may change between steps.

    Attributes:
        source: A tensor or a variable: the ids, or a boolean vector that is true at them.
        axis: The axis that the ids select along.
    """

    source: tf.Tensor | AnyVariable
    axis: int

    @property
    def is_mask(self) -> bool:
        """Whether `source` is boolean."""
        return bool(tf.as_dtype(self.source.dtype).is_bool)

    def shape_in(self, shape: tuple[int, ...]) -> tf.TensorShape:
        """The shape of what it selects of an array of `shape`."""
        own = [None] if self.is_mask else self.source.shape
        return (
            tf.TensorShape(shape[: self.axis]).concatenate(own).concatenate(shape[self.axis + 1 :])
        )

    def ids(self, size: int) -> tf.Tensor:
        """The present ids, for an axis of `size`."""
        if self.is_mask:
            return tf.where(shape_checks.ensure(tf.convert_to_tensor(self.source), [size]))[:, 0]
        return id_ops.from_end(id_ops.as_ids(self.source), size)


@dataclasses.dataclass(frozen=True)
class Selection:
    """The elements that a slice views.

    Attributes:
        region: The elements. For a moving set, those among which it moves.
        moving: The moving set, if it is one.
        tensor_ids: For a region that was fixed by the value of a tensor, the moving set that the
            same arguments make where that value is not known, as in a `tf.function`.
        sparse_gradient: Whether a sparse gradient of the parent stays sparse on the slice.
        original: The 16-bit slice or weight that the elements are a float32 copy of, if any.
    """

    region: Region
    moving: Moving | None = None
    tensor_ids: Moving | None = None
    sparse_gradient: bool = False
    original: AnyVariable | None = None

    def parent_for(self, viewed: AnyVariable) -> AnyVariable:
        """What a slice of `viewed` gives as its parent."""
        return viewed if self.original is None else getattr(self.original, "parent", self.original)

    def with_sparse_gradient(self) -> Selection:
        """The same elements, whose gradient stays a list of rows where the parent's is one."""
        region, first = self.region, self.region.axes[:1]
        by_ids = region.index_axes == (0,) and region.axes.count(GATHERED) == 1
        if self.moving or not region.is_box or first != ((GATHERED,) if by_ids else (0,)):
            raise ValueError(
                "sparse_gradient=True needs a fixed slice whose first axis is rows of the parent, "
                "with index arrays on one axis at most. A moving index set is sparse already."
            )
        return dataclasses.replace(self, sparse_gradient=True)


def select(base: Region, key: Key, indices: Value | None, axis: int) -> Selection:
    """What `key`, or else `indices` along `axis`, selects of the static region `base`."""
    if isinstance(key, Selection):  # Our own code passes one, as when it copies a slice.
        return key
    rank, labels = len(base.shape), None
    if indices is None:
        if axis != 0:
            raise ValueError("axis goes with indices. In a key, write np.s_[:, ids].")
        given = list(key) if isinstance(key, tuple) else [... if key is None else key]
    elif key is not None:
        raise ValueError("Give either key or indices, not both.")
    elif not -rank <= axis < rank:
        raise numpy_keys.BadKeyError(f"axis = {axis} is out of range for shape {base.shape}.")
    else:
        given = [slice(None)] * (axis % rank) + [indices]
        labels = ["indices"] * len(given)

    entries, moving = numpy_keys.as_entries(tuple(given)), _as_moving(given, rank)
    if not any(map(tf.is_tensor, entries)):
        region = numpy_keys.select(base, entries, labels)
        try:
            return Selection(numpy_keys.distinct(region, "indices"), tensor_ids=moving)
        except numpy_keys.BadKeyError:
            if moving is None:  # Ids in a tensor may repeat, as they may in a `tf.function`.
                raise
    if moving is None:
        raise ValueError(
            "A key whose value is known only at run time must be one tensor of ids, or one boolean "
            "vector, on one axis. Take the fixed part first: "
            "SliceVariable(SliceVariable(parent, key), indices=ids)."
        )
    dtype, size = tf.as_dtype(moving.source.dtype), base.shape[moving.axis]
    if not (dtype.is_integer or dtype.is_bool):
        raise TypeError(f"indices must be integers or booleans, but has dtype {dtype.name}.")
    if moving.is_mask and not tf.TensorShape([size]).is_compatible_with(moving.source.shape):
        raise numpy_keys.BadKeyError(
            f"The mask has shape {moving.source.shape}, but it covers an axis of size {size}."
        )
    return Selection(base, moving)


def _as_moving(entries: list[Key], rank: int) -> Moving | None:
    """The moving set that a key describes, if it is one tensor among whole axes."""
    whole = [i for i, entry in enumerate(entries) if entry is ... or _is_whole(entry)]
    ellipses = [i for i in whole if entries[i] is ...]
    others = [i for i in range(len(entries)) if i not in whole]
    if len(others) != 1 or len(ellipses) > 1 or len(entries) - len(ellipses) > rank:
        return None
    place, source = others[0], entries[others[0]]
    if not tf.is_tensor(source):
        return None
    moving = Moving(
        source, rank - len(entries) + place if ellipses and ellipses[0] < place else place
    )
    return None if moving.is_mask and source.shape.rank not in (1, None) else moving


def _is_whole(entry: Key) -> bool:
    return isinstance(entry, slice) and entry.start is entry.stop is entry.step is None
