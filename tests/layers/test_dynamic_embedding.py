"""`DynamicEmbedding`, against a Python dictionary of rows under NumPy Adam."""

import collections
import dataclasses

import costs
import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from processes import run_python
from support import assert_close, assert_same_bits, random

import tf_sparse_ops as tso

WIDTH, RATE, EPSILON = 4, 0.1, 0.1
EXTREMES = [0, -1, -2, 2**63 - 1, -(2**63), 2**32]
Dynamic = tso.layers.DynamicEmbedding


def keys_of(values):
    return tf.constant(values, tf.int64)


def ones(capacity, **options):
    return Dynamic(capacity, WIDTH, embeddings_initializer="ones", **options)


def stepper(layer, optimizer, run=lambda f: f):
    def step(*batches):
        with tf.GradientTape() as tape:
            loss = tf.add_n([tf.reduce_sum(layer(b, training=True) ** 2) / 2 for b in batches])
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

    layer.build()
    return run(step)


def held(layer):
    return dict(zip(*layer.items(), strict=True))


@dataclasses.dataclass
class Row:
    number: int
    count: int
    seen: int
    value: float = 1.0
    m: float = 0.0
    v: float = 0.0


class Dictionary:
    """What the layer and lazy Adam should do, with rows that start at 1."""

    def __init__(self, capacity, min_count, evict):
        self.capacity, self.min_count, self.evict = capacity, min_count, evict
        self.rows, self.waiting = {}, collections.Counter()
        self.steps = self.evictions = 0

    def step(self, batch):
        """Returns whether the batch fits."""
        counts = collections.Counter(batch)
        due = [
            key
            for key, count in counts.items()
            if key not in self.rows and self.waiting[key] + count >= self.min_count
        ]
        order = ("seen", "count") if self.evict == "lru" else ("count", "seen")
        others = sorted(
            (key for key in self.rows if key not in counts and self.evict),
            key=lambda key: [getattr(self.rows[key], name) for name in (*order, "number")],
        )
        lacking = max(len(self.rows) + len(due) - self.capacity, 0)
        if lacking > len(others):
            return False
        self.steps, self.evictions = self.steps + 1, self.evictions + lacking
        unused = range(len(self.rows), self.capacity)
        numbers = sorted(self.rows.pop(key).number for key in others[:lacking])
        for key, number in zip(due, [*numbers, *unused], strict=False):
            self.rows[key] = Row(number, self.waiting.pop(key, 0), 0)
        rate = RATE * (1 - 0.999**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        for key, count in counts.items():
            if (row := self.rows.get(key)) is None:
                self.waiting[key] += count
                continue
            row.count, row.seen, gradient = row.count + count, self.steps, count * row.value
            row.m, row.v = 0.9 * row.m + 0.1 * gradient, 0.999 * row.v + 0.001 * gradient**2
            row.value -= rate * row.m / (row.v**0.5 + EPSILON)
        return True

    def check(self, layer):
        keys, values = layer.items()
        rows = sorted(self.rows.items(), key=lambda item: item[1].number)
        assert keys.tolist() == [key for key, _ in rows]
        assert_close(values, np.tile([[row.value] for _, row in rows], WIDTH).reshape(-1, WIDTH))
        assert (layer.size, layer.evictions) == (len(rows), self.evictions)


def model_of(layer, optimizer, dtype="int64"):
    model = keras.Sequential([keras.Input([], dtype=dtype), layer])
    model.compile(optimizer, "mse", jit_compile=False)
    return model


@hypothesis.settings(max_examples=20)
@hypothesis.given(
    st.sampled_from([1, 3, 9, 70]),
    st.integers(1, 3),
    st.sampled_from(["lru", "lfu", None]),
    st.integers(0, 2**31),
)
def test_it_follows_a_dictionary_through_admission_eviction_and_saving(
    tmp_path_factory, capacity, min_count, evict, seed
):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("saved") / "m.weights.h5"
    pool = np.array([*EXTREMES, *rng.integers(-(2**63), 2**63, 2 * capacity)])
    expected = Dictionary(capacity, min_count, evict)

    def make():
        layer = ones(capacity, min_count=min_count, evict=evict)
        model = model_of(layer, tso.optimizers.Adam(RATE, epsilon=EPSILON))
        return model, layer, stepper(layer, model.optimizer)

    model, layer, step = make()
    for number in range(12):
        batch = rng.choice(pool, rng.integers(0, capacity + 3))
        before = layer.key_map.numpy()
        if expected.step(batch.tolist()):
            step(keys_of(batch))
        else:
            with pytest.raises(tf.errors.InvalidArgumentError, match="there is room for"):
                step(keys_of(batch))
            assert_same_bits(layer.key_map.numpy(), before)
        if number == 6:
            model.save_weights(path)
            model, layer, step = make()
            model.load_weights(path)
        expected.check(layer)
    rows = [getattr(expected.rows.get(key), "number", -1) for key in pool.tolist()]
    assert layer.rows_of(pool).numpy().tolist() == rows
    in_stock_ops = tso._backends.key_maps.find_in(layer.key_map.value, layer._keys.layout, pool)
    assert in_stock_ops.numpy().tolist() == rows


@pytest.mark.parametrize(("xla", "evict"), [(False, "lfu"), (True, "lru")])
def test_a_traced_step_follows_it_on_many_keys(cpu, xla, evict):
    """Under XLA the keys vary in number at run time, and fill several parts."""
    layer, expected = ones(1500, evict=evict), Dictionary(1500, 1, evict)
    step = stepper(layer, tso.optimizers.Adam(RATE, epsilon=EPSILON))
    traced = tf.function(lambda keys: step(tf.unique(keys).y), jit_compile=xla)
    for batch in np.random.default_rng(0).integers(-2000, 2000, (5, 1400)):
        assert expected.step(list(dict.fromkeys(batch.tolist())))
        traced(keys_of(batch))
        expected.check(layer)


def test_outside_training_an_unknown_key_is_zeros_and_nothing_changes(cpu, run, xla_backend):
    layer = ones(4)
    layer(keys_of([-1, 7]), training=True)
    before = layer.get_weights()
    rows = run(layer)(keys_of([[7, 8], [0, -1]]))
    assert_same_bits(rows[..., 0], np.float32([[1, 0], [0, 1]]))
    layer.trainable = False
    layer(keys_of([9]), training=True)
    for actual, expected in zip(layer.get_weights(), before, strict=True):
        assert_same_bits(actual, expected)


def test_a_batch_that_cannot_fit_changes_nothing(cpu, run):
    layer = ones(3)
    step = stepper(layer, tso.optimizers.Adam(), run)
    step(keys_of([1, 2, 2, 2]))
    before = layer.get_weights()
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"3 new keys, but there is room for 2"
    ):
        step(keys_of([1, 3, 4, 5]))
    for actual, expected in zip(layer.get_weights(), before, strict=True):
        assert_same_bits(actual, expected)


