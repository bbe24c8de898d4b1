"""Our optimizers against Keras on the densified gradient, and against known answers."""

import inspect

import costs
import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from support import assert_close, assert_same_bits, assert_untouched_outside, random

import tf_sparse_ops as tso

VARIANTS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.5, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"amsgrad": True}),
    ("AdamW", {"weight_decay": 0.1}),
    ("Nadam", {}),
    ("Adamax", {}),
    ("Adagrad", {"epsilon": 0.1}),
    ("Adadelta", {"epsilon": 0.01}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True}),
    ("RMSprop", {"momentum": 0.5}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("Lion", {}),
    (
        "Ftrl",
        {
            "l1_regularization_strength": 0.1,
            "beta": 0.1,
            "l2_shrinkage_regularization_strength": 0.1,
        },
    ),
]
OPTIONS = [
    {"learning_rate": keras.optimizers.schedules.CosineDecay(0.1, 5), "weight_decay": 0.5},
    {"clipnorm": 0.5},
    {"clipvalue": 0.5},
    {"global_clipnorm": 0.5},
    {"loss_scale_factor": 8.0},
    {"use_ema": True, "ema_momentum": 0.7},
    {"use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": 3},
    {"gradient_accumulation_steps": 3},
    {
        "gradient_accumulation_steps": 2,
        "global_clipnorm": 0.5,
        "use_ema": True,
        "ema_momentum": 0.7,
    },
    {"gradient_accumulation_steps": 2, "clipvalue": 0.5},
]


def sparse(ids, values, rows=None):
    values = tf.convert_to_tensor(values)
    shape = None if rows is None else tf.constant([rows, *values.shape[1:]])
    return tf.IndexedSlices(values, tf.convert_to_tensor(ids), shape)


@pytest.mark.parametrize(
    ("name", "options", "run"),
    [(*one, mode) for i, one in enumerate(VARIANTS) for mode in ("eager", support.MODES[i % 2])],
    indirect=["run"],
    ids=str,
)
def test_drop_in_on_slices_whole_variables_and_rows(device, run, name, options):
    before, key, rows = random((6, 5)), np.s_[::-2, [3, 0]], [1, 4]
    parent, whole, table = (tf.Variable(before) for _ in range(3))
    ours = [tso.SliceVariable(parent, key), whole, table]
    theirs = [tf.Variable(values) for values in (before[key], before, before[rows])]
    optimizer, stock = (
        getattr(m, name)(0.1, **options) for m in (tso.optimizers, keras.optimizers)
    )
    step = run(lambda a, b, c: optimizer.apply([a, b, sparse([4, 1, 4], c)], ours))
    for i in range(3):
        a, b, c = random((3, 2), i), random((6, 5), i), random((3, 5), i)
        step(*map(tf.constant, (a, b, c)))
        stock.apply(list(map(tf.constant, (a, b, np.stack([c[1], c[0] + c[2]])))), theirs)
    for actual, expected in zip([ours[0], whole, table.numpy()[rows]], theirs, strict=True):
        assert_close(actual, expected, 1e-4)
    assert_untouched_outside(parent, before, key)
    assert_untouched_outside(table, before, rows)
    assert int(optimizer.iterations.numpy()) == 3


@pytest.mark.parametrize("name", sorted({name for name, _ in VARIANTS}))
def test_arguments_defaults_and_serialization(name):
    ours, stock = getattr(tso.optimizers, name), getattr(keras.optimizers, name)
    assert ours(name="x").get_config().items() >= stock(name="x").get_config().items()
    parameters = dict(inspect.signature(ours).parameters)
    own = {"rounding": "stochastic", "seed": None, "track_changes": False, "rate_factors": None}
    own |= {"sparse_mode": "lazy", "bias_correction": "global"} if name in ("Adam", "AdamW") else {}
    assert {option: parameters.pop(option).default for option in own} == own
    assert list(parameters.values()) == list(inspect.signature(stock).parameters.values())
    optimizer = ours(0.5, clipnorm=2.0)
    revived = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    assert type(revived) is ours
    assert revived.get_config() == optimizer.get_config()


