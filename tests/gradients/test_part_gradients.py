"""In a graph, a slice's gradient equals its part of the whole one, which is never computed."""

import re

import costs
import hypothesis
import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from hypothesis import strategies as st
from support import assert_close, random

import tf_sparse_ops as tso
from tf_sparse_ops._gradients.parts import elementwise, solving

v1 = tf.compat.v1


def conv(op, **options):
    return lambda w, x: op(x, w, **options)


def tied(w, x):
    return tf.matmul(x * tf.gather(w, [[4, 0, 4]] * 2), w, transpose_b=True)


def half(w, x):
    return tf.cast(tf.matmul(tf.cast(x, tf.float64), tf.cast(w, tf.float64)), tf.float32)


def cast_table(w, x):
    w = tf.cast(w, tf.float64)
    return tf.cast(tied(w, tf.cast(x, tf.float64)), tf.float32)


EDGES = [[0, 0], [1, 2], [0, 1], [0, 0]]
# The weight's shape, the function of it and of an input, and that input's shape.
USES = {
    "matmul": ((6, 8), lambda w, x: x @ w, (2, 6)),
    "transposed": ((6, 8), lambda w, x: tf.matmul(w, x, True, True), (2, 6)),
    "sequence": ((6, 8), lambda w, x: x @ w, (2, 3, 6)),
    "tensordot": ((6, 4, 2), lambda w, x: tf.tensordot(x, w, 1), (2, 3, 6)),
    "batched": ((2, 6, 4), lambda w, x: x @ w, (2, 2, 3, 6)),
    "broadcast": ((1, 6, 8), lambda w, x: x @ w, (2, 3, 6)),
    "einsum": ((6, 4, 2), lambda w, x: tf.einsum("btd,dhk->bthk", x, w), (2, 3, 6)),
    "ellipsis": ((4, 2, 6), lambda w, x: tf.einsum("...hk,hkd->...d", x, w), (2, 3, 4, 2)),
    "keras_einsum": ((6, 4, 2), lambda w, x: keras.ops.einsum("abc,cde->abde", x, w), (2, 3, 6)),
    "reshaped": ((4, 1, 12), lambda w, x: x @ tf.reshape(tf.transpose(w), [6, 8]), (2, 6)),
    "cast": ((6, 8), half, (2, 6)),
    "twice": ((6, 6), lambda w, x: tf.tanh(x @ w) @ w, (2, 6)),
    "penalized": ((6, 8), lambda w, x: x @ w + tf.reduce_sum(w * w + tf.abs(w)), (2, 6)),
    "scaled": ((6, 8), lambda w, x: x @ (w * tf.range(8.0) / x[0, 0] - 1), (2, 6)),
    "tied": ((8, 6), tied, (2, 3, 6)),
    "tied_cast": ((8, 6), cast_table, (2, 3, 6)),
    "conv1d": ((3, 4, 5), conv(tf.nn.conv1d, stride=2, padding="SAME"), (2, 7, 4)),
    "conv2d": ((3, 2, 4, 3), conv(tf.nn.conv2d, strides=[2, 1], padding="SAME"), (2, 6, 5, 4)),
    "explicit": ((3, 2, 4, 3), conv(tf.nn.conv2d, strides=2, padding=EDGES), (2, 6, 5, 4)),
    "dilated": ((2, 3, 4, 3), conv(tf.nn.convolution, dilations=2), (2, 6, 7, 4)),
    "conv3d": (
        (2, 2, 3, 2, 3),
        conv(tf.nn.convolution, strides=2, padding="SAME"),
        (2, 4, 3, 5, 2),
    ),
    "depthwise": (
        (3, 2, 4, 2),
        conv(tf.nn.depthwise_conv2d, strides=[1, 2, 2, 1], padding="SAME"),
        (2, 5, 6, 4),
    ),
}


def whole_gradient(use, before, x):
    """That of a plain variable, for which no rule runs."""
    weight = tf.Variable(before)
    return support.dense(traced(use, weight, [weight], x)(x)[0])


