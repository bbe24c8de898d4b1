"""Whatever a raw op is given, it gives the right result, or an error and no change."""

import functools

import hypothesis
import numpy as np
import pytest
import support
import tensorflow as tf
from hypothesis import strategies as st
from processes import run_python
from rule_formulas import DECAY, OURS, hyper_of, initial_slots, reference
from support import assert_close, assert_same_bits, random
from tensorflow.python.framework import ops

import tf_sparse_ops as tso
from tf_sparse_ops._backends import updates

KEY_MAP_OPS = [
    f"KeyMap{name}" for name in ("Admit", "Find", "Place", "Remove", "Replace", "TakeRenewed")
]
TESTED_ELSEWHERE = {
    "CheckSliceIndices",
    *KEY_MAP_OPS,
    *("ResourceLookUpMany", "ResourceReplaceRows", "ResourceSliceUpdateMany", "TensorBagNorms"),
    *("ResourceSumBags", "TensorDotBags", "TensorSumBags"),
    *("ResourceSumBagsV2", "TensorDotBagsV2", "TensorSumBagsV2"),
    *("TensorHashRows", "TensorReceiveBags", "TensorRouteBags"),
}
WHOLE = {"begin": [], "end": [], "strides": [], "indices": tf.constant([], tf.int64)}
SHORT_TABLE = tf.Variable(tf.ones([1, 1]))
REFUSALS = (tf.errors.InvalidArgumentError, tf.errors.FailedPreconditionError)


def adam(variables, grad, **changes):
    handles = [getattr(v, "handle", v) for v in variables]
    inputs = dict(zip(("var", "m", "v"), handles, strict=True)) | hyper_of("Adam", {}) | WHOLE
    tso.raw_ops.ResourceSliceApplyAdam(**inputs | {"grad": grad, "weight_decay": 0.0} | changes)


def uninitialized():
    return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[4, 3], shared_name="never_assigned")


