"""A small decoder with Llama's layers, and the ways to fine-tune its seven projections."""

from __future__ import annotations

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks.harness import Contender
from benchmarks.workloads import LEARNING_RATE, normal

RANK, HEAD_SIZE = 8, 64


class Block(keras.Layer):
    """Attention and a gated MLP. With `remat`, the backward pass computes them again."""

    def __init__(self, width: int, *, remat: bool) -> None:
        super().__init__()
        heads = (None, max(width // HEAD_SIZE, 1), min(width, HEAD_SIZE))
        self.norms = [keras.layers.RMSNormalization() for _ in range(2)]
        self.attention = [keras.layers.EinsumDense("btd,dnh->btnh", heads) for _ in "qkv"]
        self.attention.append(keras.layers.EinsumDense("btnh,nhd->btd", (None, width)))
        widths = [width * 11 // 4] * 2 + [width]
        self.mlp = [keras.layers.Dense(size, use_bias=False) for size in widths]
        self.remat = remat

    def build(self, shape: tuple[int | None, ...]) -> None:
        self.forward(tf.zeros([1, 1, shape[-1]]))

    def forward(self, x: tf.Tensor) -> tf.Tensor:
        normal = self.norms[0](x)
        heads = (layer(normal) for layer in self.attention[:3])
        x += self.attention[3](keras.ops.dot_product_attention(*heads, is_causal=True))
        normal = self.norms[1](x)
        return x + self.mlp[2](tf.nn.silu(self.mlp[0](normal)) * self.mlp[1](normal))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return keras.remat(self.forward)(x) if self.remat else self.forward(x)


def model_of(width: int, blocks: int, *, remat: bool = False) -> keras.Model:
    keras.utils.set_random_seed(0)
    layers = [Block(width, remat=remat) for _ in range(blocks)]
    return keras.Sequential([keras.Input([None, width]), *layers])


def _on(slices: list[tso.SliceVariable]) -> keras.Optimizer:
    return tso.optimizers.SliceOptimizer(
        tso.optimizers.Adam(LEARNING_RATE), slices, others="freeze"
    )


def _lora(model: keras.Model) -> keras.Optimizer:
    for block in model.layers:
        for norm in block.norms:
            norm.trainable = False
        for layer in (*block.attention, *block.mlp):
            layer.enable_lora(RANK)
    return keras.optimizers.Adam(LEARNING_RATE)


# Each makes the optimizer for a model. The floor trains one element, in the first block's value
# kernel, so gradients flow back through all blocks but next to none is computed for a weight.
METHODS: dict[str, Callable[[keras.Model], keras.Optimizer]] = {
    "ours": lambda model: _on(tso.select_by_rank(model, RANK)),
    "floor": lambda model: _on(
        [tso.SliceVariable(model.layers[0].attention[2].kernel, np.s_[:1, :1, :1])]
    ),
    "keras_lora": _lora,
}


def stepping(model: keras.Model, method: str, tokens: int, *, xla: bool = False) -> Contender:
    """One step of `fit`, on sequences of at most 256 tokens."""
    model.compile(METHODS[method](model), "mse")
    model.optimizer.build(model.trainable_weights)
    shape = (max(tokens // 256, 1), min(tokens, 256), model.input_shape[-1])
    batch = tuple(tf.constant(normal(shape, seed)) for seed in range(2))
    step = tf.function(lambda x, y: model.train_step((x, y)), jit_compile=xla)
    return Contender(step, lambda _: batch)
