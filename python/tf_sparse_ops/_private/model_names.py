"""Private names that the models of Keras 3 and of tf_keras have in common."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import keras

from tf_sparse_ops._private.aliases import AnyVariable, Optimizer

Model: TypeAlias = keras.Model  # Or a model of tf_keras, which is not a dependency.


def weights_by_layer(model: Model) -> Iterator[tuple[keras.Layer, list[AnyVariable]]]:
    """Each layer, depth first and in order, with the weights that it holds itself."""
    waiting, seen = [model], set()
    while waiting:
        layer = waiting.pop()
        if id(layer) in seen:
            continue
        seen.add(id(layer))
        children = list(layer._flatten_layers(include_self=False, recursive=False))
        waiting += reversed(children)
        inherited = {id(weight) for child in children for weight in child.weights}
        yield layer, [weight for weight in layer.weights if id(weight) not in inherited]


def built_for(optimizer: Optimizer) -> list[AnyVariable]:
    """What a Keras 3 optimizer was built for. Nothing before that, and nothing in tf_keras."""
    return list(getattr(optimizer, "_trainable_variables", ()))


def made_as_state(layer: keras.Layer) -> list[AnyVariable]:
    """The weights that `layer` itself made as not trainable. Freezing adds none to them."""
    is_keras_3 = isinstance(layer, keras.Layer)
    return list(layer._non_trainable_variables if is_keras_3 else layer._non_trainable_weights)