@pytest.mark.parametrize(
    ("options", "run"),
    [
        *((options, "eager") for options in OPTIONS),
        *((OPTIONS[i], "function") for i in (1, 4, 5, 7, 9)),
        *((OPTIONS[i], "xla") for i in (0, 3, 6, 8)),
    ],
    indirect=["run"],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_options_match_keras_on_the_densified_gradient(device, run, options):
    """Under Adagrad a zero gradient moves nothing, so lazy and dense agree on every row."""
    options = {"learning_rate": 0.1, **options}
    before, key = random((9, 4)), np.s_[1::2, 1:]
    parents = [tf.Variable(before) for _ in range(4)]
    ids = tf.Variable([0, 0, 0], dtype=tf.int64)
    moving = tso.SliceVariable(parents[3], indices=ids, axis=1)
    ours = [
        parents[0],
        tso.SliceVariable(parents[1], key),
        tso.SliceVariable(parents[2], key),
        moving,
    ]
    theirs = [tf.Variable(values) for values in (before, before[key], before[key], before)]
    optimizer, stock = tso.optimizers.Adagrad(**options), keras.optimizers.Adagrad(**options)
    for excluding, variables in ((optimizer, parents), (stock, theirs)):
        excluding.exclude_from_weight_decay([variables[0], *variables[2:]])

    @run
    def step(rows, a, b, c):
        optimizer.apply([sparse(rows, a), b, sparse(rows % 4, a[:, 1:]), c], ours)

    for i, count in enumerate([5, 5, 1, 5, 1, 5, 5]):  # A short batch may end an accumulation.
        rng = np.random.default_rng(i)
        rows, a, b, c = (
            rng.integers(0, 8, count),
            random((count, 4), i),
            random((4, 3), i),
            random((9, 3), i),
        )
        ids.assign(rng.integers(0, 3, 3))
        step(*map(tf.constant, (rows, a, b, c)))
        grads = [
            sparse(rows, a, 9),
            b,
            sparse(rows % 4, a[:, 1:], 4),
            tf.transpose(sparse(ids, c.T, 4)),
        ]
        stock.apply(list(map(tf.convert_to_tensor, grads)), theirs)
    if options.get("use_ema"):
        for actual, expected in zip(
            *(o._model_variables_moving_average for o in (optimizer, stock)), strict=True
        ):
            assert_close(actual.numpy(), expected.numpy(), 1e-4)
    optimizer.finalize_variable_values(ours)
    stock.finalize_variable_values(theirs)
    for actual, expected in zip([*ours[:3], parents[3]], theirs, strict=True):
        assert_close(actual, expected, 1e-4)
    for parent, touched in zip(parents, [np.s_[:8], key, key, np.s_[:, :3]], strict=True):
        assert_untouched_outside(parent, before, touched)


@pytest.mark.parametrize(
    "options",
    [*OPTIONS[:6], "constraint", "dynamic_scale"],
    ids=lambda o: o if isinstance(o, str) else "+".join(o),
)
def test_a_sparse_step_holds_nothing_the_size_of_the_table(options):
    table = tf.Variable(
        tf.ones([5000, 4]),
        constraint=keras.constraints.NonNeg() if options == "constraint" else None,
    )
    optimizer = tso.optimizers.AdamW(**(options if isinstance(options, dict) else {}))
    if options == "dynamic_scale":
        optimizer = tso.optimizers.LossScaleOptimizer(optimizer)
    optimizer.build([table])
    step = tf.function(lambda values: optimizer.apply([sparse([1, 2, 1], values, 5000)], [table]))
    assert costs.largest_output(step, tf.ones([3, 4])) <= 12


def test_the_guard_sees_the_mask_that_stock_loss_scaling_builds():
    table = tf.Variable(tf.ones([5000, 4]))
    optimizer = keras.optimizers.LossScaleOptimizer(tso.optimizers.AdamW())
    optimizer.build([table])
    step = tf.function(lambda values: optimizer.apply([sparse([1, 2, 1], values, 5000)], [table]))
    assert costs.largest_output(step, tf.ones([3, 4])) == 20000


def test_two_entries_of_a_matrix(device, run):
    parent = tf.Variable(tf.ones([3, 3]))
    view, optimizer = tso.SliceVariable(parent, ([0, 2], [2, 1])), tso.optimizers.SGD(0.5)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(parent)
        optimizer.apply([tape.gradient(loss, view)], [view])

    run(step)()
    assert parent.numpy().tolist() == [[1, 1, 0.5], [1, 1, 1], [1, 0.5, 1]]


@pytest.mark.parametrize("module", [tso.optimizers, keras.optimizers], ids=["ours", "keras"])
@pytest.mark.parametrize(("gradient", "expected"), [(0.0, 0.95), (np.nan, np.nan)])
def test_weight_decay_and_nan_leave_other_rows_untouched(device, module, gradient, expected):
    parent = tf.Variable(tf.ones([4, 2]))
    module.AdamW(0.1, weight_decay=0.5).apply(
        [tf.fill([2], gradient)], [tso.SliceVariable(parent, 3)]
    )
    np.testing.assert_allclose(parent[3], [expected] * 2, rtol=1e-6)
    assert_same_bits(parent[:3], np.ones((3, 2), np.float32))


@pytest.mark.parametrize(
    ("name", "expected"), [("Adam", 0.7), ("Adagrad", 0.7720), ("RMSprop", 0.2623)]
)
def test_repeated_ids_are_summed_before_squaring(device, run, name, expected):
    table, optimizer = tf.Variable(tf.ones([3, 1])), getattr(tso.optimizers, name)(0.1)
    step = run(lambda: optimizer.apply([sparse([1, 1], [[1.0], [3.0]])], [table]))
    for _ in range(3):
        step()
    assert_close(table[:, 0], [1, expected, 1], 1e-4)


@pytest.mark.parametrize("dtype", [tf.float16, tf.float32, tf.float64], ids=lambda d: d.name)
def test_sparse_adagrad_known_values(device, dtype):
    tables = [tf.Variable(values, dtype=dtype) for values in ([[1], [2]], [[3], [4]])]
    optimizer = tso.optimizers.Adagrad(3.0, initial_accumulator_value=0.1)
    for _ in range(3):
        optimizer.apply(
            [sparse([i], tf.constant([[g]], dtype)) for i, g in enumerate([0.1, 0.01])], tables
        )
    tolerance = 1e-3 if dtype == tf.float16 else 1e-5
    assert_close(tf.concat(tables, 0)[:, 0], [-1.60261, 2, 3, 3.71568], tolerance)


@pytest.mark.parametrize(
    ("dtype", "gradient", "epsilon", "expected"),
    [
        (tf.float16, [0, 1e-3], 1e-7, [1, 0.9]),
        (tf.float16, [0, 1e-3], 1e-8, [1, 0.9]),
        (tf.bfloat16, [1.0], 1e-7, [0.9]),
    ],
)
@pytest.mark.parametrize("name", ["Adam", "Nadam"])
def test_16_bit_variables_get_float32_arithmetic_and_state(
    device, run, name, dtype, gradient, epsilon, expected
):
    variable = tf.Variable(tf.ones([len(gradient)], dtype))
    optimizer = getattr(tso.optimizers, name)(0.1, epsilon=epsilon)
    run(lambda: optimizer.apply([tf.constant(gradient, dtype)], [variable]))()
    assert_close(variable, expected, 3e-3 if name == "Adam" else 6e-3)
    assert {v.dtype for v in optimizer.variables[1:]} == {"float32"}


@pytest.mark.parametrize("source", ["variable", "argument"])
def test_state_follows_the_id_of_a_moving_index_set(device, run, source):
    table, lazy = (tf.Variable(random((4, 2))) for _ in range(2))
    optimizer, reference = tso.optimizers.Adam(0.1), tso.optimizers.Adam(0.1)
    ids = tf.Variable([0, 0], dtype=tf.int64)
    held = tso.SliceVariable(table, indices=ids)

    @run
    def step(rows):
        made_here = source == "argument" and not tf.executing_eagerly()
        view = tso.SliceVariable(table, indices=rows) if made_here else held
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(view**3)
        optimizer.apply([tape.gradient(loss, view)], [view])

    for rows in ([0, 1], [1, 2]):
        step(tf.identity(ids.assign(rows)))
        reference.apply([sparse(rows, 3 * tf.gather(lazy, rows) ** 2)], [lazy])
    assert_close(table, lazy)
    assert_close(optimizer.variables[2].numpy(), reference.variables[2].numpy())


def test_two_moving_sets_of_one_parent_are_refused():
    table = tf.Variable(tf.ones([3]))
    views = [tso.SliceVariable(table, tf.Variable([0])) for _ in range(2)]
    with pytest.raises(ValueError, match="count twice"):
        tso.optimizers.Adam().apply([tf.ones([1])] * 2, views)


def ragged_gradient(table):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.gather(table, tf.ragged.constant([[3, 1], [], [3]])) ** 2)
    return tape.gradient(loss, table)


