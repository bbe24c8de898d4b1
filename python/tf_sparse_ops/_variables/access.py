"""The one way to read a variable and the one way to write it.

A variable can have deferred work, such as the steps that exact mode still owes its rows. These
functions finish that work for the part in question, so that their callers need not know of it.

Each takes a weight, a slot or a slice, and these optional arguments:

- `ids`: the part that is wanted. None means all of it.
- `replica`: whose copy is meant. None means that of the running replica.
- `by`: the owners of work that the caller does itself, and that is therefore skipped.
"""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._private.aliases import AnyVariable, Op
from tf_sparse_ops._variables import pending, replicas
from tf_sparse_ops._variables.core import SliceCore
from tf_sparse_ops._variables.pending import Owners


def read(
    variable: AnyVariable, ids: Ids | None = None, *, replica: int | None = None, by: Owners = ()
) -> tf.Tensor:
    """The present values, without a gradient."""
    return _backends.read(for_reading(variable, ids, replica=replica, by=by).at(ids))


def write(
    variable: AnyVariable,
    values: tf.Tensor,
    ids: Ids | None = None,
    *,
    replica: int | None = None,
    by: Owners = (),
) -> Op:
    """Sets the values. An id that is repeated must bring the same value each time."""
    view = for_writing(variable, ids, replica=replica, by=by).at(ids)
    return _backends.write(view, values, repeats_agree=True)


def for_reading(
    variable: AnyVariable,
    ids: Ids | Callable[[], Ids] | None = None,
    *,
    replica: int | None = None,
    by: Owners = (),
) -> View:
    """A view of all of `variable`, for an op that reads the part at `ids`.

    Those may be a function, which is called only if there is work to finish.
    """
    return pending.for_reading(*_locate(variable, replica), ids, by)


def for_writing(
    variable: AnyVariable, ids: Ids | None = None, *, replica: int | None = None, by: Owners = ()
) -> View:
    """A view of all of `variable`, for an op that reads and writes the part at `ids`."""
    return pending.for_writing(*_locate(variable, replica), ids, by)


def place_of(variable: AnyVariable, replica: int | None = None) -> View:
    """A view whose values may be out of date. It tells where `variable` is, as to pick a device."""
    return _locate(variable, replica)[1]


def _locate(variable: AnyVariable, replica: int | None) -> tuple[tf.Variable, View]:
    """The plain variable that stores the values, and where they are in it."""
    copy = replicas.local(variable, replica)
    if isinstance(copy, SliceCore):
        return copy._storage, copy._elements()
    return copy, View.of(copy, variable.shape)
