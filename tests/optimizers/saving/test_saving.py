"""Training resumes exactly, state is never dropped or misplaced, and models stay stock."""

import functools
import re
import zipfile

import keras
import numpy as np
import pytest
import saved_keys
import saved_models
import support
import tensorflow as tf
import tf_keras
from processes import run_python
from saved_models import KINDS, SAVED, build, train
from support import assert_close, assert_same_bits, random

import tf_sparse_ops as tso

v1 = tf.compat.v1


def assert_same_weights(model, other, kind):
    for actual, expected in zip(model.get_weights(), other.get_weights(), strict=True):
        # Saving brings deferred rows up to date, which rounds differently from doing so later.
        (assert_close if kind in ("exact", "options") else assert_same_bits)(actual, expected)


@functools.cache
def after_six(kind):
    model = train(build(kind), range(6))
    model.optimizer.finalize_variable_values(model.trainable_weights)
    return model


@pytest.mark.parametrize("route", ["keras", "weights", "checkpoint", "deferred"])
@pytest.mark.parametrize("kind", KINDS)
def test_three_steps_saved_and_three_more_equal_six(tmp_path, kind, route):
    saved_models.save(train(build(kind), range(3)), tmp_path, route)
    resumed = train(saved_models.load(kind, tmp_path, route), range(3, 6))
    resumed.optimizer.finalize_variable_values(resumed.trainable_weights)
    assert_same_weights(resumed, after_six(kind), kind)


def copy_for_an_older_keras(folder, target):
    """Drops the unset arguments of stock layers and initializers that Keras 3.12 does not know."""
    with (
        zipfile.ZipFile(folder / "model.keras") as source,
        zipfile.ZipFile(target / "model.keras", "w") as copy,
    ):
        for name in source.namelist():
            content = source.read(name)
            if name == "config.json":
                content = re.sub(rb', "(quantization_config|(in|out)put_axes)": null', b"", content)
            copy.writestr(name, content)
    return target


@pytest.mark.parametrize("route", ["keras", "weights", "checkpoint"])
@pytest.mark.parametrize("kind", ["slices", "options", "exact"])
@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_files_of_every_format_open(tmp_path, version, kind, route):
    folder = SAVED / version / kind
    if route == "keras" and support.KERAS_3_12:
        folder = copy_for_an_older_keras(folder, tmp_path)
    resumed = train(saved_models.load(kind, folder, route), range(3, 6))
    assert_close(resumed.get_weights()[0], np.load(SAVED / version / kind / "after_six.npy"))


@pytest.mark.parametrize("route", ["keras", "weights", "checkpoint"])
def test_a_stored_sum_whose_marks_tell_places_in_its_list_resumes(tmp_path, route):
    """The folder has the model "options" after three steps."""
    folder = SAVED / "3" / "marks"
    if route == "keras" and support.KERAS_3_12:
        folder = copy_for_an_older_keras(folder, tmp_path)
    resumed = train(saved_models.load("options", folder, route), range(3, 6))
    assert_close(resumed.get_weights()[0], np.load(SAVED / "2" / "options" / "after_six.npy"))


@pytest.mark.parametrize("route", ["keras", "weights", "checkpoint", "deferred"])
@pytest.mark.parametrize("version", ["2", "3"])
def test_stored_state_of_a_16_bit_slice_resumes(tmp_path, version, route):
    """Format 2 has 16-bit slots and no float32 copy, so its own run went on more coarsely."""
    folder = SAVED / version / "bfloat16"
    expected = np.load(folder / "after_six.npy")
    if route == "keras" and support.KERAS_3_12:
        folder = copy_for_an_older_keras(folder, tmp_path)
    resumed = saved_models.load("bfloat16", folder, route)
    reader = tf.train.load_checkpoint(str(folder / "checkpoint"))
    names = [name for name in reader.get_variable_to_shape_map() if "optimizer/_variables/" in name]
    loaded = [variable.numpy().tolist() for variable in resumed.optimizer.variables]
    assert len(names) >= 6
    assert all(reader.get_tensor(name).astype(np.float64).tolist() in loaded for name in names)

    fresh = build("bfloat16")
    fresh.set_weights(resumed.get_weights())
    errors = [
        abs(train(one, range(3, 6)).get_weights()[0] - expected).max() for one in (resumed, fresh)
    ]
    assert errors[0] < errors[1] / 5