def traced(use, weight, views, x, compiled=False):
    """A function of a batch of any size that gives the gradients of `views`."""

    def gradients(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(use(weight, batch)))
        return tape.gradient(loss, views)

    signature = [tf.TensorSpec([None, *x.shape[1:]], x.dtype)]
    return tf.function(gradients, input_signature=signature, jit_compile=compiled, autograph=False)


def distinct_keys(shape):
    def is_distinct(key):
        places = np.arange(np.prod(shape)).reshape(shape)[key]
        return len(np.unique(places)) == np.size(places)

    return support.keys(shape).filter(is_distinct)


@pytest.mark.parametrize("name", USES)
@hypothesis.settings(max_examples=3)
@hypothesis.given(data=st.data())
def test_any_part_equals_that_of_the_whole_gradient(name, data):
    shape, use, batch = USES[name]
    before, x = random(shape), random(batch, 1)
    weight, whole = tf.Variable(before), whole_gradient(use, before, x)
    keys = data.draw(st.lists(distinct_keys(shape), min_size=5, max_size=5))
    views = [tso.SliceVariable(weight, key) for key in keys]
    for key, gradient in zip(keys, traced(use, weight, views, x)(x), strict=True):
        assert_close(gradient, whole[key], 1e-4)


def one_axis_at_a_time(shape):
    return [(*[slice(None)] * axis, [size - 1]) for axis, size in enumerate(shape) if size > 1]


@pytest.mark.parametrize("name", USES)
def test_moving_sets_and_xla(name):
    shape, use, batch = USES[name]
    before, x = random(shape), random(batch, 1)
    weight, whole = tf.Variable(before), whole_gradient(use, before, x)
    ids = tf.Variable([1, 0, 1], dtype=tf.int64, shape=[None])
    axes, keys = (0, -1) if shape[0] > 1 else (1, 2), one_axis_at_a_time(shape)
    views = [tso.SliceVariable(weight, indices=ids, axis=axis) for axis in axes]
    views += [tso.SliceVariable(weight, key) for key in keys]
    expected = [
        np.stack([whole.take(i, axis) for i in (1, 0)] + [0 * whole.take(0, axis)], axis)
        for axis in axes
    ]
    # XLA compiles the same graph, but for the ops that read the ids. A few uses show those.
    for compiled in (False, True)[: 2 if list(USES).index(name) % 3 == 0 else 1]:
        actual = traced(use, weight, views, x, compiled)(x)
        for gradient, part in zip(actual, expected + [whole[key] for key in keys], strict=True):
            assert_close(gradient, part, 1e-4)


@pytest.mark.parametrize("name", USES)
def test_the_op_that_computes_the_whole_gradient_does_not_run(name, monkeypatch):
    shape, use, batch = USES[name]
    weight = tf.Variable(random(shape))
    views = [tso.SliceVariable(weight, key) for key in one_axis_at_a_time(shape)]

    def runs_whole():
        """Whether the parts depend on the gradient that the tape gives for the weight."""

        def both(batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(use(weight, batch)))
            return tape.gradient(loss, [weight, *views])

        graph = tf.function(both).get_concrete_function(tf.TensorSpec([None, *batch[1:]])).graph
        whole, *parts = (output.op for output in graph.outputs)
        return bool(
            {
                name
                for name in heavy_ancestors([whole], first_only=True) & heavy_ancestors(parts)
                if "gradient" in name
            }
        )

    assert not runs_whole()
    monkeypatch.setattr(solving, "RULES", {})
    assert runs_whole()


def heavy_ancestors(ops, first_only=False):
    """The products and convolutions that `ops` depend on, or only the nearest on each path."""
    found, seen, stack = set(), set(), list(ops)
    while stack:
        op = stack.pop()
        is_heavy = any(word in op.type for word in ("MatMul", "Einsum", "BackpropFilter"))
        found |= {op.name} if is_heavy else set()
        if op.name not in seen and not (first_only and (is_heavy or "Segment" in op.type)):
            seen.add(op.name)
            stack += [tensor.op for tensor in op.inputs if tensor.dtype.is_floating]
    return found


