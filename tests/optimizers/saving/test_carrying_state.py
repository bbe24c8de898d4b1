"""`reset_rows` and `carry_over`, against runs in which the new rows were there from the start."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, assert_same_bits, random

import tf_sparse_ops as tso

OPTIMIZERS = {
    "adam": lambda: tso.optimizers.AdamW(0.1, 0.1, amsgrad=True),
    "nadam": lambda: tso.optimizers.Nadam(0.1),
    "ftrl": lambda: tso.optimizers.Ftrl(0.1),
    "rowwise": lambda: tso.optimizers.RowwiseAdagrad(0.1, 0.5),
    "per_row": lambda: tso.optimizers.Adam(0.1, bias_correction="per_row"),
    "average": lambda: tso.optimizers.SGD(0.1, 0.9, use_ema=True, ema_momentum=0.5),
    "accumulated": lambda: tso.optimizers.AdamW(0.1, 0.5, gradient_accumulation_steps=2),
    "exact": lambda: tso.optimizers.Adam(0.1, sparse_mode="exact"),
    "scaled": lambda: tso.optimizers.LossScaleOptimizer(tso.optimizers.Adam(0.1), 2.0, 2),
}
TABLE = random((6, 3))


class Run:
    def __init__(self, name, table):
        self.layer = tso.layers.Embedding(*table.shape, weights=table)
        self.table, self.optimizer = self.layer.embeddings, OPTIMIZERS[name]()

    def train(self, *batches):
        for ids in batches:
            with tf.GradientTape() as tape:
                loss = self.optimizer.scale_loss(tf.reduce_sum(self.layer(np.array(ids)) ** 2))
            self.optimizer.apply(tape.gradient(loss, [self.table]), [self.table])
        return self

    def result(self):
        self.optimizer.finalize_variable_values([self.table])
        return self.table.numpy()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_row_that_is_reset_trains_as_one_that_never_was(name):
    reset = Run(name, TABLE).train([0, 1], [1, 2], [1, 2, 0])
    tso.SliceVariable(reset.table, 1).assign(TABLE[1])
    reset.optimizer.reset_rows(reset.table, [1, 1])
    never = Run(name, TABLE).train([0], [2], [2, 0])
    assert_close(*(run.train([0], [1, 2], [1], [0]).result() for run in (reset, never)), 1e-6)


def test_rows_of_a_slice_are_reset_in_each_mode(cpu, run):
    part = tso.SliceVariable(tf.Variable(TABLE), np.s_[1::2, :2])
    optimizer = tso.optimizers.Adagrad(0.1, 0.5)
    optimizer.apply([tf.ones([3, 2])], [part])
    run(lambda ids: optimizer.reset_rows(part, tf.unique(ids).y))(tf.constant([2, 0, 2]))
    assert_same_bits(optimizer.variables[-1].numpy()[:, 0], np.float32([0.5, 1.5, 0.5]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"= 3 is not in \[0, 3\)"):
        optimizer.reset_rows(part, [1, 3])
    assert optimizer.variables[-1].numpy()[1, 0] == 1.5


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_table_that_is_pruned_reordered_and_grown(name):
    sources, early = np.array([3, -1, 0, 1, -1]), ([0, 1], [1, 2], [3, 0])
    old = Run(name, TABLE[:4]).train(*early)
    new = Run(name, np.where(sources[:, None] < 0, TABLE[4], old.table.numpy()[sources]))
    new.optimizer.carry_over(old.optimizer, [(old.table, new.table, sources)])
    # Here the pruned row 2 is the last one.
    always = Run(name, TABLE[[3, 4, 0, 1, 4, 2]]).train([2, 3], [3, 5], [0, 2])
    results = [run.train([1, 3], [0, 4], [2]).result() for run in (new, always)]
    assert_close(results[0], results[1][:5], 1e-6)
    assert new.optimizer.iterations.numpy() == always.optimizer.iterations.numpy()


def test_points_are_split_in_place_along_any_axis():
    points, optimizer = tf.Variable(TABLE.astype(np.complex64)), tso.optimizers.Adagrad(0.1, 0.5)
    optimizer.apply([tf.complex(TABLE, 2 * TABLE)], [points])
    optimizer.carry_over(optimizer, [(points, points, [2, 2, -1])], axis=-1)
    squares = TABLE[:, [2, 2, 0]] ** 2 * [1, 1, 0]
    assert_close(optimizer.variables[-1].numpy(), 0.5 + np.stack([squares, 4 * squares], -1))


@pytest.mark.parametrize("package", [tso, keras], ids=["ours", "stock"])
def test_other_slices_and_a_grown_head(package):
    def make(units, *keys):
        model = keras.Sequential([keras.Input([6]), keras.layers.Dense(units)])
        slices = [tso.SliceVariable(model.weights[0], key) for key in keys]
        model.compile(tso.optimizers.SliceOptimizer(package.optimizers.Adam(0.1), slices), "mse")
        return model

    old, new = make(3, np.s_[:2], np.s_[[5, 3], 1:]), make(4, np.s_[1::2])
    old.optimizer.apply([tf.constant(TABLE), tf.ones([3])], old.weights)
    new.optimizer.carry_over(old.optimizer, zip(old.weights, new.weights, strict=True))
    expected = np.zeros((6, 4))
    expected[:2, :3], expected[[5, 3], 1:3] = TABLE[:2], TABLE[[5, 3], 1:]
    state = [variable.numpy() for variable in new.optimizer.variables]
    assert state[0] == 1
    assert_close(state[2], 0.1 * expected[1::2])
    assert_close(state[3], 0.001 * expected[1::2] ** 2, 1e-6)
    assert_close(state[4], [0.1, 0.1, 0.1, 0])


def test_what_cannot_be_carried_is_refused_and_nothing_changes():
    old, new = Run("adam", TABLE).train([0]), Run("adam", TABLE)
    new.optimizer.build([new.table])
    pair = (old.table, new.table)
    for other, replaced, message in [
        (old, [], "no weight in common"),
        (old, [(*pair, [0, 1])], "must be 6 integers from -1 to 5"),
        (old, [(*pair, [0, 1, 2, 3, 4, 6])], "must be 6 integers from -1 to 5"),
        (old, [(tf.Variable([1.0]), new.table)], "cannot replace"),
        (Run("nadam", TABLE).train([0]), [pair], "would mean something else"),
        (Run("adam", TABLE), [pair], "is not built"),
    ]:
        with pytest.raises(ValueError, match=message):
            new.optimizer.carry_over(other.optimizer, replaced)
    assert not any(variable.numpy().any() for variable in new.optimizer.variables[2:])
    assert new.optimizer.iterations.numpy() == 0


def test_a_replacement_that_was_left_out_gets_a_warning():
    first, second, shared = (keras.Variable([1.0], name=name) for name in ("a", "a", "b"))
    old, new = tso.optimizers.Adam(), tso.optimizers.Adam()
    old.build([first, shared]), new.build([second, shared])
    with pytest.warns(UserWarning, match="a starts afresh"):
        new.carry_over(old)


def test_reset_rows_of_a_moving_set_takes_positions_in_the_slice(run):
    table, optimizer = tf.Variable(tf.zeros([4, 1])), tso.optimizers.SGD(1.0, momentum=0.5)
    part = tso.SliceVariable(table, indices=tf.Variable([3, 0], trainable=False))
    optimizer.apply([tf.ones([2, 1])], [part])
    run(lambda: optimizer.reset_rows(part, [0]))()
    optimizer.apply([tf.zeros([2, 1])], [part])
    assert part.numpy().tolist() == [[-1], [-1.5]]
