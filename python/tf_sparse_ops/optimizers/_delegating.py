"""The base of the optimizers that hand their weights on to others, and save those others' state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from tf_sparse_ops._backends import assertions, backend_for
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, TapeGradient
from tf_sparse_ops._private.keras_names import OptimizerState
from tf_sparse_ops._variables import access
from tf_sparse_ops.optimizers._base import FusedOptimizer
from tf_sparse_ops.optimizers._nesting import innermost, nested
from tf_sparse_ops.optimizers._saving.keeping import KeepsState

Gradients = Sequence[TapeGradient | None]


class Delegating(KeepsState):
    """A subclass has `_build_inner` in place of `_build`."""

    def _build_inner(self, variables: list[AnyVariable]) -> None:
        """Builds the inner optimizers, and then this one."""
        raise NotImplementedError

    def _build(self, variables: list[AnyVariable]) -> None:
        unbuilt = [one for one in nested(self) if not one.built]
        self._records.built_here = [(one, len(one._variables)) for one in unbuilt]
        self._build_inner(variables)

    def _unbuild(self) -> None:
        for one, count in self._records.built_here:
            if one is not self and isinstance(one, KeepsState):
                one._unbuild()
            else:
                OptimizerState(one).unbuild(count)

    def _restored(self) -> None:
        for one in innermost(self):
            if isinstance(one, KeepsState):
                one._restored()

    def _renamed(self, saved_paths: Mapping[str, str]) -> None:
        for one in innermost(self):
            if isinstance(one, KeepsState):
                one._renamed(saved_paths)


def apply_unless_failed(
    inner: Optimizer,
    apply: Callable[[Gradients, Sequence[AnyVariable]], object],
    grads: Gradients,
    variables: Sequence[AnyVariable],
) -> None:
    """Calls `apply`, which steps `inner`, so that it writes nothing after a failed check."""
    failed = assertions.failure()
    if failed is None or all(isinstance(one, FusedOptimizer) for one in innermost(inner)):
        apply(grads, variables)
        return

    def in_branch() -> None:  # Keras needs gradients of the graph that it runs in.
        apply([None if grad is None else tf.identity(grad) for grad in grads], variables)

    # A stock optimizer would not look whether a check has failed.
    backend_for().run_if(~failed, in_branch, list(map(access.place_of, variables)))
