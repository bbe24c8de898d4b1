"""Loads the op library by hand, and runs a raw op in a v1 Session."""

from __future__ import annotations

import tensorflow as tf
import tqdm

import tf_sparse_ops as tso


def main() -> None:
    ops = tf.load_op_library(tso.library_path())
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        matrix = tf.Variable(tf.zeros([4, 4]))
        m, v = (tf.Variable(tf.zeros([2, 2])) for _ in range(2))
        step = tf.compat.v1.placeholder(tf.float32, [])

        # matrix[0:4:2, 0:4][:, [3, 1]]
        region = {"begin": [0], "end": [4], "strides": [2], "indices": [3, 1], "index_axes": [1]}
        values = ops.resource_slice_read(matrix.handle, **region, dtype=tf.float32)
        (gradient,) = tf.gradients(tf.reduce_sum((values - 5) ** 2), values)
        update = ops.resource_slice_apply_adam(
            matrix.handle, m.handle, v.handle, beta1_power=0.9**step, beta2_power=0.999**step,
            lr=0.1, beta1=0.9, beta2=0.999, epsilon=1e-8, grad=gradient, weight_decay=0.0, **region,
        )  # fmt: skip

        session.run(tf.compat.v1.global_variables_initializer())
        for number in tqdm.trange(1, 301):
            session.run(update, {step: number})
        print(session.run(matrix).round(2))


if __name__ == "__main__":
    main()
