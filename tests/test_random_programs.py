"""Random programs give the results of a twin made of plain variables and stock Keras.

`TSO_PROGRAMS=1000 TSO_SEED=7` runs more of them, and other ones.
"""

import contextlib
import os
import pathlib
import tempfile
import warnings

import hypothesis
import keras
import numpy as np
import tensorflow as tf
from hypothesis import stateful
from hypothesis import strategies as st
from support import assert_close, random

import tf_sparse_ops as tso

ROWS, WIDTH, TOLERANCE = 12, 4, 2e-4
MODES = st.sampled_from(["eager", "eager", "function", "xla"])
SEEDS, WEIGHTS = st.integers(0, 999), st.integers(0, 2)
# Each entry holds keys that share no element, and that fit all three weights.
PARTS = [
    [np.s_[1:3]],
    [np.s_[:, ::-2]],
    [np.s_[[3, 0]], np.s_[1, 1:]],
    [np.s_[:, [2, 0]], np.s_[1:, 3]],
    [np.s_[[0, 3, 2], [1, 1, 3]]],
    [np.s_[2, None, 1]],
]
KEYS = st.sampled_from([key for keys in PARTS for key in keys] + [...])
SMOOTH = {"epsilon": 1e-2}  # A small one turns the rounding of a zero gradient into a whole step.
FAMILY = {
    "SGD": {"momentum": 0.5, "nesterov": True},
    "Adam": SMOOTH | {"amsgrad": True},
    "AdamW": SMOOTH,
    "Nadam": SMOOTH,
    "Adamax": SMOOTH,
    "Adagrad": {},
    "Adadelta": SMOOTH,
    "RMSprop": SMOOTH | {"centered": True, "momentum": 0.5},
}


def in_mode(mode, function):
    return function if mode == "eager" else tf.function(function, jit_compile=mode == "xla")


def make_model(embedding):
    return keras.Sequential(
        [
            keras.Input([2], dtype="int32"),
            embedding(ROWS, WIDTH, dtype="float64"),
            *(keras.layers.Dense(WIDTH, "tanh", use_bias=False, dtype="float64") for _ in range(2)),
        ]
    )


@st.composite
def recipes(draw):
    """An optimizer and its slices, for which a lazy or exact step equals a dense one."""
    kind = draw(st.sampled_from(["slices", "stock", "lazy", "exact"]))
    parts = {i: draw(st.sampled_from([None, *PARTS])) for i in range(3)}
    options = draw(
        st.sampled_from([{}, {"clipnorm": 0.1}, {"global_clipnorm": 0.1}, {"clipvalue": 0.02}])
    ) | draw(st.sampled_from([{}, {"gradient_accumulation_steps": 2}]))
    if kind != "exact":
        average = {"use_ema": True, "ema_momentum": 0.5}
        options |= draw(st.sampled_from([{}, average, average | {"ema_overwrite_frequency": 3}]))
    if kind == "lazy":
        name, parts[0] = draw(st.sampled_from(["SGD", "Adagrad"])), None
    elif kind == "exact":
        name, parts[0], options = "AdamW", None, options | SMOOTH | {"weight_decay": 0.25}
    else:
        name, parts[0] = draw(st.sampled_from(list(FAMILY))), draw(st.sampled_from(PARTS))
        options |= FAMILY[name] | draw(st.sampled_from([{}, {"weight_decay": 0.25}]))
    return kind, name, options, {i: keys for i, keys in parts.items() if keys}


