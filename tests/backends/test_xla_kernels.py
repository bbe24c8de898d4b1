"""XLA calls the C++ that the ops call, where it may, and does without it elsewhere."""

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from processes import run_python
from rule_formulas import VARIANTS, bind, hyper_of, initial_slots
from support import assert_close, assert_same_bits, random

import tf_sparse_ops as tso
from tf_sparse_ops import _backends
from tf_sparse_ops._backends import dtypes, stablehlo, updates, views

pytestmark = pytest.mark.usefixtures("cpu")


def op_types(function, *args):
    graph = function.get_concrete_function(*args).graph.as_graph_def()
    return [
        n.op for nodes in [graph.node, *(f.node_def for f in graph.library.function)] for n in nodes
    ]


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16])
def test_every_rule_gives_the_bits_of_its_op(dtype):
    ids = tf.constant(np.random.default_rng(0).zipf(1.5, 300) % 40)
    gradient = tf.constant(random((300, 37), 1, dtype))

    def trained(wrap):
        lists = [
            list(
                map(
                    tf.Variable,
                    [random((40, 37), 0, dtype), *initial_slots(rule, (40, 37), tf.float32)],
                )
            )
            for rule, _ in VARIANTS
        ]

        def step(values):
            work = []
            for (rule, changes), variables in zip(VARIANTS, lists, strict=True):
                table, *slots = map(views.View.of, variables)
                bound, decay = bind(rule, hyper_of(rule, changes)), dtypes.float64(0.25)
                work.append(updates.Update(bound, table, slots, values, views.Ids(ids), decay))
            _backends.update(work)

        wrap(step)(gradient)
        return tf.nest.flatten(lists)

    compiled = trained(lambda step: tf.function(step, jit_compile=True, autograph=False))
    for actual, expected in zip(compiled, trained(lambda step: step), strict=True):
        assert_same_bits(actual.numpy(), expected.numpy())


def sgd_step(tables):
    optimizer = tso.optimizers.SGD(1.0)
    optimizer.build(tables)

    @tf.function(
        jit_compile=True,
        input_signature=[tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, 2])],
    )
    def step(ids, values):
        optimizer.apply([tf.IndexedSlices(values, ids)] * len(tables), tables)

    return step, optimizer


def test_all_tables_of_a_step_take_one_call(xla_backend):
    step, _ = sgd_step([tf.Variable(tf.zeros([3, 2])) for _ in range(4)])
    types = op_types(step)
    # One call asks whether a check of the ids fails, and one raises if it does.
    expected = (3, 0) if xla_backend == "kernels" else (0, 4)
    assert (types.count("XlaCallModule"), types.count("XlaScatter")) == expected


def test_a_wrong_length_raises(xla_backend):
    table = tf.Variable(tf.zeros([3, 2]))
    step, optimizer = sgd_step([table])
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ_in_length"):
        step([0, 1], tf.ones([3, 2]))
    assert (table.numpy().any(), optimizer.iterations.numpy()) == (False, 0)


def test_a_call_states_row_major_layouts():
    step, _ = sgd_step([tf.Variable(tf.zeros([3, 2]))])
    program = step.experimental_get_compiler_ir(tf.constant([1]), tf.ones([1, 2]))("hlo")
    calls = [line for line in program.splitlines() if 'target="tf_sparse_ops"' in line]
    (update,) = [call for call in calls if 'action = "update' in call]
    assert all("operand_layout_constraints" in call for call in calls)
    assert "operand_layout_constraints={f32[3,2]{1,0}" in update


def test_the_handler_checks_every_update_before_it_writes():
    first, second = tf.Variable(tf.zeros([3])), tf.Variable(tf.zeros([4]))

    @tf.function(jit_compile=True)
    def step(grad):
        text, variables = "Add var=0 grad=0\nAdd var=1 grad=0", [first.value(), second.value()]
        new = stablehlo.call("update", text, variables, [grad], platform="CPU", writes=True)
        first.assign(new[0]), second.assign(new[1])

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"grad has shape \[3\].*update 1"):
        step(tf.ones([3]))
    assert (first.numpy().tolist(), second.numpy().tolist()) == ([0] * 3, [0] * 4)


def test_an_exported_step_runs_without_the_package(tmp_path):
    module = tf.Module()
    module.table = tf.Variable(tf.zeros([3, 2]))
    module.step, module.optimizer = sgd_step([module.table])
    module.step([0], tf.ones([1, 2]))
    tf.saved_model.save(module, tmp_path)
    code = """
import sys, tensorflow as tf
module = tf.saved_model.load(sys.argv[1])
module.step([2, 2], tf.ones([2, 2]))
print(module.table.numpy()[:, 0].tolist(), "tf_sparse_ops" in sys.modules)
"""
    assert run_python(code, tmp_path).strip() == "[-1.0, 0.0, -2.0] False"


def test_a_setting_that_is_not_known_raises(monkeypatch):
    monkeypatch.setenv("TSO_XLA_KERNELS", "gpu")
    with pytest.raises(ValueError, match="TSO_XLA_KERNELS = 'gpu'"):
        sgd_step([tf.Variable(tf.zeros([3, 2]))])[0]([0], tf.ones([1, 2]))


@support.in_turns(
    options=[
        {"sparse_mode": "exact", "gradient_accumulation_steps": 2},
        {"sparse_mode": "exact"},
        {"use_ema": True, "ema_momentum": 0.5, "clipnorm": 0.1},
    ],
    xla_backend=["portable", "kernels", "portable"],
)
def test_deferred_work_agrees_with_the_ops(xla_backend, options):
    def trained(compiled):
        model = keras.Sequential([keras.Input([2], dtype="int32"), tso.layers.Embedding(50, 3)])
        model.set_weights([random((50, 3))])
        model.compile(tso.optimizers.AdamW(0.1, 0.5, **options), "mse", jit_compile=compiled)
        ids = np.random.default_rng(0).integers(0, 12, (24, 2))
        model.fit(ids, random((24, 2, 3)), batch_size=4, shuffle=False, verbose=0)
        return model.get_weights()[0]

    assert_close(trained(True), trained(False))