def loop_gradient(table):
    with tf.GradientTape() as tape:
        body = lambda i, x: (i + 2, x + tf.reduce_sum(tf.gather(table, [i, 3]) ** 2))
        loss = tf.while_loop(lambda i, _: i < 4, body, (1, 0.0))[1]
    return tape.gradient(loss, table)


def mixed_gradient(table):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(
            tf.gather(table, tf.constant([1, 3], tf.int32))
            * tf.gather(table, tf.constant([3, 3], tf.int64))
        )
    return tape.gradient(loss, table)


def nested_gradient(table):
    return tf.IndexedSlices(
        sparse([2, 0, 1], random((3, 2)), 3), tf.constant([3, 1, 3]), tf.constant([5, 2])
    )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "source", [ragged_gradient, loop_gradient, mixed_gradient, nested_gradient, "no_shape"]
)
def test_every_form_of_sparse_gradient(device, source, compiled):
    table, alone = (tf.Variable(random((5, 2))) for _ in range(2))
    optimizer = tso.optimizers.Adam(0.1, epsilon=1.0, clipnorm=1.0)

    def step():
        gradient = sparse([3, 1, 3], random((3, 2))) if source == "no_shape" else source(table)
        optimizer.apply([gradient], [table])
        return tf.convert_to_tensor(
            sparse(gradient.indices, gradient.values, 5) if source == "no_shape" else gradient
        )

    densified = (tf.function(step) if compiled else step)()
    keras.optimizers.Adam(0.1, epsilon=1.0, clipnorm=1.0).apply([densified], [alone])
    assert_close(table, alone, 1e-5)
    assert np.flatnonzero((table.numpy() != random((5, 2))).any(axis=1)).tolist() == [1, 3]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"use_ema": True}, {"gradient_accumulation_steps": 2}], ids=str
)
@pytest.mark.parametrize(
    ("ids", "message"), [([0, 4], r"indices\[1\] = 4"), ([-5], r"indices\[0\] = -5")]
)
@pytest.mark.parametrize("name", ["Adam", "Nadam"])
def test_a_bad_id_is_named_and_changes_nothing(cpu, name, ids, message, options, compiled):
    variables = [tf.Variable(tf.ones([4, 2])) for _ in range(2)]
    optimizer = getattr(tso.optimizers, name)(**options)
    optimizer.build(variables)
    before = [v.numpy() for v in variables + optimizer.variables]

    def step():
        optimizer.apply([tf.ones([4, 2]), sparse(ids, tf.ones([len(ids), 2]))], variables)

    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        (tf.function(step) if compiled else step)()
    for variable, value in zip(variables + optimizer.variables, before, strict=True):
        assert_same_bits(variable.numpy(), value)


