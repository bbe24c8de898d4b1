"""PyTorch, FBGEMM and Recommenders-Addons. Each runs in a process and environment of its own."""

from __future__ import annotations

import os
import pathlib
import pickle
import subprocess
import sys
import weakref
from typing import Any

import numpy as np

from benchmarks.harness import CHECKED_STEPS, Contender
from benchmarks.workloads import BETAS, EPSILON, LEARNING_RATE, Columns, Keyed, Rows, Tables


def sparse_adam(work: Rows) -> Contender:
    import torch

    table, values = torch.from_numpy(work.table()).clone(), torch.from_numpy(work.gradient)
    optimizer, start = (
        torch.optim.SparseAdam([table], LEARNING_RATE, BETAS, EPSILON),
        table[work.watched],
    )

    def inputs(step: int) -> tuple[Any, ...]:
        ids = torch.from_numpy(work.ids(step))[None]
        table.grad = torch.sparse_coo_tensor(ids, values, table.shape, check_invariants=False)
        return ()

    return Contender(optimizer.step, inputs, lambda: np.asarray(table[work.watched] - start))


def fused_adam(work: Columns) -> Contender:
    import torch

    part = torch.from_numpy(work.part).clone()
    part.grad = torch.from_numpy(work.gradient).clone()
    # PyTorch adds epsilon after the bias correction; this makes the first step the same.
    epsilon = EPSILON / (1 - BETAS[1]) ** 0.5
    optimizer = torch.optim.Adam([part], LEARNING_RATE, BETAS, epsilon, fused=True)
    return Contender(optimizer.step, movement=lambda: part.numpy() - work.part)


def fbgemm(work: Rows, rule: str) -> Contender:
    """The fused backward pass of a table whose bags hold one id each. The forward is not timed."""
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tables

    layer = tables.SplitTableBatchedEmbeddingBagsCodegen(
        [(work.rows, work.width, tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU)],
        optimizer=getattr(tables.OptimType, rule),
        learning_rate=LEARNING_RATE,
        eps=EPSILON,
        stochastic_rounding=False,
    )
    (table,) = layer.split_embedding_weights()
    table.copy_(torch.from_numpy(work.table()))
    values, offsets, start = (
        torch.from_numpy(work.gradient),
        torch.arange(work.count + 1),
        table[work.watched],
    )
    return Contender(
        lambda output: output.backward(values),
        lambda step: (layer(torch.from_numpy(work.ids(step)), offsets),),
        lambda: np.asarray(table[work.watched] - start),
    )


def fbgemm_bags(work: Tables) -> Contender:
    """The forward and the fused backward pass of all tables, under row-wise Adagrad."""
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tables

    layer = tables.SplitTableBatchedEmbeddingBagsCodegen(
        [(work.rows, work.width, tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU)]
        * work.tables,
        optimizer=tables.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LEARNING_RATE,
        eps=EPSILON,
        stochastic_rounding=False,
    )
    weights = layer.split_embedding_weights()
    for table in weights:
        table.copy_(torch.from_numpy(work.table()))
    upstream = torch.from_numpy(np.tile(work.gradient, work.tables))
    offsets = torch.arange(work.tables * work.batch + 1) * work.bag
    return Contender(
        lambda ids: layer(ids, offsets).backward(upstream),
        lambda step: (torch.from_numpy(work.ids(step).ravel()),),
        lambda: weights[-1].numpy() - work.table(),
    )


