"""An embedding table whose rows take the steps of dense Adam only when they are needed."""

from __future__ import annotations

import dataclasses
import functools
import math
import threading
import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends import backend_for, id_ops, id_padding, twins
from tf_sparse_ops._backends.dtypes import arithmetic_type, float64
from tf_sparse_ops._backends.rounding import Rounding
from tf_sparse_ops._backends.updates import Rule, Update
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._geometry.sizes import count_up
from tf_sparse_ops._gradients import recording
from tf_sparse_ops._private import keras_names, tf_names
from tf_sparse_ops._private.aliases import Op, Optimizer, Value
from tf_sparse_ops._tables.history_basis import basis
from tf_sparse_ops._tables.ownership import Ownership
from tf_sparse_ops._tables.table import Table
from tf_sparse_ops._variables import access, replicas
from tf_sparse_ops._variables.pending import Work

Settings = tuple[float, float, float]  # beta1, beta2, epsilon
State = dict[str, tf.Tensor]  # The catch-up ops' step, epsilon, history and ratios.
_TO_NEAREST = -1  # In place of a seed of stochastic rounding.


class ExactTable(Table):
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
        super().__init__(table)
        self._ownership = Ownership(table)
        self._on_owners_death: weakref.finalize[Any, Any] | None = None
        self._settings: Settings | None = None
        self._slots: list[weakref.ref[keras.Variable]] = []
        self._whole_readers: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
        width, dtype = table.shape[1], arithmetic_type(table.dtype)

        def stub(
            value: Value, shape: list[int | None], dtype: tf.DType = tf.float64
        ) -> tf.Variable:
            return tf.Variable(value, trainable=False, dtype=dtype, shape=shape)

        with replicas.beside(table):
            self._m, self._v = (stub(np.zeros([1, width]), [None, width], dtype) for _ in range(2))
            self._row_step, self._all_current_at = stub([0.0], [None]), stub(0.0, [])
            self._clock = stub([[0.0, 1.0, 0.0, 1.0]], [None, None])
            self._rounding_seed = stub(_TO_NEAREST, [], tf.int64)
        self._work = Work(self.catch_up, owner=self)
        for variable in (table, self._m, self._v):
            self._work.attach(variable)

    def check_constraint(self) -> None:
        """Raises if the table has a constraint."""
        if self.weight.constraint is not None:
            raise ValueError(
                f"{self.weight.path} has a constraint, which dense Adam applies to every row on "
                'every step. Remove it, or use sparse_mode="lazy".'
            )

    def check_can_attach(self) -> None:
        """Raises unless exact mode can work on this table."""
        self.check_constraint()
        if any(graph in self._whole_readers for graph in tf_names.enclosing_graphs()):
            raise ValueError(
                f"This function reads {self.weight.path} other than through its layer, as a tied "
                "output head or a regularizer does, and such a read cannot catch rows up. Call the "
                'layer, or use sparse_mode="lazy", which on a dense gradient is dense Adam.'
            )

    def attach(
        self,
        owner: Optimizer,
        m: keras.Variable,
        v: keras.Variable,
        settings: Settings,
        rounding_seed: int | None,
    ) -> None:
        """Makes the slots `m` and `v` of `owner` the moments that lookups read."""
        rows, width = self.weight.shape
        # Each step shifts the history and sweeps rows / gaps rows. This makes the two cost alike.
        gaps = max(64, math.isqrt(rows * max(width, 32)) // 16)
        fitted = basis(*map(float, settings[:2]), gaps)
        self._weights = np.pad(fitted.weights, [(0, 0), (3, 0)])  # Lined up with the history.
        history = np.zeros([len(self._weights) + 1, self._weights.shape[1]])
        history[0, :3] = 1
        with tf_names.creation_scope():
            self.release()
            step = self._state(0)["step"]
            for slot, shared in [(m, self._m), (v, self._v)]:
                replicas.assign(shared, replicas.read(slot))
                keras_names.replace_stored(slot, shared)
                self._work.attach(slot)
            self._slots = [weakref.ref(m), weakref.ref(v)]
            replicas.assign(self._row_step, tf.fill([rows], step))
            last = tf.concat([[step], [settings[2], 0.0, *fitted.ratios]], 0)
            if rounding_seed is not None:
                replicas.assign(self._rounding_seed, rounding_seed)
            self._ownership.pass_to(owner)
            self._settings = settings
            replicas.assign(self._clock, tf.concat([history, [last]], 0))
        self._on_owners_death = weakref.finalize(owner, _release, weakref.ref(self))
        self._on_owners_death.atexit = False

    def release(self) -> None:
        if self._on_owners_death is not None:
            self._on_owners_death.detach()
        self.catch_up()
        step = self._state(0)["step"]
        replicas.assign(self._clock, tf.concat([[step], [1.0, 0.0, 1.0]], 0)[None])
        self._ownership.pass_to(None)
        self._settings = None
        replicas.assign(self._rounding_seed, _TO_NEAREST)
        for reference, shared in zip(self._slots, (self._m, self._v), strict=False):
            if (slot := reference()) is not None:  # Whoever holds a slot keeps its values.
                with replicas.beside(self.weight):
                    keras_names.replace_stored(
                        slot, tf.Variable(replicas.read(shared), trainable=False)
                    )
        self._slots = []
        for shared in (self._m, self._v):
            replicas.assign(shared, tf.zeros([1, shared.shape[1]], shared.dtype))
        replicas.assign(self._row_step, [0.0])

    def check_owner(self, optimizer: Optimizer, settings: Settings) -> list[tf.Operation]:
        """Raises unless `optimizer` is the one that was attached last, and is unchanged.

        Returns the ops that make a traced step raise once another optimizer has taken over.
        """
        message = (
            f"Another exact optimizer has been built for {self.weight.path} since this one. A "
            "table can have only one; make a new optimizer."
        )
        checks = self._ownership.check(optimizer, message)
        if settings != self._settings:
            raise ValueError(
                "In exact mode the betas and epsilon cannot change after the first step."
            )
        return checks

    def lookup(self, ids: tf.Tensor) -> tf.Tensor:
        """The rows as they are now, with the steps that they missed. Nothing is written."""
        replica, _alive = tf_names.replica_id() or 0, self._ownership.owner()
        tf_names.variable_accessed(replicas.local(self.weight))
        update = self._catch_up_of(Ids(ids), self._state(replica), replica)
        rows = update.variable.at(update.ids)
        if rows.region.padding is not None:
            padded = Ids(rows.region.indices, skips_bad_ids=True)
            update = dataclasses.replace(update, ids=padded)
        values = recording.as_read(rows, lambda: backend_for(rows).preview(update))
        return id_padding.trim(values, rows.region)

    def flush(self) -> None:
        self.catch_up()

    def catch_up(self, region: Region | None = None) -> None:
        """Brings up to date the rows that `region` touches, or every row."""
        _alive = self._ownership.owner()  # Its death would free the state that is being used.
        if region is not None and not region.is_static and tf_names.in_vectorized_map():
            region = None  # The map would run the catch-up for its first example alone.
        if self._settings is None and region is None:
            self._whole_readers.update(tf_names.enclosing_graphs())
        if (self._settings is None and tf.executing_eagerly()) or (region and region.is_empty):
            return

        ids = None if region is None else Ids(id_ops.rows_of(region), skips_bad_ids=True)

        def advance(replica: int) -> None:
            clock = replicas.read(self._clock, replica)
            if ids is not None:
                self._advance(ids, clock, replica)
                return
            every_row = Ids(count_up(self.weight.shape[0]))
            with tf.control_dependencies([self._advance(every_row, clock, replica)]):
                replicas.local(self._all_current_at, replica).assign(_unpack(clock)["step"])

        def check(replica: int) -> None:
            if ids is not None and id_ops.has_gpu():  # To ask first would wait for it.
                advance(replica)
                return
            behind = replicas.read(self._all_current_at, replica) < self._state(replica)["step"]
            table = access.place_of(self.weight, replica)
            backend_for(table).run_if(behind, functools.partial(advance, replica), [table])

        is_likely_idle = ids is not None and self._settings is None
        for replica in replicas.each(self.weight):
            if is_likely_idle and backend_for(access.place_of(self.weight, replica)).idles_cheaply:
                advance(replica)
                continue
            # While there are only stubs, XLA drops the branch, and a GPU is not waited for.
            attached = tf.shape(replicas.read(self._clock, replica))[0] > 1
            tf.cond(attached, functools.partial(check, replica), lambda: None)

    def before_update(self, update: Update) -> Update:
        """Makes one pass over memory both catch the rows up and update them."""
        replica, arguments = tf_names.replica_id() or 0, update.rule.arguments
        catch_up = self._catch_up_of(update.ids, self._state(replica), replica)
        decay = float64(0) if update.weight_decay is None else update.weight_decay
        rule = Rule(
            "ExactAdam", catch_up.rule.arguments | arguments | {"shrink": decay * arguments["lr"]}
        )
        return dataclasses.replace(update, rule=rule, slots=catch_up.slots, weight_decay=None)

    def after_update(self, update: Update) -> None:
        """Records the step in the history, for the rows that it did not reach."""
        lr, *powers = (update.rule.arguments[x] for x in ("lr", "beta1_power", "beta2_power"))
        step_size = twins.adam_step_size(lr, *powers)
        kept = 1.0 if update.weight_decay is None else 1 - lr * update.weight_decay
        assert self._settings is not None
        gaps, terms = len(self._weights), self._weights.shape[1] - 3
        rows, replica = self.weight.shape[0], tf_names.replica_id() or 0
        clock = tf.reshape(replicas.read(self._clock), [gaps + 2, 3 + terms])

        # No row may fall further behind than the history reaches, so each step sweeps a few.
        count = -(-rows // gaps)
        ids = (tf.cast(clock[-1, 0], tf.int64) * count + count_up(count)) % rows
        swept = self._advance(Ids(ids), clock, replica)

        is_weight = np.array([1.0, 0, 0] + [1] * terms)
        factors = kept * is_weight + np.array([0, *self._settings[:2]] + [0] * terms)
        older = clock[:-2] * factors + step_size * self._weights
        last = clock[-1:] + np.eye(1, 3 + terms)
        with tf.control_dependencies([swept]):
            replicas.local(self._clock).assign(tf.concat([clock[:1], older, last], 0))

    def _catch_up_of(self, ids: Ids | None, state: State, replica: int) -> Update:
        shape = tuple(self.weight.shape)
        table, *slots = (
            View.of(replicas.local(v, replica), shape) for v in (self.weight, self._m, self._v)
        )
        slots.append(View.of(replicas.local(self._row_step, replica), shape[:1]))
        return Update(Rule("AdamCatchUp", state), table, slots, ids=ids)

    def _advance(self, ids: Ids, clock: tf.Tensor, replica: int) -> Op:
        state = _unpack(clock)  # A graph drops this, if a kernel takes the clock whole.
        update = dataclasses.replace(self._catch_up_of(ids, state, replica), clock=clock)
        if update.variable.dtype.size > 2:
            return tf.group(_backends.update([update]))
        # This may be traced before it is known how the optimizer rounds. So there is an update for
        # each way, and the one that does not apply is given no rows.
        seed = replicas.read(self._rounding_seed, replica)
        rounding = Rounding(tf.cast(state["step"], tf.int64) + seed, 0)
        updates = [
            dataclasses.replace(
                update,
                ids=Ids(tf.where(applies, ids.values, -tf.ones_like(ids.values)), 0, True),
                rounding=way,
            )
            for applies, way in [(seed < 0, None), (seed >= 0, rounding)]
        ]
        return tf.group(_backends.update(updates))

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
        thread = threading.Thread(target=table.release)
        thread.start()
        thread.join()
