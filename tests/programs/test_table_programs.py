"""Random programs on our layers give the results of NumPy, and keyed tables those of a dict."""

import copy
import functools

import hypothesis
import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import stateful
from keyed_table import KeyedTable, NoRoomError
from lazy_optimizer import LazyOptimizer, State
from machine import MODES, ROUTES, SEEDS, Machine, drawn_by, in_mode, one_of, run
from support import assert_close, random
from table_recipes import (
    BAGS,
    FIRST_VALUE,
    FIXED,
    KEYS,
    MOVING,
    ROWS,
    WIDTH,
    Batch,
    Table,
    Training,
)

import tf_sparse_ops as tso

TOLERANCE = 2e-5
WRITERS = ["assign", "set_weights", "slice", "plain variable", "our optimizer", "stock optimizer"]


def assert_rounded(actual, exact, *, stochastically=False):
    """A 16-bit number must be the nearest to the exact one, or else one of its two neighbours."""
    if actual.dtype.itemsize > 2:
        assert_close(actual, exact, TOLERANCE)
        return
    spacing = np.ldexp(float(ml_dtypes.finfo(actual.dtype).eps), np.frexp(exact)[1] - 1)
    allowed = spacing * (exact % spacing != 0) * (1 if stochastically else 0.5) + TOLERANCE
    np.testing.assert_array_less(np.abs(actual.astype(np.float64) - exact), allowed)


def weights_of(model):
    """The table's shards, and then the head's kernel."""
    layers = map(model.get_layer, ("table", "head"))
    return [w for layer in layers for w in layer.weights if w.name in ("embeddings", "kernel")]


