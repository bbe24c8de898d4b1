"""Float32 copies of 16-bit slices, in which steps that are too small for 16 bits add up."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable, TapeGradient
from tf_sparse_ops._tables.table import keys_of
from tf_sparse_ops._variables import access, pending, replicas
from tf_sparse_ops._variables.core import SliceCore, default_name, moving_of
from tf_sparse_ops._variables.selections import Selection
from tf_sparse_ops._variables.slice_variable import SliceVariable
from tf_sparse_ops.optimizers._step.trained import slot_prefix

COPY = "_float32_copy"
# Makes a float32 variable that holds some values and has a name.
MakeVariable = Callable[[tf.Tensor, str], AnyVariable]


def needs_copy(part: AnyVariable, *, rounds_stochastically: bool) -> bool:
    """Whether `part` is trained through a copy, given what its optimizer can do by itself.

    Where only some rows change in a step, a copy would make that step cost all of them.
    """
    if tf.as_dtype(part.dtype).size != 2 or moving_of(part) or keys_of(part):
        return False
    is_dense_slice = isinstance(part, SliceCore) and not part._selection.sparse_gradient
    return is_dense_slice or not rounds_stochastically


class Copies:
    """What an inner optimizer trains in place of some slices or weights.

    A weight holds its copy, rounded to nearest. Where it holds anything else, someone has written
    to it, and the copy takes that value before the next step.

    Attributes:
        storage: The variable that stores each copy, by the id of its original.
    """

    def __init__(self, parts: Sequence[AnyVariable] = (), make: MakeVariable | None = None) -> None:
        self.storage: dict[str, AnyVariable] = {}
        self._pairs: dict[str, tuple[AnyVariable, SliceVariable]] = {}
        self._updates = 0  # How many replicas are inside `updating`.
        # SwapEMAWeights writes to what the inner optimizer trains, and means the weights.
        self._work = pending.Work(
            before_write=lambda _: None if self._updates else self._take_writes(),
            after_write=lambda: None if self._updates else self._write_back(),
            owner=self,
        )
        for part in parts:
            assert make is not None
            with replicas.beside(part):
                values = tf.cast(access.read(part), tf.float32)
                variable = make(values, f"{slot_prefix(part)}{COPY}")
            selection = Selection(Region.whole(tuple(part.shape)), original=part)
            name = part._name if isinstance(part, SliceCore) else default_name(part.name)
            self._pairs[tf_names.unique_id(part)] = (
                part,
                SliceVariable(variable, selection, name=name),
            )
            self._work.attach(tf_names.stored(variable))
            self.storage[tf_names.unique_id(part)] = variable

    @property
    def variables(self) -> list[AnyVariable]:
        """The variables that store the copies."""
        return list(self.storage.values())

    def of(self, part: AnyVariable) -> AnyVariable:
        """The copy of `part`, or itself if it has none."""
        pair = None if moving_of(part) else self._pairs.get(tf_names.unique_id(part))
        return part if pair is None else pair[1]

    def widened(
        self, gradients: Sequence[TapeGradient | None], parts: Sequence[AnyVariable]
    ) -> tuple[list[TapeGradient | None], list[AnyVariable]]:
        """What the inner optimizer is given in place of `gradients` and `parts`."""
        shown = list(map(self.of, parts))
        return [
            given if given is None or copy is part else tf.cast(given, tf.float32)
            for given, part, copy in zip(gradients, parts, shown, strict=True)
        ], shown

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """A scope in which the copies change. They start from the weights, which then follow."""
        self._take_writes()
        self._updates += 1
        try:
            yield
        finally:
            self._updates -= 1
        self._write_back()

    def reset(self, part: AnyVariable, rows: Ids) -> None:
        """Gives some rows of the copy of `part` the values of the weight."""
        if (copy := self.of(part)) is not part:
            for replica in replicas.each(part):
                values = tf.cast(access.read(part, rows, replica=replica), tf.float32)
                access.write(copy, values, rows, replica=replica, by=[self])

    def _take_writes(self) -> None:
        for part, copy, replica in self._each():
            weights, old = (access.read(one, replica=replica) for one in (part, copy))
            is_kept = tf.equal(tf.cast(old, weights.dtype), weights)
            values = tf.where(is_kept, old, tf.cast(weights, old.dtype))
            access.write(copy, values, replica=replica, by=[self])

    def _write_back(self) -> None:
        for part, copy, replica in self._each():
            values = tf.cast(access.read(copy, replica=replica), part.dtype)
            access.write(part, values, replica=replica)

    def _each(self) -> Iterator[tuple[AnyVariable, SliceVariable, int]]:
        for part, copy in self._pairs.values():
            # Where replicas share one variable, the first updates it.
            if replicas.is_mirrored(part) or not tf_names.replica_id():
                yield from ((part, copy, replica) for replica in replicas.each(part))
