"""Keeps sizes that vary at run time out of what we give XLA to compile.

XLA stores the result of `tf.unique` or `tf.boolean_mask` at its largest possible size, with the
true size beside it. Many ops mishandle that, differently in each release. So ids and their values
are filled up to the largest size on the way in, and cut back on the way out. Where XLA knows the
true size, as for a batch size of None, both steps compile to nothing. Only XLA gets any padding.
"""

from __future__ import annotations

import dataclasses
import functools

import tensorflow as tf

from tf_sparse_ops._backends import assertions, linear, shape_checks
from tf_sparse_ops._backends.arrays import gather_along
from tf_sparse_ops._geometry.region import Padding, Region
from tf_sparse_ops._geometry.sizes import Shape, along, reshape
from tf_sparse_ops._private import xla_names
from tf_sparse_ops._private.aliases import Transform
from tf_sparse_ops._private.xla_names import gen_xla_ops, in_xla


def is_needed(ids: tf.Tensor) -> bool:
    """Whether the length of a vector of ids may vary in the program that is being traced."""
    return in_xla() and ids.shape[0] is None


def may_vary(ids: tf.Tensor) -> bool:
    """Whether ids of any rank need padding, or must be flattened, before a call of ours under XLA.

    An argument of the compiled function does not, even if its length is None: XLA compiles anew for
    each shape. Neither does what is made of one element by element.
    """
    if not in_xla() or ids.shape.is_fully_defined():
        return False
    if not ids.shape[1:].is_fully_defined():
        return True
    while tf.is_symbolic_tensor(ids) and ids.op.type in ("Cast", "Identity"):
        ids = ids.op.inputs[0]
    return not xla_names.is_argument(ids)


def pad_ids(ids: tf.Tensor, shape: Shape = (None,)) -> Padding:
    """Pads `ids`, whose values have `shape`."""
    count, stored = tf.shape(ids)[0], _stored(ids, 0)
    return Padding(ids, tf.where(tf.range(tf.size(stored)) < count, stored, -1), count, shape)


