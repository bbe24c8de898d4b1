"""Chooses the slices of a model, by the paths of its weights or by their gradients."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tf_sparse_ops._geometry.numpy_keys import Key
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops._private.paths import path_of
from tf_sparse_ops._tuning import scoring
from tf_sparse_ops._tuning.weights import matching, patterns_in
from tf_sparse_ops._variables.slice_variable import SliceVariable
from tf_sparse_ops.optimizers._slices.plan import overlap


def select(
    model: Model, rules: Mapping[str, Key | Callable[[AnyVariable], Key]]
) -> list[SliceVariable]:
    """Makes a slice of each trainable weight whose path matches a rule.

    A weight that several rules match gets a slice from each, and those must share no element.
    Weights that are not trainable are passed over, but every rule must match one that is.

    >>> layers = [keras.layers.Dense(8, name="body"), keras.layers.Dense(2, name="head")]
    >>> model = keras.Sequential([keras.Input([4]), *layers])
    >>> slices = tso.select(model, {"body/kernel": np.s_[:, :3], "head/": ...})
    >>> [tuple(part.shape) for part in slices]
    [(4, 3), (8, 2), (2,)]

    Args:
        model: A built model of Keras 3 or tf_keras.
        rules: Maps a regular expression, which is searched for in each weight's path, to a NumPy
            key or to a function from the weight to a key. The key `...` takes a whole weight.

    Returns:
        The slices, rule by rule, and for each rule in the order of the model's layers.
    """
    if not isinstance(rules, Mapping):
        raise TypeError(f"rules must be a dict from regular expressions to keys, but is {rules!r}.")
    if not rules:
        raise ValueError("rules is empty, so nothing would be selected.")
    made = [
        (pattern, _slice(weight, pattern, rule))
        for pattern, rule in rules.items()
        for weight in matching(model, pattern)
    ]
    by_weight: dict[int, list[tuple[str, SliceVariable]]] = {}
    for pattern, part in made:
        by_weight.setdefault(id(part.parent), []).append((pattern, part))
    for group in by_weight.values():
        if shared := overlap([part for _, part in group]):
            (first, part), (second, _) = group[shared[0]], group[shared[1]]
            raise ValueError(
                f"The rules {first!r} and {second!r} overlap in {path_of(part.parent)}, so some "
                "elements would be updated twice. Narrow one of the patterns or keys."
            )
    return [part for _, part in made]


def _slice(weight: AnyVariable, pattern: str, rule: Key) -> SliceVariable:
    key = rule(weight) if callable(rule) else rule
    where = f"The rule {pattern!r} does not fit {path_of(weight)}, of shape {tuple(weight.shape)}"
    if key is None:
        raise TypeError(f"{where}: its key is None. For the whole weight, use `...`.")
    try:
        part = SliceVariable(weight, key)
    except (IndexError, TypeError, ValueError) as error:
        raise type(error)(f"{where}: {error}") from error
    if 0 in part.shape:
        raise ValueError(f"{where}: its key selects no element.")
    return part


def select_by_gradient(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    weights: str | Sequence[str],
    axis: int | None,
    fraction: float,
    loss: str | scoring.Loss | None = None,
) -> list[SliceVariable]:
    """Makes a slice of each of `weights`, at the places where the squared gradient is largest.

    The model is called with `training=False`. Its weights, statistics and metrics stay as they are.

    >>> model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
    >>> x, y = np.array([[0.0, 3.0, 0.0, 1.0]]), np.array([[100.0]])
    >>> (rows,) = tso.select_by_gradient(
    ...     model, x, y, weights="kernel", axis=0, fraction=0.5, loss="mse"
    ... )
    >>> np.array_equal(rows.numpy(), model.get_weights()[0][[1, 3]])
    True

    Args:
        model: A built model of Keras 3 or tf_keras.
        x: The inputs of one batch. Or a finite dataset or iterator of batches, as `fit` takes it;
            the squares of the batches' gradients are then added up.
        y: The targets of that one batch. A dataset holds its own.
        weights: One or more regular expressions, which are matched as in `select`.
        axis: The axis to choose places along, such as -1 for a kernel's columns. With None,
            single entries are chosen.
        fraction: The share of each weight's places to keep, rounded, and at least one place.
        loss: A Keras loss, its name, or a function of targets and predictions. By default it is
            the model's `compute_loss`, which is the compiled loss unless the model has its own.

    Returns:
        One slice for each weight, with its places in ascending order.
    """
    if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) <= 1:
        raise ValueError(f"fraction = {fraction!r}, but it must be above 0 and at most 1.")
    if axis is not None and not isinstance(axis, int | np.integer):
        raise TypeError(f"axis = {axis!r}, but it must be an integer or None.")
    if not (patterns := patterns_in(weights)):
        raise ValueError("weights is empty, so nothing would be selected.")
    chosen = list({id(w): w for pattern in patterns for w in matching(model, pattern)}.values())
    for weight in chosen:
        if axis is not None and not -len(weight.shape) <= axis < len(weight.shape):
            raise ValueError(
                f"axis = {axis} is out of range for {path_of(weight)}, of shape "
                f"{tuple(weight.shape)}."
            )
    slices = []
    all_scores = scoring.squared_gradients(model, x, y, chosen, axis, loss)
    for weight, scores in zip(chosen, all_scores, strict=True):
        count = max(1, round(fraction * scores.size))
        best = np.sort(np.argpartition(scores.ravel(), -count)[-count:])
        if axis is not None:
            slices.append(SliceVariable(weight, indices=best, axis=axis))
        else:
            key = np.unravel_index(best, scores.shape) if scores.ndim else ...
            slices.append(SliceVariable(weight, key))
    return slices
