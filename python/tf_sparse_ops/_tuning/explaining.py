"""Says what a training step of a model would do to each weight, and what that would cost."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._gradients import stand_ins, terms
from tf_sparse_ops._gradients.forms import Bagged
from tf_sparse_ops._private import costs, tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, TapeGradient
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._tuning.text import table
from tf_sparse_ops._variables.core import SliceCore, moving_of
from tf_sparse_ops._variables.slice_variable import SliceVariable
from tf_sparse_ops.optimizers import LossScaleOptimizer, SliceOptimizer
from tf_sparse_ops.optimizers._base import FusedOptimizer
from tf_sparse_ops.optimizers._features import table_costs
from tf_sparse_ops.optimizers._nesting import innermost, nested
from tf_sparse_ops.optimizers._slices.float32 import needs_copy
from tf_sparse_ops.optimizers._step.trained import target_of

# The sizes of a small weight and of a slice of it. They differ so much that the size of a
# variable shows which of the two it was made for.
_PROBE_ROWS, _PROBE_SLICE_ROWS, _PROBE_COLUMNS = 23, 11, 17
_STOCK_SCALING = costs.Cost(
    "Keras's LossScaleOptimizer looks at all of its gradient.",
    "Wrap the optimizer in tso.optimizers.LossScaleOptimizer before compiling.",
)
_STANDS_STILL = (
    "It is {}, so a step of less than half the gap between two such numbers is rounded away. "
    'Use an optimizer of tso.optimizers with rounding="stochastic".'
)
_STOCK_SWEEP = costs.Cost(
    "Its gradient is sparse, but this stock optimizer sweeps the whole table.",
    "Use the optimizer of the same name in tso.optimizers.",
)


@dataclasses.dataclass(frozen=True)
class WeightReport:
    """What a step does to one weight.

    Attributes:
        path: The weight's path.
        size: How many elements it has.
        trained: How many of them are trained.
        gradient: The form of its gradient: "dense", "part", "rows", "bags" or "none".
        update: How it is updated, such as "fused, lazy".
        state_bytes: The size of its optimizer state.
        notes: Each piece of work of the weight's size, with its cause and remedy, and other advice.
    """

    path: str
    size: int
    trained: int
    gradient: str
    update: str
    state_bytes: int
    notes: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Report:
    """A line for each trainable weight. Print it, or look a weight up by its path."""

    weights: tuple[WeightReport, ...]

    def __getitem__(self, path: str) -> WeightReport:
        return {weight.path: weight for weight in self.weights}[path]

    def __iter__(self) -> Iterator[WeightReport]:
        return iter(self.weights)

    def __str__(self) -> str:
        rows = [("Weight", "Trained", "Gradient", "Update", "State, bytes")]
        rows += [
            (w.path, f"{w.trained:,} of {w.size:,}", w.gradient, w.update, f"{w.state_bytes:,}")
            for w in self
        ]
        trained, size, state = (
            sum(getattr(w, name) for w in self) for name in ("trained", "size", "state_bytes")
        )
        rows.append(("Total", f"{trained:,} of {size:,}", "", "", f"{state:,}"))
        return "\n".join([table(rows), *(f"{w.path}: {note}" for w in self for note in w.notes)])

    __repr__ = __str__


def explain(model: keras.Model, x: Any, y: Any = None) -> Report:
    """Reports how a step of `fit` would train each weight. It only traces, and changes no state.

    >>> model = keras.Sequential([keras.Input([64]), keras.layers.Dense(32, name="hidden")])
    >>> rows = tso.SliceVariable(model.layers[0].kernel, np.s_[:4])
    >>> model.compile(tso.optimizers.SliceOptimizer(tso.optimizers.Adam(), [rows]), loss="mse")
    >>> kernel, _ = tso.explain(model, np.ones((2, 64)), np.ones((2, 32)))
    >>> kernel.trained, kernel.gradient, kernel.update, kernel.state_bytes
    (128, 'part', 'fused', 1024)

    Args:
        model: A Keras 3 model that is built and compiled.
        x: A batch of inputs, or a `tf.data.Dataset` of batches.
        y: Its targets, unless `x` is a dataset or the loss needs none.

    Returns:
        A report that prints as a table. `report[weight.path]` has the weight's `size`, the number
        of elements that are `trained`, the form of its `gradient`, the kind of `update`, its
        `state_bytes`, and `notes` on any work of the weight's size.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"model must be a Keras 3 model, but is of type {type(model).__name__}.")
    if not model.built or getattr(model, "optimizer", None) is None:
        raise ValueError("explain needs a model that is built and compiled with an optimizer.")
    for optimizer in nested(model.optimizer):
        if isinstance(optimizer, SliceOptimizer):
            optimizer._plan.revived(model.trainable_weights)
    batch = next(iter(x)) if isinstance(x, tf.data.Dataset) else (x, y)
    reports: list[WeightReport] = []

    def step() -> None:
        inputs, targets, importance = tf.nest.map_structure(
            _as_tensor, keras.utils.unpack_x_y_sample_weight(batch)
        )
        with tf.GradientTape() as tape:
            outputs = model(inputs, training=True)
            loss = model.compute_loss(inputs, targets, outputs, importance)
        weights = model.trainable_weights
        pairs = zip(weights, tape.gradient(loss, weights), strict=True)
        reports[:] = [_report(weight, gradient, model.optimizer) for weight, gradient in pairs]

    tf.function(step).get_concrete_function()
    # This makes variables, which a function that is being traced may not do.
    sizes = [_state_bytes(weight, model.optimizer) for weight in model.trainable_weights]
    pairs = zip(reports, sizes, strict=True)
    return Report(tuple(dataclasses.replace(one, state_bytes=size) for one, size in pairs))


