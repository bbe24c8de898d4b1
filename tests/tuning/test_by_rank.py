"""`select_by_rank`. test_hub_models.py tries it on the models of keras-hub."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import assert_close, random

import tf_sparse_ops as tso

RANK = 2
# Each has a layer, the shape of an example, the axes of that which are its features, and the
# number of inputs and of outputs of the matrix that the kernel is, or is a stack of.
LAYERS = {
    "dense": (lambda x: x.Dense(12), (3, 48), [1], 48, 12),
    "heads last": (lambda x: x.EinsumDense("btd,dnh->btnh", (3, 2, 6)), (3, 48), [1], 48, 12),
    "heads first": (lambda x: x.EinsumDense("btd,ndh->btnh", (3, 2, 6)), (3, 48), [1], 48, 12),
    "from heads": (lambda x: x.EinsumDense("btnh,nhd->btd", (3, 12)), (3, 4, 12), [1, 2], 48, 12),
    "apart": (lambda x: x.EinsumDense("btnh,ndh->btd", (3, 12)), (3, 4, 12), [1, 2], 48, 12),
    "ellipsis": (lambda x: x.EinsumDense("...d,fd->...f", (12,)), (3, 48), [1], 48, 12),
    "experts": (lambda x: x.EinsumDense("bed,edf->bef", (3, 12)), (3, 48), [1], 48, 12),
    "conv1d": (lambda x: x.Conv1D(12, 3), (5, 48), [1], 144, 12),
    "conv2d": (lambda x: x.Conv2D(12, 2, dilation_rate=2), (4, 4, 48), [2], 192, 12),
    "conv3d": (lambda x: x.Conv3D(12, 1), (2, 2, 2, 48), [3], 48, 12),
    "transposed": (lambda x: x.Conv2DTranspose(12, 2, 2), (2, 2, 48), [2], 192, 12),
    "separable": (lambda x: x.SeparableConv2D(12, 2), (3, 3, 48), [2], 48, 12),
}


def assert_part_sized(model, slices, x):
    model.compile(tso.optimizers.SliceOptimizer("sgd", slices, others="freeze"), "mse")
    report = tso.explain(model, x, tf.nest.map_structure(np.zeros_like, model(x)))
    assert {(one.gradient, one.notes) for one in report if one.trained} == {("part", ())}
    assert sum(one.trained for one in report) == slices.size


@pytest.mark.parametrize("lib", [keras, tf_keras], ids=["keras", "tf_keras"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_slice_is_all_that_multiplies_some_inputs(name, lib):
    make, shape, axes, inputs, outputs = LAYERS[name]
    model, x = lib.Sequential([lib.Input(shape), make(lib.layers)]), random((2, *shape))
    (part,) = slices = tso.select_by_rank(model, RANK)
    kernel = part.parent
    if lib is keras:
        assert_part_sized(model, slices, x)

    # With only the slice left, some features have all their effect, and the others have none.
    def slopes():
        with tf.GradientTape() as tape:
            tape.watch(given := tf.constant(x))
            total = tf.reduce_sum(model(given))
        gradient = np.moveaxis(tape.gradient(total, given)[0], axes, range(len(axes)))
        return gradient.reshape(48, -1)

    before, values = slopes(), part.numpy()
    kernel.assign(np.zeros(kernel.shape, np.float32))
    part.assign(values)
    kept = (after := slopes()).any(axis=1)
    assert_close(after[kept], before[kept])
    per_feature = inputs // 48 * outputs
    assert 0 <= RANK * (inputs + outputs) - kept.sum() * per_feature < per_feature
    assert slices.size * 48 == kept.sum() * np.prod(kernel.shape)


def test_a_model_of_keras_applications():
    model = keras.applications.MobileNet((32, 32, 3), 0.25, weights=None, classes=5)
    slices = tso.select_by_rank(model, 1)
    names = [part.parent.path for part in slices]
    assert names == [w.path for w in model.weights if w.name == "kernel" and "dw" not in w.path]
    assert_part_sized(model, slices, random((1, 32, 32, 3)))


def build():
    layers = [keras.layers.Embedding(9, 32), keras.layers.Conv1D(32, 1, groups=2)]
    layers += [keras.layers.LSTM(32), *(keras.layers.Dense(32, name=n) for n in ("a", "b", "head"))]
    model = keras.Sequential([keras.Input([2], dtype="int32"), *layers], name="model")
    model.set_weights([random(w.shape, i) for i, w in enumerate(model.weights)])
    return model


def described(slices):
    return [(part.parent.path.removeprefix("model/"), tuple(part.shape)) for part in slices]


def test_it_takes_the_named_trainable_kernels_and_says_how_much_that_is():
    model = build()
    slices = tso.select_by_rank(model, RANK, whole="head/")
    head = [("head/kernel", (32, 32)), ("head/bias", (32,))]
    assert described(slices) == [("a/kernel", (4, 32)), ("b/kernel", (4, 32)), *head]
    assert f"4 slices with 1,312 of the model's {model.count_params():,} elements" in str(slices)
    assert described(tso.select_by_rank(model, 99, weights=["/b/"])) == [("b/kernel", (32, 32))]
    model.get_layer("a").trainable = False
    assert described(tso.select_by_rank(model, RANK, whole=["head/"]))[0][0] == "b/kernel"


def test_the_seed_alone_decides_a_kernels_rows():
    def rows(seed, **options):
        model = build()
        part = tso.select_by_rank(model, RANK, seed=seed, **options)[-2 if not options else 0]
        return np.flatnonzero(np.isin(part.parent.numpy()[:, 0], part.numpy()[:, 0])).tolist()

    assert rows(0) == rows(0, weights="/b/") != rows(1)
    # A checkpoint resumes only with the same slices, so a later release must choose these too.
    assert rows(0) == sorted(np.random.RandomState([0, 8]).permutation(32)[:4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank = 0"),
        ({"rank": 1.5}, "rank = 1.5"),
        ({"seed": -1}, "seed = -1"),
        ({"weights": []}, "weights is empty"),
        ({"weights": "haed"}, "matches no weight.*head"),
        ({"weights": "embedding"}, "matches no linear kernel"),
        ({"weights": "lstm"}, "matches no linear kernel"),
        ({"whole": "nothing"}, "matches no weight"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tso.select_by_rank(build(), **options)


def test_a_model_with_nothing_to_slice_is_refused():
    model = build()
    model.trainable = False
    with pytest.raises(ValueError, match=r"a/kernel is not trainable\. Set `trainable`"):
        tso.select_by_rank(model)
    with pytest.raises(ValueError, match="no linear kernel"):
        tso.select_by_rank(keras.Sequential([keras.Input([2]), keras.layers.LayerNormalization()]))


def test_it_never_leaves_only_the_head_to_train():
    model = build()
    for name in "ab":
        model.get_layer(name).enable_lora(1)
    with pytest.raises(ValueError, match="a/kernel is not trainable"):
        tso.select_by_rank(model, whole="head/")
    with pytest.raises(ValueError, match="no linear kernel to slice besides those in `whole`"):
        tso.select_by_rank(model, weights="head/", whole="head/")


def test_a_kernel_that_its_layer_rewrites_is_taken_whole():
    layer = keras.layers.SpectralNormalization(keras.layers.Dense(32))
    (part,) = tso.select_by_rank(keras.Sequential([keras.Input([32]), layer]), 1)
    assert part.shape == (32, 32)
