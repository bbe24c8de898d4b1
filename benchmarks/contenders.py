"""The contenders that run in TensorFlow: ours, and the stock ways to do the same."""

from __future__ import annotations

import os
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks.harness import CHECKED_STEPS, Contender
from benchmarks.workloads import BETAS, EPSILON, LEARNING_RATE, Columns, Rows, normal


def _several(step: Any) -> Any:
    """One `tf.function` that takes several steps, if `step` is one. It is compiled if that is."""
    if not hasattr(step, "python_function"):
        return None
    plain = step.python_function
    return tf.function(lambda steps: [plain(*one) for one in steps], jit_compile=step._jit_compile)


def _on_rows(work: Rows, table: Any, step: Any, agrees_for: int = CHECKED_STEPS) -> Contender:
    """`step(ids, values)` updates `table`."""

    def watched() -> Any:
        # A gather would put the variable in copy-on-read mode, which changes what a step costs.
        return table.numpy()[work.watched].astype(np.float32)

    start, values = watched(), tf.cast(work.gradient, table.dtype)
    return Contender(
        step,
        lambda number: (tf.constant(work.ids(number)), values),
        lambda: watched() - start,
        agrees_for,
        _several(step),
    )


def sparse(
    work: Rows,
    optimizer: Any,
    dtype: tf.DType = tf.float32,
    agrees_for: int = CHECKED_STEPS,
    *,
    xla: bool = False,
    in_condition: bool = False,
) -> Contender:
    """A Keras optimizer, ours or stock, given IndexedSlices."""
    table = tf.Variable(tf.cast(work.table(), dtype))
    optimizer.build([table])

    def update(ids: tf.Tensor, values: tf.Tensor) -> None:
        optimizer.apply([tf.IndexedSlices(values, ids, tf.constant(list(table.shape)))], [table])

    def if_valid(ids: tf.Tensor, values: tf.Tensor) -> None:
        tf.cond(ids[0] >= 0, lambda: update(ids, values), lambda: None)

    step = tf.function(if_valid if in_condition else update, jit_compile=xla)
    return _on_rows(work, table, step, agrees_for)


def compiling(tables: int, *, with_kernels: bool) -> Contender:
    """Tracing, compiling and first running an Adam step on many small tables under XLA."""

    def inputs(_: int) -> tuple[Any, ...]:
        variables = [tf.Variable(tf.zeros([1000, 64])) for _ in range(tables)]
        optimizer = tso.optimizers.Adam()
        optimizer.build(variables)
        return optimizer, variables, [tf.range(2048) % 1000 for _ in variables], tf.ones([2048, 64])

    def run(optimizer: Any, variables: Any, *arrays: Any) -> None:
        def step(ids: list[tf.Tensor], values: tf.Tensor) -> None:
            optimizer.apply([tf.IndexedSlices(values, some) for some in ids], variables)

        with mock.patch.dict(os.environ, TSO_XLA_KERNELS="cpu" if with_kernels else "none"):
            tf.function(step, jit_compile=True, autograph=False)(*arrays)

    return Contender(run, inputs)


def _step_size(counter: tf.Variable) -> tf.Tensor:
    t = counter.assign_add(1)
    return tf.cast(LEARNING_RATE * tf.sqrt(1 - BETAS[1] ** t) / (1 - BETAS[0] ** t), tf.float32)


def composed(work: Rows, dtype: tf.DType = tf.float32) -> Contender:
    """Lazy Adam from unique, segment sum, gather and scatter."""
    table, counter = tf.Variable(tf.cast(work.table(), dtype)), tf.Variable(0, dtype=tf.float64)
    m, v = (tf.Variable(tf.zeros(table.shape)) for _ in range(2))

    @tf.function
    def step(ids: tf.Tensor, values: tf.Tensor) -> None:
        rows, places = tf.unique(ids)
        grad = tf.math.unsorted_segment_sum(tf.cast(values, tf.float32), places, tf.size(rows))
        new_m = BETAS[0] * tf.gather(m, rows) + (1 - BETAS[0]) * grad
        new_v = BETAS[1] * tf.gather(v, rows) + (1 - BETAS[1]) * tf.square(grad)
        m.scatter_update(tf.IndexedSlices(new_m, rows))
        v.scatter_update(tf.IndexedSlices(new_v, rows))
        change = _step_size(counter) * new_m / (tf.sqrt(new_v) + EPSILON)
        table.scatter_sub(tf.IndexedSlices(tf.cast(change, dtype), rows))

    return _on_rows(work, table, step)


def _raw_adam(var: Any, slots: tuple[int, ...], **region: Any) -> tuple[Any, Any]:
    """Our op, called eagerly, and the inputs that change with the step."""
    m, v = (tf.Variable(tf.zeros(slots)) for _ in range(2))
    numbers = {
        "lr": LEARNING_RATE,
        "beta1": BETAS[0],
        "beta2": BETAS[1],
        "epsilon": EPSILON,
        "weight_decay": 0.0,
    }
    fixed = {name: tf.constant(value) for name, value in numbers.items()} | region
    for name in ("begin", "end", "strides"):
        fixed[name] = tf.constant(region.get(name, []), tf.int64)

    def step(ids: tf.Tensor, grad: tf.Tensor, power1: tf.Tensor, power2: tf.Tensor) -> None:
        tso.raw_ops.ResourceSliceApplyAdam(
            var=var.handle, m=m.handle, v=v.handle, indices=ids, grad=grad,
            beta1_power=power1, beta2_power=power2, **fixed,
        )  # fmt: skip

    return step, lambda number: tuple(tf.constant(beta ** (number + 1)) for beta in BETAS)


