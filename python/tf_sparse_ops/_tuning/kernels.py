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
from tf_sparse_ops._private.paths import path_of


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A weight that acts as a matrix from inputs to outputs, or as a stack of such matrices.

    Attributes:
        weight: The weight.
        layer: Its layer.
        input_axes: The axes along which it meets the features, or channels, of the layer's input.
        taps: At how many positions it meets each of those. Only a convolution has several.
        outputs: How many outputs one matrix has.
        is_rewritten: Whether its layer changes all of it in training, so that a delta needs all.
    """

    weight: AnyVariable
    layer: keras.Layer
    input_axes: tuple[int, ...]
    taps: int
    outputs: int
    is_rewritten: bool = False

    @property
    def features(self) -> int:
        """How many features the input has."""
        return math.prod(self.weight.shape[axis] for axis in self.input_axes)

    def key_for(self, features: np.ndarray) -> Key:
        """The NumPy key of all that multiplies some of the input's features."""
        sizes = [self.weight.shape[axis] for axis in self.input_axes]
        places = dict(zip(self.input_axes, np.unravel_index(features, sizes), strict=True))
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
        return Kernel(weight, layer, (0,), 1, shape[-1])
    if _is_a(layer, "EinsumDense"):
        given, own, result = re.split(",|->", layer.equation)
        inputs = tuple(axis for axis, x in enumerate(own) if x in given and x not in result)
        outputs = math.prod(size for size, x in zip(shape, own, strict=False) if x not in given)
        return Kernel(weight, layer, inputs, 1, outputs) if inputs else None
    if _is_a(layer, r"Conv\dDTranspose"):
        return Kernel(weight, layer, (rank - 1,), taps, shape[-2])
    if _is_a(layer, r"(Separable)?Conv\dD") and getattr(layer, "groups", 1) == 1:
        return Kernel(weight, layer, (rank - 2,), taps, shape[-1])
    return None