@pytest.mark.parametrize("route", ["keras", "weights", "checkpoint"])
@pytest.mark.parametrize("version", ["2", "3"])
def test_stored_keys_resume_and_their_chain_goes_on(tmp_path, monkeypatch, version, route):
    folder, serving = SAVED / version / "keys", saved_keys.build()
    for number in range(2):
        tso.load_delta(serving, folder / f"delta{number}.h5")
    served = np.load(folder / "served.npy")
    if route == "keras" and support.KERAS_3_12:
        folder = copy_for_an_older_keras(folder, tmp_path)
    monkeypatch.setattr(saved_models, "build", lambda *_, **__: saved_keys.build())
    model = saved_models.load("keys", folder, route)
    for one in (model, serving):
        assert_same_bits(one(saved_keys.KEYS), served[0])
    assert_close(saved_keys.train(model, saved_keys.BATCHES[3:])(saved_keys.KEYS), served[1])
    tso.save_delta(model, tmp_path / "next.h5")
    tso.load_delta(serving, tmp_path / "next.h5")
    assert_same_bits(serving(saved_keys.KEYS), model(saved_keys.KEYS))


@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_a_stored_graph_runs(version):
    loaded = tf.saved_model.load(str(SAVED / version / "graph"))
    loaded.step()
    assert_close(loaded.table, [[1, 0.9, 0.9], [1, 1, 1], [1, 0.9, 0.9]], 1e-4)


def test_a_model_saved_before_its_first_step(tmp_path):
    build("slices").save(tmp_path / "model.keras")
    resumed = train(keras.models.load_model(tmp_path / "model.keras"), range(3))
    assert_same_weights(resumed, train(build("slices"), range(3)), "slices")


@pytest.mark.parametrize("route", ["weights", "checkpoint", "deferred"])
@pytest.mark.parametrize("kind", ["slices", "stock"])
def test_state_of_another_region_is_refused(tmp_path, kind, route):
    saved_models.save(train(build(kind), range(1)), tmp_path, route)
    with pytest.raises(ValueError, match=r"other region"):
        train(saved_models.load(kind, tmp_path, route, rows=[1, 2, 3]), range(1))


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize(
    "cls",
    [
        v1.train.AdamOptimizer,
        tf_keras.optimizers.legacy.Adam,
        tf_keras.optimizers.Adam,
        keras.optimizers.Adam,
        tso.optimizers.Adam,
    ],
    ids=lambda cls: cls.__module__,
)
def test_a_checkpoint_keeps_the_slots_of_a_slice_that_it_was_not_given(tmp_path, cls, deferred):
    def make(key=np.s_[1:, ::2]):
        parent, optimizer = tf.Variable(random((3, 4))), cls(0.1)
        view = tso.SliceVariable(parent, key)

        def steps(numbers):
            for i in numbers:
                optimizer.apply_gradients([(tf.constant(random((2, 2), i)), view)])
            return parent.numpy()

        return tf.train.Checkpoint(parent=parent, optimizer=optimizer), steps

    checkpoint, steps = make()
    steps(range(3))
    path = checkpoint.write(tmp_path / "c")
    fresh, fresh_steps = make()
    fresh_steps([] if deferred else [9])
    fresh.read(path)
    assert_same_bits(fresh_steps(range(3, 6)), steps(range(3, 6)))
    with pytest.raises(ValueError, match="another region"):  # noqa: PT012
        other, other_steps = make(np.s_[:2, ::2])
        other_steps([] if deferred else [9])
        other.read(path)
        other_steps([3])


