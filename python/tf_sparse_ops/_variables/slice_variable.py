"""`SliceVariable`, and the subclass that it gives for a mirrored parent."""

from __future__ import annotations

import copy
import dataclasses
import functools
from typing import Any

import tensorflow as tf

from tf_sparse_ops._backends.views import View
from tf_sparse_ops._geometry.numpy_keys import Key
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Op, Value
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._variables import stock_ops
from tf_sparse_ops._variables.core import SliceCore, choose, default_name, storage_of
from tf_sparse_ops._variables.methods import VariableMethods
from tf_sparse_ops._variables.protocols import ActsAsResourceVariable
from tf_sparse_ops._variables.sharded import ShardedSlice
from tf_sparse_ops._variables.shares import share_of


class SliceVariable(ActsAsResourceVariable, VariableMethods):
    """A `tf.Variable` that is a view of `parent` and stores nothing.

    Reads, writes and gradients touch the region alone, and optimizers give it state of its size.

    >>> parent = tf.Variable(tf.ones([4, 2]))
    >>> rows = tso.SliceVariable(parent, np.s_[1::2])
    >>> _ = rows.assign_add([[1.0, 1.0], [2.0, 2.0]])
    >>> parent.numpy()[:, 0].tolist()
    [1.0, 2.0, 1.0, 3.0]

    Args:
        parent: A resource variable of numbers or booleans: a `tf.Variable`, a `keras.Variable`, a
            distributed variable or another `SliceVariable`.
        key: Any NumPy key that selects no element twice. None selects everything.
        indices: In place of `key`, the ids to take along `axis`. A variable, or a tensor that is
            computed in a graph, makes a moving index set, which follows its value.
        axis: The axis for `indices`.
        name: The slice's name. By default it is derived from the parent's.
        sparse_gradient: Whether a sparse gradient of the parent, as from a lookup, stays sparse on
            the slice. Our optimizers then change only the rows in it. By default it is made dense.
    """

    @classmethod
    @tf.autograph.experimental.do_not_convert
    def _variable_call(
        cls, parent: AnyVariable = None, *args: Any, **kwargs: Any
    ) -> MirroredSlice | ShardedSlice | None:
        """What TensorFlow calls in place of the constructor. With None, that goes ahead."""
        stored = tf_names.stored(parent) if cls is SliceVariable else None
        if isinstance(stored, tf_names.DistributedVariable):
            return MirroredSlice(parent, *args, **kwargs)
        if isinstance(stored, tf_names.ShardedVariable):
            return ShardedSlice(cls, parent, *args, **kwargs)
        return None

    @tf.autograph.experimental.do_not_convert
    def __init__(
        self,
        parent: AnyVariable,
        key: Key = None,
        *,
        indices: Value | None = None,
        axis: int = 0,
        name: str | None = None,
        sparse_gradient: bool = False,
    ) -> None:
        storage_of(parent)  # This gives a clear error if `parent` is not a variable.
        if share_of(parent):
            raise ValueError(
                f"{label(parent)} is divided among the workers, so a slice would be other rows on "
                "each. Train the whole table, or leave it out of the sharded collection."
            )
        super().__init__(parent, choose(parent, key, indices, axis, sparse_gradient), name)
        stock_ops.install()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(SliceVariable, name=self._name), (self.parent, self._selection)

    def __copy__(self) -> SliceVariable:
        return self  # As for any `tf.Variable`.

    def __deepcopy__(self, memo: dict[int, Any]) -> SliceVariable:
        selection = dataclasses.replace(self._selection, moving=copy.deepcopy(self._moving, memo))
        return SliceVariable(copy.deepcopy(self.parent, memo), selection, name=self._name)

    def __repr__(self) -> str:
        moving = "" if self._moving is None else f" at moving indices on axis {self._moving.axis}"
        return (
            f"<SliceVariable {self.name!r} shape={self.shape} dtype={self.dtype.name}, "
            f"{self._storage.name!r}{self._region}{moving}>"
        )


class MirroredSlice(tf_names.MirroredVariable, SliceVariable):
    """A mirrored variable whose copies are slices. What it lacks comes from the local copy."""

    def __init__(
        self,
        parent: AnyVariable,
        key: Key = None,
        *,
        indices: Value | None = None,
        axis: int = 0,
        name: str | None = None,
        sparse_gradient: bool = False,
    ) -> None:
        storage = storage_of(parent)
        if storage.synchronization == tf.VariableSynchronization.ON_READ:
            raise ValueError(f"{storage.name} is synchronized on read, so it cannot be trained.")
        name = name or default_name(parent.name)
        selection = choose(parent, key, indices, axis, sparse_gradient)
        copies = [SliceVariable(replica, selection, name=name) for replica in storage.values]
        self._parent = selection.parent_for(parent)
        self._number = copies[0]._number
        policy = tf_names.update_policy(storage)
        super().__init__(storage.distribute_strategy, copies, storage.aggregation, policy)
        self._link_from_parent()

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_self_", "__")) or name in ("_values", "_attribute_sentinel"):
            raise AttributeError(name)
        return getattr(self._get_on_device_or_primary(), name)

    def __bool__(self) -> bool:
        return True  # As for any mirrored variable. tf.distribute tests its destinations so.

    def _write(
        self, view: View, value: Value, mode: str, read_value: bool = True
    ) -> SliceCore | Op:
        """The writes that MirroredVariable leaves to us, such as `scatter_nd_add`."""
        copies, in_update = self.values, tf_names.updated_replica() is not None
        if tf_names.replica_id() is not None or in_update:
            if self.aggregation != tf.VariableAggregation.NONE and not in_update:
                raise ValueError(
                    f"{self.name} aggregates writes over replicas, which this one cannot do. Use "
                    "assign, or write outside Strategy.run."
                )
            copies = [self._get_on_device_or_primary()]
        ops = []
        for replica in copies:
            with tf.device(replica.device):
                own = dataclasses.replace(view, handle=replica._storage.handle)
                ops.append(replica._write(own, value, mode, read_value=False))
        return copies[0]._lazy_read(tf.group(ops)) if read_value else tf.group(ops)

    constraint = SliceVariable.constraint
    trainable = SliceVariable.trainable
    __getitem__ = SliceVariable.__getitem__
    __repr__ = SliceVariable.__repr__
    __deepcopy__ = SliceVariable.__deepcopy__
    __copy__ = SliceVariable.__copy__
    __reduce__ = SliceVariable.__reduce__
    # MirroredVariable would save the slice's values as though they were its own.
    _gather_saveables_for_checkpoint = SliceVariable._gather_saveables_for_checkpoint
    _export_to_saved_model_graph = SliceVariable._export_to_saved_model_graph
    _write_object_proto = SliceVariable._write_object_proto
    __tf_tracing_type__ = SliceVariable.__tf_tracing_type__