ROWS = {"index_axes": [0], "slot_layout": "parent"}
BAD_CALLS = {
    r"grad has shape \[3\]": lambda w, m, v: adam([w, m, v], tf.ones([3])),
    "m has dtype double": lambda w, m, v: adam(
        [w, tf.Variable(np.ones((4, 3))), v], tf.ones([4, 3])
    ),
    "grad has dtype double": lambda w, m, v: adam([w, m, v], tf.ones([4, 3], tf.float64)),
    "v is not initialized": lambda w, m, v: adam([w, m, uninitialized()], tf.ones([4, 3])),
    "m and v are the same": lambda w, m, v: adam([w, m, m], tf.ones([4, 3])),
    r"lr has shape \[2\]": lambda *x: adam(x, tf.ones([4, 3]), lr=[0.1, 0.1]),
    r"indices\[1\] = 4": lambda *x: adam(x, tf.ones([2, 3]), indices=[0, 4], **ROWS),
    r"indices\[0\] = -5": lambda *x: adam(x, tf.ones([1, 3]), indices=[-5], **ROWS),
    r"indices\[2\] = 1 repeats indices\[0\]": lambda *x: adam(
        x, tf.ones([4, 3]), indices=[1, 0, 1, 2], index_axes=[0]
    ),
    r"strides\[0\] = 0": lambda *x: adam(x, tf.ones([4, 3]), begin=[0], end=[4], strides=[0]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named_and_changes_nothing(cpu, message):
    variables = [tf.Variable(tf.ones([4, 3])) for _ in range(3)]
    with pytest.raises(REFUSALS, match=message):
        BAD_CALLS[message](*variables)
    assert all((variable.numpy() == 1).all() for variable in variables)


def test_the_bad_indices_policy(device):
    variables = [tf.Variable(tf.ones([4, 3])) for _ in range(3)]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"indices\[1\] = 4"):
        adam(variables, tf.ones([2, 3]), indices=[0, 4], bad_indices_policy="ERROR", **ROWS)
    assert (variables[0].numpy() == 1).all()
    adam(variables, tf.ones([2, 3]), indices=[2, 4], bad_indices_policy="IGNORE", **ROWS)
    assert (variables[0].numpy() != 1).all(axis=1).tolist() == [False, False, True, False]


def test_a_frequent_id_gives_the_same_bits_at_any_thread_count_and_instruction_set():
    code = """
import hashlib, sys, numpy as np, tensorflow as tf, tf_sparse_ops as tso
tf.config.threading.set_intra_op_parallelism_threads(int(sys.argv[1]))
rng = np.random.default_rng(0)
ids = rng.permutation(np.concatenate([np.full(100_000, 7), rng.integers(0, 50, 5000)]))
values = rng.standard_normal((len(ids), 19), np.float32)
for _ in range(3):
    table = tf.Variable(tf.zeros([50, 19]))
    tso.optimizers.SGD(1.0).apply([tf.IndexedSlices(tf.constant(values), ids)], [table])
    np.testing.assert_allclose(-table[7], values[ids == 7].sum(0, np.float64), atol=1e-3)
    print(hashlib.sha256(table.numpy()).hexdigest())
"""
    run = functools.partial(run_python, code, CUDA_VISIBLE_DEVICES="")
    digests = (run(1, TSO_MAX_ISA="baseline") + run(7)).split()
    assert len(digests) == 6
    assert len(set(digests)) == 1


EXTREMES = [-(2**63), -(2**63) + 1, -(2**31), 2**31 - 1, 2**32, 2**62, 2**63 - 1]
integers = st.integers(-6, 6) | st.sampled_from(EXTREMES)


def spoiled(data, inputs, variables):
    """Replaces some inputs by arbitrary ones. New variables are added to `variables`."""
    inputs = dict(inputs)
    for name in data.draw(
        st.lists(st.sampled_from(sorted(inputs)), min_size=1, max_size=2, unique=True)
    ):
        value, shape = inputs[name], data.draw(support.shapes)
        if name in ("index_axes", "index_position"):
            inputs[name] = data.draw(
                st.lists(integers, max_size=3) if name == "index_axes" else integers
            )
        elif name == "region_shape":
            inputs[name] = data.draw(
                st.lists(st.sampled_from([None, 0, 1, 2, 3, 2**31]), max_size=2)
            )
        elif value.dtype == tf.resource:
            dtype = data.draw(st.sampled_from([*support.FLOATS, tf.int32, tf.complex64]))
            variables.append(tf.Variable(tf.ones(shape, dtype)))
            others = [
                variables[-1].handle,
                variables[0].handle,
                uninitialized(),
                TABLE.resource_handle,
            ]
            inputs[name] = data.draw(st.sampled_from(others))
        elif value.dtype.is_integer:
            shape = data.draw(st.sampled_from([shape, tuple(value.shape)]))
            # A sound but huge output would be allocated.
            choices = st.integers(-2, 6) | st.just(2**62) if name == "shape" else integers
            inputs[name] = tf.constant(np.full(shape, data.draw(choices)), tf.int64)
        else:
            fill = data.draw(st.sampled_from([1.0, -1e300, 1e300, np.nan, np.inf]))
            inputs[name] = tf.cast(
                np.full(data.draw(st.sampled_from([shape, value.shape])), fill), value.dtype
            )
    return inputs


TABLE = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)


def draw_region(data, shape, *, rows=False):
    """Inputs that select a region, and a NumPy function of an array that selects the same."""
    count = 0 if rows else data.draw(st.integers(0, len(shape)))
    bounds = [
        data.draw(st.lists(s, min_size=count, max_size=count))
        for s in (integers, integers, integers.filter(bool))
    ]
    key = tuple(slice(*bound) for bound in zip(*bounds, strict=True))
    sizes = np.empty(shape)[(*key, ...)].shape
    axes = [axis for axis, size in enumerate(sizes) if size and (axis == 0 or not rows)]
    axis = data.draw(st.sampled_from(axes + [None] * (not rows)))
    ids = (
        []
        if axis is None
        else data.draw(st.lists(st.integers(0, sizes[axis] - 1), max_size=4, unique=True))
    )
    inputs = {
        name: tf.constant(b, tf.int64)
        for name, b in zip(("begin", "end", "strides"), bounds, strict=True)
    }
    inputs |= {"indices": tf.constant(ids, tf.int64), "index_axes": [] if axis is None else [axis]}
    inputs |= {"index_position": -1, "region_shape": None}
    places = np.arange(int(np.prod(shape))).reshape(shape)[(*key, ...)]
    return inputs, places if axis is None else places.take(np.array(ids, int), axis)