def test_first_values_depend_on_the_key_alone_and_have_the_initializers_spread():
    keys, normal = np.arange(3000) << 32, keras.initializers.RandomNormal(stddev=2.0, seed=1)
    layers = [Dynamic(3000, 12, embeddings_initializer=normal) for _ in range(2)]
    first, second = layers[0](keys, training=True), layers[1](keys[::-1], training=True)
    assert_same_bits(first, second[::-1])
    assert len(np.unique(first, axis=0)) == 3000
    assert abs(np.std(first) - 2) < 0.1


OPTIONS = {
    "adagrad": lambda: tso.optimizers.Adagrad(0.1, 0.5),
    "rowwise": lambda: tso.optimizers.RowwiseAdagrad(0.1, 0.5),
    "ftrl": lambda: tso.optimizers.Ftrl(0.1),
    "per_row": lambda: tso.optimizers.Adam(0.1, bias_correction="per_row"),
    "exact": lambda: tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact"),
    "average": lambda: tso.optimizers.SGD(0.1, 0.9, use_ema=True, ema_momentum=0.5),
    "accumulated": lambda: tso.optimizers.Nadam(0.1, gradient_accumulation_steps=2, clipnorm=1.0),
    "scaled": lambda: tso.optimizers.LossScaleOptimizer(tso.optimizers.RMSprop(0.1), 1.0),
}


@pytest.mark.parametrize(
    ("name", "xla"), [*((name, False) for name in OPTIONS), ("exact", True), ("average", True)]
)
def test_a_rows_new_owner_trains_as_in_a_row_that_was_never_used(cpu, name, xla):
    results = []
    for capacity in (3, 9):
        layer, optimizer = Dynamic(capacity, WIDTH), OPTIONS[name]()
        step = stepper(layer, optimizer, tf.function(jit_compile=xla))
        layer.sample.assign(random(layer.sample.shape))
        for batch in [[1, 2], [3, 1], [1, 1], [1, 1], [4, 1], [5, 5], [1, 4], [1, 1]]:
            step(keys_of(batch))
        optimizer.finalize_variable_values(layer.trainable_weights)
        results.append(layer(keys_of([1, 4, 5])))
    assert_close(*results, 1e-6)


