"""The back end's methods, as XLA's gather and scatter and the rules' twins."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse_ops._backends import composed, id_ops, id_padding, key_maps, linear
from tf_sparse_ops._backends.bags import BagGradient, Bags
from tf_sparse_ops._backends.dtypes import float64, from_reals, to_reals, widen
from tf_sparse_ops._backends.interface import Backend, PartVisitor, WriteMode
from tf_sparse_ops._backends.key_maps import Admission, KeyMap, Policy
from tf_sparse_ops._backends.linear import Derivatives
from tf_sparse_ops._backends.lookups import Found, Lookup
from tf_sparse_ops._backends.portable import ordering, windows
from tf_sparse_ops._backends.updates import Update
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._geometry.sizes import reshape
from tf_sparse_ops._private.aliases import Op, Transform, Value

_NO_KEY_KERNELS = (
    "Training a DynamicEmbedding under XLA needs our CPU kernels, which TSO_XLA_KERNELS=none and "
    "an export lack. Use jit_compile=False."
)


class Portable(Backend):
    """Needs none of our compiled code. It works only in a function that XLA compiles."""

    has_gradients = False

    def gather(self, tensor: tf.Tensor, region: Region) -> tf.Tensor:
        return windows.gather(tensor, region)

    def scatter(self, values: tf.Tensor, region: Region) -> tf.Tensor:
        values, region = id_padding.refill(values, region)
        sums = tf.cast(windows.settle_repeats(widen(values), region, add=True), values.dtype)
        return windows.scatter(tf.zeros(region.parent_shape, values.dtype), region, sums)

    def read(self, view: View) -> tf.Tensor:
        values = windows.gather(view.read_parent(), view.region)
        if not view.region.is_whole and view.dtype.is_floating:
            ordering.note_read(view, values)
        return to_reals(values) if view.paired else values

    def write(
        self, view: View, value: tf.Tensor, mode: WriteMode = "set", *, repeats_agree: bool = False
    ) -> Op:
        value, parent = from_reals(value) if view.paired else value, view.read_parent()
        if mode != "set":
            delta = windows.settle_repeats(widen(value), view.region, add=True)
            old = widen(windows.gather(parent, view.region))
            value = old + delta if mode == "add" else old - delta
        elif not repeats_agree:
            value = windows.settle_repeats(tf.cast(value, view.dtype), view.region, add=False)
        parent = windows.scatter(parent, view.region, tf.cast(value, view.dtype))
        parent = parent if view.stored_shape is None else reshape(parent, view.stored_shape)
        return tf.raw_ops.AssignVariableOp(resource=view.handle, value=parent)

    def write_together(self, views: Sequence[View], values: Sequence[tf.Tensor]) -> Op:
        if ordering.barrier_works(len(values)):
            values = ordering.barrier(values)
        else:
            values = list(map(ordering.after, map(self.read, views), values))
        ordering.take_reads(views)
        pairs = zip(views, values, strict=True)
        return tf.group([self.write(*pair, repeats_agree=True) for pair in pairs])

    def update(self, updates: Sequence[Update]) -> Op:
        # A kernel is read for the gradients of earlier layers, on which its own does not depend.
        gradients = [one.gradient for one in updates if one.gradient is not None]
        if ordering.barrier_works(len(gradients)):
            later = iter(ordering.barrier(gradients))
            updates = [
                one if one.gradient is None else dataclasses.replace(one, gradient=next(later))
                for one in updates
            ]
        return tf.group([composed.run(self._after_reads(update), self) for update in updates])

    def _after_reads(self, update: Update) -> Update:
        """A gradient follows the reads that it came from, but a catch-up has only its ids."""
        ids = update.ids
        if ids is None or not update.rule.kind.uses_history:
            return update
        wait = ordering.false_after(ordering.take_reads([update.variable]))
        later = tf.where(wait, tf.zeros_like(ids.values), ids.values)
        return dataclasses.replace(update, ids=dataclasses.replace(ids, values=later))

    def preview(self, update: Update) -> tf.Tensor:
        views, (rows, *_) = composed.new_values(update, self)
        rows = tf.cast(rows, update.variable.dtype)
        ordering.take_reads(views[1:])
        ordering.note_read(views[0], rows)  # `rows` depends on the reads of the slots too.
        return rows

    def sum_bags(self, table: tf.Tensor, ids: Ids, bags: Bags, source: View) -> tf.Tensor:
        return ordering.note_read(source, bags.sum_rows(self._rows(table, ids, source), ids.values))

    def look_up(self, lookups: Sequence[Lookup]) -> list[Found]:
        return [one.compose(functools.partial(self._sum_rows, one)) for one in lookups]

    def _sum_rows(self, lookup: Lookup, rows: Ids, bags: Bags) -> tf.Tensor:
        source = lookup.table
        table = source.read_parent() if lookup.values is None else lookup.values
        if lookup.scales is None:
            return self.sum_bags(table, rows, bags, source)
        codes = tf.cast(self._rows(table, rows, source), tf.float32)
        scales = tf.cast(self.read(lookup.scales.at(rows)), tf.float32)
        return bags.sum_rows(tf.math.divide_no_nan(codes, scales[:, None]), rows.values)

    def bag_norms(self, gradients: Sequence[BagGradient]) -> list[tf.Tensor]:
        def squares(values: tf.Tensor, ids: tf.Tensor, bags: Bags, size: int) -> tf.Tensor:
            inside = ((ids >= 0) & (ids < size))[:, None]
            rows = widen(bags.to_rows(values, ids))
            rows = tf.where(inside, rows, tf.zeros((), rows.dtype))
            return float64(tf.reduce_sum(id_ops.sum_repeats(rows, ids, 0, to_all=False) ** 2))

        return [squares(*one) for one in gradients]

    def dot_bags(
        self, table: tf.Tensor, ids: Ids, bags: Bags, values: tf.Tensor, source: View
    ) -> tf.Tensor:
        products = widen(self._rows(table, ids, source)) * tf.gather(
            values, bags.bag_of(ids.values)
        )
        return ordering.note_read(source, tf.reduce_sum(products, 1))

    def _rows(self, table: tf.Tensor, ids: Ids, source: View) -> tf.Tensor:
        return windows.gather(table, source.at(dataclasses.replace(ids, skips_bad_ids=True)).region)

    def find_keys(self, key_map: KeyMap, keys: tf.Tensor) -> tf.Tensor:
        words, layout = key_map.view.read_parent(), key_map.layout
        if not id_padding.is_needed(keys):
            return key_maps.find_in(words, layout, keys)
        padding = id_padding.pad_ids(keys)
        return key_maps.find_in(words, layout, padding.ids)[: padding.count]

    def admit_keys(self, key_map: KeyMap, keys: tf.Tensor, policy: Policy) -> Admission:
        raise NotImplementedError(_NO_KEY_KERNELS)

    def take_renewed(self, key_map: KeyMap, release: Value, visit: Callable[[Ids], object]) -> None:
        raise NotImplementedError(_NO_KEY_KERNELS)

    def read_between_writes(
        self, counts: Sequence[View], read: Callable[[], list[tf.Tensor]]
    ) -> list[tf.Tensor]:
        return read()  # A compiled function takes all of its variables at one moment.

    def differentiable(
        self, compute: Transform, source: tf.Tensor, derivatives: Derivatives
    ) -> tf.Tensor:
        return linear.apply(compute, source, derivatives)

    def differentiable_read(
        self, compute: Callable[[], tf.Tensor], view: View, derivatives: Derivatives
    ) -> tf.Tensor:
        return linear.apply(lambda _: compute(), view.read_parent(), derivatives)

    def run_if(
        self, condition: tf.Tensor, action: Callable[[], object], written: Sequence[View] = ()
    ) -> None:
        # Before TensorFlow 2.22, XLA copies every array that a `tf.cond` branch scatters to. It
        # does not do so for a loop, so this is a `while_loop` that runs zero times or once.
        def once(_: tf.Tensor) -> list[tf.Tensor]:
            action()
            return [tf.constant(False)]

        condition |= ordering.false_after(ordering.reads_so_far(written))
        tf.while_loop(lambda pending: pending, once, [condition])

    def in_parts(self, count: tf.Tensor, usual: tf.Tensor, visit: PartVisitor) -> tf.Tensor:
        # XLA needs a fixed size. It comes by closure, since a loop variable is no constant.
        size = tf.maximum(usual, 1)
        return tf.while_loop(
            lambda start, _: start < count,
            lambda start, total: (start + size, visit(start, size, total)),
            (tf.zeros((), tf.int64), tf.zeros((), tf.float64)),
        )[1]

    def after_writes(self, views: Sequence[View]) -> Op:
        return tf.no_op()  # A compiled function holds the locks of its variables until it ends.

    def check_length(self, vector: tf.Tensor, length: int, message: str) -> tf.Tensor:
        # XLA drops assertions. But it compiles anew for another shape, and names the op that fails.
        return tf.ensure_shape(vector, [length], name=re.sub(r"\W+", "_", message.lower()))