def _as_tensor(value: Any) -> Any:
    return tf.constant(value) if isinstance(value, np.ndarray) else value


@tf.autograph.experimental.do_not_convert
def _report(
    weight: keras.Variable, given: TapeGradient | None, optimizer: Optimizer
) -> WeightReport:
    is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    scales_whole = is_scaled and not isinstance(optimizer, LossScaleOptimizer)
    parts, optimizer, is_copied = _trained_parts(weight, optimizer)
    size = math.prod(weight.shape)
    if not parts or given is None:
        return WeightReport(label(weight), size, 0, "none", "none", 0)

    is_sliced, is_ours = isinstance(parts[0], SliceCore), isinstance(optimizer, FusedOptimizer)
    with costs.collecting() as found:
        table_costs.check(weight, given, is_sliced=is_sliced)
        gradients = [part._cut(given, len(parts)) for part in parts] if is_sliced else [given]
        is_sparse = any(map(moving_of, parts)) or not all(map(terms.is_dense, gradients))
        if scales_whole and (is_sliced or is_sparse):
            costs.report(weight, _STOCK_SCALING)
        if is_sparse and not is_ours and _sweeps(optimizer):
            costs.report(weight, _STOCK_SWEEP)
    notes = list(map(str, found.get(tf_names.unique_id(weight), [])))

    is_cut = is_sliced and not notes
    is_narrow = tf.as_dtype(weight.dtype).size == 2 and not is_copied
    if is_narrow and getattr(optimizer, "rounding", None) != "stochastic":
        notes.append(_STANDS_STILL.format(weight.dtype))

    update = "fused" if is_ours else "stock ops"
    if is_ours and is_sparse:
        update += ", " + getattr(optimizer, "sparse_mode", "lazy")
    trained = sum(math.prod(target_of(part).shape) for part in parts)
    form = "rows" if is_sparse else "part" if is_cut else "dense"
    if isinstance(gradients[0], tf.IndexedSlices):
        form = "bags" if isinstance(stand_ins.form_behind(gradients[0]), Bagged) else form
    return WeightReport(label(weight), size, trained, form, update, 0, tuple(notes))


def _trained_parts(
    weight: keras.Variable, optimizer: Optimizer
) -> tuple[list[AnyVariable], Optimizer, bool]:
    """What is trained of `weight`, by which optimizer, and whether through a float32 copy."""
    plans = [one._plan for one in nested(optimizer, weight) if isinstance(one, SliceOptimizer)]
    parts = plans[0].parts(weight) if plans else [weight]
    (inner,) = innermost(optimizer, parts[0] if parts else weight)
    is_ours = isinstance(inner, FusedOptimizer)
    is_copied = bool(plans and parts) and needs_copy(parts[0], rounds_stochastically=is_ours)
    return parts, inner, is_copied


def _sweeps(optimizer: Optimizer) -> bool:
    """Whether a stock optimizer touches every row of a table. Only plain SGD does not."""
    is_plain = isinstance(optimizer, keras.optimizers.SGD) and not optimizer.momentum
    return not is_plain or bool(optimizer.weight_decay or optimizer.use_ema)


def _state_bytes(weight: keras.Variable, optimizer: Optimizer) -> int:
    """What a clone of the optimizer makes for a small slice, scaled to what is trained."""
    parts, optimizer, is_copied = _trained_parts(weight, optimizer)
    if not parts:
        return 0
    dtype = "float32" if is_copied else weight.dtype
    matrix = keras.Variable("zeros", (_PROBE_ROWS, _PROBE_COLUMNS), dtype, name="probe")
    probe = SliceVariable(matrix, np.s_[:_PROBE_SLICE_ROWS])
    clone, made = type(optimizer).from_config(optimizer.get_config()), []

    def note(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        made.append(create(**arguments))
        return made[-1]

    with tf.variable_creator_scope(note):  # Some state is not among its `variables`.
        clone.build([probe])
    state = {id(one): one for one in [*made, *map(tf_names.stored, clone.variables)]}
    shapes = [tuple(target_of(part).shape) for part in parts]
    counts = {
        (_PROBE_SLICE_ROWS, _PROBE_COLUMNS): sum(map(math.prod, shapes)),
        (_PROBE_SLICE_ROWS,): sum(math.prod(shape[:1]) for shape in shapes),
        (_PROBE_COLUMNS,): sum(math.prod(shape[-1:]) for shape in shapes),
    }
    total = 4 * is_copied * sum(map(math.prod, shapes))
    for one in state.values():
        shape = tuple(one.shape)
        more = shape[0] - _PROBE_ROWS if len(shape) == 1 else -1
        count = math.prod(weight.shape[:1]) + more if more >= 0 else counts.get(shape, 0)
        total += count * one.dtype.size
    return total