@pytest.mark.parametrize("name", elementwise.OPS)
def test_each_elementwise_op(name):
    function = getattr(tf.raw_ops, name)
    names = [
        argument.name for argument in tso._private.tf_names.op_def_registry.get(name).input_arg
    ]
    shapes = [(4, 5)] * 3 if name.endswith("Grad") else [(4, 5), (5,), (4, 1)]
    arrays = [np.abs(random(shape, i)) + 0.1 for i, shape in enumerate(shapes)]
    if name.startswith("Logical"):
        arrays = [array > 0.7 for array in arrays]
    arrays[0] = arrays[0] > 0.7 if name == "SelectV2" else arrays[0]
    extra = {"DstT": tf.float64} if name == "Cast" else {}
    arrays[0] = arrays[0] * (1 + 1j) if name == "Conj" else arrays[0]
    key = np.s_[[3, 0, 1], [2, 2, 4]]
    region = tso.SliceVariable(tf.Variable(tf.zeros([4, 5])), key)._region

    @tf.function
    def both(*tensors):
        whole = function(**dict(zip(names, tensors, strict=False)), **extra)
        return solving.Solver().region_of(whole, region), whole

    part, whole = both(*map(tf.constant, arrays))
    np.testing.assert_allclose(part.numpy() + 0.0, whole.numpy()[key] + 0.0, rtol=1e-5)


@pytest.mark.parametrize(("per_row", "most"), [(1, 600 * 4), (20, 600 * 600)])
def test_scattered_entries_are_sampled_only_where_that_is_cheaper(per_row, most):
    before, x = random((600, 600)) / 30, random((4, 600), 1)
    rows, weight = np.repeat(np.arange(600), per_row), tf.Variable(before)
    key = rows, (7 * rows + 13 * np.tile(np.arange(per_row), 600)) % 600
    use = lambda w, x: x @ w
    function = traced(use, weight, [tso.SliceVariable(weight, key)], x)
    assert_close(function(x)[0], whole_gradient(use, before, x)[key], 1e-4)
    assert most // 2 < costs.largest_output(function, tf.constant(x)) <= most


def test_an_op_that_is_not_understood_falls_back_to_the_whole():
    def grouped(w, x):
        return tf.nn.conv2d(x, tf.reverse(w, [0]), 1, "SAME") + tf.nn.conv2d(x, w, 1, "SAME")

    before, x = random((2, 2, 2, 4)), random((2, 3, 3, 4), 1)
    weight = tf.Variable(before)
    (part,) = traced(grouped, weight, [tso.SliceVariable(weight, np.s_[..., 1:3])], x, True)(x)
    whole = tf.function(lambda: traced(grouped, weight, [weight], x)(x), jit_compile=True)()[0]
    assert_close(part, whole[..., 1:3], 1e-4)


def test_complex_products_are_conjugated():
    before, x = random((2, 3, 4)) + 1j * random((2, 3, 4), 1), random((2, 5, 3), 2) * (1 + 2j)
    weight = tf.Variable(before)
    view = tso.SliceVariable(weight, np.s_[:, 1:, [3, 0]])

    def gradient(source):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.abs(tf.constant(x) @ weight))
        return tape.gradient(loss, source)

    np.testing.assert_allclose(
        tf.function(gradient)(view), gradient(weight).numpy()[:, 1:, [3, 0]], 1e-5
    )


def test_a_part_has_a_second_derivative():
    weight, x = tf.Variable(random((6, 8))), tf.constant(random((3, 6), 1))
    view = tso.SliceVariable(weight, np.s_[:, [5, 2]])

    def curvature(first):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = tf.reduce_sum(tf.sin(x @ weight))
            norm = tf.reduce_sum(first(inner, loss) ** 2)
        return outer.gradient(norm, weight)

    actual = tf.function(curvature)(lambda tape, loss: tape.gradient(loss, view))
    expected = curvature(lambda tape, loss: tf.gather(tape.gradient(loss, weight), [5, 2], axis=1))
    assert_close(actual, expected, 1e-4)


