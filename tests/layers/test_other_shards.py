"""An `EmbeddingBag` and its optimizer's state load into another number of shards."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, assert_same_bits, random, transfer

import tf_sparse_ops as tso
from tf_sparse_ops import optimizers
from tf_sparse_ops.layers import EmbeddingBag

TABLE, IDS = random((12, 4)), np.arange(12)[:, None].repeat(2, 1)
BATCHES = [(np.random.default_rng(i).integers(0, 12, (3, 2)), random((3, 4), i)) for i in range(5)]


class SamePaths(keras.Model):
    """Its kernels have the shape of a third of a table, so a shifted one would go unnoticed."""

    def __init__(self, shards):
        super().__init__()
        self.first = EmbeddingBag(12, 4, shards=shards[0], name="table")
        self.middle = keras.layers.Dense(4, use_bias=False)
        self.second = EmbeddingBag(12, 4, shards=shards[1], name="table")
        self(IDS)

    def call(self, ids):
        return self.middle(self.first(ids)) * self.second(ids)


def collected(shards):
    ids = keras.Input([2], dtype="int64")
    tables = {str(i): EmbeddingBag(12, 4, shards=count) for i, count in enumerate(shards)}
    first, second = tso.layers.EmbeddingCollection(tables)(dict.fromkeys(tables, ids)).values()
    return keras.Model(ids, keras.layers.Dense(4)(first) * second)


def unbuilt(shards):
    return keras.Sequential([EmbeddingBag(12, 4, shards=shards[0]), keras.layers.Dense(4)])


OPTIMIZERS = {
    "rowwise": lambda: optimizers.PartialRowwiseAdam(0.1, track_changes=True),
    "exact": lambda: optimizers.AdamW(0.1, 0.3, sparse_mode="exact"),
    "options": lambda: optimizers.Adagrad(0.1, use_ema=True, gradient_accumulation_steps=2),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.Nadam(0.1), 8.0),
    "stock scaled": lambda: keras.optimizers.LossScaleOptimizer(optimizers.Adam(0.1), 8.0),
    "split": lambda: optimizers.SplitOptimizer(optimizers.RowwiseAdagrad(0.1), "adam"),
}


def compiled(model, optimizer, batches=()):
    model.compile(optimizer, "mse", run_eagerly=True)
    for batch in batches:
        model.train_on_batch(*batch)
    return model


def assert_go_on_alike(old, new):
    for model in (old, new):
        for batch in BATCHES[3:]:
            model.train_on_batch(*batch)
        model.optimizer.finalize_variable_values(model.trainable_weights)
    assert_close(new(IDS), old(IDS), 1e-5)


def checkpoint_of(folder, **objects):
    return tf.train.Checkpoint(**objects).write(folder / "checkpoint")


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("make", "saved", "loaded", "steps"),
    [(SamePaths, (1, 2), (3, 1), 0), (collected, (3, 1), (2, 3), 1), (unbuilt, [3], [1], 0)],
)
def test_training_goes_on_from_a_checkpoint(make, saved, loaded, steps, name, tmp_path):
    old = compiled(make(saved), OPTIMIZERS[name](), BATCHES[:3])
    new = compiled(make(loaded), OPTIMIZERS[name](), BATCHES[:steps])
    status = tf.train.Checkpoint(model=new).read(checkpoint_of(tmp_path, model=old))
    assert_go_on_alike(old, new)
    status.assert_consumed()


@pytest.mark.parametrize(
    ("saved", "loaded", "name"),
    [((1, 2), (3, 2), "exact"), ((3, 1), (1, 2), "rowwise"), ((4, 1), (3, 1), "options")],
)
@pytest.mark.parametrize("route", ["weights", "workers"])
def test_training_goes_on_by_the_other_routes(saved, loaded, name, route, tmp_path):
    old = compiled(collected(saved), OPTIMIZERS[name](), BATCHES[:3])
    new = compiled(collected(loaded), OPTIMIZERS[name]())
    assert_go_on_alike(old, transfer(old, new, route, tmp_path))
    tables = [np.concatenate(model.layers[1].get_weights()) for model in (new, old)]
    assert tables[0].shape == (24, 4)
    assert_close(*tables, 1e-6)


@pytest.mark.parametrize("loaded", [(1, 2), (3, 1)])
def test_an_optimizer_may_come_when_the_checkpoint_object_is_gone(loaded, tmp_path):
    ids = np.arange(12).reshape(6, 2)  # With each row once, lazy Adam equals the stock one.
    old = compiled(collected((1, 2)), keras.optimizers.Adam(0.1), [(ids, TABLE[:6])] * 3)
    new = transfer(old, collected(loaded), "checkpoint", tmp_path)
    gc.collect()
    compiled(new, optimizers.Adam(0.1))
    for model in (old, new):
        model.train_on_batch(ids, -TABLE[:6])
    assert_close(new(IDS), old(IDS), 1e-5)


@pytest.mark.parametrize("built", [False, True])
def test_a_stock_optimizer_that_comes_later_is_refused(built, tmp_path):
    old = compiled(SamePaths((3, 1)), keras.optimizers.Adam(), BATCHES[:1])
    new, late = transfer(old, SamePaths((2, 1)), "checkpoint", tmp_path), keras.optimizers.Adam()
    if built:
        late.build(new.trainable_weights)
    with pytest.raises(ValueError, match=r"by position|incompatible tensor"):
        compiled(new, late, BATCHES[:1])
    with pytest.raises(ValueError, match="by position"):
        late.apply([tf.ones_like(weight) for weight in new.weights], new.weights)
    compiled(new, keras.optimizers.Adam(), BATCHES[:1])  # The checkpoint has no part in this one.


@pytest.mark.parametrize("first", [2, 3])
def test_the_later_of_two_waiting_restores_counts(first, tmp_path):
    root = tf.train.Checkpoint()
    for shards, values in [(first, -TABLE), (3, TABLE)]:
        old = EmbeddingBag(12, 4, shards=shards, weights=values)
        root.read(checkpoint_of(tmp_path / str(values[0, 0]), table=old)).expect_partial()
    root.table = EmbeddingBag(12, 4, shards=3)
    assert_close(root.table(IDS), TABLE, 0)


def test_a_slice_that_nothing_trains_is_no_obstacle(tmp_path):
    old, new = (compiled(collected(x), optimizers.Adam(0.1), BATCHES[:1]) for x in [(2, 1), (3, 2)])
    rows = [tso.SliceVariable(weight, 0) for weight in old.weights]
    transfer(old, new, "checkpoint", tmp_path)
    assert_go_on_alike(old, new)
    assert_same_bits(rows[0].numpy(), old.get_weights()[0][0])


def test_a_v1_graph_is_refused(tmp_path):
    path = checkpoint_of(tmp_path, table=EmbeddingBag(12, 4, shards=2, weights=TABLE))
    with tf.Graph().as_default(), pytest.raises(ValueError, match="v1 graph"):
        tf.train.Checkpoint(table=EmbeddingBag(12, 4, shards=3)).read(path)


@pytest.mark.parametrize(("saved", "loaded"), [(1, 2), (2, 3), (3, 2), (3, 1)])
@pytest.mark.parametrize("state", ["unbuilt", "built", "int8"])
def test_a_layer_alone(saved, loaded, state, tmp_path):
    old = EmbeddingBag(12, 4, shards=saved, weights=TABLE)
    new = EmbeddingBag(12, 4, shards=loaded, weights=None if state == "unbuilt" else TABLE * 0)
    for layer in (old, new) if state == "int8" else ():
        layer.quantize("int8")
    tf.train.Checkpoint(new).read(tf.train.Checkpoint(old).write(tmp_path / "c")).assert_consumed()
    assert_same_bits(new(IDS), old(IDS))


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ("stock", "stock optimizer adam.* finds its state by position"),
        ("options", "has no state that fits"),
        ("fewer options", "for which there is no place"),
        ("schedule", "learning_rate of shape .* in the place of"),
        ("frozen", "does not train all shards"),
        ("list", "a shard outside its layer"),
        ("slice", "a slice of a shard"),
        ("lora", "have no LoRA"),
    ],
)
def test_what_cannot_follow_is_refused_before_any_write(problem, message, tmp_path):
    old, new = SamePaths((2, 1)), SamePaths((1, 1))
    old.first.weights[1].trainable = problem != "frozen"
    first = optimizers.Adam(amsgrad=problem == "fewer options")
    if problem == "slice":
        first = optimizers.SliceOptimizer(first, [tso.SliceVariable(old.first.weights[0], 0)])
    if problem == "lora":
        new.first.enable_lora(2)
    family = keras.optimizers if problem == "stock" else optimizers
    compiled(old, first, BATCHES[:1])
    rate = keras.optimizers.schedules.CosineDecay(0.1, 9) if problem == "schedule" else 0.1
    compiled(new, family.Adam(rate, amsgrad=problem == "options"), BATCHES[1:2])
    lists = [{"weights": model.weights} if problem == "list" else {} for model in (old, new)]
    variables = [*new.weights, *new.optimizer.variables]
    before, own = [one.numpy() for one in variables], checkpoint_of(tmp_path / "own", model=new)
    path = checkpoint_of(tmp_path, model=old, **lists[0])
    with pytest.raises(ValueError, match=message) as _keeps_the_restore_alive:
        tf.train.Checkpoint(model=new, **lists[1]).read(path)
    for restores in (False, True):
        if restores:
            tf.train.Checkpoint(model=new).read(own)
        for variable, values in zip(variables, before, strict=True):
            assert_same_bits(variable.numpy(), values)


@pytest.mark.parametrize("route", ["weights", "checkpoint", "workers"])
def test_a_chain_of_deltas_starts_anew(route, tmp_path):
    old = compiled(collected((1, 2)), OPTIMIZERS["rowwise"](), BATCHES[:1])
    tso.save_delta(old, tmp_path / "1.h5")
    new = transfer(old, compiled(collected((3, 2)), OPTIMIZERS["rowwise"]()), route, tmp_path)
    served = collected((3, 2))
    served.set_weights(new.get_weights())
    new.train_on_batch(*BATCHES[1])
    tso.save_delta(new, tmp_path / "2.h5")
    tso.load_delta(served, tmp_path / "2.h5")
    assert_same_bits(served(IDS), new(IDS))