def with_count(vector: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A vector in a fixed length, and its true length, for where -1 cannot stand for padding."""
    fixed = pad_ids(vector).ids if is_needed(vector) else with_known_size(vector)
    return fixed, tf.size(vector, tf.int64)[None]


def pad_values(values: tf.Tensor, padding: Padding) -> tf.Tensor:
    """`values`, followed by zeros."""
    values = reshape(values, padding.shape)
    others = [axis for axis in range(len(padding.shape)) if axis != padding.axis]
    per_id = tf.reduce_sum(tf.zeros_like(values, tf.int32), others)
    with tf.control_dependencies([shape_checks.same_shape(per_id, padding.given)]):
        return linear.pair(*_conversions(padding), tf.identity(values))


def trim_values(values: tf.Tensor, padding: Padding) -> tf.Tensor:
    """Undoes `pad_values`."""
    fill, cut = _conversions(padding)
    return linear.pair(cut, fill, reshape(values, padding.shape))


def ids_if_matching(ids: tf.Tensor, values: tf.Tensor, padding: Padding) -> tf.Tensor:
    """`ids`, or an error if `values` has another length. Where XLA cannot raise, they become -1."""
    fits = tf.equal(tf.shape(reshape(values, padding.shape))[padding.axis], padding.count)
    assertions.require(fits, "The values and their indices differ in length.")
    return tf.where(fits, ids, -1)


def _conversions(padding: Padding) -> tuple[Transform, Transform]:
    return functools.partial(_fill, padding), functools.partial(_first, padding, padding.count)


def _fill(padding: Padding, values: tf.Tensor) -> tf.Tensor:
    axis, shape = padding.axis, padding.shape
    values, room = _stored(values, axis), tf.size(padding.ids)
    # The values may have more or less room than the ids.
    widths = [[0, 0] for _ in shape]
    widths[axis][1] = tf.maximum(room - tf.shape(values)[axis], 0)
    values = _first(padding, room, tf.pad(values, widths))
    places = tf.reshape(tf.range(room), [1 if size is not None else -1 for size in shape])
    return tf.where(places < padding.count, values, tf.zeros((), values.dtype))


def _first(padding: Padding, count: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    values = values[(slice(None),) * padding.axis + (slice(count),)]
    values.set_shape(padding.shape)
    return values


def pad(values: tf.Tensor, region: Region) -> tuple[tf.Tensor, Region]:
    """A user's values for `region` in the size that it has in this package, and where they go."""
    if in_xla():  # Elsewhere a kernel checks the shape.
        values = shape_checks.ensure(values, region.shape)
    if region.padding is None:
        return values, region
    ids = ids_if_matching(region.indices, values, region.padding)
    padded = reshape(pad_values(values, region.padding), region.shape)
    return padded, dataclasses.replace(region, indices=ids)


def trim(values: tf.Tensor, region: Region) -> tf.Tensor:
    """Undoes `pad`."""
    if region.padding is None:
        return values
    return reshape(trim_values(values, region.padding), region.shape)


def refill(values: tf.Tensor, region: Region) -> tuple[tf.Tensor, Region]:
    """Pads again the ids of an outer graph. The gradient of a `tf.cond` makes their size vary."""
    ids = region.indices
    if region.padding is None or ids.graph is tf.compat.v1.get_default_graph():
        return values, region
    padding = pad_ids(tf.range(tf.shape(ids)[0]), tuple(region.op_shape(static=True)))
    present = tf.reshape(padding.ids >= 0, [-1] + [1] * (ids.shape.rank - 1))
    region = dataclasses.replace(region, indices=tf.where(present, _stored(ids, 0), -1))
    return pad_values(values, padding), region


def only(values: tf.Tensor, real: tf.Tensor, axis: int = 0) -> tf.Tensor:
    """The entries of `axis` at which the vector `real` is true."""
    if not in_xla():
        return tf.gather(values, tf.where(real)[:, 0], axis=axis)
    # For `tf.where`, XLA may infer too low a bound on the count, and then silently drops entries.
    room, ones = tf.size(real), tf.cast(real, tf.int32)
    places = tf.cumsum(ones, exclusive=True)
    order = tf.math.unsorted_segment_sum(tf.range(room) * ones, places, room)
    packed = gather_along(values, order, axis)

    def cut(values: tf.Tensor) -> tf.Tensor:
        first = gen_xla_ops.xla_set_dynamic_dimension_size(values, axis, tf.reduce_sum(ones))
        first.set_shape([None if i == axis else size for i, size in enumerate(packed.shape)])
        return first

    def fill(values: tf.Tensor) -> tf.Tensor:
        is_real = along(tf.range(room) < tf.reduce_sum(ones), axis, values.shape.rank)
        return tf.where(is_real, _stored(values, axis), tf.zeros((), values.dtype))

    return linear.pair(cut, fill, packed) if values.dtype.is_floating else cut(packed)


def fewer(ids: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """The `real` ones of some ids. Under XLA, which gains nothing by that, the others become -1."""
    return tf.where(real, ids, -tf.ones_like(ids)) if in_xla() else only(ids, real)


def without_padding(
    transform: Transform, values: tf.Tensor, real: tf.Tensor, axis: int
) -> tf.Tensor:
    """Shows `transform` only the `real` entries of `axis`. The others come back arbitrary."""
    shown = transform(only(values, real, axis))
    widths = [[0, int(other == axis)] for other in range(values.shape.rank)]
    filled = _stored(shown, axis) if in_xla() else tf.pad(shown, widths)
    return gather_along(filled, tf.cumsum(tf.cast(real, tf.int32), exclusive=True), axis)


def with_known_size(tensor: tf.Tensor, axis: int = 0) -> tf.Tensor:
    """Tells XLA a size that TensorFlow knows, as it may after `tf.unique` of a constant."""
    size = tensor.shape[axis]
    if size is None or not in_xla() or getattr(tensor, "_tso_has_known_size", False):
        return tensor
    if not tensor.dtype.is_floating:  # A shape may depend on ids, and 2.20 cannot evaluate `cut`.
        tensor = tf.gather(tensor, tf.range(size), axis=axis)
        tensor._tso_has_known_size = tensor.shape.rank == 1
        return tensor

    def cut(values: tf.Tensor) -> tf.Tensor:
        first = _stored(values, axis)[(slice(None),) * axis + (slice(size),)]
        return tf.ensure_shape(first, tensor.shape)

    return linear.pair(cut, tf.identity, tensor)


def _stored(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    """`tensor` at its largest size along `axis`. What lies past the true size is arbitrary."""
    stored = gen_xla_ops.xla_remove_dynamic_dimension_size(tensor, axis)
    stored.set_shape([None if i == axis else size for i, size in enumerate(tensor.shape)])
    return stored
