"""An embedding table whose rows take the steps of dense Adam only when they are needed."""

from __future__ import annotations

import dataclasses
import functools
import gc
import math
import threading
import weakref
from collections.abc import Sequence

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
from tf_sparse_ops._geometry.sizes import Shape, count_up
from tf_sparse_ops._gradients import recording
from tf_sparse_ops._private import costs, keras_names, tf_names
from tf_sparse_ops._private.aliases import Op, Optimizer, Value
from tf_sparse_ops._tables.history_basis import basis
from tf_sparse_ops._tables.ownership import Ownership
from tf_sparse_ops._variables import access, replicas
from tf_sparse_ops._variables.pending import Work

Settings = tuple[float, float, float]  # beta1, beta2, epsilon
State = dict[str, tf.Tensor]  # The catch-up ops' step, epsilon, history and ratios.
_TO_NEAREST = -1  # In place of a seed of stochastic rounding.
_TRACED_EARLIER = costs.Cost(
    "A function that reads it was traced before the exact optimizer was made. It cannot catch rows "
    "up, so each step must.",
    "Make the optimizer first, or delete that function before the first step.",
)
_DETACHING = threading.Lock()  # Two readers may notice at once that an optimizer has gone.

# The live optimizers that have a `sparse_mode`.
ADAMS: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class ExactRows:
    """The state that a table's lookups share with an optimizer in exact mode.

    A table that no such optimizer takes has no variables here, and its reads have no extra ops.
    But Keras traces a step's lookup before it builds the optimizer. So a read that is traced while
    an exact optimizer waits to be built makes the variables, as stubs that `attach` fills.

    Only the moments are saved, as the optimizer's slots. Saving first brings every row up to date,
    after which the other variables hold nothing that is needed.

    A reader on another thread may catch rows up at any moment. That is safe because a catch-up
    never takes a row back, and because the step and its history are one variable, the *clock*,
    which a step writes last. The clock's last line is `step, epsilon, 0, *ratios`.
    """

    def __init__(self, weight: keras.Variable) -> None:
        self.weight, self._has_stubs = weight, False
        self._settings: Settings | None = None  # Those of the attached optimizer, if there is one.
        self._slots: list[weakref.ref[keras.Variable]] = []
        # The functions that read the table and have no ops to catch rows up, and their models.
        self._plain_readers: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
        self._models: weakref.WeakSet[keras.Model] = weakref.WeakSet()
        self._work = Work(self.catch_up, is_due=self.is_needed, owner=self)
        self._work.attach(weight)

    def _make_stubs(self) -> None:
        if self._has_stubs:
            return

        def stub(value: Value, shape: Shape, dtype: tf.DType = tf.float64) -> tf.Variable:
            return tf.Variable(value, trainable=False, dtype=dtype, shape=shape)

        width, dtype = self.weight.shape[1], arithmetic_type(self.weight.dtype)
        with replicas.beside(self.weight):
            self._m, self._v = (stub(np.zeros([1, width]), (None, width), dtype) for _ in "mv")
            self._row_step = stub([0.0], (None,))
            self._all_current_at = stub(0.0, ())
            self._clock = stub([[0.0, 1.0, 0.0, 1.0]], (None, None))
            self._rounding_seed = stub(_TO_NEAREST, (), tf.int64)
        self._ownership = Ownership(
            self.weight,
            f"Another exact optimizer has been built for {self.weight.path} since this one. A "
            "table can have only one; make a new optimizer.",
        )
        self.counters, self._has_stubs = [self._clock, self._all_current_at], True

    def is_needed(self) -> bool:
        """Whether a read that is made or traced now must be able to catch rows up."""
        with _DETACHING:
            if self._settings is not None and self._ownership.owner() is None:
                with tf_names.creation_scope():  # The optimizer has been garbage-collected.
                    self._detach()
        if self._settings is not None or tf.executing_eagerly():
            return self._settings is not None
        if any(one.sparse_mode == "exact" and not one.built for one in ADAMS):
            self._make_stubs()
            return True
        if not keras_names.in_symbolic_scope():
            self._plain_readers.update(tf_names.enclosing_graphs())
            self._models.update(keras_names.running_models())
        return False

    def attach(
        self,
        owner: Optimizer,
        moments: Sequence[keras.Variable],
        settings: Settings,
        rounding_seed: int | None,
    ) -> None:
        """Makes two slots of `owner` the moments that lookups read."""
        rows, width = self.weight.shape
        # Each step shifts the history and sweeps rows / gaps rows. This makes the two cost alike.
        gaps = max(64, math.isqrt(rows * max(width, 32)) // 16)
        fitted = basis(*map(float, settings[:2]), gaps)
        self._weights = np.pad(fitted.weights, [(0, 0), (3, 0)])  # Lined up with the history.
        history = np.zeros([len(self._weights) + 1, self._weights.shape[1]])
        history[0, :3] = 1
        self._make_stubs()
        step = self._detach()
        for slot, shared in zip(moments, (self._m, self._v), strict=True):
            replicas.assign(shared, replicas.read(slot))
            keras_names.replace_stored(slot, shared)
            self._work.attach(slot)
        self._slots = list(map(weakref.ref, moments))
        replicas.assign(self._row_step, tf.fill([rows], step))
        replicas.assign(
            self._rounding_seed, _TO_NEAREST if rounding_seed is None else rounding_seed
        )
        self._ownership.pass_to(owner)
        self._settings = settings
        last = tf.concat([[step], [settings[2], 0.0, *fitted.ratios]], 0)
        replicas.assign(self._clock, tf.concat([history, [last]], 0))
        if self._plain_readers:
            while self._models:
                keras_names.forget_inference_functions(self._models.pop())
            gc.collect()

    def _detach(self) -> tf.Tensor:
        """Brings all rows up to date, and shrinks the variables to stubs. Returns the step."""
        self._catch_up(None)
        self._settings = None
        step = self._state(0)["step"]
        replicas.assign(self._clock, tf.concat([[step], [1.0, 0.0, 1.0]], 0)[None])
        self._ownership.pass_to(None)
        for reference, shared in zip(self._slots, (self._m, self._v), strict=False):
            if (slot := reference()) is not None:  # Whoever holds a slot keeps its values.
                with replicas.beside(self.weight):
                    values = tf.Variable(replicas.read(shared), trainable=False)
                keras_names.replace_stored(slot, values)
            replicas.assign(shared, tf.zeros([1, shared.shape[1]], shared.dtype))
        self._slots = []
        replicas.assign(self._row_step, [0.0])
        return step

    def check_owner(self, optimizer: Optimizer, settings: Settings) -> list[tf.Operation]:
        """Raises, now or by the ops, unless `optimizer` was attached last and is unchanged."""
        checks = self._ownership.check(optimizer)
        if settings != self._settings:
            raise ValueError(
                "In exact mode the betas and epsilon cannot change after the first step."
            )
        return checks

    def lookup(self, ids: tf.Tensor) -> tf.Tensor:
        """The rows as they are now, with the steps that they missed. Nothing is written."""
        replica = tf_names.replica_id() or 0
        update = self._catch_up_of(Ids(ids), self._state(replica), replica)
        rows = update.variable.at(update.ids)
        if rows.region.padding is not None:
            padded = Ids(rows.region.indices, skips_bad_ids=True)
            update = dataclasses.replace(update, ids=padded)
        values = recording.as_read(rows, lambda: backend_for(rows).preview(update))
        return id_padding.trim(values, rows.region)

    def catch_up(self, region: Region | None = None) -> None:
        """Brings up to date the rows that `region` touches, or every row."""
        if self.is_needed() and not (region and region.is_empty):
            self._catch_up(region)

    def _catch_up(self, region: Region | None) -> None:
        if region is not None and not region.is_static and tf_names.in_vectorized_map():
            region = None  # The map would run the catch-up for its first example alone.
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

        for replica in replicas.each(self.weight):
            # While there are only stubs, XLA drops the branch, and a GPU is not waited for.
            attached = tf.shape(replicas.read(self._clock, replica))[0] > 1
            tf.cond(attached, functools.partial(check, replica), lambda: None)

    def with_catch_up(self, update: Update) -> Update:
        """Makes one pass over memory both catch the rows up and update them."""
        replica, arguments = tf_names.replica_id() or 0, update.rule.arguments
        catch_up = self._catch_up_of(update.ids, self._state(replica), replica)
        decay = float64(0) if update.weight_decay is None else update.weight_decay
        rule = Rule(
            "ExactAdam", catch_up.rule.arguments | arguments | {"shrink": decay * arguments["lr"]}
        )
        return dataclasses.replace(update, rule=rule, slots=catch_up.slots, weight_decay=None)

    def record(self, rule: Rule, decay: tf.Tensor | None) -> None:
        """Records an update in the history, for the rows that it did not reach."""
        lr, *powers = (rule.arguments[x] for x in ("lr", "beta1_power", "beta2_power"))
        step_size = twins.adam_step_size(lr, *powers)
        kept = 1.0 if decay is None else 1 - lr * decay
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
        if self._plain_readers:
            costs.report(self.weight, _TRACED_EARLIER)
            self._catch_up(None)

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
