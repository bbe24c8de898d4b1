"""Chooses random input rows of every linear kernel, with as many elements as LoRA would train."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence

import numpy as np

from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops._private.paths import path_of
from tf_sparse_ops._tuning.kernels import Kernel, kernels_of
from tf_sparse_ops._tuning.weights import matching, patterns_in, weights_of
from tf_sparse_ops._variables.slice_variable import SliceVariable
from tf_sparse_ops.optimizers._slices.plan import how_to_train


class Slices(list[SliceVariable]):
    """A list of slices that prints how much of its model they hold."""

    def __init__(self, slices: Iterable[SliceVariable], model_size: int) -> None:
        super().__init__(slices)
        self._model_size = model_size

    @property
    def size(self) -> int:
        """How many elements the slices have in all."""
        return sum(math.prod(part.shape) for part in self)

    def __repr__(self) -> str:
        return (
            f"<{len(self)} slices with {self.size:,} of the model's {self._model_size:,} elements "
            f"({self.size / self._model_size:.2%})>"
        )


def select_by_rank(
    model: Model,
    rank: int = 8,
    *,
    weights: str | Sequence[str] | None = None,
    whole: str | Sequence[str] | None = None,
    seed: int = 0,
) -> Slices:
    """Makes a slice of each linear kernel, with as many elements as LoRA of `rank` would train.

    A slice holds all that multiplies some of the layer's inputs, which are chosen at random. It has
    at most `rank * (inputs + outputs)` elements, but always takes one input.

    >>> layers = [keras.layers.Dense(64, name="body"), keras.layers.Dense(2, name="head")]
    >>> model = keras.Sequential([keras.Input([64]), *layers])
    >>> tso.select_by_rank(model, rank=2, whole="head/")
    <3 slices with 386 of the model's 4,290 elements (9.00%)>

    Args:
        model: A built model of Keras 3 or tf_keras.
        rank: The rank of the LoRA whose size to match.
        weights: One or more regular expressions, which are matched as in `select`. By default, the
            trainable kernels of all `Dense`, `EinsumDense` and convolution layers are taken, but
            for depthwise and grouped ones, and those inside a recurrent layer.
        whole: The same, for weights that are trained whole, such as those of a new head.
        seed: Decides which inputs are chosen. The same seed gives the same slices on any machine.

    Returns:
        A list of slices in the order of the model's layers. Its `size` is their number of elements.
    """
    if not isinstance(rank, numbers.Integral) or rank < 1:
        raise ValueError(f"rank = {rank!r}, but it must be an integer of at least 1.")
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**32:
        raise ValueError(f"seed = {seed!r}, but it must be an integer from 0 to 2**32 - 1.")
    every = weights_of(model)
    taken_whole = {id(w) for pattern in patterns_in(whole) for w in matching(model, pattern)}
    kernels = _chosen_kernels(model, weights, taken_whole)
    slices = []
    for position, weight in enumerate(every):
        if id(weight) in taken_whole:
            slices.append(SliceVariable(weight))
        elif kernel := kernels.get(id(weight)):
            slices.append(_slice(kernel, rank, [seed, position]))
    return Slices(slices, sum(math.prod(weight.shape) for weight in every))


def _chosen_kernels(
    model: Model, weights: str | Sequence[str] | None, whole: set[int]
) -> dict[int, Kernel]:
    """The trainable kernels that `weights` names and `whole` lacks, by the id of their weight."""
    kernels = {id(kernel.weight): kernel for kernel in kernels_of(model)}
    if weights is None:
        named = list(kernels.values())
    else:
        named = []
        for pattern in patterns_in(weights):
            found = matching(model, pattern, trainable_only=False)
            if not (own := [kernels[id(weight)] for weight in found if id(weight) in kernels]):
                raise ValueError(
                    f"{pattern!r} matches no linear kernel, but only weights such as "
                    f"{path_of(found[0])}. Name those in `whole`, or slice them with tso.select."
                )
            named += own
        if not named:
            raise ValueError("weights is empty, so no kernel would be selected.")
    if not (named := [kernel for kernel in named if id(kernel.weight) not in whole]):
        besides = " besides those in `whole`" * bool(whole)
        raise ValueError(
            f"{model.name} has no linear kernel to slice{besides}. Choose slices with tso.select."
        )
    trainable = set(map(id, model.trainable_weights))
    chosen = {id(kernel.weight): kernel for kernel in named if id(kernel.weight) in trainable}
    for kernel in named:
        # Passing over a quantized backbone would leave only a new head to be trained.
        is_quantized = kernel.layer.trainable and getattr(kernel.layer, "quantization_mode", None)
        if id(kernel.weight) not in trainable and (is_quantized or not chosen):
            raise ValueError(
                f"{path_of(kernel.weight)} is not trainable. {how_to_train(kernel.weight)}"
            )
    return chosen


def _slice(kernel: Kernel, rank: int, seed: list[int]) -> SliceVariable:
    budget = rank * (kernel.features * kernel.taps + kernel.outputs)
    count = max(budget // (kernel.taps * kernel.outputs), 1)
    if count >= kernel.features or kernel.is_rewritten:
        return SliceVariable(kernel.weight)
    # Training resumes only with the same slices, and NumPy promises never to change this generator.
    features = np.random.RandomState(seed).permutation(kernel.features)[:count]
    return SliceVariable(kernel.weight, kernel.key_for(np.sort(features)))
