"""The cases, their contenders and their targets."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks import bare_loop, deltas, fine_tuning, llama, open_tables, peers, recommenders
from benchmarks import contenders as tf_side
from benchmarks.harness import Contender
from benchmarks.workloads import EPSILON, LEARNING_RATE, Columns, Keyed, Rows, Tables

call = functools.partial


@dataclasses.dataclass
class Case:
    """A comparison.

    Attributes:
        local: Makes each contender that runs in this process.
        remote: A function of `peers` with its arguments, for each contender that runs elsewhere.
        targets: The least speed-up of ours over a contender. 0.5 means at most twice its time.
        tolerance: How far a contender's movement may be from ours, in relative norm.
        most_rounds: A limit on the turns, for a case whose every step takes seconds.
    """

    local: dict[str, Callable[[], Any]]
    remote: dict[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    targets: dict[str, float] = dataclasses.field(default_factory=dict)
    tolerance: float = 1e-3
    most_rounds: int = 1000


def _lazy_adam(work: Rows, dtype: tf.DType = tf.float32) -> dict[str, Any]:
    return {
        "ours": lambda: tf_side.sparse(work, tso.optimizers.Adam(LEARNING_RATE), dtype),
        "tf_composed": call(tf_side.composed, work, dtype),
    }


def _adagrad(work: Rows, optimizer: Any, epsilon: float, rule: str, target: float) -> Case:
    local = {"ours": lambda: tf_side.sparse(work, optimizer(LEARNING_RATE, 0.0, epsilon))}
    return Case(local, {"fbgemm": (peers.fbgemm, work, rule)}, {"fbgemm": target})


def _columns(work: Columns) -> dict[str, Any]:
    return {"ours": call(tf_side.columns, work), "tf_contiguous": call(tf_side.contiguous, work)}


def _train_on_batch(rows: int, xla: bool) -> Case:
    large, small = Rows(rows, count=1024), Rows(rows // 100, count=1024)
    step = call(tf_side.train_on_batch, xla=xla)
    local = {
        "ours": call(step, large, tso.optimizers.AdamW, agrees_for=1),
        "ours_small_table": call(step, small, tso.optimizers.AdamW, agrees_for=0),
        "keras": call(step, large, tf_side.DenseAdamW, agrees_for=1),
    }
    return Case(local, targets={"ours_small_table": 0.5})


def _under_xla(work: Rows) -> Case:
    def make(work: Rows, **options: Any) -> Any:
        return lambda: tf_side.sparse(work, tso.optimizers.Adam(LEARNING_RATE), **options)

    quarter = dataclasses.replace(work, rows=work.rows // 4)
    local = {
        "ours": make(work, xla=True),
        "ours_without_xla": make(work),
        "ours_in_condition": make(work, xla=True, in_condition=True),
        "ours_in_condition_quarter": make(quarter, xla=True, in_condition=True, agrees_for=0),
    }
    return Case(local, targets={"ours_without_xla": 1 / 1.25})


def _exact(work: Rows) -> Case:
    def make(layers: Any, optimizer: Any, agrees_for: int, **options: Any) -> Any:
        return lambda: tf_side.whole_step(
            work, layers.Embedding, optimizer(LEARNING_RATE, **options), agrees_for
        )

    local = {
        "ours": make(tso.layers, tso.optimizers.AdamW, 3, sparse_mode="exact"),
        "ours_lazy": make(keras.layers, tso.optimizers.AdamW, 1),
        "keras": make(keras.layers, tf_side.DenseAdamW, 3),
        "bare_loop": call(bare_loop.whole_adam_step, work, is_exact=True),
        "bare_loop_lazy": call(bare_loop.whole_adam_step, work, is_exact=False),
    }
    return Case(local, targets={"ours_lazy": 1 / 1.5}, most_rounds=3)


def _tables(shrink: int) -> dict[str, Case]:
    work = Tables(rows=100_000 // shrink, batch=2048 // shrink)

    def rowwise(work: Tables, **options: bool) -> Any:
        return lambda: recommenders.training(work, recommenders.rowwise_adagrad(), **options)

    def against_fbgemm(work: Tables, target: float) -> Case:
        local = {"ours": rowwise(work), "ours_separate_layers": rowwise(work, together=False)}
        return Case(local, {"fbgemm": (peers.fbgemm_bags, work)}, {"fbgemm": target})

    def yardstick(**changes: int) -> Any:
        return lambda: dataclasses.replace(
            rowwise(dataclasses.replace(work, **changes))(), agrees_for=0
        )

    bare = {
        "bare_loop": call(bare_loop.tables, work, accumulation_steps=4),
        "bare_loop_plain": call(bare_loop.tables, work),
    }
    options = {"global_clipnorm": {}, "mixed_float16": {}, "gradient_accumulation_steps": bare}
    return {
        "tables_bags_of_20": against_fbgemm(work, 2.3),
        "tables_bags_of_1": against_fbgemm(dataclasses.replace(work, bag=1), 2.2),
        "tables_adam_bags_of_20": Case(
            {"ours": lambda: recommenders.training(work, tso.optimizers.Adam(LEARNING_RATE))},
            {"torch": (peers.torch_bags, work)},
            {"torch": 7},
            most_rounds=5,
        ),
        "tables_tenfold": Case(
            {
                "ours": yardstick(tables=4),
                "ours_40_tables": yardstick(tables=40),
                "ours_bags_of_200": yardstick(tables=4, bag=200),
            },
            most_rounds=5,
        ),
        **{
            f"tables_with_{name}": Case(
                {"ours": call(recommenders.with_option, work, name), "ours_plain": yardstick()}
                | bounds,
                targets={"ours_plain": 1 / 1.3},
                most_rounds=5,
            )
            for name, bounds in options.items()
        },
        "tables_int8_lookup": Case(
            {
                "ours": call(recommenders.serving, work, int8=True),
                "ours_float32": call(recommenders.serving, work, int8=False),
            },
            {"fbgemm": (peers.fbgemm_int8, work)},
            {"fbgemm": 1},
            tolerance=2e-2,  # Each rounds to int8 in its own way.
        ),
    }


def _features(shrink: int) -> dict[str, Case]:
    work = Tables(max(200 // shrink, 2), rows=10_000 // shrink, width=16, batch=256, bag=5)

    def both(make: Callable[..., Contender], **options: bool) -> dict[str, Callable[[], Any]]:
        ways = {"ours": True, "ours_separate_layers": False}
        return {name: call(make, work, together=x, **options) for name, x in ways.items()}

    return {
        "features_first_step": Case(both(recommenders.first_step, xla=False), most_rounds=1),
        "features_first_step_xla": Case(both(recommenders.first_step, xla=True), most_rounds=1),
        "features_step": Case(
            both(recommenders.later_step)
            | {"keras_without_tables": call(recommenders.step_without_tables, work)}
        ),
    }


def _keys(shrink: int) -> dict[str, Case]:
    work = Keyed(1_000_000 // shrink, 2_000_000 // shrink, count=16_384 // shrink)

    def changed(evict: str = "lru", **changes: int) -> Any:
        return call(open_tables.keyed, dataclasses.replace(work, **changes), evict)

    full = call(changed, capacity=work.known)
    flat = {"ours_full": full(), "ours_thrice_the_capacity": changed(capacity=3 * work.capacity)}
    patterns = {"ours_sequential": changed(stride=1), "ours_strided": changed(stride=2**32)}
    evicting = {
        "ours_evicting_a_tenth": full(new=work.count // 10),
        "ours_evicting_a_tenth_lfu": full("lfu", new=work.count // 10),
        "ours_evicting_all": full(new=work.count),
    }
    return {
        "keys_adam": Case(
            {"ours": changed(), "ours_fixed_table": call(open_tables.fixed, work)},
            {"addons": (peers.addons, work)},
            {"ours_fixed_table": 1 / 1.5, "addons": 5},
        ),
        "keys_capacity": Case({"ours": changed(), **flat}),
        "keys_patterns": Case({"ours": changed(), **patterns}),
        "keys_evicting": Case({"ours": full(), **evicting}),
        "keys_removing": Case(
            {
                name: call(
                    recommenders.removing,
                    dataclasses.replace(work, known=known, count=max(1000 // shrink, 1)),
                )
                for name, known in [("ours", work.known), ("ours_a_tenth", work.known // 10)]
            },
            targets={"ours_a_tenth": 1 / 1.5},
        ),
    }


def _deltas(work: Rows) -> dict[str, Case]:
    return {
        name: Case(
            {"ours": call(make, work), "copy": call(deltas.copying, work)},
            targets={"copy": 1 / 3},
            most_rounds=5,
        )
        for name, make in [("delta_save", deltas.saving), ("delta_load", deltas.loading)]
    }


def _llama(width: int, method: str, *, xla: bool) -> Contender:
    return llama.stepping(llama.model_of(width, 4), method, 256, xla=xla)


def _fine_tuning(shrink: int) -> dict[str, Case]:
    width, rows, cases = max(2048 // shrink, 32), 50_257 // shrink, {}
    keys = {
        "rows": np.s_[:16],
        "columns": np.s_[:, np.random.default_rng(0).permutation(width)[:16]],
    }
    for (name, key), xla in itertools.product(keys.items(), (False, True)):
        make = call(fine_tuning.dense_layers, width, xla=xla)
        local = {
            "ours": call(make, fine_tuning.of_each_kernel(key)),
            "floor": call(make, fine_tuning.first_bias),
            "keras_lora": call(make, None),
        }
        targets = {"floor": 1 / 1.1, "keras_lora": 1.5}
        cases[f"dense_{name}{'_xla' * xla}"] = Case(local, targets=targets)
    for xla in (False, True):
        cases["llama_by_rank" + "_xla" * xla] = Case(
            {name: call(_llama, width // 2, name, xla=xla) for name in llama.METHODS},
            targets={"floor": 1 / 1.08, "keras_lora": 1.25},
        )
    cases["delta_switch"] = Case(
        {
            "ours": call(deltas.switching, width // 4, 4),
            "assign": call(deltas.assigning, width // 4, 4),
            "ten_times_the_model": call(deltas.switching, width // 4, 40),
        },
        targets={"assign": 1 / 2},
    )
    tied, each = call(fine_tuning.tied_table, rows), call(fine_tuning.per_example, width // 2)
    return cases | {
        "tied_new_rows": Case(
            {
                "ours": call(tied, fine_tuning.last_rows),
                "floor": call(tied, fine_tuning.first_bias),
            },
            targets={"floor": 1 / 1.1},
        ),
        "per_example_columns": Case(
            {"ours": call(each, sliced=True), "whole_kernel": call(each, sliced=False)}
        ),
    }


def main_cases(shrink: int = 1) -> dict[str, Case]:
    """The cases with targets. `shrink` divides their sizes."""
    uniform = Rows(1_000_000 // shrink, count=16_384 // shrink)
    zipf, columns = dataclasses.replace(uniform, ids_are="zipf"), Columns(4096 // shrink)
    return {
        "adam_rows_uniform": Case(
            {
                **_lazy_adam(uniform),
                "keras": lambda: tf_side.sparse(
                    uniform, keras.optimizers.Adam(LEARNING_RATE), agrees_for=1
                ),
                "bare_loop": call(bare_loop.adam, uniform),
                "ours_kernel_alone": call(tf_side.kernel_on_rows, uniform),
                "empty_function": tf_side.empty_function,
            },
            {"torch": (peers.sparse_adam, uniform)},
            {"tf_composed": 6, "bare_loop": 1 / 1.25},
            most_rounds=3,
        ),
        "adam_rows_uniform_xla": _under_xla(uniform),
        "compiling_26_tables": Case(
            {
                "ours": call(tf_side.compiling, max(26 // shrink, 2), with_kernels=True),
                "ours_portable": call(tf_side.compiling, max(26 // shrink, 2), with_kernels=False),
            },
            targets={"ours_portable": 3},
            most_rounds=1,
        ),
        "adam_rows_zipf": Case(
            {**_lazy_adam(zipf), "ours_kernel_alone": call(tf_side.kernel_on_rows, zipf)},
            {"torch": (peers.sparse_adam, zipf)},
        ),
        "adam_columns": Case(
            {**_columns(columns), "ours_kernel_alone": call(tf_side.kernel_on_columns, columns)},
            {"torch": (peers.fused_adam, columns)},
        ),
        # Keras's Adagrad has epsilon under the root.
        "adagrad_rows_uniform": _adagrad(
            uniform, tso.optimizers.Adagrad, EPSILON**2, "EXACT_ADAGRAD", 5
        ),
        "rowwise_adagrad_rows_uniform": _adagrad(
            uniform, tso.optimizers.RowwiseAdagrad, EPSILON, "EXACT_ROWWISE_ADAGRAD", 1.6
        ),
        "train_on_batch": _train_on_batch(uniform.rows, xla=False),
        "train_on_batch_xla": _train_on_batch(uniform.rows, xla=True),
        "exact_step": _exact(uniform),
        **_tables(shrink),
        **_features(shrink),
        **_keys(shrink),
        **_fine_tuning(shrink),
        **_deltas(Rows(4_000_000 // shrink, width=32, count=16_384 // shrink)),
    }


def sweep_cases(shrink: int = 1) -> dict[str, Case]:
    """The cases that look for cliffs."""
    uniform, columns = Rows(1_000_000 // shrink, count=16_384 // shrink), Columns(4096 // shrink)
    cases = {}
    for width in (1, 2, 4, 7, 8, 16, 33, 256, 1024):
        rows = uniform.rows * 64 // max(width, 64)
        cases[f"width_{width}"] = Case(
            _lazy_adam(dataclasses.replace(uniform, rows=rows, width=width))
        )
    for count in (10**n for n in range(7)):
        cases[f"ids_{count}"] = Case(
            _lazy_adam(dataclasses.replace(uniform, count=-(-count // shrink)))
        )
    many = dataclasses.replace(uniform, count=100_000 // shrink)
    cases["one_frequent_id"] = Case(
        {
            **_lazy_adam(dataclasses.replace(many, ids_are="equal")),
            "ours_distinct_ids": lambda: tf_side.sparse(many, tso.optimizers.Adam(), agrees_for=0),
        },
        targets={"ours_distinct_ids": 1},
    )
    for dtype in (tf.bfloat16, tf.float16):
        # The stock ops round the step to 16 bits before they subtract it.
        local = _lazy_adam(uniform, dtype) | {
            "ours_nearest": lambda dtype=dtype: tf_side.sparse(
                uniform, tso.optimizers.Adam(LEARNING_RATE, rounding="nearest"), dtype
            ),
            "ours_float32": _lazy_adam(uniform)["ours"],
        }
        cases[dtype.name] = Case(local, targets={"ours_float32": 1}, tolerance=5e-2)
    cases["columns_stride_2"] = Case(_columns(dataclasses.replace(columns, stop=3072, stride=2)))
    gathered = dataclasses.replace(columns, gathered=True)
    cases["columns_gathered"] = Case(
        _columns(gathered) | {"bare_loop": call(bare_loop.adam_on_columns, gathered)},
        targets={"bare_loop": 1 / 1.3},
    )
    for name, count, eager in [
        ("200_small_slices", max(200 // shrink, 2), False),
        ("eager_small_slice", 1, True),
    ]:
        make = call(tf_side.small_parts, count, eager=eager)
        cases[name] = Case(
            {"ours": call(make, sliced=True), "keras": call(make, sliced=False)},
            targets={"keras": 1},
        )
    cases["making_a_slice"] = Case(
        {
            "ours": call(tf_side.making_a_slice, 10 * uniform.rows),
            "ours_small_table": call(tf_side.making_a_slice, 10),
        },
        targets={"ours_small_table": 0.5},
    )
    return cases
