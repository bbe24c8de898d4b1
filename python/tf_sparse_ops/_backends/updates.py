"""Runs an update rule: as one kernel where one fits, or else as reads, the twin and writes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_ops._backends import id_ops, id_padding, shape_checks
from tf_sparse_ops._backends.portable import twins, windows
from tf_sparse_ops._backends.shape_checks import bad_input
from tf_sparse_ops._backends.views import FLOAT_TYPES, View, float64, widen
from tf_sparse_ops._geometry.region import GATHERED, Region, reshape
from tf_sparse_ops._private import library, tf_names, xla_names

_PREFIX = "ResourceSliceApply"


@dataclasses.dataclass(frozen=True)
class Rows:
    """A sparse gradient: `values` belongs at `ids` along `axis`. Ids may repeat.

    If `padded`, ids out of range stand for nothing.
    """

    values: tf.Tensor
    ids: tf.Tensor
    axis: int = 0
    padded: bool = False

    @staticmethod
    def of(gradient: tf.IndexedSlices, shape: Sequence[int]) -> Rows:
        """Checks a gradient for a variable of `shape`, and flattens any nesting."""
        values, ids = gradient.values, id_ops.as_ids(gradient.indices)
        while isinstance(values, tf.IndexedSlices):
            values, ids = values.values, tf.gather(ids, values.indices)
        values = tf.convert_to_tensor(values)
        if not shape:
            raise bad_input("A scalar variable cannot take an IndexedSlices gradient.")
        return Rows.along(0, values, ids, shape)

    @staticmethod
    def along(axis: int, values: tf.Tensor, ids: tf.Tensor, shape: Sequence[int]) -> Rows:
        """Checks and flattens what `tf.gather(..., ids, axis=axis)` gives for `shape`."""
        values = shape_checks.one_per_id(values, ids, shape[:axis], shape[axis + 1 :])
        ids = ids if ids.shape.rank == 1 else tf.reshape(ids, [-1])
        flat = (*shape[:axis], ids.shape[0], *shape[axis + 1 :])
        if not id_padding.is_needed(ids):
            return Rows(id_padding.pin(reshape(values, flat), axis), id_padding.pin(ids), axis)
        padding = id_padding.Padding.of(ids, flat)
        return Rows(padding.pad(values), padding.guard(padding.ids, values), axis, padded=True)

    def with_values(self, values: tf.Tensor) -> Rows:
        """The same ids with other values."""
        return Rows(values, self.ids, self.axis, self.padded)

    def summed(self, *, to_all: bool = False) -> Rows:
        """See `id_ops.sum_repeats`."""
        values = id_ops.sum_repeats(widen(self.values), self.ids, self.axis, to_all=to_all)
        return self.with_values(values)

    def within(self, view: View) -> View:
        """The part of `view` that these rows are for."""
        return view.take(self.ids, self.axis, padded=self.padded)


Gradient = Any  # A tensor, or Rows.


@dataclasses.dataclass(frozen=True)
class _OpNames:
    variables: list[str]
    gradient: str
    flags: dict[str, bool]


@functools.cache
def op_names(rule: str) -> _OpNames:
    """What the op of `rule` calls its inputs, and the defaults of its flags."""
    library.load()
    op = tf_names.op_def_registry.get(_PREFIX + rule)
    return _OpNames(
        [arg.name for arg in op.input_arg if arg.type == tf.resource.as_datatype_enum],
        next(arg.name for arg in op.input_arg if arg.type_attr == "T"),
        {
            a.name: a.default_value.b
            for a in op.attr
            if a.type == "bool" and a.name != "use_locking"
        },
    )


@dataclasses.dataclass(frozen=True)
class Rule:
    """An update rule with its hyperparameters and flags, under the names that its op has."""

    name: str
    arguments: dict[str, Any]

    def apply(self, var: View, slots: Sequence[View], gradient: Gradient, weight_decay: Any) -> Any:
        """Updates `var`, and returns the op in a graph. The slots are whole and shaped like `var`.

        `weight_decay` is a scalar of the hyperparameters' dtype.
        """
        by_rows = self.name == "RowwiseAdagrad"
        has_kernel = var.dtype in FLOAT_TYPES and not xla_names.in_xla()
        if not isinstance(gradient, Rows):
            if not has_kernel or (by_rows and not _rows_come_first(var.region)):
                return self._compose(var, slots, gradient, weight_decay)
            return self._launch(var, slots, gradient, weight_decay, "region")
        part = gradient.within(var)
        is_whole = var.region.is_whole and var.region.shape == var.region.parent_shape
        if is_whole and has_kernel:
            return self._launch(part, slots, gradient.values, weight_decay, "parent")
        # The variable and its slots are indexed differently, which is more than an op can say.
        slots = [gradient.within(slot) for slot in slots]
        return self._compose(part, slots, gradient.summed(to_all=True).values, weight_decay)

    def _launch(
        self, var: View, slots: Sequence[View], grad: tf.Tensor, weight_decay: Any, layout: str
    ) -> Any:
        names = op_names(self.name)
        begin, end, strides, indices = var.region_inputs()
        return getattr(library.load(), _PREFIX + self.name)(
            **{
                name: view.handle for name, view in zip(names.variables, [var, *slots], strict=True)
            },
            **{names.gradient: grad},
            **self.arguments,
            begin=begin,
            end=end,
            strides=strides,
            indices=indices,
            weight_decay=weight_decay,
            slot_layout=layout,
            **var.region.attrs,
        )

    def _compose(self, var: View, slots: Sequence[View], grad: tf.Tensor, weight_decay: Any) -> Any:
        flags = op_names(self.name).flags
        arguments = flags | {k: v if k in flags else float64(v) for k, v in self.arguments.items()}
        # Broadcasting would hide a gradient of the wrong shape.
        grad = tf.ensure_shape(grad, var.shape)
        views = [var, *slots]
        weights, *state = [widen(view.read()) for view in views]
        # A look at an eager tensor on a GPU would wait for that GPU.
        on_gpu = tf.executing_eagerly() and "GPU" in weight_decay.device
        if on_gpu or tf.get_static_value(weight_decay) != 0:
            lr = arguments["lr" if "lr" in arguments else "alpha"]
            weights -= weights * tf.cast(float64(weight_decay) * lr, weights.dtype)
        results = twins.RULES[self.name](weights, *state, widen(grad), **arguments)
        return write_all(views, results)


def write_all(views: Sequence[View], values: Sequence[tf.Tensor]) -> Any:
    """Sets each view to values that were computed from all of them."""
    if xla_names.in_xla():
        values = windows.after_reads([view.read for view in views], values)
    return tf.group(
        [view.write(new, settled=True) for view, new in zip(views, values, strict=True)]
    )


def _rows_come_first(region: Region) -> bool:
    """Whether the first axis of the region is also the first that the op sees."""
    if not region.shape or not region.parent_shape:
        return region.shape == region.parent_shape
    if region.indices is None:
        return region.axes[0] == 0
    return region.position == 0 and region.axes[0] == GATHERED and region.axes.count(GATHERED) == 1
