"""The ways to fine-tune that fine_tune.py compares."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import keras

import tf_sparse_ops as tso

RANK = 8

# Is given a model, its backbone, the pattern of its head and a seed. It returns the slices to
# train, or None to train every weight that it has left trainable.
Prepare = Callable[[keras.Model, keras.Model, str | None, int], list[tso.SliceVariable] | None]


@dataclasses.dataclass(frozen=True)
class Method:
    """`first_rate` is where the search for its learning rate starts. None means it needs none."""

    prepare: Prepare
    first_rate: float | None


def linear_layers(model: keras.Model) -> list[keras.Layer]:
    kinds = keras.layers.Dense | keras.layers.EinsumDense
    return [layer for layer in model._flatten_layers() if isinstance(layer, kinds)]


class LowRank(keras.Layer):
    """Makes a frozen layer add `x @ down @ up` to its product, as in the LoRA paper.

    Keras's own LoRA of an attention kernel has `RANK` for each head, and so many more numbers.
    """

    def __init__(self, layer: keras.Layer) -> None:
        super().__init__(name="low_rank", dtype=layer.dtype_policy)
        shape = tuple(layer.kernel.shape)
        axes = (
            2 if layer.name == "attention_output" else 1
        )  # That one's input has an axis of heads.
        inputs, outputs = shape[:axes], shape[axes:]
        bound = math.prod(inputs) ** -0.5
        down = self.add_weight((*inputs, RANK), keras.initializers.RandomUniform(-bound, bound))
        up = self.add_weight((RANK, *outputs), "zeros")
        product, activation = layer.call, layer.activation

        def call(x: keras.KerasTensor, training: bool | None = None) -> keras.KerasTensor:
            update = keras.ops.tensordot(keras.ops.tensordot(x, down, axes), up, 1)
            return activation(product(x) + update)

        layer.call, layer.activation, self.built = call, None, True


def slices(
    model: keras.Model, backbone: keras.Model, head: str | None, seed: int
) -> list[tso.SliceVariable]:
    return tso.select_by_rank(model, RANK, whole=head, seed=seed)


def keras_lora(model: keras.Model, backbone: keras.Model, *_: object) -> None:
    backbone.enable_lora(RANK)


def lora_on_all(model: keras.Model, backbone: keras.Model, *_: object) -> None:
    backbone.trainable = False
    model.adapters = [LowRank(layer) for layer in linear_layers(backbone)]


def keras_lora_on_all(model: keras.Model, backbone: keras.Model, *_: object) -> None:
    backbone.enable_lora(RANK, list({layer.name for layer in linear_layers(backbone)}))


def frozen(model: keras.Model, backbone: keras.Model, *_: object) -> None:
    backbone.trainable = False


def floor(model: keras.Model, *_: object) -> list[tso.SliceVariable]:
    """Gradients flow back as far as for the other methods, but none is computed for a kernel."""
    return tso.select(model, {"layer_0/.*value/bias": ...})


METHODS = {
    "slices": Method(slices, 3e-3),
    "keras_lora": Method(keras_lora, 3e-3),
    "lora_on_all": Method(lora_on_all, 3e-3),
    "full": Method(lambda *_: None, 1e-4),
    "frozen": Method(frozen, None),
}
TIMED = {name: METHODS[name].prepare for name in ("slices", "keras_lora", "lora_on_all", "full")}
TIMED |= {"keras_lora_on_all": keras_lora_on_all, "floor": floor}