def test_tf_gradients_in_a_v1_graph():
    before, x = random((6, 8)), random((3, 6), 1)
    expected = whole_gradient(lambda w, x: x @ w, before, x)[1:3]
    with v1.Session(graph=tf.Graph()) as session:
        weight = tf.Variable(before)
        view, loss = tso.SliceVariable(weight, np.s_[1:3]), tf.reduce_sum(tf.sin(x @ weight))
        whole, part = tf.gradients(loss, [weight, view])
        session.run(weight.initializer)
        assert_close(session.run(part), expected)
    assert whole.op.name not in heavy_ancestors([part.op])


def test_per_example_gradients_are_no_larger_than_the_slice():
    weight, x = tf.Variable(random((32, 64))), tf.constant(random((5, 1, 32), 1))
    view = tso.SliceVariable(weight, np.s_[:, [9, 3]])

    def of_one(example):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(example @ weight))
        return tape.gradient(loss, view)

    each = tf.function(lambda batch: tf.vectorized_map(of_one, batch))
    assert_close(each(x), [of_one(example) for example in x], 1e-4)
    assert costs.largest_output(each, x) < 32 * 64 * 2


@pytest.mark.parametrize("shape", [(5, 8), (6, 7)])
def test_a_product_of_the_wrong_shape_is_refused(shape):
    weight = tf.Variable(tf.zeros([6, 8]))
    optimizer = tso.optimizers.SliceOptimizer("sgd", [tso.SliceVariable(weight, np.s_[:2])])

    @tf.function(input_signature=[tf.TensorSpec([None, None])] * 2)
    def step(a, b):
        optimizer.apply([a @ b], [weight])

    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        step(tf.ones([shape[0], 3]), tf.ones([3, shape[1]]))
    assert (weight.numpy().any(), optimizer.iterations.numpy()) == (False, 0)


def attention_model(policy):
    inputs = keras.Input([3, 40])
    attention = keras.layers.MultiHeadAttention(4, 10, dtype=policy, name="attention")
    dense = keras.layers.Dense(40, kernel_regularizer="l2", dtype=policy)
    return keras.Model(inputs, dense(attention(inputs, inputs)))


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_fit_computes_nothing_as_large_as_a_weight_but_the_forward_pass(policy):
    x, keys = random((2, 3, 40)), {0: np.s_[:, 1], 6: np.s_[[2]], 8: np.s_[:, [7, 3]]}

    def prepared():
        keras.utils.set_random_seed(0)
        model = attention_model(policy)
        slices = [tso.SliceVariable(model.weights[i], key) for i, key in keys.items()]
        optimizer = tso.optimizers.SliceOptimizer(tso.optimizers.SGD(1.0), slices, others="freeze")
        model.compile(tso.optimizers.LossScaleOptimizer(optimizer, 8.0), "mse", jit_compile=False)
        model.optimizer.build(model.trainable_weights)
        return model

    model, eager = prepared(), prepared()
    before, step = model.get_weights(), tf.function(lambda x: model.train_step((x, x)))
    graph = step.get_concrete_function(tf.TensorSpec([None, 3, 40])).graph
    products = [
        n for op, n in costs.outputs_of(graph, [tf.constant(x)]) if "MatMul" in op or op == "Einsum"
    ]
    assert max(products) <= 400
    step(x), eager.train_step((tf.constant(x), tf.constant(x)))
    for i, (actual, expected) in enumerate(
        zip(model.get_weights(), eager.get_weights(), strict=True)
    ):
        assert_close(actual, expected, 2e-3)
        assert (actual != before[i]).any() == (i in keys)


