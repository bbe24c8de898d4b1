"""Trains parts of a tf_keras model's weights under `fit`."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_ops._private import trackables
from tf_sparse_ops._private.aliases import TapeGradient
from tf_sparse_ops._private.keras_names import Store
from tf_sparse_ops._variables.sharded import ShardedSlice
from tf_sparse_ops._variables.slice_variable import SliceVariable
from tf_sparse_ops.optimizers._slices.plan import Plan

try:
    import tf_keras
except ImportError as error:
    raise ImportError(
        "tf_sparse_ops.compat.SliceOptimizer needs the tf_keras package, in TensorFlow's minor "
        "version. With Keras 3, use tf_sparse_ops.optimizers.SliceOptimizer."
    ) from error

# The attributes that are read from the inner optimizer, and set on it.
_OPTIONS = frozenset(
    {"learning_rate", "iterations", "weight_decay", "clipnorm", "clipvalue", "global_clipnorm"}
    | {"use_ema", "ema_momentum", "ema_overwrite_frequency", "jit_compile"}
)
_OTHER_STATE = (
    "The optimizer's state was saved for other slices or other trainable weights, so it does not "
    "fit. Make the same slices, or load the weights into a model that is not compiled."
)


class _Layout(trackables.AutoTrackable):
    """A checkpoint node with an edge that is named after what is trained.

    A restore asks for the saved name before it writes a slot, so other state is refused there.
    """

    def __init__(self, digest: str, iterations: tf.Variable) -> None:
        self.digest, self.refused = digest, False
        self.iterations = iterations  # A restore waits only for nodes that lead to a value.
        setattr(self, f"trains_{digest}", trackables.AutoTrackable())

    def _lookup_dependency(self, name: str, *args: Any) -> Any:
        if name.startswith("trains_") and name != f"trains_{self.digest}":
            self.refused = True
            raise ValueError(_OTHER_STATE)
        return super()._lookup_dependency(name, *args)


@tf_keras.utils.register_keras_serializable(package="tf_sparse_ops", name="CompatSliceOptimizer")
class SliceOptimizer(tf_keras.optimizers.Optimizer):
    """`tf_sparse_ops.optimizers.SliceOptimizer` for models that are built on tf_keras.

    Training resumes through `tf.train.Checkpoint` and `save_weights`. A whole saved model loads
    with `compile=False`.

    >>> import tf_keras
    >>> model = tf_keras.Sequential([tf_keras.layers.Dense(1, None, False, "zeros", input_dim=2)])
    >>> slices = tso.select(model, {"kernel": 1})
    >>> model.compile(tso.compat.SliceOptimizer(tf_keras.optimizers.SGD(0.5), slices), "mse")
    >>> _ = model.train_on_batch(np.ones((1, 2)), np.ones((1, 1)))
    >>> model.get_weights()[0].tolist()
    [[0.0], [1.0]]

    Args:
        inner: A tf_keras optimizer, legacy or not. Its options see the slices as variables.
        slices: `SliceVariable`s of trainable weights. They must not overlap.
        name: The optimizer's name.
        others: With "train", every trainable weight that has no slice is trained whole. With
            "freeze", those get no update and no state, and a graph computes no gradient for them.
    """

    _excluded: tuple[list[tf.Variable], Sequence[str] | None] | None = None

    def __init__(
        self,
        inner: tf_keras.optimizers.Optimizer | tf_keras.optimizers.legacy.Optimizer | str,
        slices: Sequence[SliceVariable | ShardedSlice],
        name: str | None = None,
        *,
        others: str = "train",
    ) -> None:
        inner, plan = _inner(inner), Plan.of(slices, others)
        super().__init__(name or "SliceOptimizer")
        for option in _OPTIONS:  # The base class has set defaults, which would hide the inner ones.
            self.__dict__.pop(option, None)
        self.inner_optimizer, self._plan = inner, plan
        self._iterations = inner.iterations  # Loading a SavedModel expects this edge.

    def _create_iteration_variable(self) -> None:
        """The inner optimizer counts the steps."""

    def __getattribute__(self, name: str) -> Any:
        if name in _OPTIONS and "inner_optimizer" in vars(self):
            return getattr(self.inner_optimizer, name)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIONS and "inner_optimizer" in vars(self):
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def build(self, var_list: Sequence[tf.Variable]) -> None:
        """Builds `inner` for the slices, and for the weights in `var_list` that have none."""
        plan, inner = self._plan, self.inner_optimizer
        if plan.weights:
            return
        if hasattr(self, "_layout") and self._layout.refused:
            raise ValueError(_OTHER_STATE)
        plan = plan.for_weights(var_list)
        facts = [
            (i, part._digest if isinstance(part, SliceVariable) else part.shape.as_list())
            for i, weight in enumerate(var_list)
            for part in plan.parts(weight)
        ]
        with tf.init_scope():
            without_copies = _digest(facts)
            # A checkpoint from before there were float32 copies has 16-bit slots, and goes on so.
            if f"trains_{without_copies}" not in trackables.awaited_edges(self, "_layout"):
                plan.make_copies(_new_variable, lambda _: False)
            digest = _digest([*facts, "float32"]) if plan.copies.variables else without_copies
            layout = _Layout(digest, inner.iterations)
            # The plan is kept even if a restore that waited for `build` raises below.
            self.__dict__.update(_layout=layout, _without_copies=without_copies)
            self._track_trackable(layout, "_layout", overwrite=True)
            if plan.copies.variables:  # A legacy optimizer saves the slots of what is tracked.
                self._copies = [*plan.copies.variables, *plan.shown]
            if self._excluded is not None:
                weights, names = self._excluded
                parts = [plan.copies.of(p) for weight in weights for p in plan.parts(weight)]
                inner.exclude_from_weight_decay([*weights, *parts], names)
            if isinstance(inner, tf_keras.optimizers.Optimizer):
                inner.build(plan.shown)
            else:
                inner._create_all_weights(plan.shown)
        self._plan = plan

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[TapeGradient | None, tf.Variable]],
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        """Takes gradients for whole weights, and passes on the parts that are trained."""
        pairs = list(grads_and_vars)
        weights = [weight for _, weight in pairs]
        self.build(weights)
        gradients, variables, checks = self._plan.cut([given for given, _ in pairs], weights)
        parts = list(zip(*self._plan.copies.widened(gradients, variables), strict=True))
        aggregate = experimental_aggregate_gradients and not skip_gradients_aggregation
        with tf.control_dependencies([tf.group(checks)]), self._plan.copies.updating():
            return self.inner_optimizer.apply_gradients(
                parts, name=name, experimental_aggregate_gradients=aggregate
            )

    @property
    def variables(self) -> list[tf.Variable]:
        """The inner optimizer's state, and then the float32 copies of 16-bit slices."""
        return [*self._inner_variables, *self._plan.copies.variables]

    @property
    def _inner_variables(self) -> list[tf.Variable]:
        variables = self.inner_optimizer.variables
        return variables if isinstance(variables, list) else variables()

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Sets `variables`."""
        count = len(self._inner_variables)
        self.inner_optimizer.set_weights(weights[:count])
        for variable, value in zip(self._plan.copies.variables, weights[count:], strict=False):
            variable.assign(value)

    def exclude_from_weight_decay(
        self, var_list: Sequence[tf.Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Excludes weights, with their slices, from the inner optimizer's weight decay."""
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)
        self.__dict__["_excluded"] = list(var_list or []), var_names

    def finalize_variable_values(self, var_list: Sequence[tf.Variable]) -> None:
        """Ends training, as `fit` does."""
        if isinstance(self.inner_optimizer, tf_keras.optimizers.Optimizer):
            with self._plan.copies.updating():
                self.inner_optimizer.finalize_variable_values(self._plan.shown)

    def _trackable_children(self, *args: Any, **kwargs: Any) -> Any:
        # The base class keeps its first answer, which before `build` lacks the layout.
        return trackables.AutoTrackable._trackable_children(self, *args, **kwargs)

    def __dir__(self) -> list[str]:
        # Keras saves each attribute that is listed here. The inner optimizer is hidden, so that
        # its state is loaded only by `load_own_variables`, which checks it.
        return [name for name in super().__dir__() if name != "inner_optimizer"]

    def save_own_variables(self, store: Store) -> None:
        """Writes the state to a Keras file, with a digest of what it is for."""
        if self._plan.weights:
            super().save_own_variables(store)
            store["layout"] = np.frombuffer(self._layout.digest.encode(), np.uint8)

    def load_own_variables(self, store: Store) -> None:
        """Reads the state from a Keras file."""
        names = set(store.keys())
        if not names:
            return
        if not self._plan.weights:
            raise ValueError(
                "The file holds optimizer state, but the SliceOptimizer is not built. Call "
                "model.optimizer.build(model.trainable_variables) before load_weights."
            )
        digest = np.asarray(store["layout"]).tobytes().decode() if "layout" in names else None
        sizes = {self._without_copies: self._inner_variables, self._layout.digest: self.variables}
        if digest not in sizes or len(names) != len(sizes[digest]) + 1:
            raise ValueError(_OTHER_STATE)
        variables = enumerate(sizes[digest])
        self.set_weights([np.asarray(store[str(i)], v.dtype.as_numpy_dtype) for i, v in variables])

    def get_config(self) -> dict[str, Any]:
        """Enough for the model to be saved and served. It does not describe the slices."""
        return {"name": self.name, "others": self._plan.others}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> SliceOptimizer:
        """Raises, since a config does not describe the slices."""
        raise ValueError(
            "A saved tf_keras model does not describe its SliceOptimizer's slices. Load it with "
            "compile=False. To resume training, use tf.train.Checkpoint or save_weights."
        )


def _digest(facts: Sequence[object]) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _new_variable(values: tf.Tensor, name: str) -> tf.Variable:
    return tf.Variable(values, trainable=False, name=name)


def _inner(inner: Any) -> Any:
    """The tf_keras optimizer that `inner` is or names."""
    kinds = (tf_keras.optimizers.Optimizer, tf_keras.optimizers.legacy.Optimizer)
    if not isinstance(inner, (str, *kinds)):
        raise TypeError(
            f"inner must be a tf_keras optimizer, but is {inner!r}. With Keras 3, use "
            "tf_sparse_ops.optimizers.SliceOptimizer."
        )
    if isinstance(inner, tf_keras.mixed_precision.LossScaleOptimizer):
        raise ValueError("Put the LossScaleOptimizer around the SliceOptimizer, not inside it.")
    return tf_keras.optimizers.get(inner)
