"""Random programs on slices give the results of plain variables and stock Keras."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf
from hypothesis import stateful
from hypothesis import strategies as st
from machine import MODES, ROUTES, SEEDS, Machine, common_options, drawn_by, in_mode, one_of, run
from support import assert_close, dense, random

import tf_sparse_ops as tso

ROWS, WIDTH, TOLERANCE = 12, 4, 2e-4
ANY_MODE, WEIGHTS = one_of(*MODES), one_of(0, 1, 2)
# Each entry holds keys that share no element, and that fit all three weights.
PARTS = [
    [np.s_[1:3]],
    [np.s_[:, ::-2]],
    [np.s_[[3, 0]], np.s_[1, 1:]],
    [np.s_[:, [2, 0]], np.s_[1:, 3]],
    [np.s_[[0, 3, 2], [1, 1, 3]]],
    [np.s_[2, None, 1]],
]
KEYS = one_of(*(key for keys in PARTS for key in keys), ...)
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


def make_model(embedding=tso.layers.Embedding):
    return keras.Sequential(
        [
            keras.Input([2], dtype="int32"),
            embedding(ROWS, WIDTH, dtype="float64"),
            *(keras.layers.Dense(WIDTH, "tanh", use_bias=False, dtype="float64") for _ in range(2)),
        ]
    )


@dataclasses.dataclass
class Recipe:
    """An optimizer and its slices, for which a lazy or exact step equals a dense one."""

    kind: str
    name: str
    options: dict
    parts: dict
    scales_loss: bool
    tracks_changes: bool
    table_factor: float

    @staticmethod
    def draw(choose):
        kind = choose(["slices", "stock", "lazy", "exact"])
        parts = {i: choose([None, *PARTS]) for i in range(3)}
        options = common_options(choose, averages=kind != "exact")
        if kind == "lazy":
            name, parts[0] = choose(["SGD", "Adagrad"]), None
        elif kind == "exact":
            name, parts[0], options = "AdamW", None, options | SMOOTH | {"weight_decay": 0.25}
        else:
            name, parts[0] = choose(list(FAMILY)), choose(PARTS)
            options |= FAMILY[name] | choose([{}, {"weight_decay": 0.25}])
        parts = {i: keys for i, keys in parts.items() if keys}
        tracks = kind != "stock" and choose([False, True, True])
        # The reference stretches its step by the factor, which its average would not see.
        factor = 1 if kind == "stock" or "use_ema" in options else choose([1, 0.25])
        return Recipe(kind, name, options, parts, choose([False, False, True]), tracks, factor)

    def make_optimizer(self, weights):
        options = self.options | ({"sparse_mode": "exact"} if self.kind == "exact" else {})
        options |= {"track_changes": True} if self.tracks_changes else {}
        if self.table_factor != 1:
            options["rate_factors"] = {"embeddings": self.table_factor}
        family = keras.optimizers if self.kind == "stock" else tso.optimizers
        optimizer = getattr(family, self.name)(0.125, **options)
        slices = [tso.SliceVariable(weights[i], key) for i in self.parts for key in self.parts[i]]
        optimizer = tso.optimizers.SliceOptimizer(optimizer, slices) if slices else optimizer
        return tso.optimizers.LossScaleOptimizer(optimizer) if self.scales_loss else optimizer


class SlicePrograms(Machine):
    """`self.model` uses the package. `self.reference` trains plain copies of its parts."""

    make_model = staticmethod(make_model)

    @stateful.initialize(recipe=drawn_by(Recipe.draw), mode=ANY_MODE)
    def start(self, recipe, mode):
        self.model, self.reference = make_model(), make_model(keras.layers.Embedding)
        for model in (self.model, self.reference):
            model.set_weights([random(w.shape, i, np.float64) for i, w in enumerate(model.weights)])
        self.new_optimizer(recipe, mode)

    def compile(self, model, optimizer=None):
        optimizer = optimizer or self.recipe.make_optimizer(model.weights)
        loss = keras.losses.MeanSquaredError(dtype="float64")
        model.compile(
            optimizer, loss, run_eagerly=self.mode == "eager", jit_compile=self.mode == "xla"
        )

    @stateful.rule(recipe=drawn_by(Recipe.draw), mode=ANY_MODE)
    def new_optimizer(self, recipe, mode):
        self.recipe, self.mode, self.frozen, self.with_state = recipe, mode, set(), set()
        self.tracks_changes, self.serving, self.copies = recipe.tracks_changes, None, None
        for layer in self.model.layers:
            layer.trainable = True
        self.compile(self.model)
        self.stock = getattr(keras.optimizers, recipe.name)(0.125, **recipe.options)

    def build_the_reference(self):
        if self.copies is None:
            weights = self.reference.get_weights()
            self.copies = [
                (i, key, keras.Variable(weights[i][key], dtype="float64"))
                for i in sorted({0, 1, 2} - self.frozen)
                for key in self.recipe.parts.get(i, [...])
            ]
            self.with_state |= {i for i, _, _ in self.copies}
            self.stock.build([copy for _, _, copy in self.copies])

    @stateful.rule(mode=ANY_MODE, layer=one_of(None, 0, 1, 2))
    def freeze_and_recompile(self, mode, layer):
        is_named = layer in self.recipe.parts or (layer == 0 and self.recipe.table_factor != 1)
        if layer is not None and not is_named and len(self.frozen) < 2:
            if (
                self.model.optimizer.built
            ):  # It has state for this layer, so the reference needs some.
                self.build_the_reference()
            self.frozen.add(layer)
            self.model.layers[layer].trainable = False
        self.mode = mode
        self.compile(self.model, self.model.optimizer)

    @stateful.rule(seed=SEEDS, count=one_of(1, 2, 3, 4), overflows=one_of(False, True))
    def train(self, seed, count, overflows):
        for step in range(count):
            ids = np.random.default_rng(seed + step).integers(0, ROWS, (3, 2), np.int32)
            targets = random((3, 2, WIDTH), seed + step, np.float64)
            if overflows and self.recipe.scales_loss and step == 0:
                targets[...] = np.nan
            self.model.train_on_batch(ids, targets)
            self.step_the_reference(ids, targets)

    def step_the_reference(self, ids, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.reference(ids) - targets) ** 2)
        gradients = list(map(dense, tape.gradient(loss, self.reference.weights)))
        self.build_the_reference()
        pairs = [
            (tf.constant(gradients[i][key]), v) for i, key, v in self.copies if i not in self.frozen
        ]
        if all(np.isfinite(gradient).all() for gradient, _ in pairs):
            before = self.reference.weights[0].numpy()
            self.on_the_copies(lambda: self.stock.apply_gradients(pairs))
            change = self.reference.weights[0].numpy() - before
            self.reference.weights[0].assign(before + self.recipe.table_factor * change)

    def on_the_copies(self, action):
        weights = self.reference.get_weights()
        for i, key, copy in self.copies:
            copy.assign(weights[i][key])
        action()
        for i, key, copy in self.copies:
            weights[i][key] = copy.numpy()
        self.reference.set_weights(weights)

    @stateful.precondition(lambda self: int(self.stock.iterations) and not self.frozen)
    @stateful.rule()
    def finalize(self):
        self.model.optimizer.finalize_variable_values(self.model.trainable_weights)
        self.on_the_copies(
            lambda: self.stock.finalize_variable_values([v for *_, v in self.copies])
        )

    @stateful.rule(i=WEIGHTS, key=KEYS, mode=ANY_MODE)
    def read(self, i, key, mode):
        view = tso.SliceVariable(self.model.weights[i], key)
        assert_close(
            in_mode(mode, view.read_value)(), self.reference.get_weights()[i][key], TOLERANCE
        )

    @stateful.rule(i=WEIGHTS, key=KEYS, mode=ANY_MODE, seed=SEEDS, add=st.booleans())
    def write(self, i, key, mode, seed, add):
        view, weights = tso.SliceVariable(self.model.weights[i], key), self.reference.get_weights()
        value = random(view.shape, seed, np.float64)
        in_mode(mode, lambda: (view.assign_add if add else view.assign)(value))()
        weights[i][key] = value + add * weights[i][key]
        self.reference.set_weights(weights)

    @stateful.rule(i=WEIGHTS, seed=SEEDS)
    def assign_a_whole_weight(self, i, seed):
        for model in (self.model, self.reference):
            model.weights[i].assign(random(model.weights[i].shape, seed, np.float64))

    @stateful.rule(
        i=WEIGHTS,
        reads=st.lists(st.tuples(KEYS, st.booleans()), min_size=1, max_size=3),
        whole=st.sampled_from([None, "dense", "rows"]),
        mode=ANY_MODE,
    )
    def differentiate(self, i, reads, whole, mode):
        """Each read either counts towards the loss, or is discarded."""
        if i in self.frozen:
            return
        parent, values = self.model.weights[i], self.reference.get_weights()[i]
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

    @stateful.rule(route=one_of(*ROUTES), built=one_of(False, True))
    def save_and_load(self, route, built):
        # A checkpoint goes by position, so it may be refused once a weight with state is frozen.
        may_refuse = route == "checkpoint" and bool(self.with_state & self.frozen)
        try:
            self.model = self.reloaded(route, built or may_refuse)
        except ValueError as error:
            if may_refuse and "trainable" in str(error):
                return
            raise
        self.compile(self.model, self.model.optimizer)
        self.with_state = {0, 1, 2} - self.frozen if self.model.optimizer.built else set()
        if self.copies:  # A frozen weight has no state now, so no average overwrites it.
            self.copies = [entry for entry in self.copies if entry[0] not in self.frozen]

    @stateful.rule(keys=st.tuples(KEYS, KEYS), i=WEIGHTS, scale=one_of(1, -0.5))
    def switch_between_two_deltas(self, keys, i, scale):
        """The model as it is now is the base, and each delta doubles a part of it."""
        served, expected = make_model(keras.layers.Embedding), self.model.get_weights()
        served.set_weights(expected)
        trained, switch = expected[i].copy(), tso.DeltaSwitch(served)
        paths = [self.new_path(".h5") for _ in keys]
        for key, path in zip(keys, paths, strict=True):
            view = tso.SliceVariable(self.model.weights[i], key)
            view.assign(2 * trained[key])
            tso.save_delta(self.model, path, slices=[view])
            view.assign(trained[key])
            switch.add(path, path)
            switch.use(path)
            expected[i][key] += scale * trained[key]
        switch.use(dict.fromkeys(paths, scale))
        for actual, wanted in zip(served.get_weights(), expected, strict=True):
            assert_close(actual, wanted)

    @stateful.precondition(lambda self: not self.frozen >= {1, 2})
    @stateful.rule(seed=SEEDS)
    def ship_rows_by_rank_to_another_base(self, seed):
        served, slices = make_model(), tso.select_by_rank(self.model, 1, seed=seed)
        served.set_weights([np.full(w.shape, np.nan) for w in served.weights])
        checkpoint = tso.callbacks.DeltaCheckpoint(path := self.new_path(".h5"), slices=slices)
        checkpoint.set_model(self.model)
        checkpoint.on_epoch_end(0, {})
        tso.load_delta(served, path, strict=False)
        for i, actual in enumerate(served.get_weights()):
            rows = ~np.isnan(actual).all(axis=1)
            assert rows.sum() == (2 if i and i not in self.frozen else 0)
            assert_close(actual[rows], self.reference.get_weights()[i][rows], TOLERANCE)

    def compare(self):
        """Runs only at the end, since looking would catch up what was deferred."""
        for actual, expected in zip(
            self.model.get_weights(), self.reference.get_weights(), strict=True
        ):
            assert_close(actual, expected, TOLERANCE)


def test_random_programs_on_slices_match_stock_keras():
    run(SlicePrograms, 10)