def test_the_average_of_a_row_is_fresh_even_before_the_next_step():
    layer, optimizer = ones(1), tso.optimizers.SGD(0.5, use_ema=True)
    stepper(layer, optimizer)(keys_of([1]))
    layer(keys_of([2]), training=True)
    assert_same_bits(optimizer._model_variables_moving_average[0].numpy(), np.ones((1, 4), "f"))


@pytest.mark.parametrize("arrival", ["lookup", "insert"])
def test_the_average_of_a_new_row_starts_from_its_first_values_despite_a_write(arrival):
    layer, optimizer = ones(2), tso.optimizers.SGD(0.0, use_ema=True, ema_momentum=0.75)
    step = stepper(layer, optimizer)
    step(keys_of([1]))
    if arrival == "lookup":
        layer(keys_of([2]), training=True)
    else:
        layer.insert([2], np.ones((1, WIDTH)))
    layer.embeddings.assign(np.full((2, WIDTH), 5.0))
    step(keys_of([1]))
    optimizer.finalize_variable_values()
    assert_close(layer.embeddings.numpy(), np.full((2, WIDTH), 0.75 * 1 + 0.25 * 5))


def test_no_key_is_evicted_before_its_gradient_is_applied(cpu, run):
    layer = ones(3, evict="lfu")
    step = stepper(layer, tso.optimizers.SGD(0.25), run)
    step(keys_of([1, 1, 1]), keys_of([2, 2]))
    step(keys_of([3, 3, 3]), keys_of([3, 3]))
    step(keys_of([4, 3, 3]), keys_of([5, 3]))  # Key 4 is the rarest, and stays.
    assert {key: row[0] for key, row in held(layer).items() if key > 3} == {4: 0.75, 5: 0.75}
    with pytest.raises(tf.errors.InvalidArgumentError, match="nor of the 1 lookups before it"):
        step(keys_of([6, 7, 7]), keys_of([8, 9]))


