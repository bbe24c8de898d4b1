"""The optimizers other than Adam. Each names its slots and binds its rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf

from tf_sparse_ops._backends.dtypes import arithmetic_type, float64
from tf_sparse_ops._backends.updates import Rule
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer
from tf_sparse_ops._variables import replicas
from tf_sparse_ops.optimizers._base import FusedOptimizer, register


def betas(optimizer: Optimizer) -> dict[str, tf.Tensor]:
    """The hyperparameters that Adam and its relatives share."""
    values = {"beta1": optimizer.beta_1, "beta2": optimizer.beta_2, "epsilon": optimizer.epsilon}
    return {name: float64(value) for name, value in values.items()}


@register
class SGD(FusedOptimizer, keras.optimizers.SGD):
    """`keras.optimizers.SGD`, fused, and lazy on sparse gradients.

    >>> table = tf.Variable(tf.ones([2, 1]))
    >>> gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([1]))
    >>> tso.optimizers.SGD(0.5).apply([gradient], [table])
    >>> print(table.numpy().round(2).ravel())
    [1.  0.5]

    Args:
        rounding: "stochastic", with which small steps still move a 16-bit variable, or "nearest".
        seed: That of stochastic rounding. None is the same as 0.
        track_changes: Whether `save_delta` writes only the rows that changed since the last delta.
        rate_factors: Maps regular expressions for weights' paths to multiples of the learning rate.
        **kwargs: The arguments of the Keras class, which may also come by position.
    """

    def _slot_names(self) -> Sequence[str]:
        return ["momentum"] if self.momentum else []

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        if not self.momentum:
            return Rule("GradientDescent", {"alpha": lr})
        momentum = float64(self.momentum)
        return Rule(
            "KerasMomentum", {"lr": lr, "momentum": momentum, "use_nesterov": self.nesterov}
        )


@register
class Adamax(FusedOptimizer, keras.optimizers.Adamax):
    """`keras.optimizers.Adamax`, fused, and lazy on sparse gradients.

    >>> table = tf.Variable(tf.ones([2, 1]))
    >>> gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([1]))
    >>> tso.optimizers.Adamax(0.5).apply([gradient], [table])
    >>> print(table.numpy().round(2).ravel())
    [1.  0.5]

    Args:
        rounding: "stochastic", with which small steps still move a 16-bit variable, or "nearest".
        seed: That of stochastic rounding. None is the same as 0.
        track_changes: Whether `save_delta` writes only the rows that changed since the last delta.
        rate_factors: Maps regular expressions for weights' paths to multiples of the learning rate.
        **kwargs: The arguments of the Keras class, which may also come by position.
    """

    def _slot_names(self) -> Sequence[str]:
        return ["momentum", "norm"]

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        shared = betas(self)
        return Rule("AdaMax", {"lr": lr, "beta1_power": shared["beta1"] ** step, **shared})


@register
class Nadam(FusedOptimizer, keras.optimizers.Nadam):
    """`keras.optimizers.Nadam`, fused, and lazy on sparse gradients.

    >>> table = tf.Variable(tf.ones([2, 1]))
    >>> gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([1]))
    >>> tso.optimizers.Nadam(0.5).apply([gradient], [table])
    >>> print(table.numpy().round(2).ravel())
    [1.   0.47]

    Args:
        rounding: "stochastic", with which small steps still move a 16-bit variable, or "nearest".
        seed: That of stochastic rounding. None is the same as 0.
        track_changes: Whether `save_delta` writes only the rows that changed since the last delta.
        rate_factors: Maps regular expressions for weights' paths to multiples of the learning rate.
        **kwargs: The arguments of the Keras class, which may also come by position.
    """

    def _slot_names(self) -> Sequence[str]:
        return ["momentum", "velocity"]

    def _build_slots(self, variables: list[AnyVariable]) -> None:
        # Keras would keep the product in the first variable's dtype, which may have 16 bits.
        keras.optimizers.Optimizer.build(self, variables)
        self.add_optimizer_variables(variables, self._slot_names())
        dtype = arithmetic_type(variables[0].dtype if variables else tf.float32)
        self._mu_product = self.add_variable((), "ones", dtype.name, name="mu_product")

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        shared = betas(self)
        mu, mu_next = (shared["beta1"] * (1 - 0.5 * float64(0.96) ** t) for t in (step, step + 1))
        stored = replicas.local(self._mu_product)
        product = float64(stored) * mu
        stored.assign(tf.cast(product, stored.dtype))
        schedule = {"mu": mu, "mu_next": mu_next, "mu_product": product}
        return Rule(
            "Nadam", {"lr": lr, "beta2_power": shared["beta2"] ** step, **schedule, **shared}
        )


@register
class Adagrad(FusedOptimizer, keras.optimizers.Adagrad):
    """`keras.optimizers.Adagrad`, fused, and lazy on sparse gradients.

    >>> table = tf.Variable(tf.ones([2, 1]))
    >>> gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([1]))
    >>> tso.optimizers.Adagrad(0.5).apply([gradient], [table])
    >>> print(table.numpy().round(2).ravel())
    [1.   0.52]

    Args:
        rounding: "stochastic", with which small steps still move a 16-bit variable, or "nearest".
        seed: That of stochastic rounding. None is the same as 0.
        track_changes: Whether `save_delta` writes only the rows that changed since the last delta.
        rate_factors: Maps regular expressions for weights' paths to multiples of the learning rate.
        **kwargs: The arguments of the Keras class, which may also come by position.
    """

    def _slot_names(self) -> Sequence[str]:
        return ["accumulator"]

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        epsilon = float64(self.epsilon)
        return Rule("AdagradV2", {"lr": lr, "epsilon": epsilon, "epsilon_inside_sqrt": True})


@register
class RowwiseAdagrad(FusedOptimizer, keras.optimizers.Adagrad):
    """Adagrad with one accumulator per row, which sums the mean of the row's squared gradient.

    A row is one position along the first axis, and moves by
    `learning_rate * gradient / (sqrt(accumulator) + epsilon)`, as in FBGEMM.

    >>> table = tf.Variable(tf.ones([2, 1]))
    >>> gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([1]))
    >>> tso.optimizers.RowwiseAdagrad(0.5).apply([gradient], [table])
    >>> print(table.numpy().round(2).ravel())
    [1.   0.52]

    Args:
        rounding: "stochastic", with which small steps still move a 16-bit variable, or "nearest".
        seed: That of stochastic rounding. None is the same as 0.
        track_changes: Whether `save_delta` writes only the rows that changed since the last delta.
        rate_factors: Maps regular expressions for weights' paths to multiples of the learning rate.
        **kwargs: The arguments of Keras's `Adagrad`, which may also come by position.
    """

    def _slot_names(self) -> Sequence[str]:
        return ["accumulator"]

    def _row_slots(self) -> Mapping[str, None]:
        return {"accumulator": None}

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        return Rule("RowwiseAdagrad", {"lr": lr, "epsilon": float64(self.epsilon)})


@register
class Adadelta(FusedOptimizer, keras.optimizers.Adadelta):
    """`keras.optimizers.Adadelta`, fused, and lazy on sparse gradients.

    >>> table = tf.Variable(tf.ones([2, 1]))
    >>> gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([1]))
    >>> tso.optimizers.Adadelta(100.0).apply([gradient], [table])
    >>> print(table.numpy().round(2).ravel())
    [1.   0.86]

    Args:
        rounding: "stochastic", with which small steps still move a 16-bit variable, or "nearest".
        seed: That of stochastic rounding. None is the same as 0.
        track_changes: Whether `save_delta` writes only the rows that changed since the last delta.
        rate_factors: Maps regular expressions for weights' paths to multiples of the learning rate.
        **kwargs: The arguments of the Keras class, which may also come by position.
    """

    def _slot_names(self) -> Sequence[str]:
        return ["accumulated_grad", "accumulated_delta_var"]

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        return Rule(
            "Adadelta", {"lr": lr, "rho": float64(self.rho), "epsilon": float64(self.epsilon)}
        )


@register
class RMSprop(FusedOptimizer, keras.optimizers.RMSprop):
    """`keras.optimizers.RMSprop`, fused, and lazy on sparse gradients.

    >>> table = tf.Variable(tf.ones([2, 1]))
    >>> gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([1]))
    >>> tso.optimizers.RMSprop(0.1).apply([gradient], [table])
    >>> print(table.numpy().round(2).ravel())
    [1.   0.68]

    Args:
        rounding: "stochastic", with which small steps still move a 16-bit variable, or "nearest".
        seed: That of stochastic rounding. None is the same as 0.
        track_changes: Whether `save_delta` writes only the rows that changed since the last delta.
        rate_factors: Maps regular expressions for weights' paths to multiples of the learning rate.
        **kwargs: The arguments of the Keras class, which may also come by position.
    """

    def _slot_names(self) -> Sequence[str]:
        return (
            ["average_gradient"] * self.centered + ["velocity"] + ["momentum"] * (self.momentum > 0)
        )

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        name = "CenteredRMSProp" if self.centered else "RMSProp"
        arguments = {"lr": lr, "rho": float64(self.rho), "epsilon": float64(self.epsilon)}
        if self.momentum > 0:
            return Rule(name, {**arguments, "momentum": float64(self.momentum)})
        return Rule(name + "WithoutMomentum", arguments)


@register
class Ftrl(FusedOptimizer, keras.optimizers.Ftrl):
    """`keras.optimizers.Ftrl`, fused, and lazy on sparse gradients.

    >>> table = tf.Variable(tf.ones([2, 1]))
    >>> gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([1]))
    >>> tso.optimizers.Ftrl(0.5).apply([gradient], [table])
    >>> print(table.numpy().round(2).ravel())
    [1.   0.22]

    Args:
        rounding: "stochastic", with which small steps still move a 16-bit variable, or "nearest".
        seed: That of stochastic rounding. None is the same as 0.
        track_changes: Whether `save_delta` writes only the rows that changed since the last delta.
        rate_factors: Maps regular expressions for weights' paths to multiples of the learning rate.
        **kwargs: The arguments of the Keras class, which may also come by position.
    """

    def _slot_names(self) -> Sequence[str]:
        return ["accumulator", "linear"]

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        arguments = {
            "lr": lr,
            "l1": float64(self.l1_regularization_strength),
            "l2": float64(self.l2_regularization_strength) + float64(self.beta) / (2 * lr),
            "l2_shrinkage": float64(self.l2_shrinkage_regularization_strength),
            "lr_power": float64(self.learning_rate_power),
        }
        return Rule("FtrlV2", arguments)

    def _at_factor(self, rule: Rule, factor: float) -> Rule:
        return self._rule(rule.arguments["lr"] * factor, None)  # The rate is part of `l2` too.


@register
class Lion(FusedOptimizer, keras.optimizers.Lion):
    """`keras.optimizers.Lion`, fused, and lazy on sparse gradients.

    >>> table = tf.Variable(tf.ones([2, 1]))
    >>> gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([1]))
    >>> tso.optimizers.Lion(0.5).apply([gradient], [table])
    >>> print(table.numpy().round(2).ravel())
    [1.  0.5]

    Args:
        rounding: "stochastic", with which small steps still move a 16-bit variable, or "nearest".
        seed: That of stochastic rounding. None is the same as 0.
        track_changes: Whether `save_delta` writes only the rows that changed since the last delta.
        rate_factors: Maps regular expressions for weights' paths to multiples of the learning rate.
        **kwargs: The arguments of the Keras class, which may also come by position.
    """

    def _slot_names(self) -> Sequence[str]:
        return ["momentum"]

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        return Rule(
            "Lion", {"lr": lr, "beta1": float64(self.beta_1), "beta2": float64(self.beta_2)}
        )
