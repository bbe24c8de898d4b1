"""What stock functions do when they are given a slice.

The training ops, the scatter ops and two uses of tapes take `var.handle` for a tensor. `install`
has `patches` wrap them when the first slice is made.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends.updates import Rule, rule_kinds
from tf_sparse_ops._backends.views import View
from tf_sparse_ops._gradients import recording
from tf_sparse_ops._gradients.forms import Dense, Gradient, Rows
from tf_sparse_ops._private import patches, tf_names
from tf_sparse_ops._private.aliases import Op
from tf_sparse_ops._variables import scatters
from tf_sparse_ops._variables.core import SliceCore
from tf_sparse_ops._variables.protocols import SliceHandle

_APPLY = re.compile(r"Resource(?:Sparse)?Apply(\w+)")
_SCATTER = re.compile(r"ResourceScatter(Nd)?(\w+)")


def _apply(rule: str, arguments: patches.OpArguments) -> Op:
    kind, var = rule_kinds()[rule], arguments.pop("var").fixed_view()
    whole = var.region.whole(var.region.shape)
    slots = [View(arguments.pop(name), var.dtype, whole) for name in kind.variables[1:]]
    values = tf.convert_to_tensor(
        arguments.pop("grad" if "grad" in arguments else "delta"), var.dtype
    )
    gradient: Gradient = Dense(values)
    if "indices" in arguments:
        gradient = Rows.of(tf.IndexedSlices(values, arguments.pop("indices")), whole.shape)
    arguments = {
        name: value
        if name in kind.flags
        else tf.convert_to_tensor(value, tf.int64 if name == "global_step" else var.dtype)
        for name, value in arguments.items()
        if name not in ("use_locking", "name") and value is not None
    }
    return _backends.update([gradient.to_update(Rule(rule, arguments), var, slots)])


def _scatter(by_points: bool, mode: str, arguments: patches.OpArguments) -> Op:
    part = arguments["ref" if by_points else "resource"].slice
    where = (arguments["indices"], arguments["updates"])
    if by_points:
        return part._scatter(mode, scatters.at_points, *where, read_value=False)
    return part._scatter(mode, scatters.at_rows, tf.IndexedSlices(*where[::-1]), read_value=False)


def _is_slice(value: object) -> bool:
    return isinstance(value, SliceCore)


def _gradient(
    stock: Callable[..., Any], tape: tf.GradientTape, target: Any, *args: Any, **kwargs: Any
) -> Any:
    """The gradient of a slice is that of a read of it."""
    if isinstance(target, tf.Tensor) or not (
        parts := list(filter(_is_slice, tf.nest.flatten(target)))
    ):
        return stock(tape, target, *args, **kwargs)
    with tf_names.recording(tape):
        tape.watch(parts)
        target = tf.nest.map_structure(lambda x: x.read_value() if _is_slice(x) else x, target)
    return stock(tape, target, *args, **kwargs)


def _watch(
    stock: Callable[..., Any],
    accumulator: tf.autodiff.ForwardAccumulator,
    primals: Any,
    tangents: Any,
) -> None:
    """The tangent of a slice is one of its parent that is zero elsewhere."""

    def watch(primal: Any, tangent: Any) -> None:
        if _is_slice(primal):
            spread = functools.partial(recording.spread, region=primal._elements().region)
            tangent = tf.convert_to_tensor(tangent, primal.dtype)
            is_batch = tangent.shape.rank == primal.shape.rank + 1
            primal, tangent = (
                primal._storage,
                tf.map_fn(spread, tangent) if is_batch else spread(tangent),
            )
        stock(accumulator, primal, tangent)

    tf.nest.map_structure(watch, primals, tangents)


def _jvp(
    stock: Callable[..., Any],
    accumulator: tf.autodiff.ForwardAccumulator,
    primals: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def tangent_of(primal: Any) -> Any:
        if not _is_slice(primal):
            return stock(accumulator, primal, *args, **kwargs)
        whole = stock(accumulator, primal._storage, *args, **kwargs)
        return None if whole is None else primal._part_of(whole)

    return tf.nest.map_structure(tangent_of, primals)


@functools.cache
def install() -> None:
    """Wraps the functions, once."""
    ours: dict[str, Callable[[patches.OpArguments], object]] = {}
    for op in dir(tf.raw_ops):
        if match := _APPLY.fullmatch(op):
            ours[op] = functools.partial(_apply, match[1])
        elif match := _SCATTER.fullmatch(op):
            mode = match[2].lower().replace("update", "set")
            ours[op] = functools.partial(_scatter, bool(match[1]), mode)
    patches.redirect_ops(SliceHandle, ours)
    patches.wrap_tapes(_gradient, _watch, _jvp)
