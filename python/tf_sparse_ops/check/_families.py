"""Small programs that reach each family of our kernels, with NumPy's answers in float64.

None has a matrix product on numbers that a GPU's TensorFloat-32 would round.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

import tf_sparse_ops as tso
from tf_sparse_ops._private import library
from tf_sparse_ops._private.aliases import AnyVariable

Step = Callable[..., Any]
Wrap = Callable[[Step], Step]  # Makes a function eager, traced or compiled.

_ROWS, _WIDTH, _RATE, _EPSILON = 300, 16, 0.1, 1e-3


class Comparison(NamedTuple):
    """A result, and what it should be. The tolerance is both relative and absolute."""

    name: str
    actual: ArrayLike
    expected: ArrayLike
    tolerance: float = 2e-5


def _values(*shape: int, seed: int = 0) -> np.ndarray:
    """Multiples of 1/64, which every float type holds exactly."""
    return np.random.default_rng(seed).integers(-64, 65, shape) / 64


def _ids(*shape: int, seed: int = 0) -> np.ndarray:
    """One id is frequent, and the last rows never occur."""
    ids = np.random.default_rng(seed).integers(0, _ROWS - 20, shape)
    return np.where(ids % 5 == 0, 7, ids)


def _floats(values: np.ndarray) -> tf.Tensor:
    return tf.constant(values, tf.float32)


def _summed(ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
    sums = np.zeros((_ROWS, _WIDTH))
    np.add.at(sums, ids, rows)
    return sums


def _adam(start: np.ndarray, gradients: Sequence[np.ndarray]) -> np.ndarray:
    value, m, v = start, 0 * start, 0 * start
    for step, gradient in enumerate(gradients, 1):
        m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
        rate = _RATE * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        value = value - rate * m / (np.sqrt(v) + _EPSILON)
    return value


def _training(
    read: Step, optimizer: keras.optimizers.Optimizer, variables: list[AnyVariable]
) -> Step:
    """A step in which `incoming` is the gradient of what `read` gives."""
    optimizer.build(variables)

    def step(inputs: object, incoming: object) -> object:
        with tf.GradientTape() as tape:
            outputs = read(inputs)
        gradients = tape.gradient(outputs, variables, output_gradients=incoming)
        optimizer.apply(gradients, variables)
        return outputs

    return step


def _filled(layer: keras.Layer, seed: int = 0) -> np.ndarray:
    layer.build()
    layer.set_weights([table := _values(_ROWS, _WIDTH, seed=seed)])
    return table


def copies(wrap: Wrap) -> Iterator[Comparison]:
    """Reads, writes and adds to a strided region and a list of columns."""
    start, strided, listed = _values(33, 20), np.s_[30:2:-3, 1::2], np.s_[:, [9, 2, 14]]
    parent = tf.Variable(_floats(start))
    first, second = tso.SliceVariable(parent, strided), tso.SliceVariable(parent, listed)

    def step() -> tf.Tensor:
        first.assign(first * 2)
        second.assign_add(tf.ones(second.shape))
        return tf.identity(first)

    read = wrap(step)()
    start[strided] *= 2
    start[listed] += 1
    yield Comparison("The read", read, start[strided], 0)
    yield Comparison("The variable", parent, start, 0)


def slices(wrap: Wrap, dtype: str = "float32", tolerance: float = 2e-5) -> Iterator[Comparison]:
    """Adam on some columns, with a part-sized gradient through a product."""
    start, key, inputs = _values(24, 40), np.s_[:, 8:29], _values(4, 24, seed=1).round()
    incoming = [_values(4, 40, seed=seed).round() for seed in (2, 3)]
    kernel = tf.Variable(tf.constant(start, dtype))
    optimizer = tso.optimizers.Adam(_RATE, epsilon=_EPSILON)
    step = wrap(_training(lambda x: x @ kernel, optimizer, [tso.SliceVariable(kernel, key)]))
    for one in incoming:
        step(tf.constant(inputs, dtype), tf.constant(one, dtype))
    start[key] = _adam(start[key], [(inputs.T @ one)[key] for one in incoming])
    yield Comparison("The kernel", kernel, start, tolerance)


def rows(wrap: Wrap) -> Iterator[Comparison]:
    """Many steps between stock ops, with nothing read back until the end.

    So work on a wrong stream shows, and so does memory that is given back too early.
    """
    expected, ids = _values(_ROWS, _WIDTH), _ids(5_000)
    table, incoming = tf.Variable(_floats(expected)), _values(len(ids), _WIDTH)
    train = _training(functools.partial(tf.gather, table), tso.optimizers.SGD(2**-6), [table])
    step = wrap(lambda ids, incoming: tf.reduce_max(train(ids, incoming * 2), 0))
    given, shifts = (tf.constant(ids), _floats(incoming)), range(20)
    seen = [step((given[0] + shift) % _ROWS, given[1]) for shift in shifts]
    for shift in shifts:
        moved = (ids + shift) % _ROWS
        yield Comparison(f"Read {shift}", seen[shift], expected[moved].max(0))
        expected = expected - _summed(moved, incoming) / 32
    yield Comparison("The table", table, expected)


def exact(wrap: Wrap) -> Iterator[Comparison]:
    """Rows that are not looked up move as they would under dense Adam."""
    layer = tso.layers.Embedding(_ROWS, _WIDTH)
    start, incoming = _filled(layer), _values(40, _WIDTH)
    optimizer = tso.optimizers.Adam(_RATE, epsilon=_EPSILON, sparse_mode="exact")
    step = wrap(_training(layer, optimizer, layer.trainable_weights))
    batches = [_ids(40, seed=seed) for seed in range(4)]
    for ids in batches:
        step(tf.constant(ids), _floats(incoming))
    expected = _adam(start, [_summed(ids, incoming) for ids in batches])
    yield Comparison("The lookup", wrap(layer)(tf.range(_ROWS, dtype=tf.int64)), expected)
    yield Comparison("The table", layer.get_weights()[0], expected)


def accumulated(wrap: Wrap) -> Iterator[Comparison]:
    """Two updates, each with the mean gradient of two steps."""
    expected, incoming = _values(_ROWS, _WIDTH), _values(100, _WIDTH)
    table, optimizer = (
        tf.Variable(_floats(expected)),
        tso.optimizers.SGD(_RATE, gradient_accumulation_steps=2),
    )
    step = wrap(_training(functools.partial(tf.gather, table), optimizer, [table]))
    for seed in range(4):
        step(tf.constant(ids := _ids(100, seed=seed)), _floats(incoming))
        expected -= _RATE / 2 * _summed(ids, incoming)
    yield Comparison("The table", table, expected)


def bags(wrap: Wrap) -> Iterator[Comparison]:
    """Weighted sums, and the gradient of their weights."""
    layer = tso.layers.EmbeddingBag(_ROWS, _WIDTH, combiner="sum")
    table, ids, weights, incoming = _filled(layer), _ids(9, 6), _values(9, 6), _values(9, _WIDTH)

    def step(ids: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            sums = layer(ids, weights)
        return sums, tape.gradient(sums, weights, output_gradients=_floats(incoming))

    sums, gradient = wrap(step)(tf.constant(ids), _floats(weights))
    yield Comparison("The sums", sums, np.einsum("biw,bi->bw", table[ids], weights))
    yield Comparison("The gradient", gradient, np.einsum("biw,bw->bi", table[ids], incoming))


def collection(wrap: Wrap) -> Iterator[Comparison]:
    """Row-wise Adagrad on several tables, clipped by one norm."""
    tables = {c: tso.layers.EmbeddingBag(_ROWS, _WIDTH, combiner=c) for c in ("sum", "mean")}
    starts = {name: _filled(layer, len(name)) for name, layer in tables.items()}
    layer, ids, incoming = (
        tso.layers.EmbeddingCollection(tables),
        _ids(500, 5),
        _values(500, _WIDTH),
    )
    layer.build()
    optimizer = tso.optimizers.RowwiseAdagrad(
        _RATE, initial_accumulator_value=0.1, epsilon=0, global_clipnorm=20
    )
    step = wrap(_training(layer, optimizer, layer.trainable_weights))
    found = step(dict.fromkeys(tables, tf.constant(ids)), dict.fromkeys(tables, _floats(incoming)))
    factors, summed = {"sum": 1, "mean": 1 / 5}, _summed(ids, incoming[:, None])
    clipped = summed * 20 / np.linalg.norm([summed * factor for factor in factors.values()])
    for name, factor in factors.items():
        gradient = clipped * factor
        moved = _RATE * gradient / np.sqrt(0.1 + np.mean(gradient**2, 1, keepdims=True))
        yield Comparison(f"The {name}", found[name], starts[name][ids].sum(1) * factor)
        yield Comparison(f"The {name}'s table", tables[name].embeddings, starts[name] - moved)


def int8(wrap: Wrap) -> Iterator[Comparison]:
    """A pooled lookup in a quantized table."""
    layer, ids = tso.layers.EmbeddingBag(_ROWS, _WIDTH, combiner="mean"), _ids(9, 6)
    table = _filled(layer)
    layer.quantize("int8")
    yield Comparison("The means", wrap(layer)(tf.constant(ids)), table[ids].mean(1), 1 / 127)


def keys(wrap: Wrap) -> Iterator[Comparison]:
    """New keys get rows, and a removed one loses its row."""
    layer = tso.layers.DynamicEmbedding(_ROWS, _WIDTH, embeddings_initializer="ones")
    layer.build()
    ids, incoming, pitch = _ids(60), _values(60, _WIDTH), 10**12
    read = functools.partial(layer, training=True)
    step = wrap(_training(read, tso.optimizers.SGD(1.0), layer.trainable_weights))
    step(tf.constant(ids * pitch), _floats(incoming))
    layer.remove([7 * pitch])
    expected = (1 - _summed(ids, incoming)[ids]) * (ids != 7)[:, None]
    yield Comparison("The rows", layer(tf.constant(ids * pitch), training=False), expected)


def hashes(wrap: Wrap) -> Iterator[Comparison]:
    """What deltas find changed rows by. No compiled program asks for it."""

    def mix(x: np.ndarray) -> np.ndarray:
        x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return x ^ x >> np.uint64(31)

    table = _values(_ROWS, _WIDTH).astype(np.float32)
    actual, digest = wrap(lambda x: library.load().tensor_hash_rows(x, salt=0))(_floats(table))
    factors = mix(np.arange(1, _WIDTH + 1, dtype=np.uint64)) | np.uint64(1)
    expected = (table.view(np.uint32) * factors).sum(1)
    total = mix(expected + mix(np.arange(_ROWS, dtype=np.uint64))).sum(keepdims=True)
    yield Comparison("The hashes", actual, expected, 0)
    yield Comparison("The digest", digest[None], total, 0)


FAMILIES: dict[str, Callable[[Wrap], Iterator[Comparison]]] = {
    "copies": copies,
    "slices": slices,
    "slices-float64": functools.partial(slices, dtype="float64", tolerance=1e-6),
    "slices-float16": functools.partial(slices, dtype="float16", tolerance=2**-10),
    "slices-bfloat16": functools.partial(slices, dtype="bfloat16", tolerance=2**-7),
    "rows": rows,
    "exact": exact,
    "accumulated": accumulated,
    "bags": bags,
    "collection": collection,
    "int8": int8,
    "keys": keys,
    "hashes": hashes,
}
