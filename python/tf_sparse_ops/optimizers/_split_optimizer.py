"""One optimizer for the embedding tables of a model, and another for the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._gradients import stand_ins
from tf_sparse_ops._gradients.forms import Gradient
from tf_sparse_ops._private import keras_names, tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, TapeGradient, Transform
from tf_sparse_ops._private.keras_names import OptimizerState
from tf_sparse_ops._tables.table import table_of
from tf_sparse_ops._variables import access, replicas
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops.optimizers._base import register
from tf_sparse_ops.optimizers._delegating import Delegating, apply_unless_failed
from tf_sparse_ops.optimizers._features import clipping
from tf_sparse_ops.optimizers._nesting import nested
from tf_sparse_ops.optimizers._saving.continuing import Continues, keeper_of
from tf_sparse_ops.optimizers._step import refusals
from tf_sparse_ops.optimizers._step.inputs import form_of, summed_over_replicas
from tf_sparse_ops.optimizers._step.step import after_checks
from tf_sparse_ops.optimizers._step.trained import target_id, target_of


@register
class SplitOptimizer(Delegating, Continues):
    """Trains the tables of embedding layers with one optimizer, and the rest with another.

    Its `learning_rate` is that of `others`. When a callback sets it, the tables' rate changes by
    the same factor.

    >>> layers = [tso.layers.EmbeddingBag(1000, 8), keras.layers.Dense(1)]
    >>> model = keras.Sequential([keras.Input([3], dtype="int32"), *layers])
    >>> tables, others = tso.optimizers.RowwiseAdagrad(0.1), tso.optimizers.Adam()
    >>> model.compile(tso.optimizers.SplitOptimizer(tables, others), loss="mse")

    Args:
        tables: The optimizer for the table of each of our layers and of each stock `Embedding`.
        others: The optimizer for the rest. Either may be ours or stock.
        global_clipnorm: Scales all gradients alike, so that together their norm is at most this.
        name: The optimizer's name.
    """

    def __init__(
        self,
        tables: Optimizer | str,
        others: Optimizer | str,
        *,
        global_clipnorm: float | None = None,
        name: str | None = None,
    ) -> None:
        tables, others = map(keras.optimizers.get, (tables, others))
        _check_parts(tables, others, global_clipnorm)
        super().__init__(learning_rate=0.0, global_clipnorm=global_clipnorm, name=name)
        self.tables, self.others = tables, others
        # The tables' rate over the others', when that was last not zero. Until then it is -1.
        self._rate_ratio = self.add_variable(
            (), keras.initializers.Constant(-1), "float64", name="rate_ratio"
        )

    @property
    def _inner_optimizers(self) -> list[Optimizer]:
        return [self.tables, self.others]

    def _optimizer_map(self, variable: AnyVariable) -> Optimizer:
        weight = weight_of(variable)
        is_table = table_of(weight) is not None or keras_names.is_stock_table(weight)
        return self.tables if is_table else self.others

    def _split(self, variables: Sequence[AnyVariable]) -> list[tuple[Optimizer, list[int]]]:
        """Each optimizer that has any of `variables`, with their positions."""
        chosen = list(map(self._optimizer_map, variables))
        groups = [
            (one, [i for i, x in enumerate(chosen) if x is one]) for one in self._inner_optimizers
        ]
        return [group for group in groups if group[1]]

    def _var_key(self, variable: AnyVariable) -> str:
        return tf_names.unique_id(variable)

    @property
    def _targets(self) -> Sequence[AnyVariable]:
        return self._listed(self._records.weights if self.built else [])

    def _listed(self, variables: Sequence[AnyVariable]) -> Sequence[AnyVariable]:
        return list({target_id(variable): target_of(variable) for variable in variables}.values())

    def _build_inner(self, variables: list[AnyVariable]) -> None:
        with tf_names.creation_scope():
            for optimizer, places in self._split(variables):
                optimizer.build([variables[i] for i in places])
            keras.optimizers.Optimizer.build(self, self._listed(variables))
        keras_names.show_averages(self, self.tables, self.others)

    def _reset(self, variable: AnyVariable, rows: Ids) -> None:
        keeper_of(self._optimizer_map(variable), variable)._reset(variable, rows)

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[TapeGradient | None],
        trainable_variables: Sequence[AnyVariable] | None = None,
    ) -> None:
        """Gives each optimizer the gradients of its weights. If one is bad, neither steps."""
        if trainable_variables is None and not self.built:
            raise ValueError("Call build(variables) first, or pass the variables to apply.")
        variables = list(
            self._records.weights if trainable_variables is None else trainable_variables
        )
        if len(grads) != len(variables):
            raise ValueError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        if len(grads) == 0:
            return
        refusals.check_overrides(self)
        refusals.check_placement(self, variables)
        self.build(variables)
        given = {i: grad for i, grad in enumerate(grads) if grad is not None}
        if not given:
            raise ValueError("No gradients provided for any variable.")
        forms = {i: form_of(grad, variables[i]) for i, grad in given.items()}
        targets = [target_of(variables[i]) for i in forms]
        checks = [
            check
            for form, target in zip(forms.values(), targets, strict=True)
            for check in form.checks(target.shape, replicas.local(target).device)
        ]
        if self.global_clipnorm:
            scale = self._clipper(list(forms.values()), targets)
            given = {i: stand_ins.scaled(grad, scale) for i, grad in given.items()}
        counter = OptimizerState(self).calls
        with after_checks(self, checks, variables):
            done: list[tf.Tensor] = []
            for optimizer, places in self._split(variables):
                if given.keys() & places:
                    with tf.control_dependencies(done):  # The first may yet refuse the step.
                        own = [variables[i] for i in places]
                        apply_unless_failed(
                            optimizer, optimizer.apply, list(map(given.get, places)), own
                        )
                    done = [replicas.read(OptimizerState(optimizer).calls)]
            if replicas.is_mirrored(counter) or not tf_names.replica_id():
                with tf.control_dependencies(done):
                    replicas.local(counter).assign_add(1, read_value=False)

    def _clipper(self, forms: Sequence[Gradient], targets: Sequence[AnyVariable]) -> Transform:
        _check_parts(self.tables, self.others, self.global_clipnorm)
        forms = summed_over_replicas(forms, targets) if clipping.clips_the_sum() else forms
        _, norms = clipping.with_norms(forms, list(map(access.place_of, targets)))
        limit = self.global_clipnorm * (self.loss_scale_factor or 1)
        return clipping.global_clipper(norms, targets, limit)

    @property
    def variables(self) -> list[keras.Variable]:
        """Two numbers of its own, then the state of `tables`, and then that of `others`."""
        own = [OptimizerState(self).calls, self._rate_ratio]
        return [*own, *self.tables.variables, *self.others.variables]

    @property
    def iterations(self) -> Any:
        """The number of updates so far."""
        calls, steps = OptimizerState(self).calls, self.others.gradient_accumulation_steps
        return calls // steps if steps else calls

    @property
    def learning_rate(self) -> Any:
        """That of `others`. Setting it changes that of `tables` by the same factor."""
        return self.others.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        rates = [one.learning_rate for one in self._inner_optimizers]
        if not all(isinstance(rate, keras.Variable) for rate in rates) or callable(value):
            raise TypeError(
                f"The rate of {self.name} can be set only to a number, and only while neither of "
                "its optimizers has a schedule. Give each of those its own rate when you make it."
            )
        of_tables, of_others = map(float, rates)
        if of_others:
            self._rate_ratio.assign(np.float64(of_tables / of_others))
        elif float(self._rate_ratio) < 0:
            raise ValueError(
                f"{self.others.name} was made with a rate of 0, so no factor can tell the rate of "
                "the tables. Make both optimizers with their full rates."
            )
        self.others.learning_rate = value
        self.tables.learning_rate = float(value) * float(self._rate_ratio)

    @property
    def loss_scale_factor(self) -> float | None:
        """The fixed loss scale of both optimizers."""
        return self.others.loss_scale_factor if "others" in vars(self) else None

    @loss_scale_factor.setter
    def loss_scale_factor(self, value: float | None) -> None:
        for one in self._inner_optimizers if "others" in vars(self) else ():
            one.loss_scale_factor = value

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Excludes variables from the weight decay of both optimizers."""
        self._unload()
        for one in self._inner_optimizers:
            one.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Sequence[AnyVariable] | None = None) -> None:
        """Ends training, as `fit` does."""
        self._check_loaded("finalize", var_list)
        variables = list(self._records.weights if var_list is None else var_list)
        for optimizer, places in self._split(variables) if self.built else ():
            optimizer.finalize_variable_values([variables[i] for i in places])

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Sets `variables`, all or none."""
        shapes = [tuple(variable.shape) for variable in self.variables]
        if [np.shape(value) for value in weights] != shapes:
            raise ValueError(f"{self.name} needs values of the shapes {shapes}. Build it first.")
        for variable, value in zip(self.variables, weights, strict=True):
            variable.assign(value)

    def __dir__(self) -> list[str]:
        # Keras saves what it finds here. The inner state goes through `save_own_variables` alone.
        hidden = ("tables", "others", "_inner_optimizers")
        return [name for name in super().__dir__() if name not in hidden]

    def get_config(self) -> dict[str, Any]:
        """The two optimizers, and the norm."""
        parts = {
            name: keras.optimizers.serialize(getattr(self, name)) for name in ("tables", "others")
        }
        return {"name": self.name, **parts, "global_clipnorm": self.global_clipnorm}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> SplitOptimizer:
        """Undoes `get_config`."""
        parts = [
            keras.optimizers.deserialize(config[name], custom_objects)
            for name in ("tables", "others")
        ]
        return cls(*parts, global_clipnorm=config["global_clipnorm"], name=config["name"])


def _check_parts(tables: Optimizer, others: Optimizer, global_clipnorm: float | None) -> None:
    if tables is None or others is None or tables is others:
        raise ValueError("tables and others must be two different optimizers.")
    for one in (tables, others):
        if nested(one) != [one]:
            raise ValueError(
                f"Put the {type(one).__name__} around the SplitOptimizer, not inside it."
            )
    for option in ("loss_scale_factor", "gradient_accumulation_steps"):
        if len(values := {getattr(one, option) for one in (tables, others)}) > 1:
            raise ValueError(f"tables and others must have the same {option}, but have {values}.")
    if global_clipnorm is not None and not global_clipnorm > 0:
        raise ValueError(f"global_clipnorm = {global_clipnorm!r}, but it must be above 0, or None.")
    if global_clipnorm and others.gradient_accumulation_steps:
        raise ValueError(
            "Each optimizer accumulates its own gradients, so their sums have no common norm. Give "
            "global_clipnorm to each of the two instead."
        )
