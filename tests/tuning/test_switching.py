"""`DeltaSwitch`, against the same arithmetic in NumPy."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import KEYS, SHAPE, assert_same_bits, random

import tf_sparse_ops as tso


def build(dtype="float32", lib=keras, seed=0):
    model = lib.Model(name="model")
    for i, name in enumerate("uw"):
        weight = model.add_weight(shape=SHAPE, dtype=dtype, name=name, initializer="zeros")
        weight.assign((9 * random(SHAPE, seed + i)).astype(tf.as_dtype(dtype).as_numpy_dtype))
    return model


def saved(path, key, seed, *options, name="w"):
    """Saves a delta with new values at `key`, and returns the weight as that leaves it."""
    model = build(*options)
    (part,) = slices = tso.select(model, {f"{name}$": key})
    part.assign(tf.cast(9 * random(part.shape, seed), part.dtype))
    tso.save_delta(model, path, slices=slices)
    return part.parent.numpy()


def switch_with(model, folder, keys, *options):
    switch, values = tso.DeltaSwitch(model), {}
    for seed, (name, key) in enumerate(keys.items(), 5):
        values[name] = saved(folder / f"{name}.h5", key, seed, *options)
        switch.add(name, folder / f"{name}.h5")
        switch.use(name)  # The next one is checked against the base, and not against this.
    return switch, values


@pytest.mark.parametrize(("dtype", "lib"), [("float32", keras), ("bfloat16", tf_keras)])
def test_deltas_that_overlap_switch_and_combine(tmp_path, dtype, lib):
    model = build(dtype, lib)
    other, base = model.get_weights()
    switch, values = switch_with(model, tmp_path, KEYS | {"all": ...}, dtype, lib)
    for first, second in itertools.combinations(values, 2):
        switch.use(first)
        assert_same_bits(model.weights[1].numpy(), values[first])
        switch.use({first: 0.5, second: -2})
        wide, a, b = (x.astype(np.float64) for x in (base, values[first], values[second]))
        expected = wide + (0.5 * (a - wide) - 2 * (b - wide))
        assert_same_bits(model.weights[1].numpy(), tf.cast(expected, dtype))
    switch.use(None)
    assert_same_bits(model.get_weights(), [other, base])


@pytest.mark.parametrize("xla", [False, True])
def test_a_function_that_was_traced_earlier_sees_the_switch(tmp_path, xla):
    model = build()
    serve = tf.function(lambda: model.weights[1] * 2, jit_compile=xla)
    before = serve()
    switch, values = switch_with(model, tmp_path, {"task": KEYS["row_set"]})
    assert_same_bits(serve(), 2 * values["task"])
    switch.use({"task": 0})
    assert_same_bits(serve(), before)


def test_every_replica_is_switched(mirrored, tmp_path):
    with mirrored.scope():
        model = build()
    switch, values = switch_with(model, tmp_path, {"a": np.s_[:2], "b": np.s_[1:3]})
    for choice, expected in [("a", values["a"]), (None, build().get_weights()[1])]:
        switch.use(choice)
        assert_same_bits(model.weights[1].value.values, [expected] * 2)


def test_a_name_can_get_another_delta_while_it_is_in_use(tmp_path):
    model = build()
    switch, values = switch_with(model, tmp_path, {"task": np.s_[:2]})
    newer = saved(tmp_path / "newer.h5", np.s_[1:3], 1)
    switch.add("task", tmp_path / "newer.h5")
    assert_same_bits(model.weights[1].numpy(), values["task"])
    switch.use("task")
    assert_same_bits(model.weights[1].numpy(), newer)


def test_the_next_switch_repairs_one_that_was_interrupted(tmp_path, monkeypatch):
    model = build()
    switch, _ = switch_with(model, tmp_path, {"a": np.s_[:2], "b": np.s_[3:]})
    write, calls = tso._backends.write, itertools.count()

    def interrupted(*args, **kwargs):
        write(*args, **kwargs)
        if next(calls) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(tso._backends, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        switch.use("a")
    switch.use(None)
    assert_same_bits(model.get_weights(), build().get_weights())


def test_what_is_refused_changes_nothing(tmp_path):
    model, tracked, path = build(), build(), tmp_path / "other.h5"
    switch, values = switch_with(model, tmp_path, {"task": np.s_[:2]})
    saved(path, 0, 0, "float32", keras, 7)
    tracked.compile(tso.optimizers.SGD(track_changes=True))
    tso.save_delta(tracked, tmp_path / "chain.h5")
    for attempt, message in [
        (lambda: switch.add("task", path), "another base model"),
        (lambda: switch.add("chain", tmp_path / "chain.h5"), "part of a chain"),
        (lambda: switch.add(None, path), "must be a string"),
        (lambda: switch.use("tsak"), r"named 'tsak'. There are \['task'\]"),
        (lambda: switch.use({"task": 1, "chain": 0}), "named 'chain'"),
        (lambda: switch.use({"task": np.nan}), "finite"),
        (lambda: switch.use(["task"]), "a name, a dict or None"),
        (tf.function(lambda: switch.use(None), autograph=False), "eagerly"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            attempt()
        assert_same_bits(model.weights[1].numpy(), values["task"])


def test_integers_switch_but_do_not_scale(tmp_path):
    model = build("int64")
    trainer = build("int64")
    trainer.weights[1].assign(np.full(SHAPE, 2**60 + 1))
    tso.save_delta(trainer, tmp_path / "task.h5", slices=trainer.weights[1:])
    switch = tso.DeltaSwitch(model)
    switch.add("task", tmp_path / "task.h5")
    switch.use("task")
    with pytest.raises(ValueError, match="int64, so its changes cannot be scaled"):
        switch.use({"task": 0.5})
    assert_same_bits(model.get_weights(), trainer.get_weights())


def test_other_keys_and_later_quantizing_are_refused(tmp_path):
    def keyed():
        keras.utils.set_random_seed(0)
        layers = [tso.layers.DynamicEmbedding(4, 2), keras.layers.Dense(2)]
        return keras.Sequential([keras.Input([], dtype="int64"), *layers])

    trainer, served = keyed(), keyed()
    trainer(np.array([5]), training=True)
    tso.save_delta(trainer, tmp_path / "task.h5", slices=trainer.trainable_weights)
    switch = tso.DeltaSwitch(served)
    with pytest.raises(ValueError, match="gives other keys"):
        switch.add("task", tmp_path / "task.h5")
    served.layers[-1].quantize("int8")
    with pytest.raises(ValueError, match="has been quantized since"):
        switch.use(None)


def test_a_model_that_holds_the_delta_already_is_no_base(tmp_path):
    saved(path := tmp_path / "task.h5", 0, 5)
    tso.load_delta(model := build(), path)
    with pytest.raises(ValueError, match="already"):
        tso.DeltaSwitch(model).add("task", path)


def test_a_bfloat16_copy_switches_if_not_strict(tmp_path):
    values, model = saved(path := tmp_path / "task.h5", 0, 5), build("bfloat16")
    switch = tso.DeltaSwitch(model)
    switch.add("task", path, strict=False)
    switch.use("task")
    assert_same_bits(model.weights[1].numpy(), tf.cast(values, tf.bfloat16))


def test_scales_that_make_a_variance_negative_are_refused(tmp_path):
    trainer, served = (
        keras.Sequential([keras.Input([1]), keras.layers.BatchNormalization()]) for _ in range(2)
    )
    trainer.layers[0].moving_variance.assign([0.25])
    tso.save_delta(trainer, tmp_path / "task.h5", slices=trainer.trainable_weights)
    switch = tso.DeltaSwitch(served)
    switch.add("task", tmp_path / "task.h5")
    switch.use({"task": 0.5})
    with pytest.raises(ValueError, match="moving_variance negative"):
        switch.use({"task": 2})
    assert served.get_weights()[-1].tolist() == [0.625]