class Programs(stateful.RuleBasedStateMachine):
    """`self.model` uses the package. `self.twin` is trained through plain copies of its parts."""

    @stateful.initialize(recipe=recipes(), mode=MODES)
    def start(self, recipe, mode):
        self.folders = contextlib.ExitStack()
        self.model, self.twin = make_model(tso.layers.Embedding), make_model(keras.layers.Embedding)
        for model in (self.model, self.twin):
            model.set_weights([random(w.shape, i, np.float64) for i, w in enumerate(model.weights)])
        self.new_optimizer(recipe, mode)

    def compile(self, model, optimizer):
        loss = keras.losses.MeanSquaredError(dtype="float64")
        model.compile(
            optimizer, loss, run_eagerly=self.mode == "eager", jit_compile=self.mode == "xla"
        )

    def optimizer_for(self, model):
        kind, name, options, parts = self.recipe
        options = options | ({"sparse_mode": "exact"} if kind == "exact" else {})
        inner = getattr((keras if kind == "stock" else tso).optimizers, name)(0.125, **options)
        slices = [tso.SliceVariable(model.weights[i], key) for i in parts for key in parts[i]]
        return tso.optimizers.SliceOptimizer(inner, slices) if slices else inner

    @stateful.rule(recipe=recipes(), mode=MODES)
    def new_optimizer(self, recipe, mode):
        self.recipe, self.mode, self.frozen = recipe, mode, set()
        self.with_state = set()
        for layer in self.model.layers:
            layer.trainable = True
        self.compile(self.model, self.optimizer_for(self.model))
        self.stock = getattr(keras.optimizers, recipe[1])(0.125, **recipe[2])
        self.copies = None

    @stateful.rule(mode=MODES, layer=st.sampled_from([None, 0, 1, 2]))
    def freeze_and_recompile(self, mode, layer):
        if layer is not None and layer not in self.recipe[3] and len(self.frozen) < 2:
            self.frozen.add(layer)
            self.model.layers[layer].trainable = False
        self.mode = mode
        self.compile(self.model, self.model.optimizer)

    @stateful.rule(seed=SEEDS, count=st.integers(1, 4))
    def train(self, seed, count):
        for step in range(count):
            ids = np.random.default_rng(seed + step).integers(0, ROWS, (3, 2), np.int32)
            targets = random((3, 2, WIDTH), seed + step, np.float64)
            self.model.train_on_batch(ids, targets)
            self.step_the_twin(ids, targets)

    def step_the_twin(self, ids, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.twin(ids) - targets) ** 2)
        gradients = [
            tf.convert_to_tensor(g).numpy() for g in tape.gradient(loss, self.twin.weights)
        ]
        if self.copies is None:
            weights = self.twin.get_weights()
            self.copies = [
                (i, key, keras.Variable(weights[i][key], dtype="float64"))
                for i in sorted({0, 1, 2} - self.frozen)
                for key in self.recipe[3].get(i, [...])
            ]
            self.with_state |= {i for i, _, _ in self.copies}
            self.stock.build([copy for _, _, copy in self.copies])
        pairs = [
            (tf.constant(gradients[i][key]), v) for i, key, v in self.copies if i not in self.frozen
        ]
        self.on_the_copies(lambda: self.stock.apply_gradients(pairs))

    def on_the_copies(self, action):
        weights = self.twin.get_weights()
        for i, key, copy in self.copies:
            copy.assign(weights[i][key])
        action()
        for i, key, copy in self.copies:
            weights[i][key] = copy.numpy()
        self.twin.set_weights(weights)

    @stateful.precondition(lambda self: self.copies and not self.frozen)
    @stateful.rule()
    def finalize(self):
        self.model.optimizer.finalize_variable_values(self.model.trainable_weights)
        self.on_the_copies(
            lambda: self.stock.finalize_variable_values([v for *_, v in self.copies])
        )

    @stateful.rule(i=WEIGHTS, key=KEYS, mode=MODES)
    def read(self, i, key, mode):
        view = tso.SliceVariable(self.model.weights[i], key)
        assert_close(in_mode(mode, view.read_value)(), self.twin.get_weights()[i][key], TOLERANCE)

    @stateful.rule(i=WEIGHTS, key=KEYS, mode=MODES, seed=SEEDS, add=st.booleans())
    def write(self, i, key, mode, seed, add):
        view, weights = tso.SliceVariable(self.model.weights[i], key), self.twin.get_weights()
        value = random(view.shape, seed, np.float64)
        in_mode(mode, lambda: (view.assign_add if add else view.assign)(value))()
        weights[i][key] = value + add * weights[i][key]
        self.twin.set_weights(weights)

    @stateful.rule(i=WEIGHTS, seed=SEEDS)
    def assign_a_whole_weight(self, i, seed):
        for model in (self.model, self.twin):
            model.weights[i].assign(random(model.weights[i].shape, seed, np.float64))

    @stateful.rule(
        i=WEIGHTS,
        reads=st.lists(st.tuples(KEYS, st.booleans()), min_size=1, max_size=3),
        whole=st.sampled_from([None, "dense", "rows"]),
        mode=MODES,
    )
    def differentiate(self, i, reads, whole, mode):
        """Each read either counts towards the loss, or is discarded."""
        if i in self.frozen:
            return
        parent, values = self.model.weights[i], self.twin.get_weights()[i]
        views = [tso.SliceVariable(parent, key) for key, _ in reads]

        def gradients():
            with tf.GradientTape() as tape:
                terms = [tf.reduce_sum(view**2) for view in views]
                loss = terms[0] + sum(
                    t for t, (_, used) in zip(terms[1:], reads[1:], strict=True) if used
                )
                if whole is not None:
                    loss += tf.reduce_sum(parent if whole == "dense" else tf.gather(parent, [1, 1]))
            return list(map(tf.convert_to_tensor, tape.gradient(loss, [parent, *views])))

        expected = np.full_like(values, whole == "dense")
        expected[1] += 2 * (whole == "rows")
        for key in [reads[0][0]] + [key for key, used in reads[1:] if used]:
            expected[key] += 2 * values[key]
        keys = [..., *(key for key, _ in reads)]
        for actual, key in zip(in_mode(mode, gradients)(), keys, strict=True):
            assert_close(actual, expected[key], 3 * TOLERANCE)

    @stateful.rule(route=st.sampled_from(["keras", "weights", "checkpoint"]), built=st.booleans())
    def save_and_load(self, route, built):
        # A later slice may still look for its state in a checkpoint, so the files stay.
        folder = self.folders.enter_context(tempfile.TemporaryDirectory())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                self.model = self.through_a_file(pathlib.Path(folder), route, built)
            except ValueError as error:
                if (
                    route != "checkpoint"
                    or not self.with_state & self.frozen
                    or "trainable" not in str(error)
                ):
                    raise
                return
        self.with_state = {0, 1, 2} - self.frozen if self.model.optimizer.built else set()
        if self.copies:  # A frozen weight has no state now, so no average overwrites it.
            self.copies = [entry for entry in self.copies if entry[0] not in self.frozen]

    def through_a_file(self, folder, route, built):
        if route == "keras":
            self.model.save(folder / "m.keras")
            model = keras.models.load_model(folder / "m.keras")
            self.compile(model, model.optimizer)
            return model
        model = make_model(tso.layers.Embedding)
        for i in self.frozen:
            model.layers[i].trainable = False
        self.compile(model, self.optimizer_for(model))
        if built or route == "checkpoint":
            model.optimizer.build(model.trainable_weights)
        if route == "weights":
            self.model.save_weights(folder / "m.weights.h5")
            model.load_weights(folder / "m.weights.h5")
        else:
            path = tf.train.Checkpoint(model=self.model).write(folder / "c")
            tf.train.Checkpoint(model=model).read(path).expect_partial()
        return model

    def teardown(self):
        """Compares only at the end, since looking would catch up what was deferred."""
        if hasattr(self, "twin"):
            self.folders.close()
            for actual, expected in zip(
                self.model.get_weights(), self.twin.get_weights(), strict=True
            ):
                assert_close(actual, expected, TOLERANCE)


def test_random_programs():
    settings = hypothesis.settings(
        max_examples=int(os.environ.get("TSO_PROGRAMS", "10")),
        stateful_step_count=12,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
    )
    machine = hypothesis.seed(int(os.environ.get("TSO_SEED", "0")))(lambda: Programs())
    stateful.run_state_machine_as_test(machine, settings=settings)
