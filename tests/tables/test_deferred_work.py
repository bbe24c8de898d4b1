"""Exact mode, sparse averages and accumulation, under readers, writers and interrupts."""

import copy
import gc
import itertools
import pathlib
import pickle
import re
import threading
import weakref

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from dense_adam import DenseAdamW, batches, embedding, stepper, train
from support import assert_close, random
from tensorflow.python.framework import op_callbacks

import tf_sparse_ops as tso

AVERAGE = {"use_ema": True, "ema_momentum": 0.9}
OPTIMIZERS = {
    "exact": lambda: tso.optimizers.AdamW(0.05, 0.1, sparse_mode="exact"),
    "average": lambda: tso.optimizers.SGD(0.05, **AVERAGE),
    "accumulation": lambda: tso.optimizers.SGD(0.05, gradient_accumulation_steps=2),
}
STOCK = {
    "exact": lambda: DenseAdamW(0.05, 0.1),
    "average": lambda: keras.optimizers.SGD(0.05, **AVERAGE),
}


def pair(kind, rows=200):
    """Our layer and optimizer, and the same under a dense step."""
    for layer, make in [(tso.layers.Embedding, OPTIMIZERS), (keras.layers.Embedding, STOCK)]:
        made, optimizer = embedding(random((rows, 3)), layer), make[kind]()
        optimizer.build(made.weights)
        yield made, optimizer


def assert_same_state(ours, stock):
    for actual, expected in zip(
        *([*a.weights, *b.variables] for a, b in (ours, stock)), strict=True
    ):
        assert_close(actual.numpy(), expected.numpy(), 1e-4)


@support.in_turns(kind=STOCK, mode=["function", "function", "xla", "eager"])
def test_a_reader_on_another_thread_changes_nothing(kind, mode):
    (ours, stock), stop, looks = pair(kind), threading.Event(), []
    data = batches(100 if mode == "eager" else 600, 200, 3, 4)

    def watch():
        while not stop.is_set():
            looks.append([ours[0].get_weights(), ours[1].variables[-1].numpy()][0][0].shape)

    step = (
        stepper(*ours)
        if mode == "eager"
        else tf.function(stepper(*ours), jit_compile=mode == "xla")
    )
    train(step, data[:1])
    thread = threading.Thread(target=watch)
    thread.start()
    try:
        train(step, data[1:])
    finally:
        stop.set()
        thread.join()
    train(tf.function(stepper(*stock, dense=True)), data)
    assert len(looks) > 5
    assert_same_state(ours, stock)


def interrupted(action, ops):
    """Runs `action` with a Ctrl-C after so many ops, and returns whether that came."""
    counter = itertools.count(1)

    def interrupt(*args, **kwargs):
        if next(counter) == ops:
            raise KeyboardInterrupt

    op_callbacks.add_op_callback(interrupt)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        op_callbacks.remove_op_callback(interrupt)
    return False


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_training_goes_on_after_an_interrupt_at_any_op(kind):
    layer, optimizer = embedding(np.zeros((4, 1), np.float32)), OPTIMIZERS[kind]()
    optimizer.build(layer.weights)
    gradient = tf.IndexedSlices(tf.ones([2, 1]), tf.constant([0, 2]), tf.constant([4, 1]))
    eager = lambda: optimizer.apply([gradient], layer.weights)
    step = tf.function(eager)
    for ops in itertools.count(1):
        layer.embeddings.assign(np.zeros((4, 1)))
        if not interrupted(lambda: (eager(), eager()), ops):
            break
        for _ in range(4):
            step()
        before = layer.embeddings.numpy()
        step(), step()
        moved = (before - layer.embeddings.numpy())[:, 0]
        expected = 0.05 if kind == "accumulation" else 0.1
        assert_close(moved, [expected, 0, expected, 0], 0.01)
        assert all(np.isfinite(variable.numpy()).all() for variable in optimizer.variables)
    assert ops > 20


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_interrupted_build_can_be_repeated(kind):
    gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([2]), tf.constant([4, 1]))
    for ops in itertools.count(1, 7):
        layer, optimizer = embedding(np.zeros((4, 1), np.float32)), OPTIMIZERS[kind]()
        if not interrupted(lambda: optimizer.build(layer.weights), ops):  # noqa: B023
            break
        for _ in range(2):
            optimizer.apply([gradient], layer.weights)
        assert_close(
            layer.embeddings[:, 0], [0, 0, -0.05 if kind == "accumulation" else -0.1, 0], 1e-3
        )
    assert ops > 7


