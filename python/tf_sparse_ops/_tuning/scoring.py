"""Adds up the squared gradients of a model's weights over some batches, and changes no state."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._private.aliases import AnyVariable, TapeGradient
from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops._private.paths import path_of
from tf_sparse_ops._tuning.weights import state_of
from tf_sparse_ops._variables import replicas

Loss: TypeAlias = Callable[[Any, Any], tf.Tensor]


def squared_gradients(
    model: Model,
    x: Any,
    y: Any,
    weights: Sequence[AnyVariable],
    axis: int | None,
    loss: str | Loss | None,
) -> list[np.ndarray]:
    """For each weight, a score for each place along `axis`, or with None for each entry."""
    loss_of = _loss_function(model, loss)
    scores = [np.zeros(tuple(w.shape) if axis is None else w.shape[axis]) for w in weights]
    sources = [replicas.local(weight) for weight in weights]  # One replica does the work.
    count = 0
    with _keeping_state(model):
        for batch in _batches(x, y):
            count += 1
            with tf.GradientTape() as tape:
                value = loss_of(tf.nest.map_structure(_as_tensor, batch))
            for total, gradient in zip(scores, tape.gradient(value, sources), strict=True):
                if gradient is not None:
                    _add_squares(total, gradient, axis)
    if not count:
        raise ValueError("x holds no batch.")
    for weight, total in zip(weights, scores, strict=True):
        if not np.isfinite(total).all():
            raise ValueError(f"The gradient of {path_of(weight)} is not finite on this data.")
        if not total.any():
            raise ValueError(
                f"The gradient of {path_of(weight)} is zero on this data, so it ranks nothing. The "
                "loss may not depend on that weight, or a later layer may start at zero."
            )
    return scores


def _add_squares(total: np.ndarray, gradient: TapeGradient, axis: int | None) -> None:
    rows: Any = ...
    if isinstance(gradient, tf.IndexedSlices):  # Repeats of a row are summed before squaring.
        ids, places = tf.unique(gradient.indices)
        values = tf.cast(gradient.values, tf.float64)
        rows, gradient = ids.numpy(), tf.math.unsorted_segment_sum(values, places, tf.size(ids))
    squares = np.square(tf.cast(tf.abs(gradient), tf.float64).numpy())
    if axis is None:
        total[rows] += squares
        return
    axis %= squares.ndim
    others = tuple(other for other in range(squares.ndim) if other != axis)
    total[rows if axis == 0 else ...] += squares.sum(others)


def _as_tensor(value: Any) -> Any:
    """Converts an array as `fit` does, which gives floats Keras's dtype."""
    if not isinstance(value, np.ndarray):
        return value
    return tf.constant(value.astype(keras.config.floatx()) if value.dtype == float else value)


def _batches(x: Any, y: Any) -> Iterable[Any]:
    is_indexed = hasattr(x, "on_epoch_end")  # A PyDataset, or tf_keras's Sequence.
    if not (is_indexed or isinstance(x, tf.data.Dataset | Iterator)):
        return [(x,) if y is None else (x, y)]
    if y is not None:
        raise ValueError("x is a dataset, which holds its own targets. Leave out y.")
    if isinstance(x, tf.data.Dataset) and int(x.cardinality()) == tf.data.INFINITE_CARDINALITY:
        raise ValueError("x repeats forever. Give some of its batches, as x.take(10) does.")
    return (x[i] for i in range(len(x))) if is_indexed else x


def _loss_function(model: Model, loss: str | Loss | None) -> Callable[[Any], tf.Tensor]:
    """A function from a batch to its loss."""
    given = None if loss is None else keras.losses.get(loss)
    parameters = inspect.signature(model.compute_loss).parameters
    options = {"training": False} if "training" in parameters else {}
    is_stock = model.compute_loss.__module__.partition(".")[0] in ("keras", "tf_keras")

    def loss_of(batch: Any) -> tf.Tensor:
        if given is None and len(parameters) < 4 and "training" in parameters:
            # As in TensorFlow Recommenders, whose `compute_loss` calls the model itself.
            whole = batch[0] if isinstance(batch, tuple) and len(batch) == 1 else batch
            return model.compute_loss(whole, training=False)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        predicted = model(x, training=False)
        is_compiled = bool(getattr(model, "loss", None))
        if given is None and is_stock and not (is_compiled or model.losses):
            raise ValueError(f"{model.name} has no loss. Compile it with one, or pass loss=.")
        if y is None and (given is not None or (is_stock and is_compiled)):
            raise ValueError("The loss needs targets. Pass y, or a dataset of (x, y) batches.")
        if given is None:
            return model.compute_loss(x, y, predicted, sample_weight, **options)
        if sample_weight is None:
            return tf.reduce_mean(given(y, predicted))
        weighs = given if hasattr(given, "reduction") else _Weighted(given)
        return tf.reduce_mean(weighs(y, predicted, sample_weight))

    return loss_of


class _Weighted(keras.losses.Loss):
    """A loss function as an object, which takes sample weights."""

    def __init__(self, function: Loss) -> None:
        super().__init__()
        self._function = function

    def call(self, y_true: Any, y_pred: Any) -> tf.Tensor:
        return self._function(y_true, y_pred)


@contextlib.contextmanager
def _keeping_state(model: Model) -> Iterator[None]:
    """Undoes what calling the model and its loss does to metrics, seeds and other state."""
    metrics, weights = list(model.metrics), set(map(id, model.weights))
    variables = [
        *state_of(model),
        *(variable for metric in metrics for variable in metric.variables),
        *(seed for seed in model.non_trainable_variables if id(seed) not in weights),
    ]
    values = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for metric in model.metrics:  # The first use of a loss makes its metrics.
            if not any(metric is known for known in metrics):
                metric.reset_state()
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
