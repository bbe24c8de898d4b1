"""Keeps sizes that vary at run time out of what we give XLA to compile.

XLA stores the result of `tf.unique` or `tf.boolean_mask` at its largest possible size, with the
true size beside it. Many ops mishandle that, differently in each release. So ids and their values
are filled up to the largest size on the way in, and cut back on the way out. Where XLA knows the
true size, as for a batch size of None, both steps compile to nothing.
"""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from tf_sparse_ops._backends import linear, shape_checks
from tf_sparse_ops._geometry.region import Region, Shape, reshape
from tf_sparse_ops._private import xla_names


def is_needed(ids: tf.Tensor) -> bool:
    """Whether the length of a vector of ids may vary in the program that is being traced."""
    return xla_names.in_xla() and ids.shape[0] is None


@dataclasses.dataclass(frozen=True, eq=False)
class Padding:
    """Converts the values that belong to a vector of ids.

    Attributes:
        given: The ids as they came.
        ids: The ids, followed by as many -1 as XLA has room for.
        count: How many ids there truly are.
        shape: That of the values, with None on the axis of the ids.
    """

    given: tf.Tensor
    ids: tf.Tensor
    count: tf.Tensor
    shape: Shape

    @staticmethod
    def of(ids: tf.Tensor, shape: Shape = (None,)) -> Padding:
        """Pads `ids`."""
        count, stored = tf.shape(ids)[0], _stored(ids, 0)
        return Padding(ids, tf.where(tf.range(tf.size(stored)) < count, stored, -1), count, shape)

    @property
    def axis(self) -> int:
        """The axis of the ids."""
        return self.shape.index(None)

    def pad(self, values: tf.Tensor) -> tf.Tensor:
        """`values`, followed by zeros."""
        values = reshape(values, self.shape)
        others = [axis for axis in range(len(self.shape)) if axis != self.axis]
        per_id = tf.reduce_sum(tf.zeros_like(values, tf.int32), others)
        with tf.control_dependencies([shape_checks.same_shape(per_id, self.given)]):
            return linear.pair(self._pad, self._trim, tf.identity(values))

    def guard(self, ids: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """`ids`, or all -1 if `values` has the wrong length at run time, when XLA cannot raise."""
        length = tf.shape(reshape(values, self.shape))[self.axis]
        return tf.where(tf.equal(length, self.count), ids, -1)

    def trim(self, values: tf.Tensor) -> tf.Tensor:
        """Undoes `pad`."""
        return linear.pair(self._trim, self._pad, reshape(values, self.shape))

    def _pad(self, values: tf.Tensor) -> tf.Tensor:
        values, room = _stored(values, self.axis), tf.size(self.ids)
        # The values may have more or less room than the ids.
        widths = [[0, 0] for _ in self.shape]
        widths[self.axis][1] = tf.maximum(room - tf.shape(values)[self.axis], 0)
        values = self._first(tf.pad(values, widths), room)
        places = tf.reshape(tf.range(room), [1 if size is not None else -1 for size in self.shape])
        return tf.where(places < self.count, values, tf.zeros((), values.dtype))

    def _trim(self, values: tf.Tensor) -> tf.Tensor:
        return self._first(values, self.count)

    def _first(self, values: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        values = values[(slice(None),) * self.axis + (slice(count),)]
        values.set_shape(self.shape)
        return values


def pad(values: tf.Tensor, region: Region) -> tuple[tf.Tensor, Region]:
    """A user's values for `region` in the size that it has in this package, and where they go."""
    if region.padding is None:
        return values, region
    guarded = dataclasses.replace(region, indices=region.padding.guard(region.indices, values))
    return reshape(region.padding.pad(values), region.shape), guarded


def trim(values: tf.Tensor, region: Region) -> tf.Tensor:
    """Undoes `pad`."""
    return values if region.padding is None else reshape(region.padding.trim(values), region.shape)


def refill(values: tf.Tensor, region: Region) -> tuple[tf.Tensor, Region]:
    """Pads again the ids of an outer graph. The gradient of a `tf.cond` makes their size vary."""
    ids = region.indices
    if region.padding is None or ids.graph is tf.compat.v1.get_default_graph():
        return values, region
    padding = Padding.of(tf.range(tf.shape(ids)[0]), tuple(region.op_shape(static=True)))
    present = tf.reshape(padding.ids >= 0, [-1] + [1] * (ids.shape.rank - 1))
    region = dataclasses.replace(region, indices=tf.where(present, _stored(ids, 0), -1))
    return padding.pad(values), region


def on_first(count: tf.Tensor, transform: linear.Map, values: tf.Tensor, axis: int) -> tf.Tensor:
    """Shows `transform` the first `count` entries of `axis`. The rest come back arbitrary."""
    first = xla_names.gen_xla_ops.xla_set_dynamic_dimension_size(values, axis, count)
    first.set_shape([None if i == axis else size for i, size in enumerate(values.shape)])
    return _stored(transform(first), axis)


def pin(tensor: tf.Tensor, axis: int = 0) -> tf.Tensor:
    """Tells XLA a size that TensorFlow knows, as it may after `tf.unique` of a constant."""
    size = tensor.shape[axis]
    if size is None or not xla_names.in_xla():
        return tensor
    if not tensor.dtype.is_floating:  # A shape may depend on ids, and 2.20 cannot evaluate `cut`.
        return tf.gather(tensor, tf.range(size), axis=axis)

    def cut(values: tf.Tensor) -> tf.Tensor:
        first = _stored(values, axis)[(slice(None),) * axis + (slice(size),)]
        return tf.ensure_shape(first, tensor.shape)

    return linear.pair(cut, tf.identity, tensor)


def _stored(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    """`tensor` at its largest size along `axis`. What lies past the true size is arbitrary."""
    stored = xla_names.gen_xla_ops.xla_remove_dynamic_dimension_size(tensor, axis)
    stored.set_shape([None if i == axis else size for i, size in enumerate(tensor.shape)])
    return stored