def test_xla_without_our_kernels_skips_ids_out_of_range(device, monkeypatch):
    monkeypatch.setenv("TSO_XLA_KERNELS", "none")
    table, optimizer = tf.Variable(tf.ones([4, 1])), tso.optimizers.Adam(0.5)
    step = tf.function(
        lambda ids: optimizer.apply([sparse(ids, tf.ones([3, 1]))], [table]), jit_compile=True
    )
    step(tf.constant([4, 1, -1]))
    assert_close(table[:, 0], [1, 0.5, 1, 1], 1e-4)


@pytest.mark.parametrize("gradient", [np.ones(3, "f"), np.ones((1, 3), "f"), "rows"], ids=str)
def test_a_gradient_of_the_wrong_shape_is_refused(run, gradient):
    variable = tf.Variable(tf.ones([4, 3]))
    gradient = sparse([1], tf.ones([3])) if isinstance(gradient, str) else gradient
    optimizer = tso.optimizers.Adam()
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape"):
        run(lambda: optimizer.apply([gradient], [variable]))()
    assert (variable.numpy() == 1).all()


@pytest.mark.parametrize("module", [tso.optimizers, keras.optimizers], ids=["ours", "keras"])
def test_dynamic_loss_scaling_skips_a_step_that_overflows(device, run, module):
    table, other = tf.Variable(tf.ones([3, 1])), tf.Variable(tf.ones([3, 1]))
    moving = tso.SliceVariable(other, tf.Variable([2], dtype=tf.int64))
    optimizer = module.LossScaleOptimizer(tso.optimizers.SGD(0.5), initial_scale=8.0)
    optimizer.build([table, moving])
    step = run(lambda g: optimizer.apply([sparse([1], g, 3), g], [table, moving]))
    step(tf.constant([[np.inf]]))
    step(tf.constant([[4.0]]))
    assert_close(tf.concat([table, other], 0)[:, 0], [1, 0.5, 1, 1, 1, 0.5])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_lazy_constraint_is_whole_only_where_it_ties_rows_together(device, run, axis):
    before = random((4, 3))
    table = keras.Variable(before)
    table.constraint, optimizer = keras.constraints.UnitNorm(axis), tso.optimizers.SGD()
    run(lambda: optimizer.apply([sparse([2, 2], tf.zeros([2, 3]))], [table]))()
    expected = before / np.linalg.norm(before, axis=axis, keepdims=True)
    if axis == 1:
        expected[[0, 1, 3]] = before[[0, 1, 3]]
    assert_close(table.numpy(), expected)


