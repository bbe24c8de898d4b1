"""Describes updates to the C++, in the one form that the op and the XLA handler both take."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from tf_sparse_ops._backends import composed
from tf_sparse_ops._backends.dtypes import FLOAT_TYPES
from tf_sparse_ops._backends.interface import Backend
from tf_sparse_ops._backends.updates import Update
from tf_sparse_ops._backends.views import View
from tf_sparse_ops._geometry.region import GATHERED, Region
from tf_sparse_ops._private.aliases import Op


class Call:
    """Updates as lines of text, with the variables and inputs that the lines refer to by number.

    Attributes:
        lines: One for each update. `core/call.h` parses them.
        variables: A view of each variable and slot, once.
        inputs: Each tensor, once.
    """

    def __init__(self, updates: Iterable[Update], *, skips_bad_ids: bool = False) -> None:
        self.variables: list[View] = []
        self.inputs: list[tf.Tensor] = []
        self._places: dict[int, int] = {}
        self._skips_bad_ids = skips_bad_ids
        self.lines = [self._describe(update) for update in updates]

    def _variable(self, view: View) -> int:
        if id(view.handle) not in self._places:
            self._places[id(view.handle)] = len(self.variables)
            self.variables.append(view)
        return self._places[id(view.handle)]

    def _input(self, tensor: tf.Tensor) -> int:
        if id(tensor) not in self._places:
            self._places[id(tensor)] = len(self.inputs)
            self.inputs.append(tensor)
        return self._places[id(tensor)]

    def _describe(self, update: Update) -> str:
        kind, variable = update.rule.kind, update.variable
        views = zip(kind.variables, [variable, *update.slots], strict=True)
        fields: dict[str, object] = {name: self._variable(view) for name, view in views}
        arguments = update.rule.arguments if update.clock is None else {"clock": update.clock}
        inputs = {**arguments, "weight_decay": update.weight_decay}
        if kind.gradient is not None:
            inputs[kind.gradient] = update.gradient
        if update.bags is not None:
            inputs |= {"splits": update.bags.splits, "weights": update.bags.weights}
            inputs["clip_value"] = update.clip_value
        if update.gradient_sum is not None:
            inputs["weights"] = update.row_factors
            fields["grad_sum"] = self._variable(update.gradient_sum)
        if update.rounding is not None:
            inputs["rounding_step"], fields["rounding_seed"] = (
                update.rounding.step,
                update.rounding.seed,
            )
        if update.ids is not None and is_plain(variable.region):
            fields["slot_layout"] = "parent"
        elif update.ids is not None:  # The variable and its slots are indexed differently.
            inputs["slot_indices"] = update.ids.values
        for name, value in inputs.items():
            if name in kind.flags:
                fields[name] = "true" if value else "false"
            elif value is not None:
                fields[name] = self._input(value)
        region = variable.at(update.ids).region
        fields |= region_fields(region, skips_bad_ids=self._skips_bad_ids)
        if region.indices is not None:
            fields["indices"] = self._input(region.ids(variable.handle.device))
        if variable.stored_shape is not None:
            fields["var_shape"] = _listed(region.parent_shape)
        return " ".join([update.rule.name, *(f"{name}={value}" for name, value in fields.items())])


def _listed(numbers: Iterable[int | None]) -> str:
    return ",".join(str(-1 if number is None else number) for number in numbers)


def region_fields(region: Region, *, skips_bad_ids: bool) -> dict[str, object]:
    """The fields that describe `region`, but for its ids."""
    fields = dict(zip(("begin", "end", "strides"), region.bounds, strict=True)) | region.attrs
    if skips_bad_ids:
        fields["bad_indices_policy"] = "IGNORE"
    return {
        name: _listed(value) if isinstance(value, list) else value
        for name, value in fields.items()
        if value not in ([], "DEFAULT") or name == "region_shape"
    }


def can_describe(update: Update) -> bool:
    """Whether one kernel can run `update`."""
    region = update.variable.region
    if update.variable.dtype not in FLOAT_TYPES:
        return False
    if update.ids is None:
        return not update.rule.kind.by_rows or _rows_come_first(region)
    if is_plain(region):
        return True
    kind = region.axes[update.ids.axis]
    # The ids must make the kernel's one gathered axis by themselves.
    is_alone = (
        kind >= 0
        if region.indices is None
        else region.axes.count(kind) == 1 == len(region.index_axes) and kind == GATHERED
    )
    comes_first = kind == 0 if region.indices is None else region.position == 0
    needs_rows = update.rule.kind.by_rows or update.bags is not None
    return is_alone and not region.is_empty and (comes_first or not needs_rows)


def is_plain(region: Region) -> bool:
    """Whether `region` is all of its parent, in the same shape."""
    return region.is_whole and region.shape == region.parent_shape


def _rows_come_first(region: Region) -> bool:
    """Whether the first axis of the region is also the first that the kernel sees."""
    if not region.shape or not region.parent_shape:
        return region.shape == region.parent_shape
    if region.indices is None:
        return region.axes[0] == 0
    return region.position == 0 and region.axes[0] == GATHERED and region.axes.count(GATHERED) == 1


def run(updates: Sequence[Update], launch: Callable[[list[Update]], Op], backend: Backend) -> Op:
    """Gives `launch` all updates on one device at once, and composes those that no kernel fits."""
    ops = []
    for described, group in itertools.groupby(updates, can_describe):
        by_device: dict[str, list[Update]] = {}
        for update in group:
            if described:
                by_device.setdefault(update.variable.handle.device, []).append(update)
            else:
                ops.append(composed.run(update, backend))
        ops += map(launch, by_device.values())
    return ops[0] if len(ops) == 1 else tf.group(ops)
