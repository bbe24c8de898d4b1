"""Lists a model's weights: all of them, those that match a pattern, and those that are state."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_sparse_ops._private import keras_names, model_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops._private.paths import expression_of, path_of
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops.optimizers._slices.plan import how_to_train


def weights_of(model: Model) -> list[AnyVariable]:
    """The weights that hold numbers, without metrics, in an order that freezing does not change."""
    if not hasattr(model, "trainable_weights"):
        raise TypeError(f"model must be a Keras model, but is of type {type(model).__name__}.")
    if isinstance(model, keras.Layer):
        keras_names.check_backend()
    metrics = {id(variable) for metric in model.metrics for variable in metric.variables}
    weights = {
        id(weight_of(weight)): weight_of(weight)
        for _, own in model_names.weights_by_layer(model)
        for weight in own
        if isinstance(weight, tf.Variable | keras.Variable)
        and id(weight) not in metrics
        and weight.dtype != "string"
    }
    if not weights:
        raise ValueError(f"{model.name} has no weights yet. Build it, or call it on a batch.")
    return list(weights.values())


def state_of(model: Model) -> list[AnyVariable]:
    """The weights that a layer may change by itself in training, such as batch-norm statistics.

    They are those that it made as not trainable, whether or not it is frozen by now. A weight that
    was frozen later, as LoRA freezes a kernel, is not among them, and neither is a quantized one.
    """
    found = {
        id(weight)
        for layer, _ in model_names.weights_by_layer(model)
        if getattr(layer, "quantization_mode", None) in (None, "float8")
        for weight in model_names.made_as_state(layer)
    }
    return [weight for weight in weights_of(model) if id(weight) in found]


def patterns_in(given: str | Sequence[str] | None) -> Sequence[str]:
    """The regular expressions in an argument that takes one, or a list of them."""
    if given is None:
        return []
    return [given] if isinstance(given, str) or not isinstance(given, Sequence) else given


def matching(
    model: Model, pattern: str | re.Pattern[str], *, trainable_only: bool = True
) -> list[AnyVariable]:
    """The weights in whose path `pattern` is found. Raises unless one of them is trainable."""
    if not isinstance(pattern, str | re.Pattern):
        raise TypeError(f"Weights are named by regular expressions, but got {pattern!r}.")
    expression = expression_of(pattern)
    weights, text = weights_of(model), expression.pattern
    found = [weight for weight in weights if expression.search(path_of(weight))]
    if not found:
        near = _nearest(text, list(map(path_of, weights)))
        raise ValueError(f"{text!r} matches no weight. The nearest paths are {', '.join(near)}.")
    trainable = set(map(id, model.trainable_weights))
    if not any(id(weight) in trainable for weight in found):
        raise ValueError(
            f"{text!r} matches only weights that are not trainable, such as {path_of(found[0])}. "
            + how_to_train(found[0])
        )
    return [weight for weight in found if id(weight) in trainable or not trainable_only]


def _nearest(text: str, paths: list[str]) -> list[str]:
    """The five paths that have the stretch of names most like `text`."""
    length = text.strip("/").count("/") + 1

    def likeness(path: str) -> float:
        names = path.split("/")
        stretches = ("/".join(names[i : i + length]) for i in range(len(names)))
        return max(difflib.SequenceMatcher(None, text, part).ratio() for part in stretches)

    return sorted(dict.fromkeys(paths), key=likeness, reverse=True)[:5]
