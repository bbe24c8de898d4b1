"""An id out of range raises before anything is written, under XLA as outside it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_same_bits

import tf_sparse_ops as tso

pytestmark = pytest.mark.usefixtures("cpu")
L, OUT_OF_RANGE = tso.layers, (tf.errors.InvalidArgumentError,)
LAYERS = {
    "rows": lambda: L.Embedding(4, 2),
    "bags": lambda: L.EmbeddingBag(4, 2),
    "masked shards": lambda: L.EmbeddingBag(4, 2, mask_zero=True, shards=2),
    "16 bits": lambda: L.Embedding(4, 2, dtype="bfloat16"),
    "stock": lambda: keras.layers.Embedding(4, 2),
}


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        *((name, {}) for name in LAYERS),
        ("rows", {"sparse_mode": "exact"}),
        ("rows", {"use_ema": True}),
        ("bags", {"gradient_accumulation_steps": 2, "use_ema": True, "clipnorm": 1.0}),
    ],
    ids=str,
)
def test_a_compiled_step_raises_and_changes_nothing(layer, options):
    check_failed_steps(layer, lambda _: tso.optimizers.Adam(0.1, **options))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("family", [keras, tso], ids=["stock", "ours"])
def test_so_does_that_of_a_wrapper(family, scaled):
    def make(model):
        columns = tso.SliceVariable(model.weights[0], np.s_[:, 1:])
        optimizer = tso.optimizers.SliceOptimizer(family.optimizers.Adam(0.1), [columns])
        return tso.optimizers.LossScaleOptimizer(optimizer, 2.0) if scaled else optimizer

    check_failed_steps("16 bits", make)


def check_failed_steps(layer, make_optimizer):
    layers = [LAYERS[layer](), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([2], dtype="int32"), *layers])
    model.compile(make_optimizer(model), "mse", jit_compile=True)
    model.train_on_batch(np.array([[1, 3]]), np.ones((1, 1)))
    variables = [*model.weights, *model.optimizer.variables]
    before = [variable.numpy() for variable in variables]
    for _ in range(20):  # What XLA has run by the time of the error varies.
        with pytest.raises(OUT_OF_RANGE, match=r"indices\[1\] = 4 is not in \[0, 4\)"):
            model.train_on_batch(np.array([[1, 4]]), np.ones((1, 1)))
    for variable, value in zip(variables, before, strict=True):
        assert_same_bits(variable.numpy(), value)


@pytest.mark.parametrize("layer", ["rows", "bags", "masked shards"])
def test_a_compiled_lookup_raises(layer):
    with pytest.raises(OUT_OF_RANGE, match=r"= 7 is not in \[0, 4\)"):
        tf.function(LAYERS[layer](), jit_compile=True)(tf.constant([[1, 7]]))


@pytest.mark.parametrize(
    "use",
    [
        lambda view, ids: tf.gather(view, ids),
        lambda view, ids: tso.SliceVariable(view, indices=ids).read_value(),
        lambda view, ids: view.scatter_add(tf.IndexedSlices(tf.ones([2, 2]), ids)),
        lambda view, ids: view.scatter_update(tf.IndexedSlices(tf.ones([2, 2]), ids)),
        lambda view, ids: view.scatter_nd_add(ids[:, None], tf.ones([2, 2])),
    ],
    ids=["gather", "moving set", "scatter_add", "scatter_update", "scatter_nd_add"],
)
def test_a_compiled_use_of_a_slice_raises_and_changes_nothing(use):
    parent = tf.Variable(tf.zeros([5, 2]))
    view = tso.SliceVariable(parent, np.s_[1:4])
    with pytest.raises(OUT_OF_RANGE, match=r"= 3 is not in \[0, 3\)"):
        tf.function(lambda ids: tf.identity(use(view, ids)), jit_compile=True)(tf.constant([0, 3]))
    assert not parent.numpy().any()


def test_weights_in_other_bags_than_their_ids_raise(cpu, run):
    layer = tso.layers.EmbeddingBag(4, 2)
    layer.build()
    ids, weights = tf.ragged.constant([[1, 2], [3]]), tf.ragged.constant([[1.0], [2.0, 3.0]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="at the places where ids has one"):
        run(lambda ids, weights: layer(ids, weights))(ids, weights)


def test_keys_that_do_not_fit_leave_a_table_with_a_dense_gradient_whole():
    layer, optimizer = L.DynamicEmbedding(3, 4, evict=None), tso.optimizers.Adam(0.1, use_ema=True)

    @tf.function(jit_compile=True)
    def step(keys):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(keys, training=True)) + tf.reduce_sum(layer.embeddings**2)
        optimizer.apply([tape.gradient(loss, layer.embeddings)], [layer.embeddings])

    layer.build()
    step(tf.constant([1, 2]))
    variables = [*layer.weights, *optimizer.variables]
    before = [variable.numpy() for variable in variables]
    with pytest.raises(
        OUT_OF_RANGE, match=r"2 new keys, but there is room for 1 .* or let it evict"
    ):
        step(tf.constant([3, 4]))
    for variable, value in zip(variables, before, strict=True):
        assert_same_bits(variable.numpy(), value)


@pytest.mark.parametrize("family", [keras, tso], ids=["stock", "ours"])
def test_a_step_whose_dense_gradient_raises_decays_nothing_and_is_not_counted(family):
    table = tf.Variable(tf.ones([4, 2]))
    rows = tso.SliceVariable(table, np.s_[1:])
    optimizer = tso.optimizers.SliceOptimizer(family.optimizers.AdamW(0.1, 0.5), [rows])

    @tf.function
    def step(ids):
        slow = tf.reduce_sum(tf.linalg.matmul(*[tf.zeros([500, 500]) + float(ids[0])] * 2))
        late_ids = ids + tf.cast(slow, tf.int32)  # By then, whatever need not wait has run.
        optimizer.apply([tf.gather(tf.ones([4, 2]), late_ids)], [table])

    with pytest.raises(OUT_OF_RANGE):
        step(tf.constant([0, 1, 2, 4]))
    assert ((table.numpy() == 1).all(), optimizer.iterations.numpy()) == (True, 0)
