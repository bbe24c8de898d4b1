"""Finds the ways in which a step on an embedding table comes to cost as much as the table."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tf_sparse_ops._gradients import terms
from tf_sparse_ops._private import costs, keras_names, tf_names
from tf_sparse_ops._private.aliases import AnyVariable, TapeGradient
from tf_sparse_ops._private.costs import Cost
from tf_sparse_ops._tables.table import table_of
from tf_sparse_ops._variables import replicas
from tf_sparse_ops._variables.core import SliceCore
from tf_sparse_ops.optimizers._step.step import Feature, Step

_OUR_LAYER = "Use tso.layers.Embedding."
_DENSE = Cost(
    "Its gradient is dense, which a regularizer, keras.remat or a tied output head makes it.",
    "Use the optimizer's weight_decay in place of a regularizer, and keep the lookup out of remat.",
)
_CAST = Cost("Mixed precision casts all of it before each lookup.", _OUR_LAYER)
_COPIED = Cost(
    "A stock gather or scatter, such as tf.nn.embedding_lookup, was once used on its variable. "
    "Since then TensorFlow copies it for each lookup by its layer.",
    _OUR_LAYER,
)


class TableCosts(Feature):
    """Reports those costs for each variable of a step."""

    def prepare(self, step: Step) -> None:
        for one in step.inputs:
            if not isinstance(one.variable, SliceCore):
                check(one.variable, one.given)


def check(weight: AnyVariable, gradient: TapeGradient, *, is_sliced: bool = False) -> None:
    """Reports the costs of `weight`, if it is the table of a Keras layer."""
    if not costs.matters(weight) or not (table_of(weight) or keras_names.is_stock_table(weight)):
        return
    if terms.is_dense(gradient):
        if not is_sliced:  # What the slices of a dense gradient cost is found when they are cut.
            costs.report(weight, _DENSE)
    elif table_of(weight) is None:
        variable = replicas.local(weight)
        if _is_cast_whole(variable):
            costs.report(weight, _CAST)
        if _copies_on_read(variable):
            costs.report(weight, _COPIED)


def _is_cast_whole(variable: tf.Variable) -> bool:
    """Whether the function being traced casts a read of `variable`."""
    users = [
        op for handle in tf_names.placeholders_for(variable.handle) for op in handle.consumers()
    ]
    reads = [op.outputs[0] for op in users if op.type == "ReadVariableOp"]
    reads += [op.outputs[0] for read in reads for op in read.consumers() if op.type == "Identity"]
    return any(op.type == "Cast" for read in reads for op in read.consumers())


def _copies_on_read(variable: tf.Variable) -> bool:
    """Whether two reads of a variable in this process's main memory differ in their address.

    That takes two copies if it is so. It is tried when a step is traced, and on one eager step.
    """
    is_local = variable.device.startswith("/job:localhost/") and "CPU" in variable.device
    tried = tf.executing_eagerly() and vars(variable).get("_tso_was_read_twice")
    if not is_local or tried or tf_names.is_graph_variable(variable):
        return False
    vars(variable)["_tso_was_read_twice"] = True
    with tf.init_scope(), tf.device(variable.device):
        reads = [tf.bitcast(replicas.read(variable), tf.uint8) for _ in range(2)]
        first, second = (np.asarray(memoryview(read)) for read in reads)
        return not np.may_share_memory(first, second)
