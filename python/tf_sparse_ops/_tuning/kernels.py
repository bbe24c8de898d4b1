"""Finds the kernels of a model's linear layers, and which of their axes meet the layer's input."""

from __future__ import annotations

import dataclasses
import math
import re

import keras
import numpy as np

from tf_sparse_ops._geometry.numpy_keys import Key
from tf_sparse_ops._private import model_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops._tuning.weights import path_of


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A weight that acts as a matrix from inputs to outputs, or as a stack of such matrices.

    Attributes:
        weight: The weight.
        layer: Its layer.
        input_axes: The axes along which it meets the features, or channels, of the layer's input.
        output_axes: The axes along which it meets the features of the output.
        taps: At how many positions a convolution meets each feature. None for any other layer.
        is_rewritten: Whether its layer changes all of it in training, so that a delta needs all.
    """

    weight: AnyVariable
    layer: keras.Layer
    input_axes: tuple[int, ...]
    output_axes: tuple[int, ...]
    taps: int | None = None
    is_rewritten: bool = False

    @property
    def inputs(self) -> int:
        """How many features the input has."""
        return math.prod(self.weight.shape[axis] for axis in self.input_axes)

    @property
    def outputs(self) -> int:
        """How many the output has."""
        return math.prod(self.weight.shape[axis] for axis in self.output_axes)

    def key_for(self, inputs: np.ndarray, outputs: np.ndarray | None = None) -> Key:
        """The NumPy key of what links some input features to some output features, or to all."""
        places: dict[int, np.ndarray] = {}
        for axes, features in [(self.input_axes, inputs), (self.output_axes, outputs)]:
            if features is not None:
                sizes = [self.weight.shape[axis] for axis in axes]
                places.update(zip(axes, np.unravel_index(features, sizes), strict=True))
        return tuple(places.get(axis, slice(None)) for axis in range(len(self.weight.shape)))


def kernels_of(model: Model) -> list[Kernel]:
    """The kernels for which a part of the gradient can be computed alone, in the model's order.

    That leaves out those of recurrent layers, and of depthwise and grouped convolutions.
    """
    found: dict[int, Kernel] = {}
    in_loops: set[int] = set()
    rewritten: set[int] = set()
    for layer, weights in model_names.weights_by_layer(model):
        if _is_a(layer, "RNN"):
            in_loops.update(map(id, layer.weights))
        if _is_a(layer, "SpectralNormalization"):
            rewritten.update(map(id, layer.weights))
        for weight in weights:
            is_kernel = re.search(r"(^|/)(pointwise_)?kernel$", path_of(weight))
            if is_kernel and 0 not in weight.shape and (kernel := _kernel(layer, weight)):
                found[id(weight)] = dataclasses.replace(
                    kernel, is_rewritten=id(weight) in rewritten
                )
    return [kernel for identity, kernel in found.items() if identity not in in_loops]


def _is_a(layer: keras.Layer, name: str) -> bool:
    """Whether `layer` derives from a class of Keras 3 or tf_keras whose name matches `name`."""
    return any(
        cls.__module__.startswith(("keras.", "tf_keras.")) and re.fullmatch(name, cls.__name__)
        for cls in type(layer).__mro__
    )


def _kernel(layer: keras.Layer, weight: AnyVariable) -> Kernel | None:
    shape = tuple(weight.shape)
    rank, taps = len(shape), math.prod(shape[:-2])
    if _is_a(layer, "Dense"):
        return Kernel(weight, layer, (0,), (1,))
    if _is_a(layer, "EinsumDense"):
        given, own, result = re.split(",|->", layer.equation)
        inputs = tuple(axis for axis, x in enumerate(own) if x in given and x not in result)
        outputs = tuple(axis for axis, x in enumerate(own) if x not in given)
        return Kernel(weight, layer, inputs, outputs) if inputs else None
    if _is_a(layer, r"Conv\dDTranspose"):
        return Kernel(weight, layer, (rank - 1,), (rank - 2,), taps)
    if _is_a(layer, r"(Separable)?Conv\dD") and getattr(layer, "groups", 1) == 1:
        return Kernel(weight, layer, (rank - 2,), (rank - 1,), taps)
    return None