def test_rowwise_adagrad_keeps_one_number_per_row(device, run):
    table, optimizer = tf.Variable(tf.ones([3, 2])), tso.optimizers.RowwiseAdagrad(0.5, 0.0)
    run(lambda: optimizer.apply([sparse([1, 1], [[1.0, 3.0], [0.0, 4.0]])], [table]))()
    assert_close(optimizer.variables[2].numpy(), [0, 25, 0])
    assert_close(table, [[1, 1], [0.9, 0.3], [1, 1]])


@pytest.mark.parametrize("moving", [False, True])
def test_a_norm_along_the_rows_covers_the_slice_and_no_more(device, run, moving):
    parent = tf.Variable(tf.fill([6, 2], 3.0), constraint=keras.constraints.MaxNorm(1.0))
    view = tso.SliceVariable(parent, tf.Variable([1, 2, 1], dtype=tf.int64) if moving else [1, 2])
    gradient = tf.constant([[-1.0] * 2, [0] * 2, [0] * 2]) if moving else sparse([0], [[-1.0] * 2])
    optimizer = tso.optimizers.SGD(1.0)
    run(lambda: optimizer.apply([gradient], [view]))()
    assert_close(parent[:, 0], [3, 0.8, 0.6, 3, 3, 3])


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [("^kernel$", None, 1), ("kernel", "part", 1), ("part", "part", 1), ("dense", None, 0.5)],
)
def test_names_exclude_a_slice_from_decay_as_they_do_its_parent(pattern, name, expected):
    layer = keras.layers.Dense(1, kernel_initializer="ones", name="dense")
    layer.build([None, 2])
    optimizer = tso.optimizers.AdamW(1.0, 0.5)
    optimizer.exclude_from_weight_decay(var_names=[pattern])
    optimizer.apply([tf.zeros([1])], [tso.SliceVariable(layer.kernel, 0, name=name)])
    assert layer.kernel.numpy()[:, 0].tolist() == [expected, 1]


def test_averages_follow_a_new_momentum_and_finalize_only_what_is_asked():
    def train(module):
        variables, optimizer = [tf.Variable(1.0) for _ in range(2)], module.SGD(0.1, use_ema=True)
        for optimizer.ema_momentum in (0.9, 0.9, 0.5):
            optimizer.apply([tf.ones([])] * 2, variables)
        optimizer.finalize_variable_values(variables[:1])
        return tf.stack(variables)

    assert_close(train(tso.optimizers), train(keras.optimizers))
