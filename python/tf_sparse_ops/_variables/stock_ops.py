"""The one patch of TensorFlow: it sends stock functions to ours when they are given a slice.

The training ops, the scatter ops and two uses of tapes take `var.handle` for a tensor, and have no
dispatch hook. `install` wraps their Python functions when the first slice is made. For any other
variable a wrapper only calls the original.
"""

from __future__ import annotations

import collections
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_ops._backends.updates import Rows, Rule, op_names
from tf_sparse_ops._backends.views import View
from tf_sparse_ops._gradients import recording
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._variables import scatters
from tf_sparse_ops._variables.protocols import ActsAsResourceVariable, SliceHandle

_APPLY = re.compile(r"Resource(?:Sparse)?Apply(\w+)")
_SCATTER = re.compile(r"ResourceScatter(Nd)?(\w+)")


def _apply(rule: str, arguments: dict[str, Any]) -> Any:
    names = op_names(rule)
    var = arguments.pop("var").fixed_view()
    shape = var.region.shape
    slots = [
        View(arguments.pop(name), var.dtype, var.region.whole(shape))
        for name in names.variables[1:]
    ]
    gradient = tf.convert_to_tensor(
        arguments.pop("grad" if "grad" in arguments else "delta"), var.dtype
    )
    if "indices" in arguments:
        gradient = Rows.of(tf.IndexedSlices(gradient, arguments.pop("indices")), shape)
    arguments = {
        name: value
        if name in names.flags
        else tf.convert_to_tensor(value, tf.int64 if name == "global_step" else var.dtype)
        for name, value in arguments.items()
        if name not in ("use_locking", "name") and value is not None
    }
    return Rule(rule, arguments).apply(var, slots, gradient, tf.zeros((), var.dtype))


def _scatter(by_points: bool, mode: str, arguments: dict[str, Any]) -> Any:
    part = arguments["ref" if by_points else "resource"].slice
    where = (arguments["indices"], arguments["updates"])
    if by_points:
        return part._scatter(mode, scatters.at_points, *where, read_value=False)
    return part._scatter(mode, scatters.at_rows, tf.IndexedSlices(*where[::-1]), read_value=False)


def _wrap(stock: Callable[..., Any], ours: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)
    first = next(iter(signature.parameters))

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if isinstance(args[0] if args else kwargs.get(first), SliceHandle):
            return ours(dict(signature.bind(*args, **kwargs).arguments))
        return stock(*args, **kwargs)

    return tf.autograph.experimental.do_not_convert(wrapper)


def _is_slice(value: Any) -> bool:
    return isinstance(value, ActsAsResourceVariable)


def _gradient(stock: Callable[..., Any], tape: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """The gradient of a slice is that of a read of it."""
    if isinstance(target, tf.Tensor) or not (
        parts := list(filter(_is_slice, tf.nest.flatten(target)))
    ):
        return stock(tape, target, *args, **kwargs)
    with tf_names.recording(tape):
        tape.watch(parts)
        target = tf.nest.map_structure(lambda x: x.read_value() if _is_slice(x) else x, target)
    return stock(tape, target, *args, **kwargs)


def _watch(stock: Callable[..., Any], accumulator: Any, primals: Any, tangents: Any) -> None:
    """The tangent of a slice is one of its parent that is zero elsewhere."""

    def watch(primal: Any, tangent: Any) -> None:
        if _is_slice(primal):
            spread = functools.partial(recording.spread, region=primal._elements().region)
            tangent = tf.convert_to_tensor(tangent, primal.dtype)
            is_batch = tangent.shape.rank == primal.shape.rank + 1
            primal, tangent = (
                primal._root,
                tf.map_fn(spread, tangent) if is_batch else spread(tangent),
            )
        stock(accumulator, primal, tangent)

    tf.nest.map_structure(watch, primals, tangents)


def _jvp(
    stock: Callable[..., Any], accumulator: Any, primals: Any, *args: Any, **kwargs: Any
) -> Any:
    def tangent_of(primal: Any) -> Any:
        if not _is_slice(primal):
            return stock(accumulator, primal, *args, **kwargs)
        whole = stock(accumulator, primal._root, *args, **kwargs)
        return None if whole is None else primal._part_of(whole)

    return tf.nest.map_structure(tangent_of, primals)


def _wrap_method(cls: type, name: str, ours: Callable[..., Any]) -> None:
    stock = getattr(cls, name)

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return ours(stock, *args, **kwargs)

    setattr(cls, name, tf.autograph.experimental.do_not_convert(wrapper))


@functools.cache
def install() -> None:
    """Wraps the functions, once."""
    modules = (
        tf_names.gen_training_ops,
        tf_names.gen_resource_variable_ops,
        tf_names.gen_state_ops,
        tf_names.resource_variable_ops,
    )
    # The generated modules have each op twice: `ResourceApplyAdam` and `resource_apply_adam`.
    lower_case = collections.defaultdict(list)
    for module in modules:
        for name in vars(module):
            if name.startswith("resource_"):
                lower_case[name.replace("_", "")].append((module, name))
    raw_modules = {tf.raw_ops, tf.compat.v1.raw_ops, tf.compat.v2.raw_ops}
    for op in dir(tf.raw_ops):
        if match := _APPLY.fullmatch(op):
            ours = functools.partial(_apply, match[1])
        elif match := _SCATTER.fullmatch(op):
            mode = match[2].lower().replace("update", "set")
            ours = functools.partial(_scatter, bool(match[1]), mode)
        else:
            continue
        for module, name in [*lower_case[op.lower()], *((raw, op) for raw in raw_modules)]:
            setattr(module, name, _wrap(getattr(module, name), ours))
    _wrap_method(tf.GradientTape, "gradient", _gradient)
    _wrap_method(tf.autodiff.ForwardAccumulator, "_watch", _watch)
    _wrap_method(tf.autodiff.ForwardAccumulator, "jvp", _jvp)