def test_a_function_that_was_traced_without_a_tape_notices_an_eviction():
    layer = ones(1)
    layer.build()
    look_up = tf.function(lambda keys: layer(keys, training=True))
    look_up(keys_of([0]))
    with tf.GradientTape(persistent=True) as tape:
        first, second = look_up(keys_of([1])), look_up(keys_of([2]))
    assert_close(tf.convert_to_tensor(tape.gradient(second, layer.embeddings)), np.ones((1, 4)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="evicted between its lookup"):
        tape.gradient(first, layer.embeddings)


def test_a_key_that_still_waits_moves_no_row():
    layer = ones(4, min_count=2)
    step = stepper(layer, tso.optimizers.LossScaleOptimizer(tso.optimizers.Adam(0.1), 1.0))
    step(keys_of([5, 5, 6, 6]))
    before = held(layer)[5]
    step(keys_of([6, 7]))
    assert_same_bits(held(layer)[5], before)


def test_a_full_waiting_list_forgets_the_oldest():
    layer = ones(4, min_count=2)
    for batch in ([-1], [-2], range(1023), [-2], [-1]):
        layer(keys_of(list(batch)), training=True)
    assert list(held(layer)) == [-2]


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_bags_of_strings(combiner):
    layer, table = Dynamic(8, WIDTH, combiner=combiner), random((3, WIDTH))
    layer.insert(["a", "é", ""], table)
    keys, weights = tf.ragged.constant([["a", ""], [], ["é", "new"]]), [[1.0, 2.0], [], [3.0, 4.0]]
    scales = {"sum": [1, 1, 1], "mean": [3, 1, 3], "sqrtn": [5**0.5, 1, 3]}[combiner]
    expected = np.array([table[0] + 2 * table[2], 0 * table[0], 3 * table[1]]) / np.c_[scales]
    weights = tf.ragged.constant(weights)
    assert_close(layer(keys, weights), expected)
    assert_close(layer(keys.to_sparse(), weights.to_sparse()), expected)


@pytest.mark.parametrize("route", ["keras", "checkpoint"])
def test_fit_resumes_exactly(route, tmp_path):
    def make():
        optimizer = tso.optimizers.Adam(0.1)
        return model_of(Dynamic(6, WIDTH, min_count=2), optimizer, "string")

    words = tf.constant(np.random.default_rng(0).integers(0, 14, 48).astype(str))
    data = tf.data.Dataset.from_tensor_slices((words, random((48, WIDTH)))).batch(4)
    model = make()
    model.fit(data.take(6), verbose=0)
    if route == "keras":
        model.save(tmp_path / "m.keras")
        resumed = keras.models.load_model(tmp_path / "m.keras")
    else:
        resumed = make()
        tf.train.Checkpoint(resumed).read(tf.train.Checkpoint(model).write(tmp_path / "c"))
    for one in (model, resumed):
        one.fit(data.skip(6), verbose=0)
    assert model.layers[0].evictions > 0
    for actual, expected in zip(resumed.get_weights(), model.get_weights(), strict=True):
        assert_same_bits(actual, expected)


def test_an_export_serves_without_the_package(tmp_path):
    numbers, words = keras.Input([2], dtype="int64"), keras.Input([], dtype="string")
    rows = Dynamic(8, WIDTH, combiner="mean")(numbers) + Dynamic(8, WIDTH)(words)
    model = keras.Model([numbers, words], rows)
    model.compile(tso.optimizers.AdamW(0.1, sparse_mode="exact"), "mse", jit_compile=False)
    for known in ([[-1, 2**63 - 1]], [[0, 0]]):
        model.train_on_batch([keys_of(known), tf.constant(["a"])], np.ones((1, WIDTH)))
    model.export(tmp_path / "served", verbose=False)
    code = f"""
import sys, numpy as np, tensorflow as tf
inputs = [tf.constant([[-1, 5], [0, 2**63 - 1]], tf.int64), tf.constant(["b", "a"])]
loaded = tf.saved_model.load("{tmp_path}/served")
np.save("{tmp_path}/out.npy", loaded.serve(inputs))
assert "tf_sparse_ops" not in sys.modules"""
    run_python(code)
    expected = model([keys_of([[-1, 5], [0, 2**63 - 1]]), tf.constant(["b", "a"])])
    assert_close(np.load(tmp_path / "out.npy"), expected)


def test_a_grown_layer_goes_on_as_if_it_had_been_large_from_the_start():
    def make(capacity):
        layer, optimizer = ones(capacity, min_count=2), tso.optimizers.Adam(0.1)
        return layer, optimizer, stepper(layer, optimizer)

    (small, old, early), (grown, new, late), (large, _, always) = map(make, (3, 5, 5))
    for batch in ([1, 1, 2], [2, 3, 3, 4]):
        early(keys_of(batch)), always(keys_of(batch))
    grown.carry_over(small)
    new.carry_over(old, [(small.embeddings, grown.embeddings)])
    for batch in ([4, 5, 5, 1], [6, 6, 3]):
        late(keys_of(batch)), always(keys_of(batch))
    assert grown.evictions == 1
    for actual, expected in zip(grown.get_weights(), large.get_weights(), strict=True):
        assert_same_bits(actual, expected)


def test_a_step_does_no_work_of_the_tables_size():
    layer = ones(50_000)
    step = stepper(layer, tso.optimizers.Adam(), tf.function)
    assert costs.largest_output(step, keys_of([1, 2, 3])) <= 1024 * WIDTH


def test_what_cannot_work_is_refused():
    layer = ones(4)
    with pytest.raises(TypeError, match="float32, which may have merged some"):
        layer(tf.ones([2]))
    with pytest.raises(ValueError, match="need a combiner"):
        layer(keys_of([1]), weights=tf.ones([1]))
    with pytest.raises(ValueError, match=r"\[n\] and \[n, 4\] are needed"):
        layer.insert([1, 2], np.ones((1, 4)))
    with pytest.raises(ValueError, match="Adam is a stock optimizer"):
        model_of(layer, "adam").train_on_batch(np.array([1]), np.ones((1, 4)))
    with pytest.raises(ValueError, match="rows pass from key to key"):
        tso.optimizers.SGD().build([tso.SliceVariable(layer.embeddings, 0)])
    with pytest.raises(ValueError, match="stateless_call cannot"):
        layer.stateless_call(
            layer.trainable_weights, layer.non_trainable_weights, [1], training=True
        )
    with pytest.raises(ValueError, match="output_dim = 1,"):
        layer.carry_over(Dynamic(4, 1))
    for options in ({"capacity": 0}, {"min_count": 0}, {"evict": "old"}, {"combiner": "max"}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} = "):
            Dynamic(**{"capacity": 4, "output_dim": 2, **options})
    step = stepper(layer, tso.optimizers.SGD(), tf.function)
    step(keys_of([1]))
    tso.optimizers.SGD().build(layer.trainable_weights)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Another optimizer has been built"):
        step(keys_of([1]))


def compiled(layer, optimizer):
    model = keras.Sequential([keras.Input([], dtype="int64"), layer])
    model.compile(optimizer, "mse", jit_compile=False)
    return model


@pytest.mark.parametrize("eager", [False, True])
def test_a_model_that_does_not_pass_training_on_is_refused(eager):
    class Silent(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = ones(8)

        def call(self, keys):
            return self.table(keys)

    model = Silent()
    model.compile(tso.optimizers.Adam(), "mse", run_eagerly=eager)
    with pytest.raises(ValueError, match="not told that this is training"):
        model.train_on_batch(np.array([5, 1]), np.zeros((2, WIDTH)))


def test_a_table_that_a_slice_optimizer_freezes_must_be_frozen_itself():
    layer = ones(2)
    model = keras.Sequential([keras.Input([], dtype="int64"), layer, keras.layers.Dense(1)])
    layer.insert([1, 2], np.ones((2, WIDTH)))

    def train():
        slices = tso.select(model, {"kernel": 0})
        model.compile(tso.optimizers.SliceOptimizer("sgd", slices, others="freeze"), "mse")
        model.train_on_batch(np.array([5, 6]), np.ones((2, 1)))

    with pytest.raises(ValueError, match="trainable to False"):
        train()
    layer.trainable = False
    train()
    assert sorted(held(layer)) == [1, 2]


@pytest.mark.parametrize("route", ["weights alone", "with the optimizer's", "file"])
def test_after_a_roll_back_no_key_has_the_state_of_another(tmp_path, route):
    model = compiled(ones(3), tso.optimizers.SGD(RATE, momentum=0.5))
    model.train_on_batch(np.array([1, 2, 3]), np.zeros((3, WIDTH)))
    weights, state = model.get_weights(), [v.numpy() for v in model.optimizer.variables]
    model.save_weights(tmp_path / "m.weights.h5")
    model.train_on_batch(np.array([7, 2, 8]), np.full((3, WIDTH), 9.0))
    (momentum,) = model.optimizer.momentums
    expected = momentum.numpy() * [[0], [1], [0]] if route == "weights alone" else state[-1]
    if route == "file":
        model.load_weights(tmp_path / "m.weights.h5")
    else:
        model.set_weights(weights)
    if route == "with the optimizer's":
        model.optimizer.set_weights(state)
    assert expected[1].all()
    np.testing.assert_array_equal(momentum, expected)


def zeros_model(capacity, optimizer):
    layer = tso.layers.DynamicEmbedding(capacity, 1, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input([], dtype="int64"), layer])
    model.compile(optimizer, "mse", run_eagerly=True)
    return model, layer


def test_a_checkpoint_without_the_optimizer_resets_the_rows_that_change_their_key(tmp_path):
    model, layer = zeros_model(2, tso.optimizers.SGD(0.1, momentum=0.9, use_ema=True))
    layer.insert([7], [[3.0]])
    model.train_on_batch(np.array([9]), np.ones((1, 1)))
    path = tf.train.Checkpoint(layer=layer).write(tmp_path / "layer")
    model.train_on_batch(np.array([8, 9]), np.array([[100.0], [1.0]]))
    kept = model.optimizer.variables[3].numpy()[1]
    tf.train.Checkpoint(layer=layer).read(path).expect_partial()
    average, momentum = (variable.numpy() for variable in model.optimizer.variables[2:])
    assert (layer.items()[0].tolist(), average[0], momentum[0]) == ([7, 9], 3, 0)
    assert momentum[1] == kept != 0


def test_a_row_that_set_weights_gives_its_first_key_has_a_matching_average():
    (model, layer), (_, source) = (
        zeros_model(2, tso.optimizers.SGD(0.1, use_ema=True)) for _ in range(2)
    )
    source.insert([7, 8], [[0.0], [5.0]])
    model.train_on_batch(np.array([7]), np.zeros((1, 1)))
    layer.set_weights(source.get_weights())
    model.optimizer.finalize_variable_values()
    assert layer(np.array([8])).numpy().item() == 5


def test_an_inserted_value_is_not_undone_by_the_old_state():
    model, layer = zeros_model(2, tso.optimizers.SGD(0.1, momentum=0.5, use_ema=True))
    model.train_on_batch(np.array([7]), np.ones((1, 1)))
    layer.insert([7], [[5.0]])
    model.fit(np.array([7]), np.full((1, 1), 5.0), verbose=0)
    assert_close(model(np.array([7])), [[5]], 1e-6)
