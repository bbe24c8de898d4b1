"""What all random programs share: running them, saving and loading, and a chain of deltas.

`TSO_PROGRAMS=1000 TSO_SEED=7 pytest -k random_programs` runs more programs, and other ones.
A program that fails is printed as the list of its calls.
"""

import itertools
import os
import pathlib
import random
import sys
import tempfile
import warnings

import hypothesis
import keras
import tensorflow as tf
from hypothesis import stateful
from hypothesis import strategies as st
from support import assert_same_bits

import tf_sparse_ops as tso

MODES = ["eager", "eager", "eager", "function", "xla"]  # Tracing takes most of a program's time.
ROUTES = ["keras", "weights", "checkpoint"]
SEEDS = st.integers(0, 999)


def drawn_by(draw):
    """What `draw(choose)` returns. Hypothesis's own choices would favour the first of each list."""
    return st.integers(0, 2**64).map(lambda seed: draw(random.Random(seed).choice))


def one_of(*options):
    return drawn_by(lambda choose: choose(options))


def in_mode(mode, function):
    return function if mode == "eager" else tf.function(function, jit_compile=mode == "xla")


def common_options(choose, *, averages, overwrites=True):
    """Arguments that every Keras optimizer takes."""
    average = {"use_ema": True, "ema_momentum": 0.5}
    overwritten = average | {"ema_overwrite_frequency": 3} if overwrites else average
    return (
        choose([{}, {"clipnorm": 0.1}, {"global_clipnorm": 0.1}, {"clipvalue": 0.02}])
        | choose([{}, {}, {"gradient_accumulation_steps": 2}])
        | choose([{}, average, overwritten] if averages else [{}])
    )


def run(machine, count):
    """Runs `count` programs of a subclass of `Machine`, unless the environment asks for others."""
    settings = hypothesis.settings(
        max_examples=int(os.environ.get("TSO_PROGRAMS", count)),
        stateful_step_count=12,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
    )
    seeded = hypothesis.seed(int(os.environ.get("TSO_SEED", "0")))(lambda: machine())
    stateful.run_state_machine_as_test(seeded, settings=settings)


class Machine(stateful.RuleBasedStateMachine):
    """A subclass trains `self.model`, and has `make_model`, `compile` and `compare`."""

    model = serving = None
    tracks_changes = False

    def __init__(self):
        super().__init__()
        # A later slice may still look for its state in a checkpoint, so files stay to the end.
        self.folder, self.numbers = tempfile.TemporaryDirectory(), itertools.count()

    def new_path(self, suffix=""):
        return str(pathlib.Path(self.folder.name, f"{next(self.numbers)}{suffix}"))

    def reloaded(self, route, built):
        """A new model that has loaded the old one's file. `built` builds its optimizer first."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of the state of weights that have been frozen.
            if route == "keras":
                self.model.save(path := self.new_path(".keras"))
                return keras.models.load_model(path)
            model = self.make_model()
            for layer, old in zip(model.layers, self.model.layers, strict=True):
                layer.trainable = old.trainable
            self.compile(model)
            if built:
                model.optimizer.build(model.trainable_weights)
            if route == "weights":
                self.model.save_weights(path := self.new_path(".weights.h5"))
                model.load_weights(path)
            elif route == "workers":
                tso.distribute.save_checkpoint(self.model, path := self.new_path())
                tso.distribute.load_checkpoint(model, path)
            else:
                path = tf.train.Checkpoint(model=self.model).write(self.new_path())
                tf.train.Checkpoint(model=model).read(path).expect_partial()
            return model

    @stateful.precondition(lambda self: self.tracks_changes)
    @stateful.rule()
    def ship_a_delta(self):
        if self.serving is None:
            self.serving = self.make_model()
            self.serving.set_weights(self.model.get_weights())
        tso.save_delta(self.model, path := self.new_path(".h5"))
        tso.load_delta(self.serving, path)
        for served, trained in zip(self.serving.layers, self.model.layers, strict=True):
            pairs = zip(served.get_weights(), trained.get_weights(), strict=True)
            if isinstance(served, tso.layers.DynamicEmbedding):  # Its counts need not agree.
                pairs = zip(served.items(), trained.items(), strict=True)
            for actual, expected in pairs:
                assert_same_bits(actual, expected)

    def teardown(self):
        with self.folder:
            if self.model is not None and sys.exc_info()[0] is None:
                self.compare()
                if self.serving is not None:
                    self.ship_a_delta()
