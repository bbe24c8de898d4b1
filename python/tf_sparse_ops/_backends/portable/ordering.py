"""Makes the writes of a variable follow its reads.

XLA writes an array in place only if the write depends on every read of it. Otherwise it copies the
whole array first. Control dependencies do not reach XLA, so these are dependencies of data.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_sparse_ops._backends.views import View
from tf_sparse_ops._private import tf_names, versions
from tf_sparse_ops._private.xla_names import gen_xla_ops


def _reads() -> dict[int, list[tf.Tensor]]:
    """The reads in the graph being traced that no write follows yet, by their handle."""
    return tf_names.kept_by_graph("reads")


def note_read(view: View, values: tf.Tensor) -> tf.Tensor:
    """Remembers that `values` were computed from the variable of `view`, and returns them."""
    _reads().setdefault(tf_names.tensor_id(view.handle), []).append(values)
    return values


def take_reads(views: Iterable[View]) -> list[tf.Tensor]:
    """The reads that a write of `views` must follow. The caller sees to it that it does."""
    reads = _reads()
    return [read for view in views for read in reads.pop(tf_names.tensor_id(view.handle), [])]


def reads_so_far(views: Iterable[View]) -> list[tf.Tensor]:
    """The same for a write that may not run, with the reads of the graphs around this one."""
    graphs = [tf_names.kept_by_graph("reads", graph) for graph in tf_names.enclosing_graphs()]
    keys = [tf_names.tensor_id(view.handle) for view in views]
    return [read for reads in graphs for key in keys for read in reads.get(key, [])]


def false_after(reads: Sequence[tf.Tensor]) -> tf.Tensor:
    """A False that XLA cannot compute without `reads`."""
    scalars = (tf.reduce_any(_false_like(read)) for read in reads)
    return functools.reduce(tf.logical_or, scalars, tf.constant(False))


def _false_like(read: tf.Tensor) -> tf.Tensor:
    read = tf.math.real(read)
    return (read < 0) & (read > 1)


def barrier_works(count: int) -> bool:
    """Whether a barrier makes `count` new values follow all reads that any was computed from.

    It does nothing for a single value, which need not depend on the read of its old one.
    """
    return count > 1 and not versions.XLA_DROPS_BARRIERS_EARLY


def barrier(values: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """`values`, none of which is available before all are."""
    return gen_xla_ops.xla_optimization_barrier(list(values))


def after(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    """`new`, each element of which depends on that of `old`."""
    return tf.where(_false_like(old), old, tf.cast(new, old.dtype))