def kernel_on_rows(work: Rows) -> Contender:
    """Our op without `tf.function` or an optimizer."""
    table = tf.Variable(work.table())
    step, powers = _raw_adam(table, table.shape, index_axes=[0], slot_layout="parent")
    plain = _on_rows(work, table, step)
    return Contender(step, lambda number: plain.inputs(number) + powers(number), plain.movement)


def kernel_on_columns(work: Columns) -> Contender:
    """The same for some columns."""
    matrix, fixed = (
        tf.Variable(work.table()),
        (tf.constant([], tf.int64), tf.constant(work.gradient)),
    )
    bounds = {"begin": [0, work.start], "end": [work.rows, work.stop], "strides": [1, work.stride]}
    step, powers = _raw_adam(matrix, work.part.shape, **bounds)
    return Contender(
        step, lambda number: fixed + powers(number), lambda: matrix.numpy()[work.key] - work.part
    )


def empty_function() -> Contender:
    """What a call of any `tf.function` costs."""
    return Contender(tf.function(lambda ids, values: None), lambda _: (tf.zeros([1]),) * 2)


def columns(work: Columns) -> Contender:
    """Our Adam on some columns of a matrix."""
    part, optimizer = (
        tso.SliceVariable(tf.Variable(work.table()), work.key),
        tso.optimizers.Adam(LEARNING_RATE),
    )
    gradient = tf.constant(work.gradient)
    step = tf.function(lambda grad: optimizer.apply([grad], [part]))
    return Contender(
        step, lambda _: (gradient,), lambda: part.numpy() - work.part, run_several=_several(step)
    )


def contiguous(work: Columns) -> Contender:
    """The stock fused op on a variable that holds only those columns."""
    var, m, v = (tf.Variable(values) for values in (work.part, 0 * work.part, 0 * work.part))
    counter, gradient = tf.Variable(0.0), tf.constant(work.gradient)

    @tf.function
    def step(grad: tf.Tensor) -> None:
        t = counter.assign_add(1)
        tf.raw_ops.ResourceApplyAdam(
            var=var.handle, m=m.handle, v=v.handle, grad=grad, lr=LEARNING_RATE, epsilon=EPSILON,
            beta1=BETAS[0], beta2=BETAS[1], beta1_power=BETAS[0] ** t, beta2_power=BETAS[1] ** t,
        )  # fmt: skip

    return Contender(
        step, lambda _: (gradient,), lambda: var.numpy() - work.part, run_several=_several(step)
    )


def small_parts(count: int, *, sliced: bool, eager: bool) -> Contender:
    """Our Adam on slices of 8 x 64, or stock Keras Adam on variables of that size."""
    start = normal((count * 8, 256), 0)
    parent, keys = tf.Variable(start), [np.s_[i * 8 : i * 8 + 8, 64:128] for i in range(count)]
    parts = [
        tso.SliceVariable(parent, key) if sliced else keras.Variable(start[key]) for key in keys
    ]
    optimizer = (tso if sliced else keras).optimizers.Adam(LEARNING_RATE)

    def step() -> None:
        with tf.GradientTape() as tape:
            loss = tf.add_n([tf.nn.l2_loss(part) for part in parts])
        optimizer.apply(tape.gradient(loss, parts), parts)

    return Contender(
        step if eager else tf.function(step),
        movement=lambda: np.concatenate([part.numpy() for part in parts]) - start[:, 64:128],
    )


def making_a_slice(rows: int) -> Contender:
    """The constructor alone, with a basic key."""
    parent = tf.Variable(tf.zeros([rows, 64]))
    return Contender(lambda: tso.SliceVariable(parent, np.s_[1::3, 8:40]))


class DenseAdamW(keras.optimizers.AdamW):
    """Stock AdamW on the densified gradient, where it is right for repeated ids."""

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        super().apply([tf.convert_to_tensor(grad) for grad in grads], trainable_variables)


def _embedding(work: Rows, layer: Any) -> Any:
    made = layer(work.rows, work.width, embeddings_initializer="zeros")
    made.build()
    made.set_weights([work.table()])
    return made


def train_on_batch(work: Rows, optimizer: Any, *, xla: bool, agrees_for: int) -> Contender:
    """A whole Keras step on a stock Embedding, with weight decay and a global clipping norm."""
    layer = _embedding(work, keras.layers.Embedding)
    model = keras.Sequential([keras.Input([], dtype="int64"), layer])
    model.compile(optimizer(LEARNING_RATE, global_clipnorm=0.01), "mse", jit_compile=xla)
    return _on_rows(work, layer.embeddings, model.train_on_batch, agrees_for)


def whole_step(
    work: Rows, layer: Any, optimizer: Any, agrees_for: int = CHECKED_STEPS
) -> Contender:
    """Lookup, gradient and update, after a step that gave every row a gradient."""
    embedding = _embedding(work, layer)

    @tf.function
    def step(ids: tf.Tensor, targets: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.nn.l2_loss(embedding(ids) - targets)
        optimizer.apply(tape.gradient(loss, embedding.weights), embedding.weights)

    step(tf.range(work.rows, dtype=tf.int64), tf.ones([]))
    return _on_rows(work, embedding.embeddings, step, agrees_for)
