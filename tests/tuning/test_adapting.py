"""`load_delta(strict=False)`."""

import keras
import numpy as np
import pytest
from support import assert_same_bits, random

import tf_sparse_ops as tso

RULES = {"embeddings": np.s_[[4, 1]], "dense.*/kernel": np.s_[::-2, 1:]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "task.h5"


def build(rows=6, dtype="float32", head=2, seed=0, blocks=2):
    """Keras numbers the layers anew each time."""
    outputs = inputs = keras.Input([], dtype="int32")
    layers = [keras.layers.Embedding(rows, 3, dtype=dtype)]
    layers += [keras.layers.Dense(width, dtype=dtype) for width in [3] * blocks + [head] if width]
    for layer in layers:
        outputs = layer(outputs)
    model = keras.Model(inputs, outputs)
    model.set_weights([random(w.shape, seed + i) for i, w in enumerate(model.weights)])
    return model


def save(path, model):
    """Saves slices of the table and of both blocks, and returns their keys by position."""
    keys = {0: RULES["embeddings"], 1: RULES["dense.*/kernel"], 3: ...}
    tso.save_delta(model, path, slices=[tso.SliceVariable(model.weights[i], keys[i]) for i in keys])
    return keys


@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"rows": 9}, {"rows": 5}, {"head": 0}, {"head": 7}], ids=str
)
def test_it_writes_its_regions_into_a_model_that_differs(path, options):
    trainer, served = build(), build(seed=9, **options)
    expected = served.get_weights()
    for i, key in save(path, trainer).items():
        expected[i][key] = trainer.get_weights()[i][key]
    with pytest.raises(ValueError, match="another base model"):
        tso.load_delta(served, path)
    tso.load_delta(served, path, strict=False)
    for actual, values in zip(served.get_weights(), expected, strict=True):
        assert_same_bits(actual, values)


def test_a_whole_table_goes_into_the_first_rows_of_a_grown_one(path):
    trainer, served = build(), build(rows=8, seed=9)
    expected = np.concatenate([trainer.get_weights()[0], served.get_weights()[0][6:]])
    tso.save_delta(trainer, path, slices=trainer.weights[:1])
    tso.load_delta(served, path, strict=False)
    assert_same_bits(served.get_weights()[0], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": 4}, r"writes \[\[4,1\], :\] of .* does not fit"),
        ({"blocks": 1}, "writes dense.*/kernel, which this model lacks, or cannot tell"),
        ({"dtype": "float16"}, "too large for float16"),
    ],
)
def test_what_does_not_fit_changes_nothing(path, options, message):
    trainer, served = build(), build(seed=9, **options)
    trainer.weights[3].assign(np.full((3, 3), 1e6))
    save(path, trainer)
    before = served.get_weights()
    with pytest.raises(ValueError, match=message):
        tso.load_delta(served, path, strict=False)
    for actual, values in zip(served.get_weights(), before, strict=True):
        assert_same_bits(actual, values)


@pytest.mark.parametrize("keyed", [False, True])
def test_a_bfloat16_copy_follows_a_chain_in_order(tmp_path, keyed):
    def table(dtype):
        kind = tso.layers.DynamicEmbedding if keyed else tso.layers.Embedding
        return keras.Sequential([keras.Input([], dtype="int64"), kind(6, 2, dtype=dtype)])

    trainer, served, ids = table("float32"), table("bfloat16"), np.arange(3)
    trainer.compile(tso.optimizers.SGD(0.5, track_changes=True), "mse", run_eagerly=True)
    for step in ids:
        trainer.train_on_batch(ids[[step]], np.ones((1, 2)))
        tso.save_delta(trainer, tmp_path / f"{step}.h5")
    for step, wrong in enumerate([2, 0, 2]):
        tso.load_delta(served, tmp_path / f"{step}.h5", strict=False)
        with pytest.raises(ValueError, match="out of order"):
            tso.load_delta(served, tmp_path / f"{wrong}.h5", strict=False)
    assert_same_bits(served(ids), keras.ops.cast(trainer(ids), "bfloat16"))


def named(*names):
    """Each name is that of a layer, or with a slash that of a nested model and of its layer."""
    outputs = inputs = keras.Input([2])
    for outer, _, name in (name.rpartition("/") for name in names):
        layer = keras.layers.Dense(2, None, False, "zeros", name=name)
        outputs = (keras.Sequential([layer], name=outer) if outer else layer)(outputs)
    return keras.Model(inputs, outputs)


@pytest.mark.parametrize(
    ("saved", "live", "place"),
    [
        (["block_1", "block_2"], ["block_2", "block_3"], 0),
        (["block_1", "block_2"], ["block_0", "block_1"], None),
        (["fc_1", "fc_2", "fc_3"], ["fc_1", "fc_2"], 1),
        (["item/proj", "query/proj"], ["item/proj", "user/proj"], None),
    ],
)
def test_a_name_that_a_user_gave_must_be_the_same(path, saved, live, place):
    trainer, served = named(*saved), named(*live)
    trainer.weights[1].assign(np.ones((2, 2)))
    tso.save_delta(trainer, path, slices=trainer.weights[1:2])
    if place is None:
        with pytest.raises(ValueError, match="which this model lacks"):
            tso.load_delta(served, path, strict=False)
    else:
        tso.load_delta(served, path, strict=False)
    assert [w.any() for w in served.get_weights()] == [i == place for i in range(2)]


def test_a_nested_backbone_loads_alone_and_under_another_name(path):
    def backbone(name):
        layers = [keras.layers.Dense(2, None, False, "zeros") for _ in range(2)]
        return keras.Sequential([keras.Input([2]), *layers], name=name)

    trainer = keras.Sequential([backbone("body"), keras.layers.Dense(2, name="head")])
    trainer.weights[1].assign(np.ones((2, 2)))
    tso.save_delta(trainer, path, slices=trainer.weights[1:2])
    for served in map(backbone, ["body", "served"]):
        tso.load_delta(served, path, strict=False)
        assert [w.any() for w in served.get_weights()] == [False, True]
