"""A slice behaves as a tf.Variable that holds its values does."""

import copy
import gc
import weakref

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from support import assert_close, assert_same_bits, assert_untouched_outside, dense, random

import tf_sparse_ops as tso


def rows(values, ids=(2, 0, 2)):
    return tf.IndexedSlices(tf.constant(values), tf.constant(ids))


ROWS = random((3, 4), 5)
WRITES = {
    "assign": lambda v: v.assign(ROWS),
    "assign_add": lambda v: v.assign_add(ROWS),
    "assign_sub": lambda v: v.assign_sub(ROWS),
    "chained": lambda v: v.assign(ROWS).assign_add(ROWS),
    "item": lambda v: v[1:, ::2].assign(ROWS[1:, :2]),
    "run_time_item": lambda v: v[tf.cast(v[0, 0] < 99, tf.int32) :].assign(ROWS[1:]),
    "scatter_update": lambda v: v.scatter_update(rows(ROWS, (2, 0, 1))),
    "scatter_scalar": lambda v: v.scatter_add(rows(2.0)),
    **{
        f"scatter_{name}": lambda v, name=name: getattr(v, f"scatter_{name}")(rows(ROWS))
        for name in ("add", "sub", "mul", "div", "min", "max")
    },
    **{
        f"scatter_nd_{name}": lambda v, name=name: getattr(v, f"scatter_nd_{name}")(
            [[2, 1], [0, 3]], [5.0, 6.0]
        )
        for name in ("add", "sub", "update")
    },
    "batch_scatter_update": lambda v: v.batch_scatter_update(rows(ROWS[:, :1], [[1], [3], [0]])),
}


@pytest.mark.parametrize(
    ("kind", "write", "run"),
    [
        (kind, write, mode)
        for i, kind in enumerate(["strided", "gathered", "moving"])
        for j, write in enumerate(WRITES)
        for mode in sorted({"eager", support.MODES[(i + j) % 3]})
    ],
    indirect=["run"],
)
def test_writes_match_a_stand_alone_variable(device, run, kind, write):
    key = {
        "strided": np.s_[5::-2, 1:5],
        "gathered": np.s_[1:4, [5, 0, 2, 3]],
        "moving": np.s_[[4, 0, 3], :4],
    }[kind]
    before = random((6, 4 if kind == "moving" else 7))
    parent, alone = tf.Variable(before), tf.Variable(before[key])
    view = tso.SliceVariable(
        parent, tf.Variable([4, 0, -3], dtype=tf.int64) if kind == "moving" else key
    )
    if write == "run_time_item" and getattr(run(lambda: None), "_jit_compile", False):
        pytest.skip("XLA needs the size of a strided slice at compile time.")
    returned = run(lambda: tf.identity(WRITES[write](view)))()
    WRITES[write](alone)
    assert_close(returned, alone)
    assert_close(parent.numpy()[key], alone)
    assert_untouched_outside(parent, before, key)


@pytest.mark.parametrize("kind", ["strided", "gathered", "moving"])
def test_a_write_that_does_not_raise_for_a_bad_index_skips_it(device, monkeypatch, kind):
    monkeypatch.setenv("TSO_XLA_KERNELS", "none")
    ids = tf.Variable([1, 2, 3], dtype=tf.int64)
    parent = tf.Variable(tf.zeros([5, 2]))
    view = tso.SliceVariable(parent, {"strided": np.s_[1:4], "gathered": [1, 2, 3]}.get(kind, ids))

    @tf.function(jit_compile=device == "CPU")
    def write(bad):
        view.scatter_nd_update([[bad, 1], [1, bad], [0, 0]], [7.0, 7.0, 1.0])
        view.scatter_nd_add([[bad], [1]], [[7.0, 7.0], [1.0, 1.0]])
        view.scatter_add(tf.IndexedSlices(tf.constant([[7.0, 7.0], [0, 1]]), tf.stack([bad, 2])))
        view.scatter_max(tf.IndexedSlices(7.0, tf.stack([bad])))
        view.batch_scatter_update(tf.IndexedSlices(tf.fill([3, 1], 7.0), tf.fill([3, 1], bad)))

    write(tf.constant(3))
    write(tf.constant(-1))
    assert parent.numpy().tolist() == [[0, 0], [1, 0], [2, 2], [0, 2], [0, 0]]


