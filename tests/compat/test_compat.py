"""The stand-ins for tf.contrib's and TensorFlow Addons' lazy Adam."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import assert_close, assert_untouched_outside, random

import tf_sparse_ops as tso

v1 = tf.compat.v1
BATCHES = [[1, 1, 3], [0, 3, 3], [1, 0, 1]]


def lazy_adam(table, epsilon):
    table = table.astype(np.float64)
    m, v = np.zeros_like(table), np.zeros_like(table)
    for t, ids in enumerate(BATCHES, 1):
        rows, counts = np.unique(ids, return_counts=True)
        gradient = 2 * table[rows] * counts[:, None]
        m[rows] = 0.9 * m[rows] + 0.1 * gradient
        v[rows] = 0.999 * v[rows] + 0.001 * gradient**2
        table[rows] -= (
            0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m[rows] / (np.sqrt(v[rows]) + epsilon)
        )
    return table


@pytest.mark.parametrize("key", [None, np.s_[::-1, 1:]], ids=["variable", "slice"])
@pytest.mark.parametrize("mode", ["eager", "function", "xla", "session"])
@pytest.mark.parametrize("name", ["LazyAdam", "LazyAdamOptimizer"])
def test_only_the_rows_of_a_gradient_move(device, name, mode, key):
    before = random((5, 3))

    def make():
        parent, optimizer = tf.Variable(before), getattr(tso.compat, name)(0.1, epsilon=0.01)
        variable = parent if key is None else tso.SliceVariable(parent, key)

        def step(ids):
            gradient = tf.IndexedSlices(2 * tf.gather(variable, ids), ids)
            return optimizer.apply_gradients([(gradient, variable)])

        return parent, step

    if mode == "session":
        with tf.Graph().as_default(), v1.Session() as session:
            (parent, step), ids = make(), v1.placeholder(tf.int32, [None])
            op = step(ids)
            session.run(v1.global_variables_initializer())
            for batch in BATCHES:
                session.run(op, {ids: batch})
            after = session.run(parent)
    else:
        parent, step = make()
        run = (
            step
            if mode == "eager"
            else tf.function(lambda ids: (step(ids), None)[1], jit_compile=mode == "xla")
        )
        for batch in BATCHES:
            run(tf.constant(batch))
        after = parent.numpy()
    key = ... if key is None else key
    assert_close(after[key], lazy_adam(before[key], 0.01), 1e-4)
    assert_untouched_outside(after, before, key)


def test_lazy_adam_in_a_tf_keras_model_saves_and_resumes(tmp_path):
    model = tf_keras.Sequential(
        [tf_keras.layers.Embedding(5, 3, input_length=1, weights=[random((5, 3))])]
    )
    model.compile(
        tso.compat.LazyAdam(0.1, epsilon=0.01), lambda _, y: tf.reduce_sum(y**2, [1, 2]) * 3
    )
    for i, batch in enumerate(BATCHES):
        model.train_on_batch(np.array(batch)[:, None], np.zeros(3))
        if i == 0:
            model.save_weights(tmp_path / "w")
            revived = tf_keras.optimizers.deserialize(
                tf_keras.optimizers.serialize(model.optimizer), use_legacy_optimizer=True
            )
            assert type(revived) is tso.compat.LazyAdam
            model.compile(revived, model.loss)
            model.load_weights(tmp_path / "w")
    assert_close(model.get_weights()[0], lazy_adam(random((5, 3)), 0.01), 1e-4)


def test_a_ref_variable_is_refused():
    with tf.Graph().as_default():
        table = v1.Variable(tf.ones([3, 2]), use_resource=False)
        with pytest.raises(TypeError, match="use_resource=True"):
            tso.compat.LazyAdamOptimizer().minimize(tf.gather(table, [1]))
