"""Tiny models of keras-hub. It needs an older Keras, so `examples/hub_python.sh` runs these."""

import re

import keras
import numpy as np
import pytest
from support import assert_same_bits, random

import tf_sparse_ops as tso

hub = pytest.importorskip("keras_hub").models

IDS = np.array([[1, 5, 2, 7]], np.int32)
TEXT = {"token_ids": IDS, "padding_mask": np.ones_like(IDS)}
COMMON = {"vocabulary_size": 11, "num_layers": 1, "hidden_dim": 32, "intermediate_dim": 48}
GROUPED = {"num_query_heads": 4, "num_key_value_heads": 2}
# Each has a backbone, a batch, its number of linear kernels, and the input axes of those kernels
# for which these are not just the first.
MODELS = {
    "bert": (
        lambda: hub.BertBackbone(**COMMON, num_heads=4),
        TEXT | {"segment_ids": 0 * IDS},
        7,
        {"attention_output": (0, 1)},
    ),
    "distilbert": (
        lambda: hub.DistilBertBackbone(**COMMON, num_heads=4),
        TEXT,
        6,
        {"attention_output": (0, 1)},
    ),
    "gpt2": (
        lambda: hub.GPT2Backbone(**COMMON, num_heads=4),
        TEXT,
        6,
        {"attention_output": (0, 1)},
    ),
    "llama": (
        lambda: hub.LlamaBackbone(**COMMON, **GROUPED),
        TEXT,
        7,
        {"attention_output": (0, 1)},
    ),
    "gemma": (
        lambda: hub.GemmaBackbone(**COMMON, **GROUPED, head_dim=8),
        TEXT,
        7,
        {"attention_output": (0, 1), "/(query|key|value)/": (1,)},
    ),
    "t5": (
        lambda: hub.T5Backbone(**COMMON, num_heads=4),
        {f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in TEXT.items()},
        18,
        {},
    ),
    "vit": (
        lambda: hub.ViTBackbone((4, 4, 24), 2, 1, 4, 32, 48),
        random((1, 4, 4, 24)),
        7,
        {"attention_output": (0, 1), "patch_embedding": (2,)},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_kernel_gets_some_input_rows_and_a_part_sized_gradient(name):
    make, x, count, special = MODELS[name]
    model = make()
    slices = tso.select_by_rank(model, 1)
    assert len(slices) == count
    model.compile(tso.optimizers.SliceOptimizer("sgd", slices, others="freeze"), "mse")
    report = tso.explain(model, x, keras.tree.map_structure(np.zeros_like, model(x)))
    assert {(one.gradient, one.notes) for one in report if one.trained} == {("part", ())}
    for part in slices:
        kernel = part.parent
        axes = next((a for pattern, a in special.items() if re.search(pattern, kernel.path)), (0,))
        part.assign(np.full(part.shape, np.nan))
        chosen = np.moveaxis(np.isnan(kernel.numpy()), axes, range(len(axes)))
        rows = chosen.reshape(np.prod(chosen.shape[: len(axes)]), -1)
        assert (rows.any(axis=1) == rows.all(axis=1)).all(), kernel.path
        outputs = 32 if "patch" in kernel.path else rows.shape[1]
        assert 0 <= rows.size // outputs + outputs - rows.sum() < rows.shape[1], kernel.path


def language_model():
    keras.utils.set_random_seed(0)
    return hub.LlamaCausalLM(MODELS["llama"][0](), preprocessor=None)


def test_a_task_is_saved_after_sampling_and_a_traced_generate_sees_its_switch(tmp_path):
    model, served, path = language_model(), language_model(), tmp_path / "task.h5"
    prompt = {"token_ids": IDS * [[1, 0, 0, 0]], "padding_mask": np.array([[1, 0, 0, 0]], bool)}

    def generated(model):
        return model.generate(prompt, stop_token_ids=None)["token_ids"].tolist()

    slices = tso.select_by_rank(model, 4)
    model.compile(tso.optimizers.SliceOptimizer(tso.optimizers.Adam(0.05), slices, others="freeze"))
    for _ in range(40):
        model.train_on_batch({name: x[:, :-1] for name, x in TEXT.items()}, IDS[:, 1:])
    for one in (model, served):
        one.compile(sampler="greedy")
    with pytest.raises(ValueError, match="compiled again"):
        tso.save_delta(model, path)
    tso.save_delta(model, path, slices=slices)

    base, weights, tasks = generated(served), served.get_weights(), tso.DeltaSwitch(served)
    tasks.add("task", path)
    tasks.use("task")
    assert generated(served) == IDS.tolist() != base
    tasks.use(None)
    assert generated(served) == base
    for actual, expected in zip(served.get_weights(), weights, strict=True):
        assert_same_bits(actual, expected)


def test_remat_keeps_the_gradients_part_sized():
    model = language_model()
    (block,) = model.backbone.transformer_layers
    call = block.call  # In a graph, `keras.remat` takes no keyword arguments.
    block.call = lambda x, **options: keras.remat(lambda x: call(x, **options))(x)
    slices = tso.select_by_rank(model, 1)
    model.compile(tso.optimizers.SliceOptimizer("sgd", slices, others="freeze"))
    report = tso.explain(model, TEXT, IDS)
    assert [(one.gradient, one.notes) for one in report if one.trained] == [("part", ())] * 7