def test_reads_match_a_stand_alone_variable(device):
    before = random((6, 7))
    view, alone = (
        tso.SliceVariable(tf.Variable(before), np.s_[::2, 1:4]),
        tf.Variable(before[::2, 1:4]),
    )
    for read in (
        lambda v: (-v + 1) * abs(v) / 2 - 3 * v**2,
        lambda v: v @ v,
        lambda v: np.ones(3, np.float32) + v,
        lambda v: v > 0,
        lambda v: v == v,
        lambda v: v[1],
        lambda v: v[::-1, None, tf.constant(2)],
        lambda v: v[v > 0],
        lambda v: tf.gather(v, [[2, 2], [0, 1]]),
        lambda v: tf.gather(v, [2, 2], axis=1),
        lambda v: tf.gather_nd(v, [[2, 1]]),
        lambda v: tf.nn.embedding_lookup(v, [1]),
        lambda v: tf.stack(list(v)),
        lambda v: keras.ops.sum(v, axis=0),
        tf.shape,
        np.asarray,
    ):
        assert_same_bits(read(view), read(alone))
    assert float(tso.SliceVariable(view, (0, 0))) == before[0, 1]


@pytest.mark.parametrize("dtype", support.FLOATS, ids=lambda d: d.name)
def test_reads_and_sets_keep_every_bit(device, dtype):
    bits = np.random.default_rng(0).integers(0, 256, (40, 64), np.uint8)
    values = bits.view(dtype.as_numpy_dtype)
    parent = tf.Variable(tf.zeros_like(values))
    view = tso.SliceVariable(parent, np.s_[::-1])
    view.assign(values)
    assert_same_bits(view.numpy(), values)


def test_identity_and_description():
    parent = tf.Variable(tf.zeros([9, 4]), name="table")
    view = tso.SliceVariable(parent, np.s_[2:8:2, [3, 1]], name="part")
    assert isinstance(view, tf.Variable)
    assert view.parent is parent
    assert (view.name, view.dtype, view.trainable, view.device) == (
        "part:0",
        tf.float32,
        True,
        parent.device,
    )
    assert {view.ref(): 1}[view.ref()] == 1
    assert view.ref() != parent.ref()
    assert (
        repr(view) == "<SliceVariable 'part:0' shape=(3, 2) dtype=float32, 'table:0'[2:8:2, [3,1]]>"
    )
    assert not hasattr(view, "op")
    assert view.assign(tf.ones([3, 2])).op is None
    assert view.assign(tf.ones([3, 2]), read_value=False) is None


def test_a_deep_copy_views_a_copy_of_the_parent():
    parent = tf.Variable([1.0, 2.0, 3.0])
    other_parent, other = copy.deepcopy((parent, tso.SliceVariable(parent, [2, 0])))
    other.assign([7.0, 8.0])
    assert (other_parent.numpy().tolist(), parent.numpy().tolist()) == ([8, 2, 7], [1, 2, 3])


def test_reads_are_snapshots(device, run):
    parent = tf.Variable(tf.ones([4, 3]))
    view = tso.SliceVariable(parent, np.s_[1:3])
    outside = parent.read_value()

    def step():
        reads = parent.read_value(), view.read_value()
        view.assign_add(tf.ones([2, 3]))
        return reads

    for read in (*run(step)(), outside):
        assert (read.numpy() == 1).all()
    assert (view.numpy() == 2).all()


