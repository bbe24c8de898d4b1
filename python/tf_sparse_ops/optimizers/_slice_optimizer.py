"""Trains parts of a stock model's weights under `fit`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops import _gradients, _ids, _internals
from tf_sparse_ops._apply import Rows
from tf_sparse_ops._distributed import ShardedSlice
from tf_sparse_ops._region import Region
from tf_sparse_ops._slice_variable import SliceVariable
from tf_sparse_ops.optimizers._base import inherit_exclusions, register
from tf_sparse_ops.optimizers._saving import SavedState


@dataclasses.dataclass
class _Book:
    """Holds what neither Keras nor TensorFlow should track a second time."""

    slices: list[Any]  # Until `build`, those from a config are dicts.
    weights: list[Any] = dataclasses.field(default_factory=list)
    trained: list[Any] = dataclasses.field(default_factory=list)  # What `inner` was built for.
    by_weight: dict[str, list[SliceVariable]] = dataclasses.field(default_factory=dict)
    saved: SavedState = dataclasses.field(default_factory=SavedState)


def _label(weight: Any) -> str:
    return str(weight.path if isinstance(weight, keras.Variable) else weight.name)


def _overlap(first: SliceVariable, second: SliceVariable) -> bool:
    if first._moving is not None or second._moving is not None:
        return True
    with _internals.eager_mode():
        return _gradients.overlap(first._region, second._region)


def _revive(config: dict[str, Any], weights: list[Any]) -> SliceVariable:
    """Makes the slice that `config` describes. Paths change across a save; positions do not."""
    region = Region.from_config(config["region"])
    found = weights[config["position"] :][:1] if config["position"] is not None else weights
    found = [weight for weight in found if tuple(weight.shape) == region.parent_shape]
    parts = config["path"].split("/")
    for count in range(1, len(parts) + 1):  # Saved before its first step: go by the path's end.
        if len(found) > 1:
            found = [w for w in found if _label(w).split("/")[-count:] == parts[-count:]]
    if len(found) != 1:
        raise ValueError(
            f"The saved optimizer trains a slice of {config['path']}, of shape "
            f"{region.parent_shape}, which is not among the trainable weights. Load with "
            "compile=False and compile anew."
        )
    return SliceVariable(found[0], region, name=config["name"])


def _inner_option(name: str) -> property:
    def assign(self: Any, value: Any) -> None:
        if hasattr(self, "inner_optimizer"):  # Keras's constructor sets its defaults before that.
            setattr(self.inner_optimizer, name, value)

    return property(lambda self: getattr(self.inner_optimizer, name), assign)


@register
class SliceOptimizer(keras.optimizers.Optimizer):
    """Trains only `slices` of the weights that they view, and every other trainable weight whole.

    The model stays stock, so it can be loaded and served without this package.

    >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, use_bias=False)])
    >>> row = SliceVariable(model.layers[0].kernel, 0)
    >>> model.compile(SliceOptimizer(keras.optimizers.Adam(), [row]), loss="mse")

    Args:
        inner: Any Keras optimizer. Its options, clipping included, see the slices as variables.
        slices: `SliceVariable`s of trainable weights. They must not overlap.
        name: The optimizer's name.
    """

    def __init__(self, inner: Any, slices: Sequence[Any], name: str | None = None) -> None:
        inner = keras.optimizers.get(inner)
        if isinstance(inner, keras.optimizers.LossScaleOptimizer):
            raise ValueError("Put the LossScaleOptimizer around the SliceOptimizer, not inside it.")
        if isinstance(slices, SliceVariable | ShardedSlice):
            slices = [slices]
        slices = [p for s in slices for p in (s.variables if isinstance(s, ShardedSlice) else [s])]
        for i, part in enumerate(slices):
            if not isinstance(part, SliceVariable | dict):
                raise TypeError(f"slices[{i}] must be a SliceVariable, but is {part!r}.")
        super().__init__(learning_rate=0.0, name=name)
        self.inner_optimizer = inner
        self._book = _Book(slices)
        if not any(isinstance(part, dict) for part in slices):
            self._group()

    def _group(self) -> None:
        groups: dict[str, list[SliceVariable]] = {}
        for part in self._book.slices:
            groups.setdefault(_internals.unique_id(part._origin), []).append(part)
        for group in groups.values():
            for first, second in itertools.combinations(group, 2):
                if _overlap(first, second):
                    raise ValueError(
                        f"{first!r} and {second!r} overlap, or may as they move, so some elements "
                        "would be updated twice. Use slices that share no element."
                    )
        self._book.by_weight = groups

    def _var_key(self, variable: Any) -> str:
        return _internals.unique_id(variable)

    def _parts(self, weight: Any) -> list[Any]:
        return self._book.by_weight.get(self._var_key(weight), [weight])

    def build(self, variables: Sequence[Any]) -> None:
        """Builds `inner` for the slices, and for the `variables` that have none."""
        if self.built:
            return
        book, weights = self._book, list(variables)
        if any(isinstance(part, dict) for part in book.slices):
            book.slices = [_revive(s, weights) if isinstance(s, dict) else s for s in book.slices]
            self._group()
        known = set(map(self._var_key, weights))
        for key, (part, *_) in book.by_weight.items():
            if key not in known:
                raise ValueError(
                    f"{part.name} is a slice of {_label(part._origin)}, which the model does not "
                    "train. Make that weight's layer trainable; only the slice will change."
                )
        book.weights = weights
        book.trained = [part for weight in weights for part in self._parts(weight)]
        inherit_exclusions(
            self.inner_optimizer, [v for v in book.trained if not getattr(v, "_moving", None)]
        )
        with _internals.creation_scope():
            self.inner_optimizer.build(book.trained)
            super().build(weights)
            _internals.show_averages(self, self.inner_optimizer)
            book.saved.finish(self, self._fixed())

    def _fixed(self) -> list[Any]:
        return [v for v in self._book.trained if not getattr(v, "_moving", None)]

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Takes gradients for whole weights, and passes on the parts that are trained."""
        weights = self._book.weights if trainable_variables is None else list(trainable_variables)
        if len(grads) != len(weights):
            raise ValueError(f"Got {len(grads)} gradients for {len(weights)} variables.")
        self.build(weights)
        parts, variables = [], []
        for grad, weight in zip(grads, weights, strict=True):
            for part in self._parts(weight):
                parts.append(grad if part is weight or grad is None else _cut(grad, weight, part))
                variables.append(part)
        self.inner_optimizer.apply(parts, variables)

    def apply_gradients(self, grads_and_vars: Any) -> Any:
        """`apply` for pairs of gradient and weight. Returns the number of steps taken."""
        super().apply_gradients(grads_and_vars)
        return self.iterations

    @property
    def variables(self) -> list[keras.Variable]:
        """The state, all of which is the inner optimizer's."""
        return list(self.inner_optimizer.variables)

    @property
    def iterations(self) -> Any:
        """The number of updates so far."""
        return self.inner_optimizer.iterations

    @property
    def learning_rate(self) -> Any:
        """The inner optimizer's learning rate, which callbacks may set."""
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.inner_optimizer.learning_rate = value

    weight_decay = _inner_option("weight_decay")
    clipnorm = _inner_option("clipnorm")
    global_clipnorm = _inner_option("global_clipnorm")
    clipvalue = _inner_option("clipvalue")
    loss_scale_factor = _inner_option("loss_scale_factor")

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Excludes variables, with their slices, from the inner optimizer's weight decay."""
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Any = None) -> None:
        """Ends training, as `fit` does."""
        self.inner_optimizer.finalize_variable_values(self._book.trained)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Sets `variables`."""
        self.inner_optimizer.set_weights(weights)

    def __dir__(self) -> list[str]:
        # Keras saves what it finds here. The inner state goes through `save_own_variables` alone,
        # where its regions are checked before any of it is loaded.
        return [name for name in super().__dir__() if name != "inner_optimizer"]

    def save_own_variables(self, store: Any) -> None:
        """Writes the inner optimizer's state to a Keras file."""
        self._book.saved.save(self, self._fixed(), store)

    def load_own_variables(self, store: Any) -> None:
        """Reads the inner optimizer's state from a Keras file, or raises if it does not fit."""
        self._book.saved.load(self, self._fixed(), store)

    def get_config(self) -> dict[str, Any]:
        """The inner optimizer, and each slice as a region and the position of its weight."""
        positions = {self._var_key(weight): i for i, weight in enumerate(self._book.weights)}

        def describe(part: Any) -> dict[str, Any]:
            if isinstance(part, dict):
                return part
            if part._moving is not None:
                raise ValueError(
                    f"{part.name} is a moving index set, which a .keras file cannot describe. Use "
                    "save_weights or tf.train.Checkpoint."
                )
            return {
                "name": part._name,
                "path": _label(part._origin),
                "position": positions.get(self._var_key(part._origin)),
                "region": part._region.to_config(),
            }

        return {
            "name": self.name,
            "inner": keras.optimizers.serialize(self.inner_optimizer),
            "slices": [describe(part) for part in self._book.slices],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> SliceOptimizer:
        """Undoes `get_config`. The slices are made when the optimizer is built."""
        inner = keras.optimizers.deserialize(config["inner"], custom_objects)
        return cls(inner, config["slices"], config["name"])


def _cut(grad: Any, weight: Any, part: SliceVariable) -> tf.Tensor:
    shape = tuple(weight.shape)
    if isinstance(grad, tf.IndexedSlices) and not hasattr(grad, "piece"):
        rows = Rows.of(grad, shape)
        grad = tf.IndexedSlices(rows.values, _ids.checked(rows.ids, shape[0], part.device))
    elif not isinstance(grad, tf.IndexedSlices):
        grad = tf.convert_to_tensor(grad, dtype_hint=part.dtype)
        if not grad.shape.is_compatible_with(shape):
            raise ValueError(
                f"The gradient has shape {grad.shape}, but {_label(weight)} has {shape}."
            )
    return _gradients.cut(grad, part._view().region)
