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
    line: str  # What `RunChecks` in ffi/actions.h raises if it fails.


def _call(action: str, checks: Sequence[_Check], after: Sequence[tf.Tensor] = ()) -> tf.Tensor:
    """1 if a check fails and else 0, once `after` is computed. The action "check" raises."""
    (fails,) = stablehlo.call(
        action,
        "".join(f"{check.line}\n" for check in checks),
        [],
        [*(x for check in checks for x in (check.ids, check.limits)), *after],
        platform="CPU",
        writes=False,
        outputs=[(tf.int64, [1])],
        always_runs=action == "check",
    )
    return tf.reshape(fails, [])


def are_compiled(device: str = "") -> bool:
    """Whether this is XLA, and it can raise for what a variable on `device` is given."""
    return in_xla() and xla_setting.kernel_device([device]) == "CPU"


def require(condition: tf.Tensor, message: str) -> Op:
    """An op that raises `message` unless the scalar `condition` holds."""
    if are_compiled():
        return ids_are_below(tf.cast(~condition, tf.int64)[None], tf.ones([2], tf.int64), message)
    with tf.device("/CPU:0"):  # A GPU cannot hold the message.
        return tf.group(tf.raw_ops.Assert(condition=condition, data=[message]) or [])


def ids_are_below(
    ids: tf.Tensor, count_and_size: tf.Tensor, message: str = "ids"
) -> tf.Tensor | None:
    """Under XLA, raises if one of the first `count` ids is not below `size`.

    It returns a zero that follows the check, or None inside `collecting`.
    """
    check, calls = _Check(ids, count_and_size, message), tf_names.kept_by_graph("check calls")
    if tf_names.kept_by_graph("collecting"):
        calls[id(check)] = check, None, None
        return None
    no_ids, zero = tf.zeros([2], tf.int64), _call("check", [check])
    calls[id(check)] = check, zero.op.inputs[0].op, no_ids
    wait_for(tf.not_equal(zero, 0))
    return zero


def raise_text(words: tf.Tensor) -> None:
    """The same for a message whose bytes a kernel has written to `words`. Zeros mean no error."""
    ids_are_below(words, tf.ones([2], tf.int64), "text")


@contextlib.contextmanager
def collecting() -> Iterator[None]:
    """A scope around a step, whose checks get no calls of their own. They share two."""
    if not are_compiled():
        yield
        return
    kept, mark = tf_names.kept_by_graph("collecting"), object()
    kept[mark] = True
    try:
        yield
    finally:
        del kept[mark]
    is_last = not (kept or tf_names.kept_by_graph("failure"))
    if is_last and (checks := _take_checks()):  # `raised_last` has not taken these.
        wait_for(tf.not_equal(_call("check", checks), 0))


def _take_checks() -> list[_Check]:
    """The checks so far in this graph. Any calls that they have are made to look at no ids."""
    calls = tf_names.kept_by_graph("check calls")
    taken = [calls.pop(number) for number in list(calls)]
    for _, op, no_ids in taken:
        if op is not None:
            tf_names.replace_input(op, 1, no_ids)
    return [check for check, _, _ in taken]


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
    kept, checks = tf_names.kept_by_graph("failure"), _take_checks()
    signs = [sign for sign in (failure(), *so_far()) if sign is not None]
    signs += [tf.not_equal(_call("any_fails", checks), 0)] if checks else []
    if not signs:
        yield
        return
    is_outermost, failed = not kept, functools.reduce(tf.logical_or, signs)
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
            if checks := kept["checks"] + _take_checks():
                wait_for(tf.not_equal(_call("check", checks, after), 0))
            kept.clear()


def _value(variable: tf.Variable) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
