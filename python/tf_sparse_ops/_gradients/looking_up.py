"""Makes any number of lookups in one call, and gives each its derivatives."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends import backend_for, id_padding
from tf_sparse_ops._backends.bags import Bags
from tf_sparse_ops._backends.lookups import Found, Lookup
from tf_sparse_ops._backends.views import View
from tf_sparse_ops._geometry.region import Padding, Region
from tf_sparse_ops._gradients import stand_ins
from tf_sparse_ops._gradients.forms import Bagged
from tf_sparse_ops._gradients.pooling import Pooling, record
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import TapeGradient


def look_up(lookups: Sequence[Lookup]) -> list[tf.Tensor]:
    """The sums of each lookup. For a 16-bit or int8 table, they and their gradient are float32."""
    backend = backend_for(*(one.table for one in lookups))
    lookups, paddings = zip(*map(_padded, lookups), strict=True)
    lookups = [_with_values(one, always=not backend.has_gradients) for one in lookups]
    watched = list(map(_is_watched, lookups))
    with tf_names.stop_recording():  # Forward mode could not trace our op.
        found = backend.look_up(lookups)
    backwards = [
        functools.partial(_backward, *x) for x in zip(lookups, found, watched, strict=True)
    ]
    sums = [one.sums for one in found]
    factors = [_factors(*pair) for pair in zip(lookups, sums, strict=True)]

    def backward(*grads: tf.Tensor) -> list[TapeGradient | None]:
        return [x for one, grad in zip(backwards, grads, strict=True) for x in one(grad)]

    if not backend.has_gradients and any(factors):
        with tf_names.stop_recording():
            sums = tf_names.with_gradient(lambda *_: (sums, backward), *tf.nest.flatten(factors))
    if tf_names.could_possibly_record():
        for i, lookup in enumerate(lookups):
            record(sums[i], functools.partial(_again, lookup), backwards[i], factors[i])
    pairs = zip(sums, paddings, strict=True)
    return [x if padding is None else id_padding.trim_values(x, padding) for x, padding in pairs]


def _padded(lookup: Lookup) -> tuple[Lookup, Padding | None]:
    """`lookup` in sizes that XLA knows, and the padding of its bags, which are empty ones."""
    if not any(x is not None and id_padding.may_vary(x) for x in (lookup.ids, lookup.splits)):
        return lookup, None
    lookup, by_bag = lookup.flattened(), None
    ids, splits, weights = lookup.ids, lookup.splits, lookup.weights
    if id_padding.is_needed(ids):
        padding = id_padding.pad_ids(ids)
        ids, weights = (
            padding.ids,
            None if weights is None else id_padding.pad_values(weights, padding),
        )
    if splits is not None and id_padding.is_needed(splits):
        by_bag = id_padding.pad_ids(splits[1:], (None, lookup.table.shape[1]))
        ends = tf.pad(by_bag.ids, [[1, 0]])
        splits = tf.where(ends < 0, tf.reduce_max(ends), ends)
    return dataclasses.replace(lookup, ids=ids, splits=splits, weights=weights), by_bag


def _is_watched(lookup: Lookup) -> bool:
    return lookup.weights is not None and tf_names.should_record_backprop([lookup.weights])


def _with_values(lookup: Lookup, *, always: bool) -> Lookup:
    """Has `lookup` read a tensor of the table, if a gradient needs the table as it is now.

    Such a tensor shares the variable's memory. A write that finds it alive must copy the table, and
    after a stock scatter so must the read. Only the gradient of weights needs it, but a tape may be
    put around a function after that has been traced.
    """
    for_weights = lookup.weights is not None and (not tf.executing_eagerly() or _is_watched(lookup))
    if lookup.values is not None or lookup.scales is not None or not (always or for_weights):
        return lookup
    with tf.device(lookup.table.handle.device):
        return dataclasses.replace(lookup, values=lookup.table.read_parent())


def _factors(lookup: Lookup, sums: tf.Tensor) -> list[tf.Tensor]:
    """What the sums are linear in: the table unless it holds int8, and any weights."""
    table = lookup.table.handle if lookup.values is None else lookup.values
    if tf.is_symbolic_tensor(sums) and sums.graph.building_function:
        table = sums.graph.capture(table)  # Forward mode looks for the captured tensor.
    return [table] * (lookup.scales is None) + [lookup.weights] * (lookup.weights is not None)


def _again(lookup: Lookup, *factors: tf.Tensor) -> tf.Tensor:
    """The sums for other factors."""
    if lookup.scales is None and factors[0].dtype != tf.resource:
        lookup = dataclasses.replace(lookup, values=factors[0])
    if lookup.weights is not None:
        lookup = dataclasses.replace(lookup, weights=factors[-1])
    return look_up([lookup])[0]


def _gradients(
    lookup: Lookup, found: Found, is_watched: bool, grad: TapeGradient
) -> tuple[Bagged, tf.Tensor | None]:
    """Those of the table and of the weights. `is_watched` tells that a tape wants the second."""
    grad, bags, for_weights = tf.convert_to_tensor(grad), Bags(found.splits, lookup.weights), None
    grad = grad if found.factors is None else grad * found.factors
    if lookup.weights is not None and lookup.scales is not None:
        codes, scales = (_backends.read(x.at(found.rows)) for x in (lookup.table, lookup.scales))
        products = tf.cast(codes, grad.dtype) * tf.gather(grad, bags.bag_of(found.rows.values))
        for_weights = tf.math.divide_no_nan(tf.reduce_sum(products, 1), tf.cast(scales, grad.dtype))
    elif lookup.weights is not None and lookup.values is not None:
        for_weights = Pooling(lookup.table, found.rows, found.splits).dot(lookup.values, grad)
        # The update then comes after the last use of the table's tensor, and need not copy it.
        with tf.control_dependencies([for_weights] * is_watched):
            grad = tf.identity(grad)
    return Bagged(grad, found.rows, bags, lookup.table.shape[0]), for_weights


def _backward(
    lookup: Lookup, found: Found, is_watched: bool, grad: TapeGradient
) -> list[TapeGradient | None]:
    """The gradients of `_factors`."""
    form, for_weights = _gradients(lookup, found, is_watched, grad)
    table = lookup.table
    own = [] if lookup.scales else [stand_ins.standing_for(form, table.shape, table.dtype)]
    return own + [for_weights] * (lookup.weights is not None)


def op_gradient(op: tf.Operation, *grads: TapeGradient) -> list[TapeGradient | None]:
    """That of the op ResourceLookUpMany."""
    lines = tf.get_static_value(tf_names.before_capture(op.inputs[-1]))
    if lines is None:
        raise ValueError(f"The gradient of {op.type} needs its lookups to be a constant.")
    forms, results = (
        collections.defaultdict(list),
        list[TapeGradient | None]([None]) * len(op.inputs),
    )
    for number, line in enumerate(lines):
        lookup, places = _parse(op, line.decode())
        found = lookup.found(*op.outputs[number :: len(lines)])
        if lookup.weights is not None and lookup.values is None and lookup.scales is None:
            lookup = dataclasses.replace(lookup, values=lookup.table.read_parent())
        form, for_weights = _gradients(lookup, found, False, grads[number])
        if lookup.scales is None:
            forms[places["var" if "var" in places else "table"]].append(form)
        if for_weights is not None:
            earlier = results[places["weights"]]
            results[places["weights"]] = for_weights if earlier is None else earlier + for_weights
    for place, parts in forms.items():
        form, table = Bagged.joined(parts) if parts[1:] else parts[0], _view_of(op.inputs[place])
        results[place] = stand_ins.standing_for(form, table.shape, table.dtype)
    return results


def _parse(op: tf.Operation, line: str) -> tuple[Lookup, dict[str, int]]:
    """As much of a lookup as its gradient needs, and where its arrays are among the op's inputs."""
    fields = dict(field.partition("=")[::2] for field in line.split())
    first = dict.fromkeys(("table", "indices", "splits", "weights"), op.get_attr("N"))
    first |= {"var": 0, "scales": 0}
    places = {name: first[name] + int(fields[name]) for name in first.keys() & fields.keys()}
    given = {name: op.inputs[place] for name, place in places.items()}
    lookup = Lookup(
        _view_of(given["var" if "var" in given else "table"]),
        given["indices"],
        given.get("splits"),
        given.get("weights"),
        fields.get("combiner", "sum"),
        limit=int(fields.get("limit", 0)),
        mask_zero=fields.get("mask_zero") == "true",
        skips_bad_ids=fields.get("bad_indices_policy") == "IGNORE",
        scales=_view_of(given["scales"]) if "scales" in given else None,
        values=given.get("table"),
    )
    return lookup, places


def _view_of(array: tf.Tensor) -> View:
    """All of a variable. For a tensor, the view serves only to pick a device."""
    is_handle = array.dtype == tf.resource
    shape = tf_names.handle_shape(array) if is_handle else array.shape
    if not shape.is_fully_defined():
        raise ValueError("The gradient of a lookup needs the shape of its table to be known.")
    return View(
        array,
        tf_names.handle_dtype(array) if is_handle else array.dtype,
        Region.whole(tuple(shape)),
    )