def test_the_parent_is_updated_in_place_and_never_put_in_copy_on_read_mode(cpu):
    def address(variable):
        return np.frombuffer(memoryview(variable.read_value()), np.uint8).ctypes.data

    parent = tf.Variable(tf.ones([1000, 8]))
    view, first = tso.SliceVariable(parent, [5, 3]), address(parent)
    view.assign(view + 1)
    tso.optimizers.Adam().apply([tf.IndexedSlices(tf.ones([1, 8]), tf.constant([4]))], [parent])
    held = parent.read_value()  # In copy-on-read mode, a second read could not share its memory.
    assert address(parent) == first
    assert held.shape == (1000, 8)


def test_a_slice_is_a_function_argument(device):
    parent = tf.Variable(tf.zeros([4]))
    bump = tf.function(lambda v: v.assign_add(tf.ones([2])))
    first, second = tso.SliceVariable(parent, np.s_[:2]), tso.SliceVariable(parent, np.s_[2:])
    for view in (first, second, first):
        result = bump(view)
    assert parent.numpy().tolist() == [2, 2, 1, 1]
    assert dense(result).tolist() == [2, 2]
    assert bump.experimental_get_tracing_count() == 2


def test_keras_variable_as_parent():
    parent = keras.Variable(np.zeros((3, 2), "float32"))
    tso.SliceVariable(parent, 1).assign([1.0, 2.0])
    assert parent.numpy().tolist() == [[0, 0], [1, 2], [0, 0]]


def test_v1_session_fetches_and_assigns():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        parent = tf.Variable([1.0, 2.0, 3.0])
        view = tso.SliceVariable(parent, np.s_[::2])
        session.run(view.initializer)
        assert session.run(view.assign_add([1.0, 1.0])).tolist() == [2, 4]
        session.run(view.assign([5.0, 6.0]).op)
        view.load(view.eval() + 1)
        assert session.run(parent).tolist() == [6, 2, 7]


def test_dropped_slices_are_collected():
    parent = tf.Variable(tf.ones([4, 3]))
    view = tso.SliceVariable(parent, np.s_[:, 1])
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(view * view)
    keras.optimizers.Adam().apply([tape.gradient(loss, view)], [view])
    gone = weakref.ref(view)
    del view, tape, loss
    gc.collect()
    assert gone() is None
    assert tf.train.TrackableView(parent).children(parent) == {}


def test_uses_that_cannot_work_raise_and_change_nothing(cpu):
    parent = tf.Variable(tf.ones([4, 3]))
    view = tso.SliceVariable(parent, np.s_[2:])
    with pytest.raises((TypeError, ValueError), match="SliceVariable"):
        tf.raw_ops.AssignVariableOp(resource=view.handle, value=tf.zeros([2, 3]))
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        view.assign(tf.zeros([3]))
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"indices\[1\] = 2 is not in \[0, 2\)"
    ):
        view.scatter_update(tf.IndexedSlices(tf.zeros([2, 3]), [0, 2]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="-5"):
        tso.SliceVariable(parent, tf.Variable([0, -5])).assign(tf.zeros([2, 3]))
    with pytest.raises(ValueError, match="cannot be sliced"):
        tso.SliceVariable(tso.SliceVariable(parent, tf.Variable([0])), 0)
    with pytest.raises(ValueError, match="one tensor of ids"):
        tso.SliceVariable(parent, np.s_[tf.Variable([0]), 1:])
    assert (parent.numpy() == 1).all()


def test_bad_parents_are_refused():
    with pytest.raises(TypeError, match="must be a variable"):
        tso.SliceVariable(tf.ones([3]), 0)
    with pytest.raises(TypeError, match="string"):
        tso.SliceVariable(tf.Variable(["a", "b"]), 0)
    with pytest.raises(ValueError, match="all known"):
        tso.SliceVariable(tf.Variable([1.0], shape=[None]), 0)
    with tf.Graph().as_default(), pytest.raises(TypeError, match="use_resource=True"):
        tso.SliceVariable(tf.compat.v1.Variable([1.0], use_resource=False), 0)