def call_of(op, data):
    """Valid inputs for `op`, its variables, and the expected output and values of the variables."""
    by_rows = "CatchUp" in op or "Rowwise" in op
    shape = (data.draw(st.integers(1, 4)),) * by_rows + data.draw(
        support.shapes.filter(lambda s: not by_rows or all(s))
    )
    region, places = draw_region(data, shape, rows=by_rows)
    before, value = random(shape, 0, np.float64), random(places.shape, 1, np.float64)
    variables, part = [tf.Variable(before)], before.ravel()[places]

    def written(base, new):
        result = base.copy().ravel()
        result[places] = new
        return result.reshape(shape)

    inputs, output, after = {"var": variables[0].handle}, None, [before]
    if op == "ResourceSliceRead":
        output = part
    elif op == "TensorSliceRead":
        inputs, output = {"input": before}, part
    elif op == "TensorSliceScatter":
        inputs, output = (
            {"value": value, "shape": np.array(shape, np.int64)},
            written(0 * before, value),
        )
    elif op == "ResourceSliceAssign":
        inputs["value"], after = value, [written(before, value)]
    elif "CatchUp" in op:
        variables += [
            tf.Variable(np.full(s, fill))
            for s, fill in [(shape, 1.0), (shape, 4.0), (shape[:1], 1.0)]
        ]
        inputs |= {
            name: v.handle for name, v in zip(("m", "v", "row_step"), variables[1:], strict=True)
        }
        inputs |= {
            "step": 2.0,
            "epsilon": 1.0,
            "history": [[1, 1, 1, 0.0], [0.5, 1, 1, 6]],
            "ratios": [1.0],
        }
        output, after = (
            (part / 2 - 2, after) if "Read" in op else (None, [written(before, part / 2 - 2)])
        )
    else:
        rule = op.removeprefix("ResourceSliceApply")
        names, slots = updates.rule_kinds()[rule], initial_slots(rule, places.shape, tf.float64)
        variables += map(tf.Variable, slots)
        inputs = {name: v.handle for name, v in zip(names.variables, variables, strict=True)}
        inputs |= hyper_of(rule, {}) | {names.gradient: value, "weight_decay": DECAY}
        new, *slots = reference(rule, part, slots, value, hyper_of(rule, {}))
        after = [written(before, new), *slots]
    inputs = {
        name: x if tf.is_tensor(x) else tf.constant(np.array(x)) for name, x in inputs.items()
    }
    return inputs | region, variables, output, after


@pytest.mark.parametrize("op", sorted(set(tso.raw_ops.__all__) - TESTED_ELSEWHERE))
@hypothesis.settings(max_examples=25)
@hypothesis.given(data=st.data())
def test_arbitrary_input_never_aborts_or_half_writes(cpu, op, data):
    inputs, variables, output, after = call_of(op, data)
    fixed = {"dtype": tf.float64} if op == "ResourceSliceRead" or "AdamCatchUp" in op else {}
    result = getattr(tso.raw_ops, op)(**inputs, **fixed)
    if output is not None:
        assert_close(result, output, 1e-12)
    for variable, expected in zip(variables, after, strict=False):
        assert_close(variable, expected, 1e-10)

    for _ in range(6):
        bad = spoiled(data, inputs, variables)
        values = [variable.numpy() for variable in variables]
        try:
            getattr(tso.raw_ops, op)(**bad, **fixed)
        except REFUSALS:
            for variable, value in zip(variables, values, strict=True):
                assert_same_bits(variable.numpy(), value)


