"""Many tables in an `EmbeddingCollection`: steps, the time to the first one, and serving."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks.harness import CHECKED_STEPS, Contender
from benchmarks.workloads import EPSILON, LEARNING_RATE, Keyed, Tables


def _layers(work: Tables, **options: Any) -> dict[str, tso.layers.EmbeddingBag]:
    table = work.table()
    return {
        f"{number:03}": tso.layers.EmbeddingBag(
            work.rows, work.width, "sum", weights=table, **options
        )
        for number in range(work.tables)
    }


def _inputs(work: Tables, step: int) -> tuple[list[tf.Tensor]]:
    return ([tf.constant(ids) for ids in work.ids(step)],)


def rowwise_adagrad(**options: Any) -> keras.Optimizer:
    return tso.optimizers.RowwiseAdagrad(LEARNING_RATE, 0.0, EPSILON, **options)


def training(
    work: Tables, optimizer: keras.Optimizer, *, together: bool = True, dtype: str = "float32"
) -> Contender:
    """A whole step: the pooled lookups, their gradients and the update."""
    layers = _layers(work, dtype=dtype)
    collection, weights = (
        tso.layers.EmbeddingCollection(layers),
        [x.embeddings for x in layers.values()],
    )
    upstream = tf.cast(
        optimizer.scale_loss(tf.constant(work.gradient)), layers["000"].compute_dtype
    )
    optimizer.build(weights)

    @tf.function
    def step(ids: list[tf.Tensor]) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            if together:
                sums = list(collection(dict(zip(layers, ids, strict=True))).values())
            else:
                sums = [layer(some) for layer, some in zip(layers.values(), ids, strict=True)]
        optimizer.apply(tape.gradient(sums, weights, [upstream] * len(sums)), weights)
        return sums

    return Contender(step, lambda n: _inputs(work, n), lambda: weights[-1].numpy() - work.table())


def with_option(work: Tables, name: str) -> Contender:
    """The step of `training` with an option that must not make it much slower."""
    if name == "mixed_float16":
        scaled = tso.optimizers.LossScaleOptimizer(rowwise_adagrad(), initial_scale=8.0)
        return dataclasses.replace(training(work, scaled, dtype=name), agrees_for=0)
    value = {"global_clipnorm": 1.0, "gradient_accumulation_steps": 4}[name]
    plain = training(work, rowwise_adagrad(**{name: value}))

    def several(batches: list[tuple[Any, ...]]) -> None:  # A median would miss the updates.
        for batch in batches:
            plain.run(*batch)

    return dataclasses.replace(plain, movement=None, run_several=several)


def _model(work: Tables, *, together: bool, xla: bool) -> keras.Model:
    layers = _layers(work)
    inputs = {name: keras.Input([work.bag], dtype="int64", name=name) for name in layers}
    if together:
        sums = list(tso.layers.EmbeddingCollection(layers)(inputs).values())
    else:
        sums = [layer(inputs[name]) for name, layer in layers.items()]
    head = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Model(inputs, head(keras.layers.Concatenate()(sums)))
    model.compile(rowwise_adagrad(), "mse", jit_compile=xla)
    return model


def _batch(work: Tables, step: int) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    ids = {f"{number:03}": some for number, some in enumerate(*_inputs(work, step))}
    return ids, tf.ones([work.batch, 1])


def first_step(work: Tables, *, together: bool, xla: bool) -> Contender:
    """Building the optimizer of a Keras model, tracing and compiling its step, and running that."""
    return Contender(
        lambda model, batch: model.train_on_batch(*batch),
        lambda step: (_model(work, together=together, xla=xla), _batch(work, step)),
    )


def later_step(work: Tables, *, together: bool) -> Contender:
    """A step of the same model as `fit` takes it, from a dataset whose batches are ready."""
    model = _model(work, together=together, xla=False)
    return Contender(
        _as_fit_steps(model, work),
        movement=lambda: model.trainable_weights[0].numpy() - work.table(),
    )


def step_without_tables(work: Tables) -> Contender:
    """What Keras takes for the same inputs, if the model only joins them and has one layer."""
    inputs = {
        name: keras.Input([work.bag], dtype="int64", name=name) for name in _batch(work, 0)[0]
    }
    joined = keras.layers.Concatenate(dtype="int64")(list(inputs.values()))
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.ops.cast(joined, "float32")))
    model.compile(rowwise_adagrad(), "mse", jit_compile=False)
    return Contender(_as_fit_steps(model, work))


def _as_fit_steps(model: keras.Model, work: Tables) -> Callable[[], object]:
    batches = [_batch(work, n) for n in range(16)]
    stacked = tf.nest.map_structure(lambda *parts: tf.stack(parts), *batches)
    iterator = iter(tf.data.Dataset.from_tensor_slices(stacked).cache().repeat())
    model.make_train_function()
    return lambda: model.train_function(iterator)


def serving(work: Tables, *, int8: bool) -> Contender:
    """The pooled lookups alone. The last of their results stands for a movement."""
    layers = _layers(work)
    collection, results = tso.layers.EmbeddingCollection(layers), []
    collection.build()
    if int8:
        collection.quantize("int8")
    look_up = tf.function(
        lambda ids: list(collection(dict(zip(layers, ids, strict=True))).values())
    )

    def run(ids: list[tf.Tensor]) -> None:
        results[:] = look_up(ids)

    return Contender(
        run, lambda step: _inputs(work, step), lambda: results[-1].numpy(), CHECKED_STEPS
    )


def removing(work: Keyed) -> Contender:
    """`remove` of `count` keys from a full table that Adam trains. Untimed, they come back."""
    layer = tso.layers.DynamicEmbedding(work.known, work.width)
    layer.insert(work.keys(np.arange(work.known)), work.table())
    optimizer = tso.optimizers.Adam()
    optimizer.build(layer.trainable_weights)

    def inputs(step: int) -> tuple[np.ndarray]:
        keys = work.keys(work.ids(step))
        layer.insert(keys, work.targets)
        return (keys,)

    return Contender(lambda keys, _owner=optimizer: layer.remove(keys), inputs)
