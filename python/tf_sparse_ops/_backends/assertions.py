"""Raises at run time, also under XLA wherever that may call our CPU kernels.

XLA drops assertions, ignores control dependencies and writes in place. So a check is a call of ours
that gives a False, and the writes that must not follow a failed check take that as an operand.

That is not enough for an optimizer's step. XLA uses a variable's memory as scratch space between
the last use of its old value and the write of its new one, and an error in that time would leave
garbage there. So `raised_last` lets the step run to its end without effect, and raises only then.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from tf_sparse_ops._backends import stablehlo, xla_setting
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import Op
from tf_sparse_ops._private.xla_names import in_xla


@dataclasses.dataclass(frozen=True)
class _Check:
    """That the first `count` of `ids` are below `size`, which are the two numbers in `limits`."""

    ids: tf.Tensor
    limits: tf.Tensor
    message: str = ""
    action: str = "check_ids"

    def call(self, after: Sequence[tf.Tensor] = ()) -> tf.Tensor:
        """A vector that holds a zero, or an error. The call runs once `after` is computed."""
        (zero,) = stablehlo.call(
            self.action,
            self.message,
            [],
            [self.ids, self.limits, *after],
            platform="CPU",
            writes=False,
            outputs=[(tf.int64, [1])],
            always_runs=True,
        )
        return zero

    def fails(self) -> tf.Tensor:
        """Whether the call would raise."""
        ids, (count, size) = tf.cast(self.ids, tf.int64), tf.unstack(self.limits, 2)
        counts = tf.range(tf.size(ids, tf.int64)) < count
        return tf.reduce_any(counts & ((ids < 0) | (ids >= size)))


def are_compiled(device: str = "") -> bool:
    """Whether this is XLA, and it can raise for what a variable on `device` is given."""
    return in_xla() and xla_setting.kernel_device([device]) == "CPU"


def require(condition: tf.Tensor, message: str) -> Op:
    """An op that raises `message` unless the scalar `condition` holds."""
    if are_compiled():
        return ids_are_below(tf.cast(~condition, tf.int64)[None], tf.ones([2], tf.int64), message)
    with tf.device("/CPU:0"):  # A GPU cannot hold the message.
        return tf.group(tf.raw_ops.Assert(condition=condition, data=[message]) or [])


def ids_are_below(ids: tf.Tensor, count_and_size: tf.Tensor, message: str = "") -> tf.Tensor:
    """Under XLA, a False, after an error if one of the first `count` ids is not below `size`."""
    return _make(_Check(ids, count_and_size, message))


def raise_text(words: tf.Tensor) -> tf.Tensor:
    """The same for a message whose bytes a kernel has written to `words`. Zeros mean no error."""
    return _make(_Check(words, tf.ones([2], tf.int64), action="check_text"))


def _make(check: _Check) -> tf.Tensor:
    no_ids, zero = tf.zeros([2], tf.int64), check.call()
    tf_names.kept_by_graph("check calls")[zero.op] = check, no_ids
    wait_for(false := tf.not_equal(zero[0], 0))
    return false


def wait_for(false: tf.Tensor) -> None:
    """Makes our later writes in the graph that is being traced follow a scalar False."""
    kept = tf_names.kept_by_graph("checks")
    kept["false"] = functools.reduce(tf.logical_or, kept.values(), false)


def so_far() -> Sequence[tf.Tensor]:
    """A False that follows all checks in the graph that is being traced. Empty if there is none."""
    return list(tf_names.kept_by_graph("checks").values())


def failure() -> tf.Tensor | None:
    """Inside `raised_last`, whether a check has failed. Our writes must then change nothing."""
    kept = (tf_names.kept_by_graph("failure", graph) for graph in tf_names.enclosing_graphs())
    return next((one["failed"] for one in kept if one), None)


@contextlib.contextmanager
def raised_last(counters: Iterable[tf.Variable], others: Iterable[tf.Variable]) -> Iterator[None]:
    """Moves the errors of the checks so far to the end of this scope.

    Args:
        counters: The small variables that stock ops write in the scope. After a failed check they
            get their old values back.
        others: The variables that our own ops write. Those ops look at `failure`.
    """
    calls, kept = tf_names.kept_by_graph("check calls"), tf_names.kept_by_graph("failure")
    is_outermost, checks = not kept, [check for check, _ in calls.values()]
    for op, (_, no_ids) in calls.items():
        tf_names.replace_input(op, 1, no_ids)
    calls.clear()
    outer = [] if (earlier := failure()) is None else [earlier]
    failed = tf.reduce_any([*outer, *so_far(), *(check.fails() for check in checks)])
    kept["failed"], kept["checks"] = failed, kept.get("checks", []) + checks
    before = [(counter, _value(counter)) for counter in counters]
    try:
        yield
    finally:
        for counter, old in before:
            new = tf.where(kept["failed"], old, _value(counter))
            tf.raw_ops.AssignVariableOp(resource=counter.handle, value=new)
        if is_outermost:  # A wrapper's scope is around that of its inner optimizer.
            written = [*(counter for counter, _ in before), *others]
            after = [_value(variable) for variable in written if not variable.dtype.is_complex]
            for check in kept["checks"]:
                after = [check.call(after)]
                wait_for(tf.not_equal(after[0][0], 0))
            kept.clear()


def _value(variable: tf.Variable) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
