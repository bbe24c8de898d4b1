"""The private names that the package relies on. A failure here names what a release has moved."""

import operator

import keras
import pytest
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib

from tf_sparse_ops._private import keras_names, xla_names


def restored_position(tmp_path):
    path = tf.train.Checkpoint(absent=tf.Variable(1.0)).write(tmp_path / "c")
    root = tf.train.Checkpoint()
    root.read(path).expect_partial()
    return root._deferred_dependencies["absent"][0]


def mirrored_variable(_):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        return tf.Variable(1.0)


def trackable(_):
    variable = tf.Variable(1.0)
    variable._maybe_initialize_trackable()
    return variable


def fitted():
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(tf.ones([1, 1]), tf.ones([1, 1]), epochs=0, verbose=0)
    return model


NAMES = {
    "variable": (
        trackable,
        "_unique_id _in_graph_mode _distribute_strategy _variable_call handle._id "
        "_deferred_dependencies _unconditional_checkpoint_dependencies "
        "_handle_deferred_dependencies _lookup_dependency _trackable_children "
        "_gather_saveables_for_checkpoint _export_to_saved_model_graph _write_object_proto "
        "_strided_slice_assign _update_uid _restore_from_tensors _lazy_read",
    ),
    "mirrored variable": (
        mirrored_variable,
        "_policy _get_on_device_or_primary _primary.handle._distributed_container",
    ),
    "restore": (
        restored_position,
        "proto_id checkpoint.object_by_proto_id checkpoint.object_graph_proto "
        "checkpoint.graph_view.list_children checkpoint.restore_uid",
    ),
    "distribute_lib": (
        lambda _: distribute_lib,
        "_CrossReplicaThreadMode _push_per_thread_mode _pop_per_thread_mode",
    ),
    "op": (lambda _: tf.Operation, "_update_input _add_control_input"),
    "replica context": (lambda _: tf.distribute.get_replica_context(), "_replica_id"),
    "Keras variable": (
        lambda _: keras.Variable(1.0),
        "_value _path _direct_assign _trackable_children",
    ),
    "Keras optimizer": (
        lambda _: keras.optimizers.SGD(),
        "_variables _tracker.config _trainable_variables_indices "
        "_iterations _var_key _use_weight_decay _overwrite_variables_directly_with_gradients",
    ),
    "Keras loss scale": (
        lambda _: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()),
        "_stateful_handle_finite_grads _overwrite_variable_with_gradient",
    ),
    "Keras layer": (lambda _: keras.Layer(), "_tracker.unlock _parent_path _lookup_dependency"),
    "Keras trainer": (lambda _: fitted(), "_maybe_symbolic_build _initial_epoch"),
    "Keras saving": (
        lambda _: keras_names,
        "saving_lib._load_state legacy_h5_format.load_model_from_hdf5",
    ),
    "XLA ops": (
        lambda _: xla_names.gen_xla_ops,
        "xla_gather xla_scatter xla_optimization_barrier "
        "xla_set_dynamic_dimension_size xla_remove_dynamic_dimension_size",
    ),
}


@pytest.mark.parametrize("owner", NAMES)
def test_private_names_exist(tmp_path, owner):
    make, names = NAMES[owner]
    instance, missing = make(tmp_path), []
    for name in names.split():
        try:
            operator.attrgetter(name)(instance)
        except AttributeError:
            missing.append(name)
    assert missing == [], f"This release's {owner} lacks these; see _private and protocols.py."


def test_xla_tracing_is_recognized(run):
    assert bool(run(lambda: tf.constant(xla_names.in_xla()))()) == getattr(
        run(lambda: None), "_jit_compile", False
    )


def test_keras_keeps_exclusions_where_we_look():
    optimizer, (excluded, other) = keras.optimizers.AdamW(), [tf.Variable(1.0) for _ in range(2)]
    optimizer.exclude_from_weight_decay([excluded])
    state = keras_names.OptimizerState(optimizer)
    state.inherit_exclusion(other, excluded)
    optimizer.build([other])
    assert not state.decays(other)
