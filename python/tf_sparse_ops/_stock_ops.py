"""The one patch of TensorFlow: it sends the stock training ops to ours when given a slice.

The v1 and legacy optimizers pass `var.handle` to `ResourceApply*`, `ResourceSparseApply*` and the
scatter ops, which have no dispatch hook. `install` wraps their Python functions when the first
slice is made. For any other variable a wrapper only calls the original.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_ops import _internals
from tf_sparse_ops._apply import Rows, Rule, op_names
from tf_sparse_ops._ops import View
from tf_sparse_ops._protocols import SliceHandle

_APPLY = re.compile(r"Resource(?:Sparse)?Apply(\w+)")
_SCATTERS = {
    "ResourceScatterAdd": "add",
    "ResourceScatterSub": "sub",
    "ResourceScatterUpdate": "set",
}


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


def _scatter(mode: str, arguments: dict[str, Any]) -> Any:
    var = arguments["resource"].fixed_view()
    updates = tf.convert_to_tensor(arguments["updates"], var.dtype)
    rows = Rows.of(tf.IndexedSlices(updates, arguments["indices"]), var.region.shape)
    return rows.within(var).write(rows.values, mode)


def _wrap(stock: Callable[..., Any], ours: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)
    first = next(iter(signature.parameters))

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if isinstance(args[0] if args else kwargs.get(first), SliceHandle):
            return ours(dict(signature.bind(*args, **kwargs).arguments))
        return stock(*args, **kwargs)

    return tf.autograph.experimental.do_not_convert(wrapper)


@functools.cache
def install() -> None:
    """Wraps the functions, once."""
    modules = (_internals.gen_training_ops, _internals.resource_variable_ops)
    # The generated modules have each op twice: `ResourceApplyAdam` and `resource_apply_adam`.
    lower_case = {
        name.replace("_", ""): (module, name)
        for module in modules
        for name in vars(module)
        if name.startswith("resource_")
    }
    raw_modules = {tf.raw_ops, tf.compat.v1.raw_ops, tf.compat.v2.raw_ops}
    for op in dir(tf.raw_ops):
        if match := _APPLY.fullmatch(op):
            ours = functools.partial(_apply, match[1])
        elif op in _SCATTERS:
            ours = functools.partial(_scatter, _SCATTERS[op])
        else:
            continue
        for module, name in [lower_case[op.lower()], *((raw, op) for raw in raw_modules)]:
            setattr(module, name, _wrap(getattr(module, name), ours))
