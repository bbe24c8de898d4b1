"""The back end for eager mode and graphs: our own ops."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse_ops._backends import assertions, calls, linear
from tf_sparse_ops._backends.bags import BagGradient, Bags
from tf_sparse_ops._backends.dtypes import FLOAT_TYPES, from_reals, to_reals
from tf_sparse_ops._backends.interface import Backend, PartVisitor, WriteMode
from tf_sparse_ops._backends.key_maps import Admission, KeyMap, Policy
from tf_sparse_ops._backends.linear import Derivatives
from tf_sparse_ops._backends.lookups import Found, Lookup, LookupCall
from tf_sparse_ops._backends.updates import Update
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._geometry.sizes import as_shape
from tf_sparse_ops._private import library, tf_names
from tf_sparse_ops._private.aliases import Op, Transform, Value


def _region_inputs(view: View) -> list[tf.Tensor]:
    return view.region.inputs(view.handle.device)


def _policy(ids: Ids) -> str:
    return "IGNORE" if ids.skips_bad_ids else "DEFAULT"


class Kernels(Backend):
    """Each method is one of the ops of docs/ops.md."""

    has_gradients = True

    def gather(self, tensor: tf.Tensor, region: Region) -> tf.Tensor:
        return library.load().tensor_slice_read(tensor, *region.inputs(), **region.attrs)

    def scatter(self, values: tf.Tensor, region: Region) -> tf.Tensor:
        with tf.device("/CPU:0"):
            shape = as_shape(region.parent_shape, tf.int64)
        return library.load().tensor_slice_scatter(values, shape, *region.inputs(), **region.attrs)

    def read(self, view: View) -> tf.Tensor:
        values = library.load().resource_slice_read(
            view.handle, *_region_inputs(view), dtype=view.dtype, **view.region.attrs
        )
        return to_reals(values) if view.paired else values

    def write(
        self, view: View, value: tf.Tensor, mode: WriteMode = "set", *, repeats_agree: bool = False
    ) -> Op:
        value = from_reals(value) if view.paired else value
        value = tf.cast(value, view.dtype) if mode == "set" else value
        return library.load().resource_slice_assign(
            view.handle, value, *_region_inputs(view), mode=mode, **view.region.attrs
        )

    def write_together(self, views: Sequence[View], values: Sequence[tf.Tensor]) -> Op:
        return tf.group([self.write(*pair) for pair in zip(views, values, strict=True)])

    def update(self, updates: Sequence[Update]) -> Op:
        return calls.run(updates, self._launch, self)

    def _launch(self, updates: list[Update]) -> Op:
        call = calls.Call(updates)
        handles = [view.handle for view in call.variables]
        with tf.device("/CPU:0"):
            lines = tf.constant(call.lines)
        return library.load().resource_slice_update_many(handles, call.inputs, lines)

    def preview(self, update: Update) -> tf.Tensor:
        rows = update.variable.at(update.ids)
        names = (*update.rule.kind.variables, "begin", "end", "strides", "indices")
        tensors = [*(view.handle for view in (rows, *update.slots)), *_region_inputs(rows)]
        return library.load().resource_slice_read_adam_catch_up(
            **dict(zip(names, tensors, strict=True)),
            **update.rule.arguments,
            dtype=rows.dtype,
            **rows.region.attrs,
        )

    def sum_bags(self, table: tf.Tensor, ids: Ids, bags: Bags, source: View) -> tf.Tensor:
        weights = bags.weights_or_empty(table.dtype)
        with tf.device(source.handle.device):  # A parameter server must not send its table.
            return library.load().tensor_sum_bags_v2(
                table, ids.values, bags.splits, weights, _policy(ids)
            )

    def look_up(self, lookups: Sequence[Lookup]) -> list[Found]:
        by_device: dict[str, list[Lookup]] = {}
        for lookup in lookups:
            by_device.setdefault(lookup.table.handle.device, []).append(lookup)
        found: dict[Lookup, Found] = {}
        for device, group in by_device.items():
            call = LookupCall(group)
            with tf.device("/CPU:0"):
                lines = tf.constant(call.lines)
            with tf.device(device):  # A parameter server must not send its table.
                results = library.load().resource_look_up_many(
                    [view.handle for view in call.variables],
                    call.inputs,
                    lines,
                    M=len(group),
                    Tsums=[lookup.dtype for lookup in group],
                )
            found |= {one: one.found(*own) for one, *own in zip(group, *results, strict=True)}
        return [found[lookup] for lookup in lookups]

    def bag_norms(self, gradients: Sequence[BagGradient]) -> list[tf.Tensor]:
        inputs = [tensor for one in gradients for tensor in one.inputs()]
        return tf.unstack(library.load().tensor_bag_norms(inputs, [one.size for one in gradients]))

    def dot_bags(
        self, table: tf.Tensor, ids: Ids, bags: Bags, values: tf.Tensor, source: View
    ) -> tf.Tensor:
        with tf.device(source.handle.device):
            return library.load().tensor_dot_bags_v2(
                table, ids.values, bags.splits, values, _policy(ids)
            )

    def find_keys(self, key_map: KeyMap, keys: tf.Tensor) -> tf.Tensor:
        handle, sizes = key_map.view.handle, dataclasses.asdict(key_map.layout)
        with tf.device(handle.device):
            return library.load().key_map_find(handle, keys, **sizes)

    def admit_keys(self, key_map: KeyMap, keys: tf.Tensor, policy: Policy) -> Admission:
        handle, sizes = key_map.view.handle, dataclasses.asdict(key_map.layout)
        with tf.device(handle.device):
            rows, fresh, count = library.load().key_map_admit(
                handle, keys, **sizes, **dataclasses.asdict(policy)
            )
        return Admission(rows, count, fresh, (keys, rows))

    def take_renewed(self, key_map: KeyMap, release: Value, visit: Callable[[Ids], object]) -> None:
        handle, sizes = key_map.view.handle, dataclasses.asdict(key_map.layout)
        with tf.device(handle.device):
            rows = library.load().key_map_take_renewed(handle, release, **sizes)
            is_due = tf.size(rows) > 0
        self.run_if(is_due, lambda: visit(Ids(rows, skips_bad_ids=True)))

    def read_between_writes(
        self, counts: Sequence[View], read: Callable[[], list[tf.Tensor]]
    ) -> list[tf.Tensor]:
        def attempt(*_: object) -> tuple[tf.Tensor, list[tf.Tensor]]:
            before = tf.stack([count.read_parent() for count in counts])
            with tf.control_dependencies([before]):
                results = read()
            with tf.control_dependencies(results):
                after = tf.stack([count.read_parent() for count in counts])
            return tf.reduce_any(tf.not_equal(after, before - before % 2)), results

        def again() -> list[tf.Tensor]:
            _, results = tf.while_loop(lambda failed, _: failed, attempt, (failed, first))
            return list(map(tf.stop_gradient, results))

        failed, first = attempt()  # Inside the loop, its gradient would be dense.
        return tf.nest.flatten(tf.cond(failed, again, lambda: first))

    def differentiable(
        self, compute: Transform, source: tf.Tensor, derivatives: Derivatives
    ) -> tf.Tensor:
        return compute(source)  # The ops have registered gradients.

    def differentiable_read(
        self, compute: Callable[[], tf.Tensor], view: View, derivatives: Derivatives
    ) -> tf.Tensor:
        with tf_names.stop_recording():  # Forward mode could not trace our ops.
            values = compute()
        if not tf.executing_eagerly():
            values._tso_region = view.region  # For `tf.gradients`, which asks the op.
        if tf_names.could_possibly_record():
            linear.record(values, view.handle, derivatives)
        return values

    def run_if(
        self, condition: tf.Tensor, action: Callable[[], object], written: Sequence[View] = ()
    ) -> None:
        tf.cond(condition, action, lambda: None)

    def takes_whole_gradient(self, variable: View) -> bool:
        is_plain = calls.is_plain(variable.region) and variable.stored_shape is None
        return is_plain and variable.dtype in FLOAT_TYPES and variable.shape[0] < 2**31

    def in_parts(self, count: tf.Tensor, usual: tf.Tensor, visit: PartVisitor) -> tf.Tensor:
        return visit(0, count, tf.zeros((), tf.float64))

    def after_writes(self, views: Sequence[View]) -> Op:
        # A graph runs the ops on one variable in order.
        return tf.group([tf.raw_ops.VarIsInitializedOp(resource=view.handle) for view in views])

    def check_length(self, vector: tf.Tensor, length: int, message: str) -> tf.Operation:
        return assertions.require(tf.equal(tf.size(vector), length), message)
