"""Trains 8 rows of a table of 200,000, and compares that with masking the gradient."""

from __future__ import annotations

import statistics
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso

ROWS = np.s_[1000:1008]


def train(table: tf.Variable, trained: Any, optimizer: Any, mask: Any = 1.0) -> float:
    """Pulls the rows towards 1, and returns the median milliseconds per step."""

    @tf.function
    def step() -> None:
        with tf.GradientTape() as tape:
            rows = table[ROWS] if trained is table else trained
            loss = tf.reduce_sum((rows - 1) ** 2)
        optimizer.apply([tape.gradient(loss, trained) * mask], [trained])

    times = []
    for _ in range(20):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main() -> None:
    before = np.random.default_rng(0).standard_normal((200_000, 64), np.float32)
    sliced, masked = tf.Variable(before), tf.Variable(before)
    ours = train(sliced, tso.SliceVariable(sliced, ROWS), tso.optimizers.AdamW(0.1))
    mask = np.zeros((len(before), 1), np.float32)
    mask[ROWS] = 1
    stock = train(masked, masked, keras.optimizers.AdamW(0.1), mask)

    print(f"{'':16}{'rows moved':>12}{'rows unchanged':>16}{'ms per step':>13}")
    for name, table, milliseconds in [("Slice", sliced, ours), ("Gradient mask", masked, stock)]:
        moved = int((table.numpy() != before).any(axis=1).sum())
        print(f"{name:16}{moved:12,}{len(before) - moved:16,}{milliseconds:13.2f}")
    np.testing.assert_allclose(sliced[ROWS], masked[ROWS], atol=1e-4)
    print(f"The 8 rows end up the same. The slice is {stock / ours:.0f} times as fast, and")
    print("weight decay leaves its other rows alone.")


if __name__ == "__main__":
    main()