def test_the_moments_are_freed_at_the_first_use_after_their_optimizer_has_gone():
    layer = embedding(np.ones((200, 1), np.float32))
    model = keras.Sequential([keras.Input([1], dtype="int32"), layer])
    model.compile(tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact"), "mse")
    for _ in range(3):
        model.train_on_batch(np.zeros((1, 1)), np.zeros((1, 1, 1)))
    moments = [tso_value.value for tso_value in model.optimizer.variables[2:]]
    old = weakref.ref(model.optimizer)
    model.compile("sgd", "mse")
    gc.collect()
    assert old() is None
    assert [moment.numpy().size for moment in moments] == [200, 200]  # The collector ran no op.
    assert_close(model.predict(np.array([[150]]), verbose=0), [[[0.857375]]], 1e-6)
    assert [moment.numpy().size for moment in moments] == [1, 1]


def test_a_table_has_no_exact_state_under_another_optimizer():
    gc.collect()  # An exact optimizer of an earlier test may still wait to be built.
    layer = embedding(np.ones((200, 1), np.float32))
    lookup = tf.function(layer).get_concrete_function(tf.constant([0]))
    assert [handle._id for handle in lookup.captured_inputs] == [layer.embeddings.handle._id]


def test_a_function_that_was_traced_before_the_exact_optimizer_was_made_sees_current_rows():
    gc.collect()
    layer = embedding(np.ones((2**20, 1), np.float32))
    lookup = tf.function(layer).get_concrete_function(tf.constant([0]))
    step = stepper(layer, tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact"))
    with pytest.warns(tso.CostWarning, match="traced before"):
        train(step, [([0], [[0.0]])] * 3)
    assert_close(lookup(tf.constant([150])), [[0.95**3]], 1e-6)


@pytest.mark.filterwarnings("error::tf_sparse_ops.CostWarning")
def test_a_model_that_is_compiled_anew_in_exact_mode_defers_its_rows():
    layer = embedding(np.ones((2**20, 1), np.float32))
    model = keras.Sequential([keras.Input([1], dtype="int32"), layer])
    for make in (lambda: "sgd", lambda: tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact")):
        model.compile(make(), "mse")
        for _ in range(3):
            model.train_on_batch(np.zeros((1, 1)), np.zeros((1, 1, 1)))
        model.predict(np.array([[0]]), verbose=0)
        model.test_on_batch(np.zeros((1, 1)), np.zeros((1, 1, 1)))
    assert layer.embeddings._value.numpy()[-1] == 1
    assert_close(model.predict(np.array([[2**20 - 1]]), verbose=0), [[[0.95**3]]], 1e-6)


@pytest.mark.filterwarnings("error::tf_sparse_ops.CostWarning")
def test_a_model_may_predict_before_a_custom_loop_in_exact_mode():
    layer, last = embedding(np.ones((2**20, 1), np.float32)), np.array([[2**20 - 1]])
    model = keras.Sequential([keras.Input([1], dtype="int32"), layer])
    assert model.predict(last, verbose=0) == 1
    optimizer = tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact")
    train(tf.function(stepper(layer, optimizer)), [([0], [[0.0]])] * 3)
    assert_close(model.predict(last, verbose=0), [[[0.95**3]]], 1e-6)


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag", "DynamicEmbedding"])
def test_a_function_that_was_traced_earlier_can_be_exported(tmp_path, kind):
    module, ids = tf.Module(), tf.constant([[7]])
    module.layer = getattr(tso.layers, kind)(20, 1, embeddings_initializer="ones")
    expected = module.layer(ids, **{"training": True} if kind == "DynamicEmbedding" else {})
    module.serve = tf.function(lambda x: module.layer(x)).get_concrete_function(ids)
    tf.saved_model.save(module, tmp_path)
    served = tf.saved_model.load(tmp_path)
    assert_close(served.serve(ids), np.ones(expected.shape))


def test_a_traced_step_keeps_its_optimizer():
    layer = embedding(np.ones((200, 1), np.float32))
    step = tf.function(stepper(layer, tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact")))
    step = step.get_concrete_function(tf.constant([0]), tf.zeros([1, 1]))
    gc.collect()
    train(step, [([0], [[0.0]])] * 3)
    assert_close(layer.embeddings.numpy()[150], [0.857375], 1e-6)


WRITERS = {
    "assign": lambda layer: layer.embeddings.assign(random((200, 3), 5)),
    "assign_add": lambda layer: layer.embeddings.assign_add(random((200, 3), 5)),
    "slice": lambda layer: tso.SliceVariable(layer.embeddings, np.s_[::2]).assign(
        np.ones((100, 3), "f")
    ),
    "slice_of_value": lambda layer: tso.SliceVariable(layer.embeddings._value, 1).assign_sub(
        np.ones(3, "f")
    ),
    "the plain variable": lambda layer: layer.embeddings.value[1].assign(tf.ones([3])),
    "a scatter": lambda layer: layer.embeddings.value.scatter_add(
        tf.IndexedSlices(tf.ones([2, 3]), tf.constant([1, 150]))
    ),
    "optimizer": lambda layer: tso.optimizers.SGD(1.0).apply(
        [tf.IndexedSlices(tf.ones([2, 3]), tf.constant([1, 150]))], layer.weights
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("kind", STOCK)
def test_a_write_between_steps_comes_after_what_was_deferred(kind, writer):
    (ours, stock), data = pair(kind), batches(8, 200, 3)
    for layer, optimizer in (ours, stock):
        step = stepper(layer, optimizer, dense=layer is stock[0])
        train(step, data[:4])
        WRITERS[writer](layer)
        train(step, data[4:])
    assert_same_state(ours, stock)


@pytest.mark.parametrize("change", [{"ema_momentum": 0.25}, {"use_ema": False}], ids=str)
def test_an_option_of_the_average_changes_between_steps(change):
    (ours, stock), data = pair("average"), batches(8, 200, 3)
    for layer, optimizer in (ours, stock):
        step = stepper(layer, optimizer, dense=layer is stock[0])
        train(step, data[:4])
        for name, value in change.items():
            setattr(optimizer, name, value)
        train(step, data[4:])
    assert_same_state(ours, stock)


@pytest.mark.parametrize("duplicate", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
@pytest.mark.parametrize("kind", STOCK)
def test_copies_are_current_and_on_their_own(kind, duplicate):
    (ours, stock), data = pair(kind), batches(8, 200, 3)
    train(stepper(*ours), data[:4])
    train(stepper(*stock, dense=True), data[:4])
    copies = [
        duplicate(ours[0]).embeddings,
        *map(duplicate, [ours[0].embeddings, ours[1].variables[-1]]),
    ]
    train(stepper(*ours), data[4:])
    for actual, expected in zip(
        copies, [*stock[0].weights * 2, stock[1].variables[-1]], strict=True
    ):
        assert_close(actual.numpy(), expected.numpy(), 1e-4)


def test_a_subclass_of_the_layer_may_have_other_weights():
    class Scaled(tso.layers.Embedding):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale = self.add_weight((7, 1), "ones")

    layer = embedding(np.ones((200, 1), np.float32), Scaled)
    train(stepper(layer, tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact")), [([0], [[0.0]])] * 3)
    assert_close(layer(tf.constant([150])), [[0.857375]], 1e-6)


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag", "DynamicEmbedding", "slice"])
def test_a_traced_step_does_not_keep_its_table_for_ever(cpu, kind, xla):
    def train_once():
        layer = getattr(tso.layers, "Embedding" if kind == "slice" else kind)(8, 2)
        layer.build()
        optimizer, table = tso.optimizers.Adam(), layer.trainable_weights[0]
        optimizer.build([table])
        part = tso.SliceVariable(table, np.s_[1:3]) if kind == "slice" else None

        @tf.function(jit_compile=xla)
        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(ids, training=True) if part is None else part)
            optimizer.apply(tape.gradient(loss, [table]), [table])

        step(tf.constant([1, 2], tf.int64))
        return weakref.ref(table.handle)

    handle = train_once()
    gc.collect()
    assert handle() is None


# Each way to get at stored values without the deferred work, and the files that may use it.
SHORTCUTS = {
    r"pending\.for_(read|writ)ing": {"access", "core", "protocols"},
    # These make views of handles that an op was given, or of arrays of their own.
    r"\bView(\.of)?\(": {
        "access",
        "core",
        "exact",
        "stock_ops",
        "of_ops",
        "looking_up",
        "recording",
        "carrying",
        "pending",
    },
    r"\._elements\(": {"access", "core", "methods", "protocols", "stock_ops"},
    r"(read|write|at|Update)\(\s*access\.place_of|place_of\([^()]*\)\.(at|read|as_reals)": set(),
    r"replicas\.(read|assign)\((one\.variable|self\._variable|weight|self\.weight|table)\b": set(),
}


@pytest.mark.parametrize("shortcut", SHORTCUTS)
def test_no_code_goes_around_the_one_way_to_read_and_write(shortcut):
    files = pathlib.Path(tso.__file__).parent.rglob("*.py")
    users = {
        path.stem
        for path in files
        if "_backends" not in path.parts and re.search(shortcut, path.read_text())
    }
    assert users == SHORTCUTS[shortcut]


def step_on(layer, optimizer, ids):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(tf.constant(ids)) ** 2)
    optimizer.apply([tape.gradient(loss, layer.embeddings)], [layer.embeddings])


def test_a_new_optimizer_averages_the_rows_that_exact_mode_still_owes():
    def run(finish):
        layer = embedding(np.ones((6, 1)), tso.layers.Embedding)
        first = tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact")
        for ids in ([0], [1], [1], [1]):
            step_on(layer, first, ids)
        if finish:
            first.finalize_variable_values()
        second = tso.optimizers.SGD(0.01, use_ema=True, ema_overwrite_frequency=2)
        for ids in ([2], [2], [2], [0]):
            step_on(layer, second, ids)
        return layer.get_weights()[0]

    assert_close(run(False), run(True), 1e-6)


@pytest.mark.parametrize("writer", ["exact", "stock", "compat"])
def test_an_average_sees_the_old_values_of_rows_that_another_optimizer_changes(writer):
    layer = embedding(np.ones((3, 1)), tso.layers.Embedding)
    averaging = tso.optimizers.SGD(0.0, **AVERAGE)
    for _ in range(3):
        step_on(layer, averaging, [0])
    if writer == "compat":
        gradient = tf.IndexedSlices(tf.ones([1, 1], tf.float64), tf.constant([1]))
        tso.compat.LazyAdamOptimizer(0.5).apply_gradients([(gradient, layer.embeddings.value)])
    else:
        step_on(layer, other := (OPTIMIZERS if writer == "exact" else STOCK)["exact"](), [1])
        assert other.iterations.numpy() == 1
    assert layer.get_weights()[0][1] < 1
    assert_close(averaging.variables[2].numpy(), np.ones((3, 1)), 1e-6)


@pytest.mark.parametrize(("rounding", "mean"), [("stochastic", 0.9999**400), ("nearest", 1)])
def test_catch_ups_round_as_the_optimizer_does_whatever_was_traced_first(rounding, mean):
    layer = tso.layers.EmbeddingBag(4, 2048, "sum", embeddings_initializer="ones", dtype="bfloat16")
    layer.build()
    look_up = tf.function(layer.call).get_concrete_function(tf.TensorSpec([1, 1], tf.int32))
    optimizer = tso.optimizers.AdamW(1e-3, 0.1, sparse_mode="exact", rounding=rounding)
    optimizer.build([layer.embeddings])
    gradient = tf.IndexedSlices(tf.zeros([1, 2048]), tf.constant([0]))
    step = tf.function(lambda: optimizer.apply([gradient], [layer.embeddings]))
    for number in range(400):
        if number % 10 == 0:
            look_up(tf.constant([[1]]))
        step()
    assert abs(layer.get_weights()[0][1].astype(float).mean() - mean) < 2e-3
