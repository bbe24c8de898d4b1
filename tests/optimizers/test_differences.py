"""One test for each line of "Differences from Keras" in docs/sparse-training.md."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import assert_close

import tf_sparse_ops as tso


def both(name, *args, gradients, start=(1.0, 1.0), constraint=None, uses=1, **options):
    """The variable and optimizer after the steps: ours, and then Keras's."""
    for module in (tso.optimizers, keras.optimizers):
        variable = tf.Variable(start, constraint=constraint)
        optimizer = getattr(module, name)(*args, **options)
        for gradient in gradients:
            optimizer.apply([gradient] * uses, [variable] * uses)
        yield variable, optimizer


def rows(values, ids):
    return tf.IndexedSlices(tf.constant(values), tf.constant(ids), tf.constant([2]))


def test_rows_outside_a_sparse_gradient_stand_still():
    (ours, _), (stock, _) = both("AdamW", 0.1, 0.5, gradients=[rows([1.0], [0])])
    assert_close([ours[1], stock[1]], [1, 0.95])


def test_repeated_ids_are_summed_before_they_are_squared():
    (_, ours), (_, stock) = both("Adagrad", 0.1, 0.0, gradients=[rows([1.0, 1.0], [0, 0])])
    assert [optimizer.variables[-1].numpy()[0] for optimizer in (ours, stock)] == [4, 2]


def test_a_16_bit_variable_has_float32_state():
    start = tf.ones([2], tf.bfloat16)
    pairs = both("Adam", gradients=[start], start=start)
    assert [optimizer.variables[-1].dtype for _, optimizer in pairs] == ["float32", "bfloat16"]


def test_an_average_is_taken_after_the_constraint():
    pairs = both("SGD", 1.0, gradients=[tf.fill([2], 3.0)], constraint=tf.nn.relu, use_ema=True)
    assert [optimizer.variables[-1].numpy()[0] for _, optimizer in pairs] == [0, -2]


def test_under_accumulation_a_constraint_waits_for_the_update():
    pairs = both(
        "SGD", gradients=[tf.ones([2])], constraint=lambda x: x / 2, gradient_accumulation_steps=2
    )
    assert [variable.numpy()[0] for variable, _ in pairs] == [1, 0.5]


def test_a_constraint_reaches_only_the_rows_of_a_sparse_gradient():
    pairs = both("SGD", gradients=[rows([1.0], [0])], constraint=lambda x: x / 2)
    assert [variable.numpy()[1] for variable, _ in pairs] == [1, 0.5]


def test_a_variable_passed_twice_decays_before_each_update():
    pairs = both("SGD", 0.5, gradients=[tf.ones([2])], weight_decay=1.0, uses=2)
    assert [variable.numpy()[0] for variable, _ in pairs] == [-0.5, -0.75]
    with pytest.raises(ValueError, match="passed twice"):
        next(both("SGD", gradients=[tf.ones([2])], gradient_accumulation_steps=2, uses=2))


def test_complex_numbers_are_pairs_of_reals():
    (ours, _), (stock, _) = both("Adagrad", 1.0, 0.0, gradients=[tf.constant([3 + 4j])], start=[0j])
    np.testing.assert_allclose([ours[0], stock[0]], [-1 - 1j, -1], atol=1e-6)


def test_lazy_adam_loses_its_step_count_through_a_keras_file(tmp_path):
    model = tf_keras.Sequential([tf_keras.layers.Embedding(4, 2, input_length=1)])
    model.compile(tso.compat.LazyAdam(), "mse")
    model.train_on_batch(np.zeros((1, 1)), np.ones((1, 1, 2)))
    counts = []
    for name in ("model.keras", "model.h5"):
        model.save(str(tmp_path / name))
        counts.append(tf_keras.models.load_model(str(tmp_path / name)).optimizer.iterations.numpy())
    assert counts == [0, 1]