@hypothesis.given(st.lists(integers, max_size=4), st.sampled_from([0, 3, 2**40, 2**63 - 1]))
def test_checking_arbitrary_ids(cpu, ids, limit):
    def check():
        return tso.raw_ops.CheckSliceIndices(indices=tf.constant(ids, tf.int64), limit=limit)

    if all(0 <= i < limit for i in ids):
        assert check().numpy().tolist() == ids
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
            check()


@pytest.mark.parametrize("op", KEY_MAP_OPS)
def test_a_key_map_refuses_bad_input_and_stays_as_it_is(cpu, op):
    layer = tso.layers.DynamicEmbedding(3, 1)
    layer.insert([5, 6], np.ones((2, 1)))
    words, vector = layer.key_map.numpy(), tf.constant([1], tf.int64)
    good = {"key_map": layer.key_map.value.handle, "capacity": 3, "waiting": 0}
    good |= {"release": True} if op == "KeyMapTakeRenewed" else {"keys": vector}
    good |= {"rows": vector, "scores": vector} if op in ("KeyMapPlace", "KeyMapReplace") else {}
    if op == "KeyMapReplace":
        good |= {"tables": [layer.embeddings.handle], "values": [tf.zeros([1, 1])]}
    others = [tf.Variable(words[1:]), tf.Variable(words.astype(float)), tf.Variable(-1 - words)]
    faults = [("capacity", 30), ("waiting", 2), *(("key_map", v.handle) for v in others)]
    faults += [("keys", vector[None]), ("release", [True] * 2), ("rows", [3]), ("scores", [1, 1])]
    faults += [
        ("values", x) for x in ([tf.zeros([1, 2])], [np.zeros((1, 1))], [tf.zeros([1, 1])] * 2)
    ]
    faults += [("tables", [v.handle]) for v in (*others, SHORT_TABLE, layer.key_map.value)]
    for name, value in faults:
        if name in good:
            with pytest.raises(tf.errors.InvalidArgumentError):
                getattr(tso.raw_ops, op)(**good | {name: value})
    np.testing.assert_array_equal(layer.key_map, words)
    assert layer.embeddings.numpy().ravel().tolist() == [1, 1, 0]
    getattr(tso.raw_ops, op)(**good)


def split_mix(x):
    for bits, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        x = (x ^ x >> np.uint64(bits)) * np.uint64(factor)
    return x ^ x >> np.uint64(31)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(tf.float32, (40_000, 9)), (tf.bfloat16, (3, 2, 700)), (tf.float64, (5,)), (tf.int8, (2, 3))],
)
def test_the_hashes_of_rows_follow_their_formula(cpu, dtype, shape):
    values = (40 * random(shape)).astype(dtype.as_numpy_dtype)
    words = values.reshape(len(values), -1).view(f"u{min(dtype.size, 4)}").astype(np.uint64)
    factors = split_mix(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    expected = words @ factors
    salts = split_mix(np.arange(7, 7 + len(values), dtype=np.uint64))
    hashes, digest = tso.raw_ops.TensorHashRows(input=values, salt=7)
    assert_same_bits(hashes.numpy().view(np.uint64), expected)
    assert int(digest) % 2**64 == split_mix(expected + salts).sum()


@pytest.mark.parametrize("changes", [{"input": ["text"]}, {"salt": [1, 2]}], ids=str)
def test_hashing_refuses_bad_input(cpu, changes):
    with pytest.raises(tf.errors.InvalidArgumentError):
        tso.raw_ops.TensorHashRows(**{"input": [1.0], "salt": 0} | changes)


def test_every_op_has_a_doc_string_and_the_right_gradient():
    assert len(OURS) == 24
    for name in tso.raw_ops.__all__:
        assert "TODO" not in getattr(tso.raw_ops, name).__doc__
        assert (ops._gradient_registry.lookup(name) is not None) == any(
            part in name for part in ("Read", "Scatter", "SumBags", "DotBags", "LookUp")
        )