@pytest.mark.parametrize("xla", [False, True])
def test_a_gradient_through_remat_is_part_sized(xla):
    weights, x = [tf.Variable(random((40, 40), i) / 6) for i in range(3)], random((2, 40), 3)
    views = [tso.SliceVariable(weight, [7, 3]) for weight in weights[:2]]

    def gradients(x, wrap, sources):
        with tf.GradientTape() as tape:
            for weight in weights:
                x = wrap(lambda x, weight=weight: tf.tanh(x @ weight))(x)
            loss = tf.reduce_sum(x**2)
        return tape.gradient(loss, sources)

    step = tf.function(lambda x: gradients(x, keras.remat, views), jit_compile=xla)
    if xla:
        program = step.experimental_get_compiler_ir(x)("optimized_hlo")
        assert not re.search(r"f32\[40,40\]\S* (dot|fusion|custom-call)\(", program)
    else:
        products = costs.outputs_after_optimization(step, x)
        assert max(size for op, size in products if "MatMul" in op) == 80
    for part, whole in zip(step(x), gradients(x, lambda f: f, weights), strict=False):
        assert_close(part, whole.numpy()[[7, 3]], 1e-4)


def test_any_other_custom_gradient_stays_in_the_path():
    weight, x = tf.Variable(random((4, 4))), tf.constant(random((2, 4), 1))
    view = tso.SliceVariable(weight, [1])

    @tf.custom_gradient
    def product(x, kernel):
        @tf.custom_gradient
        def backward(dy):
            return (dy, tf.matmul(x, dy, True)), lambda *_: 7 * tf.ones_like(dy)

        return x @ kernel, backward

    @tf.function
    def second(dy):
        with tf.GradientTape() as outer:
            outer.watch(dy)
            with tf.GradientTape() as inner:
                y = product(x, weight)
            first = inner.gradient(y, view, dy)
        return outer.gradient(first, dy)

    assert_close(second(tf.ones([2, 4])), np.full((2, 4), 7))


def ancestors(op):
    found, waiting = set(), [op]
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [*(x.op for x in op.inputs), *op.control_inputs]
    return found


@pytest.mark.parametrize(
    "product",
    [tf.matmul, keras.ops.matmul, lambda x, kernel: tf.einsum("...i,io->...o", x, kernel)],
    ids=["batched", "reshaped", "einsum"],
)
def test_only_the_needed_columns_of_an_input_wait_for_the_backward_pass(product):
    weight, tensors = tf.Variable(random((40, 6))), {}
    view = tso.SliceVariable(weight, [7, 3])

    @tf.function(input_signature=[tf.TensorSpec([None, None, 40])])
    def step(x):
        with tf.GradientTape() as tape:
            tensors["output"] = product(x, weight)
            loss = tf.reduce_sum(tf.sin(tensors["output"]))
        return tape.gradient(loss, view)

    x = random((2, 3, 40), 1)
    assert_close(step(x), np.einsum("abi,abo->io", x, np.cos(x @ weight.numpy()))[[7, 3]], 1e-4)
    needed = ancestors(step.get_concrete_function().outputs[0].op)
    late = [op for op in needed if tensors["output"].op in ancestors(op) - {op}]
    assert not [x for op in late for x in op.inputs if x.shape[-1:] == [40]]
    (columns,) = (op for op in needed if op.type == "GatherV2" and op.inputs[0].shape[-1] == 40)
    assert columns in ancestors(tensors["output"].op)


def test_remat_does_not_multiply_a_gate_again_for_the_sake_of_some_columns():
    weight, x = tf.Variable(random((40, 6))), random((2, 3, 40), 1)
    view, gated = tso.SliceVariable(weight, [7, 3]), np.sin(x) * x

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            y = keras.remat(lambda x: keras.ops.matmul(tf.sin(x) * x, weight))(x)
        return tape.gradient(y, view, tf.ones([2, 3, 6]))

    needed = ancestors(step.get_concrete_function(x).outputs[0].op)
    assert [op.outputs[0].shape[-1] for op in needed if op.type == "Mul"] == [2]
    assert_close(step(x), np.tile(gated.sum((0, 1))[[7, 3], None], 6), 1e-4)