class TablePrograms(Machine):
    """`self.values` is what the weights must hold, and `self.keys` says which key has which row."""

    keys = None

    @stateful.initialize(table=drawn_by(Table.draw), choose=drawn_by(lambda c: c), seed=SEEDS)
    def start(self, table, choose, seed):
        self.table, self.make_model, self.model = table, table.make_model, table.make_model()
        self.moving_ids = tf.Variable([0, 1, 2], dtype=tf.int64, trainable=False)
        if table.is_keyed:
            names = ("capacity", "evict", "min_count", "mask_zero")
            self.keys = KeyedTable(*map(table.arguments.get, names))
        else:
            for i, weight in enumerate(self.weights):
                weight.assign(random(weight.shape, i))
        self.values = [weight.numpy().astype(np.float64) for weight in self.weights]
        self.new_optimizer(choose)
        if self.tracks_changes and choose([False, True]):
            self.ship_a_delta()
        self.train(seed, 2)

    @property
    def layer(self):
        return self.model.get_layer("table")

    @property
    def weights(self):
        return weights_of(self.model)

    def compile(self, model):
        optimizer, self.part = self.training.make_optimizer(weights_of(model)[0], self.moving_ids)
        model.compile(optimizer)

    @stateful.rule(choose=drawn_by(lambda c: c))
    def new_optimizer(self, choose):
        self.training = training = Training.draw(choose, self.table)
        hypothesis.note(f"# {training}")
        self.compile(self.model)
        self.tracks_changes, self.serving, self.steps = training.tracks_changes, None, {}
        states = []
        for i, values in enumerate(self.values):
            trained = np.zeros(values.shape, bool)
            trained[FIXED.get(training.part, ...) if i == 0 else ...] = True
            is_dense_slice = i == 0 and training.part in ("rows", "columns")
            states.append(State(values, trained, is_dense_slice or training.kind == "stock"))
        self.expected = LazyOptimizer(training.rule, training.options, states, self.store)

    def store(self, i, exact, *, stochastically=False):
        """Sets what weight `i` must hold. Of a 16-bit one, it checks and adopts the rounding."""
        if self.weights[i].dtype != "float32":
            actual = self.weights[i].numpy()
            stochastically |= not self.expected.states[i].has_copy
            assert_rounded(actual, exact, stochastically=stochastically)
            exact = actual
        self.values[i][...] = exact

    def rows_of(self, ids):
        if self.keys:
            return np.array([self.keys.rows.get(key, -1) for key in ids.tolist()])
        return np.where((ids == 0) & self.table.arguments.get("mask_zero", False), -1, ids)

    def renew(self, rows, values):
        self.values[0][rows] = values
        self.expected.states[0].reset(rows)

    # Training.

    def step(self, batch, divisors=1):
        """One step of the model. The divisors in the loss cancel those of a mean."""
        model, training = self.model, self.training
        collection = tso.layers.EmbeddingCollection({"ids": self.layer})

        def step(inputs, slopes, head_slopes):
            with tf.GradientTape() as tape:
                arguments = {"training": True} if self.keys else {}
                if training.in_collection:
                    result = collection(*({"ids": x} for x in inputs), **arguments)["ids"]
                else:
                    result = model.get_layer("table")(*inputs, **arguments)
                loss = tf.reduce_sum(tf.cast(result, tf.float32) * slopes)
                loss += tf.reduce_sum(model.get_layer("head")(tf.eye(BAGS)) * head_slopes)
                loss = model.optimizer.scale_loss(loss)
            gradients = tape.gradient(loss, model.trainable_weights)
            if training.densifies:
                gradients = list(map(tf.convert_to_tensor, gradients))
            model.optimizer.apply(gradients, model.trainable_weights)
            return result

        trainable = tuple(layer.trainable for layer in model.layers)
        traced = self.steps.setdefault(trainable, in_mode(training.mode, step))
        self.moving_ids.assign(batch.moving_ids)
        slopes = [tf.constant(x, tf.float32) for x in (batch.slopes * divisors, batch.head_slopes)]
        return traced(batch.inputs(), *slopes).numpy()

    def gradients(self, batch, rows):
        """The gradient of each trainable weight, with the elements that a step must touch."""
        table, counts = np.zeros_like(np.concatenate(self.values[:-1])), rows >= 0
        np.add.at(table, rows[counts], (batch.weights[:, None] * batch.slopes[batch.bags])[counts])
        touched = np.full(table.shape, self.training.densifies or self.training.kind == "exact")
        touched[rows[counts]] = True
        shards = len(self.values) - 1
        gradients = [*np.split(table, shards), batch.head_slopes]
        masks = [*np.split(touched, shards), np.ones((BAGS, WIDTH), bool)]
        part, trained = self.training.part, self.expected.states[0].trained
        masks[0] = trained if part in ("rows", "columns") else masks[0] & trained
        if part in MOVING:
            masks[0][...] = False
            masks[0].swapaxes(0, MOVING[part])[batch.moving_ids] = True
        return {i: (gradients[i], masks[i]) for i, w in enumerate(self.weights) if w.trainable}

    def train_on(self, batch):
        if self.keys and self.layer.trainable:
            try:
                self.renew(self.keys.admit(batch.ids.tolist()), FIRST_VALUE)
            except NoRoomError:
                with pytest.raises(tf.errors.OpError, match="there is room"):
                    self.step(batch)
                return
        rows = self.rows_of(batch.ids)
        result, divisors = batch.pool(np.concatenate(self.values[:-1]), rows)
        assert_rounded(self.step(batch, divisors), result)
        gradients = self.gradients(batch, rows)
        if all(np.isfinite(gradient[mask]).all() for gradient, mask in gradients.values()):
            self.expected.apply(gradients)
            if self.keys and self.expected.calls % self.expected.steps == 0:
                self.keys.release()

    @stateful.rule(seed=SEEDS, count=one_of(1, 2, 3))
    def train(self, seed, count):
        for number in range(count):
            self.train_on(Batch(self.table, [seed, number]))

    # Of two optimizers, one that gets no gradient does not count the step.
    @stateful.precondition(lambda self: not self.training.is_split)
    @stateful.rule(seed=SEEDS, name=one_of("table", "head"))
    def train_with_a_frozen_layer(self, seed, name):
        self.model.optimizer.build(self.model.trainable_weights)
        self.model.get_layer(name).trainable = False
        self.train(seed, 1)
        self.model.get_layer(name).trainable = True

    @stateful.precondition(lambda self: self.training.scaling == "dynamic")
    @stateful.rule(seed=SEEDS)
    def overflow(self, seed):
        """The step is skipped, unless the bag that overflows has no id that is trained."""
        batch = Batch(self.table, seed)
        batch.slopes[0] = np.inf
        self.train_on(batch)

    @stateful.precondition(lambda self: not self.keys)
    @stateful.rule(seed=SEEDS)
    def train_on_a_bad_id(self, seed):
        batch = Batch(self.table, seed)
        batch.ids[seed % len(batch.ids)] = ROWS
        with pytest.raises(tf.errors.OpError, match=str(ROWS)):
            self.step(batch)

    @stateful.precondition(lambda self: self.expected.calls)
    @stateful.rule()
    def finalize(self):
        self.model.optimizer.finalize_variable_values(self.model.trainable_weights)
        self.expected.finalize()

    @stateful.precondition(lambda self: self.expected.calls and self.training.kind != "stock")
    @stateful.rule(places=one_of([0], [1, 2], [2, 0, 2]), mode=one_of(*MODES))
    def reset_rows(self, places, mode):
        name = self.training.part
        if self.part is None or name == "moving columns":
            return
        in_mode(mode, lambda: self.model.optimizer.reset_rows(self.part, places))()
        key = self.moving_ids.numpy() if name in MOVING else FIXED.get(name, ...)
        numbers = np.arange(self.values[0].size).reshape(-1, WIDTH)
        self.expected.states[0].reset(np.isin(numbers, numbers[key][places]))

    # Reads and writes.

    @stateful.rule(seed=SEEDS, mode=one_of("eager", "eager", "function"))
    def look_up(self, seed, mode):
        batch = Batch(self.table, seed)
        result, _ = batch.pool(np.concatenate(self.values[:-1]), self.rows_of(batch.ids))
        assert_rounded(in_mode(mode, lambda: self.layer(*batch.inputs()))().numpy(), result)

    @stateful.rule(i=one_of(0, 0, -2, -1), writer=one_of(*WRITERS), seed=SEEDS)
    def write(self, i, writer, seed):
        weight, values = self.weights[i], self.values[i].copy()
        rows = np.random.default_rng(seed).permutation(len(values))[:2]
        new = random((2, WIDTH), seed, tf.as_dtype(weight.dtype))
        if writer.endswith("optimizer"):
            is_ours = writer == "our optimizer"
            if i != -1 and (self.keys or (not is_ours and self.training.kind == "exact")):
                return  # These tables refuse a second optimizer.
            optimizer = (tso if is_ours else keras).optimizers.SGD(1.0)
            optimizer.apply([tf.IndexedSlices(tf.constant(new), tf.constant(rows))], [weight])
            values[rows] -= new
        else:
            values[rows] = new
            self.assign(weight, values.astype(new.dtype), rows, writer)
        self.store(i, values, stochastically=writer == "our optimizer")

    def assign(self, weight, values, rows, writer):
        if writer == "assign":
            weight.assign(values)
        elif writer == "set_weights":
            self.model.set_weights(
                [values if w is weight else w.numpy() for w in self.model.weights]
            )
        elif writer == "slice":
            tso.SliceVariable(weight, indices=rows).assign(values[rows])
        else:
            weight.value.assign(values)

    @stateful.precondition(lambda self: self.keys)
    @stateful.rule(seed=SEEDS)
    def insert(self, seed):
        keys = np.random.default_rng(seed).permutation(KEYS[self.keys.mask_zero :])[:2]
        values = random((2, WIDTH), seed, tf.as_dtype(self.table.dtype))
        try:
            self.keys.admit(keys.tolist(), inserts=True)
        except NoRoomError:
            with pytest.raises(tf.errors.OpError, match="there is room"):
                self.layer.insert(keys, values)
        else:
            self.layer.insert(keys, values)
            self.renew(self.rows_of(keys), values)

    @stateful.precondition(lambda self: self.keys)
    @stateful.rule(seed=SEEDS, unseen_for=one_of(None, None, 1, 3))
    def remove(self, seed, unseen_for):
        keys = np.random.default_rng(seed).permutation(KEYS)[:4]
        rows = self.keys.remove(keys.tolist(), unseen_for)
        if unseen_for is None:
            self.layer.remove(keys)
        else:
            assert self.layer.expire(unseen_for) == len(rows)
        self.renew(rows, 0)

    # Saving and loading.

    @stateful.rule(route=one_of(*ROUTES), built=one_of(False, False, True))
    def save_and_load(self, route, built):
        if route == "keras" and self.training.part in MOVING:
            with pytest.raises(ValueError, match="moving index set"):
                self.reloaded(route, built)
            return
        self.model, self.steps = self.reloaded(route, built), {}
        if route == "keras":  # The optimizer has made a slice of its own, which is out of reach.
            self.part = None if self.training.part else self.weights[0]

    @stateful.precondition(lambda self: self.table.layer != "Embedding" and not self.training.part)
    @stateful.rule(choose=drawn_by(lambda c: c), built=one_of(False, True))
    def load_into_another_size(self, choose, built):
        # The checkpoint of workers may give keys other rows than `KeyedTable` does.
        route = choose(["weights", "checkpoint", *["workers"] * (not self.keys)])
        arguments, (*states, head) = self.table.arguments, self.expected.states
        if self.keys:
            least = max(5, len(self.keys.rows))
            arguments["capacity"] = choose([*{least, least + 1, least + 3} - {self.keys.capacity}])
            parts = [self.keys.resize(arguments["capacity"])]
        else:
            arguments["shards"] = choose([*{1, 2, 3} - {arguments["shards"]}])
            parts = np.split(np.arange(ROWS), arguments["shards"])
        self.expected.states = [*(State.of_rows(states, rows) for rows in parts), head]
        self.values = [state.weight for state in self.expected.states]
        self.save_and_load(route, built)
        self.serving = None

    @stateful.rule(seed=SEEDS, route=one_of("checkpoint", "set_weights"))
    def train_and_take_the_layer_back(self, seed, route):
        """The optimizer keeps its state, except for the rows that get another key."""
        calls = self.expected.calls
        self.train(seed, 1)
        if self.expected.calls == calls:
            return  # A row that is yet to be reset would be reset again.
        values, keys = copy.deepcopy((self.values[:-1], self.keys))
        if route == "checkpoint":
            checkpoint = tf.train.Checkpoint(layer=self.layer)
            restore = functools.partial(checkpoint.read, checkpoint.write(self.new_path()))
        else:
            restore = functools.partial(self.layer.set_weights, self.layer.get_weights())
        self.train(seed + 1, 2)
        restore()
        for now, then in zip(self.values, values, strict=False):
            now[...] = then
        if keys:
            self.expected.states[0].reset(np.not_equal(keys.keys(), self.keys.keys()))
            self.keys = keys

    def compare(self):
        """Runs only at the end, since looking would catch up what was deferred."""
        self.train(0, 2)  # These steps and the averages bring the optimizer's state to light.
        for _ in range(2):
            for weight, values in zip(self.weights, self.values, strict=True):
                assert_close(weight.numpy(), values, TOLERANCE)
            if self.expected.calls:
                self.finalize()
        if self.keys:
            assert self.layer.items()[0].tolist() == sorted(self.keys.rows, key=self.keys.rows.get)
            assert self.layer.evictions == self.keys.evictions


@pytest.mark.usefixtures("cpu")  # Only a CPU raises for a bad id, and has keys under XLA.
def test_random_programs_on_tables_match_numpy():
    run(TablePrograms, 20)
