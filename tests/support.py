"""Data, strategies and checks that several test files use."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tf_sparse_ops as tso

KERAS_3_12 = keras.__version__.startswith("3.12.")  # The newest for Python 3.10.
FLOATS = [tf.float16, tf.bfloat16, tf.float32, tf.float64]
TOLERANCE = {tf.float16: 2e-3, tf.bfloat16: 2e-2, tf.float32: 2e-5, tf.float64: 1e-11}

# One key of each kind, for a parent of SHAPE.
SHAPE = (6, 5, 20)
KEYS = {
    "rows": np.s_[1:5],
    "columns": np.s_[..., 2:19],
    "reversed": np.s_[::-2, None, 1, ::-3],
    "row_set": np.s_[[4, 0, -1]],
    "column_set": np.s_[1:, :, [7, 3, 11]],
    "coordinates": np.s_[[0, 5, 2], 1:4, [3, 3, 9]],
    "scalar": np.s_[2, 3, 4],
}


MODES = ["xla", "function", "eager"]  # The values of the fixture `run`.


def in_turns(**axes):
    """Parametrizes a test by arguments that do not interact, so that no full grid is needed.

    Every value of every argument is used. The shorter lists repeat along the longest.
    """
    lists = list(map(list, axes.values()))
    cases = [[one[i % len(one)] for one in lists] for i in range(max(map(len, lists)))]
    fixtures = [name for name in axes if name in ("run", "xla_backend")]
    return pytest.mark.parametrize(list(axes), cases, indirect=fixtures, ids=str)


def random(shape, seed=0, dtype=np.float32):
    dtype = dtype.as_numpy_dtype if isinstance(dtype, tf.DType) else dtype
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def dense(value):
    return np.asarray(tf.convert_to_tensor(value))


def assert_close(actual, expected, tolerance=2e-5):
    actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def assert_untouched_outside(after, before, key):
    outside = np.ones(before.shape, bool)
    outside[key] = False
    assert_same_bits(np.asarray(after)[outside], before[outside])


def transfer(old, new, route, folder):
    """Saves the model `old`, and returns what has loaded it: `new`, or that of a `.keras` file."""
    if route == "keras":
        old.save(folder / "model.keras")
        return keras.models.load_model(folder / "model.keras")
    if route == "weights":
        old.save_weights(folder / "model.weights.h5")
        new.load_weights(folder / "model.weights.h5")
    elif route == "workers":
        tso.distribute.save_checkpoint(old, folder / "workers")
        tso.distribute.load_checkpoint(new, folder / "workers")
    else:
        path = tf.train.Checkpoint(model=old).write(folder / "checkpoint")
        tf.train.Checkpoint(model=new).read(path).expect_partial()
    return new


shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)


@st.composite
def keys(draw, shape):
    """Any valid NumPy key for `shape`. It may select an element twice."""
    block = draw(hnp.array_shapes(min_dims=1, max_dims=2, min_side=0, max_side=3))
    flavour = draw(st.sampled_from(["basic", "arrays", "arrays", "mask"]))
    key, axis, masked = [], 0, False
    while axis < len(shape):
        size = shape[axis]
        kinds = ["slice", "slice", "new"] + ["int"] * (size > 0)
        kinds += ["array"] * 2 * (flavour == "arrays" and size > 0)
        kinds += ["mask"] * 2 * (flavour == "mask" and not masked)
        kinds += ["ellipsis"] * (not any(entry is Ellipsis for entry in key))
        kind = draw(st.sampled_from(kinds))
        if kind == "new":
            key.append(None)
        elif kind == "ellipsis":
            key.append(...)
            axis += draw(st.integers(0, len(shape) - axis))
        elif kind == "mask":
            covered = shape[axis : axis + draw(st.integers(0, 2))]
            key.append(draw(hnp.arrays(bool, covered)))
            axis, masked = axis + len(covered), True
        else:
            axis += 1
            if kind == "slice":
                key.append(draw(st.slices(size)))
            elif kind == "int":
                key.append(draw(st.integers(-size, size - 1)))
            else:
                dtype = draw(
                    st.sampled_from([np.int8 if size <= 128 else np.int16, np.int32, np.int64])
                )
                sizes = block[draw(st.integers(0, len(block) - 1)) :]
                key.append(draw(hnp.arrays(dtype, sizes, elements=st.integers(-size, size - 1))))
    return tuple(key) or (draw(st.sampled_from([..., None, True, False])),)
