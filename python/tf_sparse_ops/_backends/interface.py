"""What every back end does."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Literal, TypeAlias

import tensorflow as tf

from tf_sparse_ops._backends.bags import BagGradient, Bags
from tf_sparse_ops._backends.key_maps import Admission, KeyMap, Policy
from tf_sparse_ops._backends.linear import Derivatives
from tf_sparse_ops._backends.lookups import Found, Lookup
from tf_sparse_ops._backends.updates import Update
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private.aliases import Op, Transform, Value

WriteMode: TypeAlias = Literal["set", "add", "sub"]
# Is given the start and size of a part, and the total so far. Returns the new total.
PartVisitor: TypeAlias = Callable[[tf.Tensor | int, tf.Tensor, tf.Tensor], tf.Tensor]


class Backend(abc.ABC):
    """One way to turn reads, writes and updates into ops.

    Attributes:
        has_gradients: Whether its ops have registered gradients. Others need `tf.custom_gradient`.
    """

    has_gradients: ClassVar[bool]

    @abc.abstractmethod
    def gather(self, tensor: tf.Tensor, region: Region) -> tf.Tensor:
        """The values of `region` in `tensor`."""

    @abc.abstractmethod
    def scatter(self, values: tf.Tensor, region: Region) -> tf.Tensor:
        """An array of the parent's shape that is zero but for `values`, added at `region`."""

    @abc.abstractmethod
    def read(self, view: View) -> tf.Tensor:
        """The values of `view`."""

    @abc.abstractmethod
    def write(
        self, view: View, value: tf.Tensor, mode: WriteMode = "set", *, repeats_agree: bool = False
    ) -> Op:
        """Sets, adds to or subtracts from `view`.

        Of a repeated id the last value is set. `repeats_agree` promises that they are all equal.
        """

    @abc.abstractmethod
    def write_together(self, views: Sequence[View], values: Sequence[tf.Tensor]) -> Op:
        """Sets each view to values that were computed from all of them. Repeats must agree."""

    @abc.abstractmethod
    def update(self, updates: Sequence[Update]) -> Op:
        """Runs the updates, with the result that they would have one after another."""

    def after_checks(
        self, checks: Sequence[Op], counters: Iterable[tf.Variable], others: Iterable[tf.Variable]
    ) -> contextlib.AbstractContextManager[object]:
        """A scope in which nothing is written unless all `checks` have passed.

        `counters` are the small variables that stock ops write in the scope, and `others` those
        that a back end writes.
        """
        return tf.control_dependencies([tf.group(checks)])

    @abc.abstractmethod
    def preview(self, update: Update) -> tf.Tensor:
        """The values that a catch-up would give its rows. Nothing is written."""

    @abc.abstractmethod
    def sum_bags(self, table: tf.Tensor, ids: Ids, bags: Bags, source: View) -> tf.Tensor:
        """The weighted sum of each bag's rows, in the table's arithmetic type.

        `table` was read from `source`, or is like it.
        """

    @abc.abstractmethod
    def look_up(self, lookups: Sequence[Lookup]) -> list[Found]:
        """Makes the lookups, in as few calls as their devices allow."""

    @abc.abstractmethod
    def bag_norms(self, gradients: Sequence[BagGradient]) -> list[tf.Tensor]:
        """The squared norm of each, as float64. The terms of a repeated id are summed first."""

    @abc.abstractmethod
    def dot_bags(
        self, table: tf.Tensor, ids: Ids, bags: Bags, values: tf.Tensor, source: View
    ) -> tf.Tensor:
        """For each id, the dot product of its row with its bag's row of `values`.

        Those and the result have the table's arithmetic type.
        """

    @abc.abstractmethod
    def find_keys(self, key_map: KeyMap, keys: tf.Tensor) -> tf.Tensor:
        """The row of each of a vector of int64 keys, or -1."""

    @abc.abstractmethod
    def admit_keys(self, key_map: KeyMap, keys: tf.Tensor, policy: Policy) -> Admission:
        """Counts the keys, and gives rows to those that are due."""

    @abc.abstractmethod
    def take_renewed(self, key_map: KeyMap, release: Value, visit: Callable[[Ids], object]) -> None:
        """Shows `visit`, in parts, the rows that have got a new key since the last call."""

    @abc.abstractmethod
    def read_between_writes(
        self, counts: Sequence[View], read: Callable[[], list[tf.Tensor]]
    ) -> list[tf.Tensor]:
        """What `read` gives while no other thread writes.

        Such a writer adds one to a scalar of `counts` before it starts, and again at its end.
        """

    @abc.abstractmethod
    def differentiable(
        self, compute: Transform, source: tf.Tensor, derivatives: Derivatives
    ) -> tf.Tensor:
        """`compute(source)`, which is `gather` or `scatter`, in a form that has a gradient."""

    @abc.abstractmethod
    def differentiable_read(
        self, compute: Callable[[], tf.Tensor], view: View, derivatives: Derivatives
    ) -> tf.Tensor:
        """`compute()`, which is linear in the variable of `view`, with a gradient for that."""

    @abc.abstractmethod
    def run_if(
        self, condition: tf.Tensor, action: Callable[[], object], written: Sequence[View] = ()
    ) -> None:
        """`tf.cond` for an action that writes variables.

        `written` names those that were read earlier in the step, unless the action uses the reads.
        """

    def takes_whole_gradient(self, variable: View) -> bool:
        """Whether an update of `variable` may have a `gradient_sum`, which saves a copy."""
        return False

    @abc.abstractmethod
    def in_parts(self, count: tf.Tensor, usual: tf.Tensor, visit: PartVisitor) -> tf.Tensor:
        """Visits parts that cover `range(count)`, and returns their float64 total.

        A part may reach past `count`. `usual` is a size that seldom falls short of it.
        """

    @abc.abstractmethod
    def after_writes(self, views: Sequence[View]) -> Op:
        """An op that runs once other threads can see all earlier writes of `views`."""

    @abc.abstractmethod
    def check_length(
        self, vector: tf.Tensor, length: int, message: str
    ) -> tf.Operation | tf.Tensor:
        """An op that raises `message` unless `vector` has `length` entries."""