def fbgemm_int8(work: Tables) -> Contender:
    """Its tables for inference, in int8 with a scale and an offset in each row."""
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tables

    spec = ("", work.rows, work.width, tables.SparseType.INT8, tables.EmbeddingLocation.HOST)
    layer = tables.IntNBitTableBatchedEmbeddingBagsCodegen(
        [spec] * work.tables, device="cpu", output_dtype=tables.SparseType.FP32
    )
    layer.initialize_weights()
    table = work.table()
    low = table.min(1, keepdims=True).astype(np.float16)
    step = ((table.max(1, keepdims=True) - low) / 255).astype(np.float16)
    codes = np.clip(np.round((table - low) / step), 0, 255).astype(np.uint8)
    for rows, ranges in layer.split_embedding_weights():
        rows.copy_(torch.from_numpy(codes))
        ranges.copy_(torch.from_numpy(np.hstack([step, low]).view(np.uint8)))
    offsets, results = torch.arange(work.tables * work.batch + 1) * work.bag, []

    def run(ids: Any) -> None:
        results[:] = [layer(ids, offsets)]

    return Contender(
        run,
        lambda number: (torch.from_numpy(work.ids(number).ravel()),),
        lambda: results[0][:, -work.width :].numpy(),
    )


def torch_bags(work: Tables) -> Contender:
    """The same with `EmbeddingBag` and `SparseAdam`."""
    import torch

    layers = [
        torch.nn.EmbeddingBag.from_pretrained(
            torch.from_numpy(work.table()), False, mode="sum", sparse=True
        )
        for _ in range(work.tables)
    ]
    optimizer = torch.optim.SparseAdam([x.weight for x in layers], LEARNING_RATE, BETAS, EPSILON)
    upstream = [torch.from_numpy(work.gradient)] * work.tables

    def step(ids: Any) -> None:
        optimizer.zero_grad()
        torch.autograd.backward(
            [layer(some) for layer, some in zip(layers, ids, strict=True)], upstream
        )
        optimizer.step()

    return Contender(
        step,
        lambda number: (torch.from_numpy(work.ids(number)),),
        lambda: layers[-1].weight.detach().numpy() - work.table(),
    )


def addons(work: Keyed) -> Contender:
    """A whole Adam step on a table of Recommenders-Addons, whose keys all have their state."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow as tf
    import tf_keras
    from tensorflow_recommenders_addons import dynamic_embedding

    layer = dynamic_embedding.keras.layers.Embedding(work.width, init_capacity=work.capacity)
    keys = tf.constant(work.keys(np.arange(work.known)))
    layer.params.upsert(keys, work.table())
    adam = tf_keras.optimizers.legacy.Adam(LEARNING_RATE, *BETAS, EPSILON)
    optimizer = dynamic_embedding.DynamicEmbeddingOptimizer(adam)

    @tf.function
    def step(batch: Any, targets: Any) -> None:
        with tf.GradientTape() as tape:
            loss = tf.nn.l2_loss(layer(batch) - targets)
        weights = layer.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    step(keys, work.table())  # Its gradient is zero, so it only makes the state.
    optimizer.iterations.assign(0)
    watched, targets = tf.constant(work.keys(work.ids(0))), tf.constant(work.targets)
    start = layer.params.lookup(watched).numpy()
    return Contender(
        step,
        lambda number: (tf.constant(work.keys(work.ids(number))), targets),
        lambda: layer.params.lookup(watched).numpy() - start,
    )


class Remote:
    """The contender that `make(*arguments)` returns in a process of `python`, which times it."""

    agrees_for = CHECKED_STEPS

    def __init__(self, python: str, make: Any, *arguments: Any) -> None:
        self._process = subprocess.Popen(
            [os.path.abspath(python), "-m", __name__],
            cwd=pathlib.Path(__file__).parent.parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        weakref.finalize(self, self._process.communicate)
        self._call(make.__name__, *arguments)

    def _call(self, *request: Any) -> Any:
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def time(self, step: int) -> float:
        return self._call("time", step)

    def movement(self) -> Any:
        return self._call("movement")


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # What the libraries print must not mix with the replies.
    name, *arguments = pickle.load(sys.stdin.buffer)
    contender = globals()[name](*arguments)
    pickle.dump(None, replies)
    while sys.stdin.buffer.peek():
        name, *arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(contender, name)(*arguments), replies)


if __name__ == "__main__":
    _serve()
