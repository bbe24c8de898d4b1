"""`DeltaCheckpoint`, beside Keras's `ModelCheckpoint` in the same `fit`."""

import keras
import pytest
import tf_keras
from support import assert_same_bits, random

import tf_sparse_ops as tso

X, Y = random((8, 3)), random((8, 2), 1)
DeltaCheckpoint = tso.callbacks.DeltaCheckpoint


def build(optimizer=None):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, use_bias=False)])
    model.set_weights([random((3, 2))])
    if optimizer:
        slices = tso.select(model, {"kernel": [2, 0]})
        model.compile(tso.optimizers.SliceOptimizer(optimizer, slices), "mse", run_eagerly=True)
    return model


@pytest.mark.parametrize(
    ("name", "options", "files"),
    [
        ("best", {"monitor": "loss", "save_best_only": True}, 1),
        ("{epoch}", {"monitor": "loss", "save_best_only": True}, 2),
        ("{epoch}-{batch}", {"save_freq": 3}, 2),
    ],
)
def test_it_saves_the_values_that_keras_does_when_keras_does(tmp_path, name, options, files):
    model, options = build(keras.optimizers.SGD()), options | {"save_weights_only": True}
    callbacks = [
        kind(tmp_path / kind.__name__ / f"{name}.weights.h5", **options)
        for kind in (DeltaCheckpoint, keras.callbacks.ModelCheckpoint)
    ]
    # The loss falls for two epochs, and then rises.
    callbacks.append(keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 if epoch < 2 else 9.0))
    model.fit(X, Y, 4, epochs=4, callbacks=callbacks, shuffle=False, verbose=0)
    ours, theirs = (sorted(folder.iterdir()) for folder in sorted(tmp_path.iterdir()))
    assert len(ours) == files
    for delta, weights in zip(ours, theirs, strict=True):
        tso.load_delta(actual := build(), delta)
        (expected := build()).load_weights(weights)
        assert_same_bits(actual.get_weights(), expected.get_weights())
        assert (delta.name, tso.read_delta(delta)[0].values.size) == (weights.name, 4)


def test_no_link_of_a_chain_is_overwritten(tmp_path):
    model, served = build(tso.optimizers.SGD(0.1, track_changes=True)), build()
    with pytest.raises(ValueError, match="must not be overwritten"):
        model.fit(X, Y, callbacks=[DeltaCheckpoint(tmp_path / "task.h5")], verbose=0)
    assert not int(model.optimizer.iterations)
    earlier = build(tso.optimizers.SGD(0.2, track_changes=True))  # Its chain may be replaced.
    for one in (earlier, model):
        one.fit(X, Y, epochs=2, callbacks=[DeltaCheckpoint(tmp_path / "{epoch}.h5")], verbose=0)
    expected = model.get_weights()
    with pytest.raises(ValueError, match="must not be overwritten"):
        model.fit(X, Y, callbacks=[DeltaCheckpoint(tmp_path / "{epoch}.h5")], verbose=0)
    for epoch in (1, 2):
        tso.load_delta(served, tmp_path / f"{epoch}.h5")
    assert_same_bits(served.get_weights(), expected)
    each_batch = DeltaCheckpoint(tmp_path / "next{epoch}.h5", save_freq=1)
    with pytest.raises(ValueError, match="must not be overwritten"):
        model.fit(X, Y, 4, callbacks=[each_batch], verbose=0)
    tso.load_delta(served, tmp_path / "next1.h5")

    alone = DeltaCheckpoint(tmp_path / "task.h5", slices=model.weights)
    model.fit(X, Y, epochs=2, callbacks=[alone], verbose=0)
    assert_same_bits(tso.read_delta(tmp_path / "task.h5")[0].values, model.get_weights()[0])


def test_a_tf_keras_model_and_the_name_of_a_model_file_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.h5"):
        DeltaCheckpoint(tmp_path / "best.keras")
    model = tf_keras.Sequential([tf_keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    with pytest.raises(TypeError, match="LambdaCallback"):
        model.fit(X, Y, callbacks=[DeltaCheckpoint(tmp_path / "task.h5")], verbose=0)
