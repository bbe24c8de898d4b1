"""An embedding table whose rows take the steps of dense Adam only when they are needed."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import id_ops, id_padding
from tf_sparse_ops._backends.portable import twins, windows
from tf_sparse_ops._backends.updates import Rows, write_all
from tf_sparse_ops._backends.views import View, arithmetic_type, widen
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._gradients import recording
from tf_sparse_ops._private import keras_names, library, tf_names, xla_names
from tf_sparse_ops._tables.history_basis import basis
from tf_sparse_ops._variables import replicas
from tf_sparse_ops._variables.pending import Work

Settings = tuple[float, float, float]  # beta1, beta2, epsilon
State = dict[str, tf.Tensor]  # The catch-up ops' step, epsilon, history and ratios.


def table_of(variable: Any) -> ExactTable | None:
    """The state of `variable`, if it is the table of one of our Embedding layers."""
    return vars(variable).get("exact_table")


class ExactTable:
    """The state that a lookup and an exact optimizer share.

    Its variables exist from the start, as stubs of unknown shape that `attach` fills. So a function
    that was traced before the optimizer was built catches rows up all the same.

    Only `m` and `v` are saved, as the optimizer's slots. Saving first brings every row up to date,
    after which the rest says nothing.

    A reader on another thread may catch rows up at any moment. That is safe because the step and
    its history are one variable, `_clock`, which advances after all else that a step writes, and
    because a catch-up never takes a row back. The clock's last line is `step, epsilon, 0, *ratios`.
    """

    def __init__(self, table: keras.Variable) -> None:
        self._table = table
        self._owner: Callable[[], Any] = lambda: None
        self._on_owners_death: weakref.finalize[Any, Any] | None = None
        self._owner_count = 1
        self._settings: Settings | None = None
        self._slots: list[weakref.ref[keras.Variable]] = []
        self._whole_readers: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
        # The names of the rows looked up under XLA, which a catch-up has to follow.
        self._lookups: weakref.WeakKeyDictionary[tf.Graph, list[str]] = weakref.WeakKeyDictionary()
        width, dtype = table.shape[1], arithmetic_type(table.dtype)

        def stub(value: Any, shape: Any, dtype: tf.DType = tf.float64) -> tf.Variable:
            return tf.Variable(value, trainable=False, dtype=dtype, shape=shape)

        with replicas.beside(table):
            self._m, self._v = (stub(np.zeros([1, width]), [None, width], dtype) for _ in range(2))
            self._row_step, self._all_current_at = stub([0.0], [None]), stub(0.0, [])
            self._owners = stub([0.0], [None])  # Its length counts the optimizers that came.
            self._clock = stub([[0.0, 1.0, 0.0, 1.0]], [None, None])
        self._work = Work(self.catch_up)
        for variable in (table, self._m, self._v):
            self._work.attach(variable)
        table.exact_table = self

    def check_constraint(self) -> None:
        """Raises if the table has a constraint."""
        if self._table.constraint is not None:
            raise ValueError(
                f"{self._table.path} has a constraint, which dense Adam applies to every row on "
                'every step. Remove it, or use sparse_mode="lazy".'
            )

    def check_can_attach(self) -> None:
        """Raises unless exact mode can work on this table."""
        self.check_constraint()
        if any(graph in self._whole_readers for graph in tf_names.enclosing_graphs()):
            raise ValueError(
                f"This function reads {self._table.path} other than through its layer, as a tied "
                "output head or a regularizer does, and such a read cannot catch rows up. Call the "
                'layer, or use sparse_mode="lazy", which on a dense gradient is dense Adam.'
            )

    def attach(self, owner: Any, m: keras.Variable, v: keras.Variable, settings: Settings) -> None:
        """Makes the slots `m` and `v` of `owner` the moments that lookups read."""
        rows = self._table.shape[0]
        # Each step shifts the history and sweeps rows / gaps rows. This keeps both small.
        fitted = basis(*map(float, settings[:2]), max(32, int(4 * math.sqrt(rows))))
        self._weights = np.pad(fitted.weights, [(0, 0), (3, 0)])  # Lined up with the history.
        history = np.zeros([len(self._weights) + 1, self._weights.shape[1]])
        history[0, :3] = 1
        with tf_names.creation_scope():
            step = self._detach()
            for slot, shared in [(m, self._m), (v, self._v)]:
                _assign(shared, replicas.read(slot))
                keras_names.replace_stored(slot, shared)
                self._work.attach(slot)
            self._slots = [weakref.ref(m), weakref.ref(v)]
            _assign(self._row_step, tf.fill([rows], step))
            last = tf.concat([[step], [settings[2], 0.0, *fitted.ratios]], 0)
            self._owner, self._settings = weakref.ref(owner), settings
            _assign(self._clock, tf.concat([history, [last]], 0))
        self._on_owners_death = weakref.finalize(owner, _release, weakref.ref(self))
        self._on_owners_death.atexit = False

    def _detach(self) -> tf.Tensor:
        """Finishes what the last optimizer deferred, frees its state, and returns the step."""
        if self._on_owners_death is not None:
            self._on_owners_death.detach()
        self.catch_up()
        step = self._state(0)["step"]
        _assign(self._clock, tf.concat([[step], [1.0, 0.0, 1.0]], 0)[None])
        self._owner, self._settings = lambda: None, None
        self._owner_count += 1
        _assign(self._owners, np.zeros(self._owner_count))
        for reference, shared in zip(self._slots, (self._m, self._v), strict=False):
            if (slot := reference()) is not None:  # Whoever holds a slot keeps its values.
                with replicas.beside(self._table):
                    keras_names.replace_stored(
                        slot, tf.Variable(replicas.read(shared), trainable=False)
                    )
        self._slots = []
        for shared in (self._m, self._v):
            _assign(shared, tf.zeros([1, shared.shape[1]], shared.dtype))
        _assign(self._row_step, [0.0])
        return step

    def check_owner(self, optimizer: Any, settings: Settings) -> list[Any]:
        """Raises unless `optimizer` is the one that was attached last, and is unchanged.

        Returns the ops that make a traced step raise once another optimizer has taken over.
        """
        message = (
            f"Another exact optimizer has been built for {self._table.path} since this one. A "
            "table can have only one; make a new optimizer."
        )
        if self._owner() is not optimizer:
            raise ValueError(message)
        if settings != self._settings:
            raise ValueError(
                "In exact mode the betas and epsilon cannot change after the first step."
            )
        if tf.executing_eagerly():
            return []
        tf_names.keep_with_graph(optimizer)  # Its state is freed when it dies.
        owners = replicas.read(self._owners)
        if xla_names.in_xla():  # It drops assertions, but compiles anew for another shape.
            name = "another_exact_optimizer_has_been_built_for_this_table"
            return [tf.ensure_shape(owners, [self._owner_count], name=name)]
        unchanged = tf.equal(tf.size(owners), self._owner_count)
        with tf.device("/CPU:0"):  # A GPU cannot hold the message.
            return [tf.raw_ops.Assert(condition=unchanged, data=[message])]

    def lookup(self, ids: tf.Tensor) -> tf.Tensor:
        """The rows at a vector of `ids` as they are now. Nothing is written."""
        replica, _alive = tf_names.replica_id() or 0, self._owner()
        tf_names.variable_accessed(replicas.local(self._table))
        views = self._views(replica, ids)
        table = views[0]
        if not xla_names.in_xla():
            read = library.load().resource_slice_read_adam_catch_up
            inputs = _op_inputs(views, self._state(replica))
            return recording.as_read(table, functools.partial(read, **inputs))

        def compute(parent: tf.Tensor) -> tf.Tensor:
            rows = _caught_up(windows.gather(parent, table.region), views, self._state(replica))[0]
            return tf.cast(rows, table.dtype)

        rows = recording.with_read_gradient(table.read_parent(), table.region, compute)
        self._lookups.setdefault(rows.graph, []).append(rows.name)
        return id_padding.trim(rows, table.region)

    def catch_up(self, region: Region | None = None) -> None:
        """Brings up to date the rows that `region` touches, or every row."""
        _alive = self._owner()  # Its death would free the state that is being used.
        if self._settings is None and region is None:
            self._whole_readers.update(tf_names.enclosing_graphs())
        if (self._settings is None and tf.executing_eagerly()) or (region and region.is_empty):
            return
        waits = self._waits()

        def advance(replica: int) -> None:
            state = self._state(replica)
            if region is not None:
                _advance(self._views(replica, id_ops.rows_of(region), padded=True), state)
                return
            # The graph may run with only stubs, or after them. Under XLA only ids fit the stubs.
            ids = tf.range(self._table.shape[0], dtype=tf.int64) if xla_names.in_xla() else None
            with tf.control_dependencies([_advance(self._views(replica, ids), state)]):
                replicas.local(self._all_current_at, replica).assign(state["step"])

        def check(replica: int) -> None:
            behind = replicas.read(self._all_current_at, replica) < self._state(replica)["step"]
            behind = functools.reduce(tf.logical_or, waits, behind)
            windows.run_if(behind, functools.partial(advance, replica))

        for replica in replicas.each(self._table):
            # While there are only stubs, XLA drops the branch, and a GPU is not waited for.
            attached = tf.shape(replicas.read(self._clock, replica))[0] > 1
            tf.cond(attached, functools.partial(check, replica), lambda: None)

    def _waits(self) -> list[tf.Tensor]:
        """A False for each lookup under XLA so far. A write that uses it follows that lookup."""
        graph = next(tf_names.enclosing_graphs(), None)
        if graph is None:
            return []
        lookups = map(graph.get_tensor_by_name, self._lookups.get(graph, []))
        return [tf.reduce_any(windows.never(rows)) for rows in lookups]

    def begin_step(self, rows: Rows) -> None:
        """Brings `rows` up to date, and counts them as having taken the step that follows."""
        replica = tf_names.replica_id() or 0
        ids = rows.ids
        for wait in self._waits():
            ids = tf.where(wait, tf.zeros_like(ids), ids)
        views = self._views(replica, ids, padded=rows.padded)
        state = self._state(replica)
        # With the history one line longer, a catch-up to the next step does just that.
        history = tf.concat([state["history"][:1], state["history"]], 0)
        _advance(views, state | {"step": state["step"] + 1, "history": history})

    def end_step(self, step_size: tf.Tensor, kept: tf.Tensor) -> None:
        """Records a step that multiplied weights by `kept` and then moved them by `step_size`."""
        assert self._settings is not None
        gaps, terms = len(self._weights), self._weights.shape[1] - 3
        rows, replica = self._table.shape[0], tf_names.replica_id() or 0
        clock = tf.reshape(replicas.read(self._clock), [gaps + 2, 3 + terms])
        state = _unpack(clock)

        # No row may fall further behind than the history reaches, so each step sweeps a few.
        count = -(-rows // gaps)
        ids = (tf.cast(state["step"], tf.int64) * count + tf.range(count, dtype=tf.int64)) % rows
        swept = _advance(self._views(replica, ids), state)

        is_weight = np.array([1.0, 0, 0] + [1] * terms)
        factors = kept * is_weight + np.array([0, *self._settings[:2]] + [0] * terms)
        older = clock[:-2] * factors + step_size * self._weights
        last = clock[-1:] + np.eye(1, 3 + terms)
        with tf.control_dependencies([swept]):
            replicas.local(self._clock).assign(tf.concat([clock[:1], older, last], 0))

    def _views(
        self, replica: int, ids: tf.Tensor | None = None, padded: bool = False
    ) -> list[View]:
        shape = tuple(self._table.shape)
        views = [replicas.view(v, replica, shape) for v in (self._table, self._m, self._v)]
        views.append(replicas.view(self._row_step, replica, shape[:1]))
        return views if ids is None else [view.take(ids, padded=padded) for view in views]

    def _state(self, replica: int) -> State:
        return _unpack(replicas.read(self._clock, replica))


def _unpack(clock: tf.Tensor) -> State:
    last = clock[-1]
    return {"step": last[0], "epsilon": last[1], "history": clock[:-1], "ratios": last[3:]}


def _release(reference: weakref.ref[ExactTable]) -> None:
    """Frees the state of a dead optimizer.

    The garbage collector may call this in the midst of tracing or of `Strategy.run`. A new thread
    is in neither.
    """
    if (table := reference()) is not None:
        thread = threading.Thread(target=table._detach)
        thread.start()
        thread.join()


def _op_inputs(views: list[View], state: State) -> dict[str, Any]:
    names = ("var", "m", "v", "row_step", "begin", "end", "strides", "indices")
    tensors = [*(view.handle for view in views), *views[0].region_inputs()]
    inputs = dict(zip(names, tensors, strict=True))
    return {**inputs, **state, "dtype": views[0].dtype, **views[0].region.attrs}


def _advance(views: list[View], state: State) -> Any:
    if not xla_names.in_xla():
        return tf.group(library.load().resource_slice_adam_catch_up(**_op_inputs(views, state)))
    values = _caught_up(views[0].read(), views, state)
    return write_all(views, [*values, tf.maximum(views[3].read(), state["step"])])


def _caught_up(rows: tf.Tensor, views: list[View], state: State) -> Any:
    """The lowering of the catch-up. With stubs, gathers clamp to their one row of zeros."""
    m, v, row_step = (view.read() for view in views[1:])
    unchanged = tf.cast(tf.range(tf.shape(state["history"])[1]) < 3, tf.float64)[None]
    history = tf.concat([unchanged, state["history"][1:]], 0)
    lines = tf.gather(history, tf.cast(tf.nn.relu(state["step"] - row_step), tf.int64))
    return twins.adam_catch_up(widen(rows), m, v, lines, state["ratios"], state["epsilon"])


def _assign(variable: tf.Variable, value: Any) -> None:
    for replica in replicas.each(variable):
        replicas.local(variable, replica).assign(value)
