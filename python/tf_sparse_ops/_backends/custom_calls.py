"""The back end that runs our kernels inside XLA."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from tf_sparse_ops._backends import assertions, calls, id_checks, id_padding, stablehlo
from tf_sparse_ops._backends.bags import BagGradient, Bags
from tf_sparse_ops._backends.dtypes import FLOAT_TYPES, arithmetic_type
from tf_sparse_ops._backends.interface import WriteMode
from tf_sparse_ops._backends.key_maps import POLICIES, Admission, KeyMap, Policy
from tf_sparse_ops._backends.lookups import Found, Lookup, LookupCall
from tf_sparse_ops._backends.portable import ordering
from tf_sparse_ops._backends.portable.backend import Portable
from tf_sparse_ops._backends.stablehlo import Like
from tf_sparse_ops._backends.updates import Rule, Update
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._private.aliases import Op, Value

_ROWS_PER_PART = 512
_MESSAGE_WORDS = 64


def _whole(view: View) -> tf.Tensor:
    value = tf.raw_ops.ReadVariableOp(resource=view.handle, dtype=view.dtype)
    if value.shape.rank is None:
        value.set_shape([None] * len(view.stored_shape or view.region.parent_shape))
    return value


@dataclasses.dataclass(frozen=True)
class CustomCalls(Portable):
    """Updates and catch-ups call our C++. Plain reads stay XLA's, which fuses them with their use.

    Attributes:
        platform: "CPU" or "CUDA".
    """

    platform: str

    def update(self, updates: Sequence[Update]) -> Op:
        return calls.run(updates, self._launch, self)

    def _launch(self, updates: list[Update]) -> Op:
        call = calls.Call(updates, skips_bad_ids=True)  # `id_checks` has seen the ids.
        failed = assertions.failure()
        values = stablehlo.call(
            "update" if failed is None else "update_unless",
            "\n".join(call.lines),
            list(map(_whole, call.variables)),
            # The call takes the earlier reads and checks only so that it runs after them.
            [*call.inputs, *ordering.take_reads(call.variables), *_checks()],
            platform=self.platform,
            writes=True,
        )
        return tf.group(
            [
                tf.raw_ops.AssignVariableOp(resource=view.handle, value=value)
                for view, value in zip(call.variables, values, strict=True)
            ]
        )

    def write(
        self, view: View, value: tf.Tensor, mode: WriteMode = "set", *, repeats_agree: bool = False
    ) -> Op:
        if (failed := assertions.failure()) is not None and mode == "set":
            old = self.read(view)
            value = tf.where(failed, old, tf.cast(value, old.dtype))
        else:
            for false in _conditions():
                value = tf.where(false, tf.zeros_like(value), value)
        if mode == "set" or not view.region.may_repeat or view.dtype not in FLOAT_TYPES:
            return super().write(view, value, mode, repeats_agree=repeats_agree)
        # XLA would sum the repeats by a slow sort.
        rule = Rule("Add" if mode == "add" else "Subtract", {})
        return self._launch([Update(rule, view, gradient=tf.ensure_shape(value, view.shape))])

    def after_checks(
        self, checks: Sequence[Op], counters: Iterable[tf.Variable], others: Iterable[tf.Variable]
    ) -> contextlib.AbstractContextManager[object]:
        stack = contextlib.ExitStack()
        stack.enter_context(super().after_checks(checks, counters, others))
        if self.platform == "CPU":
            # Ids that were checked in a branch or an inner function carry that check with them.
            ids = [one for one in checks if isinstance(one, tf.Tensor) and one.dtype.is_integer]
            if ids := [one for one in ids if not id_checks.were_checked_here(one)]:
                assertions.wait_for(ordering.false_after(ids))
            stack.enter_context(assertions.raised_last(counters, others))
        return stack

    def preview(self, update: Update) -> tf.Tensor:
        call, rows = calls.Call([update], skips_bad_ids=True), update.variable.at(update.ids)
        ids = len(call.variables) + len(call.inputs) - 1
        (values,) = stablehlo.call(
            "preview",
            call.lines[0],
            list(map(_whole, call.variables)),
            call.inputs,
            platform=self.platform,
            writes=False,
            outputs=[(rows.dtype, [Like(ids, 0) if size is None else size for size in rows.shape])],
        )
        ordering.note_read(rows, values)
        return values

    def sum_bags(self, table: tf.Tensor, ids: Ids, bags: Bags, source: View) -> tf.Tensor:
        inputs = [table, ids.values, bags.splits, bags.weights_or_empty(table.dtype)]
        inputs.append(bags.splits[1:])  # Only for its length, which is the number of bags.
        return self._read(
            "sum_bags", inputs, arithmetic_type(table.dtype), [(4, 0), (0, 1)], source
        )

    def look_up(self, lookups: Sequence[Lookup]) -> list[Found]:
        call = LookupCall(lookups)
        places = {id(x): i for i, x in enumerate(call.inputs, len(call.variables))}
        shapes = [_result_shapes(one, places) for one in lookups]
        outputs = [one[kind] for kind in range(4) for one in shapes]
        results = stablehlo.call(
            "look_up",
            "\n".join(call.lines),
            list(map(_whole, call.variables)),
            call.inputs,
            platform=self.platform,
            writes=False,
            outputs=outputs + [(tf.int64, [_MESSAGE_WORDS])] * (self.platform == "CPU"),
        )
        if self.platform == "CPU":
            assertions.raise_text(results.pop())
        found = [one.found(*results[i :: len(lookups)]) for i, one in enumerate(lookups)]
        for lookup, one in zip(lookups, found, strict=True):
            ordering.note_read(lookup.table, one.splits)
        return found

    def bag_norms(self, gradients: Sequence[BagGradient]) -> list[tf.Tensor]:
        (norms,) = stablehlo.call(
            "bag_norms",
            " ".join(str(one.size) for one in gradients),
            [],
            [tensor for one in gradients for tensor in one.inputs()],
            platform=self.platform,
            writes=False,
            outputs=[(tf.float64, [len(gradients)])],
        )
        return tf.unstack(norms)

    def dot_bags(
        self, table: tf.Tensor, ids: Ids, bags: Bags, values: tf.Tensor, source: View
    ) -> tf.Tensor:
        inputs = [table, ids.values, bags.splits, values]
        return self._read("dot_bags", inputs, arithmetic_type(table.dtype), [(1, 0)], source)

    def _read(
        self,
        action: str,
        inputs: list[tf.Tensor],
        dtype: tf.DType,
        like: list[tuple[int, int]],
        source: View,
    ) -> tf.Tensor:
        """The one result of `action`, whose sizes are those of some axes of `inputs`."""
        sizes = [
            Like(i, axis) if inputs[i].shape[axis] is None else inputs[i].shape[axis]
            for i, axis in like
        ]
        (result,) = stablehlo.call(
            action, "", [], inputs, platform=self.platform, writes=False, outputs=[(dtype, sizes)]
        )
        return ordering.note_read(source, result)

    def find_keys(self, key_map: KeyMap, keys: tf.Tensor) -> tf.Tensor:
        padded, count = id_padding.with_count(keys)
        size = Like(2, 0) if padded.shape[0] is None else padded.shape[0]
        (rows,) = self._on_keys("find_keys", key_map, Policy(), [count, padded], [size])
        return _like(keys, ordering.note_read(key_map.view, rows))

    def admit_keys(self, key_map: KeyMap, keys: tf.Tensor, policy: Policy) -> Admission:
        padded, count = id_padding.with_count(keys)
        size = Like(2, 0) if padded.shape[0] is None else padded.shape[0]
        rows, fresh, error, due = self._on_keys(
            "admit_keys", key_map, policy, [count, padded], [size, size, _MESSAGE_WORDS, 1]
        )
        assertions.raise_text(error)
        return Admission(_like(keys, rows), due[0], fresh, (padded, rows))

    def take_renewed(self, key_map: KeyMap, release: Value, visit: Callable[[Ids], object]) -> None:
        failed = assertions.failure()
        release = release if failed is None else tf.logical_and(release, ~failed)

        def take(size: int) -> tuple[tf.Tensor, tf.Tensor]:
            inputs = [tf.cast([release], tf.int64)]
            rows, left = self._on_keys("take_renewed", key_map, Policy(), inputs, [size, 1])
            return rows, left[0]

        def part(_: tf.Tensor) -> list[tf.Tensor]:
            rows, left = take(_ROWS_PER_PART)
            visit(Ids(rows, skips_bad_ids=True))
            return [left]

        left = take(0)[1]
        left = left if failed is None else tf.where(failed, tf.zeros_like(left), left)
        tf.while_loop(lambda left: left > 0, part, [left])

    def _on_keys(
        self,
        action: str,
        key_map: KeyMap,
        policy: Policy,
        inputs: list[tf.Tensor],
        sizes: list[stablehlo.Size],
    ) -> list[tf.Tensor]:
        """Runs an action of a key map, and returns its vectors."""
        view, writes = key_map.view, action != "find_keys"
        numbers = [*dataclasses.astuple(key_map.layout), policy.min_count]
        numbers += [
            POLICIES.index(policy.evict),
            int(policy.hold),
            policy.grace,
            int(policy.mask_zero),
        ]
        results = stablehlo.call(
            action,
            " ".join(map(str, numbers)),
            [_whole(view)],
            [*inputs, *ordering.take_reads([view]), *_checks()] if writes else inputs,
            platform=self.platform,
            writes=writes,
            outputs=[(tf.int64, [size]) for size in sizes],
        )
        if writes:
            tf.raw_ops.AssignVariableOp(resource=view.handle, value=results[0])
        return results[writes:]


def _result_shapes(
    lookup: Lookup, places: dict[int, int]
) -> list[tuple[tf.DType, list[stablehlo.Size]]]:
    """Those of the sums, factors, rows and splits. `places` numbers the operands by their id."""

    def size(tensor: tf.Tensor, times: int = 1, plus: int = 0) -> stablehlo.Size:
        known = tensor.shape[0]
        return Like(places[id(tensor)], 0, times, plus) if known is None else known * times + plus

    ids, splits = lookup.ids, lookup.splits
    bags, ends = (
        (size(ids), size(ids, plus=1)) if splits is None else (size(splits, plus=-1), size(splits))
    )
    return [
        (lookup.dtype, [bags, lookup.table.shape[1]]),
        (lookup.dtype, [0 if lookup.combiner == "sum" else bags, 1]),
        (tf.int64, [size(ids, times=ids.shape[1:].num_elements())]),
        (tf.int64, [ends]),
    ]


def _conditions() -> Sequence[tf.Tensor]:
    """What a write must follow: a False, or a scalar that is true if a check has failed."""
    failed = assertions.failure()
    return assertions.so_far() if failed is None else [failed]


def _checks() -> list[tf.Tensor]:
    """The same as operands of a call. The handler takes no booleans."""
    return [tf.cast([condition], tf.int64) for condition in _conditions()]


def _like(keys: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return rows[: tf.shape(keys)[0]] if id_padding.is_needed(keys) else rows
