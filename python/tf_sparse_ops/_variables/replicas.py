"""Finds the copy of a variable that the running replica owns.

Once gradients are reduced, each replica of ours updates its own copies. That needs no `merge_call`,
so it also works inside `tf.cond` and `tf.while_loop`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Value
from tf_sparse_ops._variables.shares import share_of


def is_mirrored(variable: AnyVariable) -> bool:
    """Whether each replica has its own copy of `variable`."""
    return isinstance(tf_names.stored(variable), tf_names.DistributedVariable)


def is_on_server(variable: AnyVariable) -> bool:
    """Whether `variable` was made under `ParameterServerStrategy`."""
    strategy = tf_names.strategy_of(variable)
    return isinstance(strategy, tf.distribute.experimental.ParameterServerStrategy)


def local(variable: AnyVariable, replica: int | None = None) -> tf.Variable:
    """The plain variable or slice behind `variable`, for `replica` or else the running one."""
    variable = tf_names.stored(variable)
    if isinstance(variable, tf_names.DistributedVariable):
        return variable.values[(tf_names.replica_id() or 0) if replica is None else replica]
    return variable.get() if isinstance(variable, tf_names.AggregatingVariable) else variable


def read(variable: AnyVariable, replica: int | None = None) -> tf.Tensor:
    """The stored value of a variable that has no deferred work, such as a counter.

    Neither tapes nor exported functions come to track it.
    """
    copy = local(variable, replica)
    return tf.raw_ops.ReadVariableOp(resource=copy.handle, dtype=copy.dtype)


def each(variable: AnyVariable) -> Iterator[int]:
    """The running replica, or outside `Strategy.run` every one that holds `variable`."""
    running = tf_names.replica_id()
    if running is not None or not is_mirrored(variable):
        yield running or 0
        return
    for replica, copy in enumerate(tf_names.stored(variable).values):
        with tf.device(copy.device):
            yield replica


def assign(variable: AnyVariable, value: Value) -> None:
    """Sets the copies that `each` names, even to a value of another shape."""
    for replica in each(variable):
        local(variable, replica).assign(value)


def are_running() -> bool:
    """Whether this is one of several replicas inside `Strategy.run`."""
    return (
        tf_names.replica_id() is not None and tf.distribute.get_strategy().num_replicas_in_sync > 1
    )


def once(action: Callable[[], object]) -> None:
    """Runs the first replica's `action` for all that this process has, outside any of them."""

    def run(_: object = None) -> None:
        action()

    tf.distribute.get_replica_context().merge_call(run) if are_running() else run()


def host_of(variable: AnyVariable) -> str:
    """The CPU of the process that holds `variable`."""
    device = tf.DeviceSpec.from_string(local(variable).device)
    if device.device_type != "CPU":
        device = device.replace(device_type="CPU", device_index=0)
    return device.to_string()


@contextlib.contextmanager
def on_host_of(variable: AnyVariable) -> Iterator[None]:
    """A scope for new variables with one copy in each process of `variable`, in main memory."""
    host, share = host_of(variable), share_of(variable)
    alone = share.making_variables() if share else tf_names.undistributed_variables()
    with tf_names.creation_scope(), tf.device(host), alone:
        yield


def unpartitioned() -> contextlib.AbstractContextManager[object]:
    """A scope for a Keras weight, which cannot be one that a `variable_partitioner` has cut up."""
    strategy = tf.distribute.get_strategy()
    if not isinstance(strategy, tf.distribute.experimental.ParameterServerStrategy):
        return contextlib.nullcontext()
    # A scalar is never cut up, and goes to the server whose turn it is.
    return strategy.extended.colocate_vars_with(tf.Variable(0.0, trainable=False))


@contextlib.contextmanager
def scope_of(variable: AnyVariable) -> Iterator[None]:
    """A scope for new variables, under the strategy that made `variable`."""
    strategy = tf_names.strategy_of(variable)
    with tf_names.creation_scope():
        is_missing = strategy is not None and not tf.distribute.has_strategy()
        with strategy.scope() if is_missing else contextlib.nullcontext():
            yield


@contextlib.contextmanager
def beside(variable: AnyVariable) -> Iterator[None]:
    """A scope in which new variables are distributed and placed as `variable` is."""
    variable = tf_names.stored(variable)
    with scope_of(variable), contextlib.ExitStack() as stack:
        if share := share_of(variable):
            stack.enter_context(share.making_variables())
            stack.enter_context(tf.device(variable.device))
        elif variable is not None:
            stack.enter_context(tf.distribute.get_strategy().extended.colocate_vars_with(variable))
        yield
