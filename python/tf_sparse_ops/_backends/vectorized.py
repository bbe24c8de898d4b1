"""How `tf.vectorized_map` and `jacobian` run our ops on a whole batch at once."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_ops._geometry.region import region_attrs
from tf_sparse_ops._private import library, tf_names


class _BatchedRegion:
    """The region of an op that runs once per example, as one region for all of them.

    The parent has a batch axis in front if `stacked_parent`. Ids that differ between the examples
    are joined into one list.
    """

    def __init__(self, call: tf_names.VectorizedCall, stacked_parent: bool) -> None:
        first = call.num_inputs - 4
        bounds = [call.unstacked_input(first + i) for i in range(3)]
        indices, self._joined, _ = call.input(first + 3)
        self._batch = call.pfor.loop_len_vector
        self.attrs = region_attrs(call.op)
        self.attrs.pop("region_shape")
        axes, self._position = self.attrs["index_axes"], self.attrs["index_position"]
        if self._position < 0:
            self._position = axes[0] if axes and axes[-1] - axes[0] == len(axes) - 1 else 0
        self.attrs["index_position"] = self._position + (stacked_parent and not self._joined)
        if self._joined:
            self._count = tf.shape(indices)[1]
            indices = tf.reshape(indices, [self._batch[0] * self._count, len(axes)])
        if stacked_parent:
            whole = [0, 2**62, 1]
            bounds = [tf.concat([[x], bound], 0) for x, bound in zip(whole, bounds, strict=True)]
            self.attrs["index_axes"] = [0] * self._joined + [axis + 1 for axis in axes]
        if stacked_parent and self._joined:
            examples = tf.repeat(tf.range(self._batch[0]), self._count)[:, None]
            indices = tf.concat([tf.cast(examples, indices.dtype), indices], 1)
        self.inputs = [*bounds, indices]

    def to_examples(self, values: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        """The values of the region as `[batch, *shape]`."""
        if self._joined:
            sizes = tf.shape(values)
            values = tf.reshape(values, self._split(sizes))
            values = tf.transpose(values, self._batch_first(values))
        if shape.rank is None or shape.as_list().count(None) > 1:
            return values
        return tf.reshape(
            values, tf.concat([self._batch, [-1 if s is None else s for s in shape]], 0)
        )

    def from_examples(self, values: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
        """Undoes `to_examples`. `sizes` is the shape of the region for all examples."""
        if self._joined:
            split = self._split(sizes)
            order = self._batch_first(split, tf.size(split))
            values = tf.reshape(values, tf.gather(split, order))
            values = tf.transpose(values, tf.math.invert_permutation(order))
        return tf.reshape(values, sizes)

    def _split(self, sizes: tf.Tensor) -> tf.Tensor:
        at = self._position
        return tf.concat([sizes[:at], self._batch, [self._count], sizes[at + 1 :]], 0)

    def _batch_first(self, values: tf.Tensor, rank: tf.Tensor | None = None) -> tf.Tensor:
        at, rank = self._position, tf.rank(values) if rank is None else rank
        return tf.concat([[at], tf.range(at), tf.range(at + 1, rank)], 0)


def _read(call: tf_names.VectorizedCall) -> tf_names.Vectorized:
    op = getattr(library.load(), call.op_type)
    names = [argument.name for argument in call.op.op_def.input_arg]
    extra = {} if call.op_type == "TensorSliceRead" else {"dtype": call.get_attr("dtype")}
    if not any(tensor.is_stacked for tensor in call.inputs):
        inputs = dict(zip(names, (tensor.t for tensor in call.inputs), strict=True))
        return tf_names.pfor.wrap(op(**inputs, **extra, **region_attrs(call.op)), False)
    stacked_parent = not extra and call.inputs[0].is_stacked
    region = _BatchedRegion(call, stacked_parent)
    fixed = [call.unstacked_input(i) for i in range(stacked_parent, len(names) - 4)]
    tensors = [*[call.inputs[0].t] * stacked_parent, *fixed, *region.inputs]
    values = op(**dict(zip(names, tensors, strict=True)), **extra, **region.attrs)
    return tf_names.pfor.wrap(region.to_examples(values, call.output(0).shape), True)


def _scatter(call: tf_names.VectorizedCall) -> tf_names.Vectorized:
    call.stack_inputs([0])
    region, values = _BatchedRegion(call, stacked_parent=True), call.stacked_input(0)
    shape = tf.concat([tf.cast(call.pfor.loop_len_vector, tf.int64), call.unstacked_input(1)], 0)
    ops = library.load()
    # Only the shape of this read is used, so where that is known the read is pruned.
    like = ops.tensor_slice_read(tf.zeros(shape, values.dtype), *region.inputs, **region.attrs)
    values = region.from_examples(values, tf.shape(like))
    spread = ops.tensor_slice_scatter(values, shape, *region.inputs, **region.attrs)
    return tf_names.pfor.wrap(spread, True)


def _check(call: tf_names.VectorizedCall) -> tf_names.Vectorized:
    ids, stacked, _ = call.input(0)
    attrs = {name: call.get_attr(name) for name in ("limit", "bad_indices_policy")}
    return tf_names.pfor.wrap(library.load().check_slice_indices(ids, **attrs), stacked)


for _name in ("ResourceSliceRead", "ResourceSliceReadAdamCatchUp", "TensorSliceRead"):
    tf_names.pfor.RegisterPFor(_name)(_read)
tf_names.pfor.RegisterPFor("TensorSliceScatter")(_scatter)
tf_names.pfor.RegisterPFor("CheckSliceIndices")(_check)