@pytest.mark.parametrize(
    "cls", [tf_keras.optimizers.legacy.SGD, keras.optimizers.SGD, tso.optimizers.SGD]
)
def test_the_parent_alone_can_be_restored_to_train_another_region(tmp_path, cls):
    parents = [tf.Variable([1.0, 1.0]) for _ in range(2)]
    views, optimizers = (
        [tso.SliceVariable(p, i) for i, p in enumerate(parents)],
        [cls(0.5, 0.5) for _ in parents],
    )
    optimizers[0].apply_gradients([(tf.ones([]), views[0])])
    path = tf.train.Checkpoint(parent=parents[0], optimizer=optimizers[0]).write(tmp_path / "c")
    tf.train.Checkpoint(parent=parents[1]).read(path).expect_partial()
    optimizers[1].apply_gradients([(tf.ones([]), views[1])])
    assert parents[1].numpy().tolist() == [0.5, 0.5]


@pytest.mark.parametrize("cls", [v1.train.AdamOptimizer, tso.compat.LazyAdamOptimizer])
def test_the_v1_saver(tmp_path, cls):
    def session_run(steps, key=np.s_[1:3], restore=False):
        with tf.Graph().as_default(), v1.Session() as session:
            parent = tf.Variable(random((4, 2)), name="parent")
            view = tso.SliceVariable(parent, key)
            op, saver = cls(0.1).minimize(tf.reduce_sum(view**4), var_list=[view]), v1.train.Saver()
            session.run(v1.global_variables_initializer())
            if restore:
                saver.restore(session, str(tmp_path / "c"))
            for _ in range(steps):
                session.run(op)
            saver.save(session, str(tmp_path / "c"))
            return session.run(parent)

    six = session_run(6)
    assert (six[1:3] != random((4, 2))[1:3]).all()
    session_run(3)
    assert_same_bits(session_run(3, restore=True), six)
    with pytest.raises(tf.errors.NotFoundError, match="parent_slice"):
        session_run(1, np.s_[:2], restore=True)


def test_a_trained_model_loads_without_this_package(tmp_path):
    model = train(build("slices"), range(2))
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "exported", verbose=False)
    tf.saved_model.save(model, tmp_path / "saved")
    run_python(
        """
import sys
sys.modules["tf_sparse_ops"] = None
import keras, numpy as np, tensorflow as tf
folder, ids = sys.argv[1], np.arange(12, dtype="int32").reshape(6, 2)
model = keras.models.load_model(folder + "/model.keras", compile=False)
exported, saved = (tf.saved_model.load(f"{folder}/{name}") for name in ("exported", "saved"))
(served,) = saved.signatures["serving_default"](tf.constant(ids)).values()
np.save(folder + "/y", [model(ids), exported.serve(ids), served])
""",
        tmp_path,
    )
    assert_close(np.load(tmp_path / "y.npy"), [model(np.arange(12).reshape(6, 2))] * 3)


@pytest.mark.parametrize("kind", ["slices", "stock"])
def test_a_learning_rate_set_after_loading_stays(tmp_path, kind):
    saved_models.save(train(build(kind), range(1)), tmp_path, "weights")
    model = saved_models.load(kind, tmp_path, "weights")
    before, model.optimizer.learning_rate = model.get_weights()[0], 0.0
    assert_same_bits(train(model, range(1)).get_weights()[0], before)
    assert int(model.optimizer.iterations.numpy()) == 2


def test_a_model_whose_layer_was_frozen_after_training_loads_with_a_warning(tmp_path):
    model = train(build("lazy"), range(1))
    model.layers[0].trainable = False
    model.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="starts afresh"):
        loaded = keras.models.load_model(tmp_path / "model.keras")
    assert_same_weights(loaded, model, "lazy")


@pytest.mark.skipif(support.KERAS_3_12, reason="It cannot read the configs of a later Keras.")
@pytest.mark.parametrize("name", ["model", "int8"])
def test_a_stored_table_with_a_freed_row_opens(name):
    (layer,) = keras.models.load_model(SAVED / "3" / "freed" / f"{name}.keras").layers
    keys, values = layer.items()
    assert keys.tolist() == saved_keys.KEYS[[0, 2, 3]].tolist()
    assert_close(values, [[0, 1], [4, 5], [6, 7]], 0.01)
    layer.insert([9], [[1.0, 1.0]])  # The freed row is still held back, so a key is evicted.
    assert layer.items()[0].tolist() == [saved_keys.KEYS[0], 9, saved_keys.KEYS[3]]
