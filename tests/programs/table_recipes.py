"""Draws the layer, the optimizer and the batches of a table program."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf
from lazy_optimizer import RATE, RULES
from machine import MODES, common_options

import tf_sparse_ops as tso

ROWS, WIDTH, BAGS, IDS = 12, 4, 3, 6
FIRST_VALUE = 0.5  # Of every new key.
KEYS = np.array([0, -1, 2**62, -(2**63), 10**15, *range(1, ROWS - 4)])
# A slice of the table's first shard. Moving sets follow three ids along an axis.
FIXED = {"rows": np.s_[1:4], "columns": np.s_[:, ::-2], "sparse rows": np.s_[[3, 0, 1]]}
MOVING = {"moving rows": 0, "moving columns": 1}


@dataclasses.dataclass
class Table:
    """A layer of `tso.layers`, and the form of its input."""

    layer: str
    arguments: dict
    dtype: str
    form: str
    weighted: bool

    @staticmethod
    def draw(choose):
        layer = choose(["Embedding", *["EmbeddingBag", "DynamicEmbedding"] * 3])
        dtype = choose(["float32", "float32", "float32", "bfloat16", "float16"])
        # A root would make 16-bit gradients inexact; see `Batch`.
        combiners = ["sum", "mean", *["sqrtn"] * (dtype == "float32")]
        arguments = {"input_dim": ROWS}
        if layer == "EmbeddingBag":
            arguments |= {"combiner": choose(combiners), "shards": choose([1, 2, 3])}
            arguments |= {"mask_zero": choose([False, True])}
        elif layer == "DynamicEmbedding":
            arguments = {"capacity": choose([5, 6, 8]), "combiner": choose([None, *combiners])}
            arguments |= {"evict": choose([None, *["lru", "lfu"] * 4])}
            arguments |= {
                "min_count": choose([1, 1, 2, 3]),
                "mask_zero": choose([False, False, True]),
            }
        if not arguments.get("combiner"):
            return Table(layer, arguments, dtype, "single", False)
        form = choose(["dense", "ragged", "sparse"])
        return Table(layer, arguments, dtype, form, choose([False, True]))

    @property
    def is_keyed(self):
        return self.layer == "DynamicEmbedding"

    def make_model(self):
        """The table, and beside it a kernel with a dense gradient."""
        table = getattr(tso.layers, self.layer)(
            output_dim=WIDTH,
            embeddings_initializer=keras.initializers.Constant(FIRST_VALUE),
            dtype=self.dtype,
            name="table",
            **self.arguments,
        )
        head = keras.layers.Dense(WIDTH, use_bias=False, name="head")
        ids, features = keras.Input([2], dtype="int64"), keras.Input([BAGS])
        return keras.Model([ids, features], [table(ids), head(features)])


@dataclasses.dataclass
class Training:
    """An optimizer that is allowed for a table, and how its steps run."""

    kind: str
    rule: str
    options: dict
    part: str | None
    densifies: bool
    scaling: str | None
    tracks_changes: bool
    mode: str
    in_collection: bool
    is_split: bool

    @staticmethod
    def draw(choose, table):
        kind = choose(["lazy", "lazy", "lazy", "exact", "lazy" if table.is_keyed else "stock"])
        rule, part = "Adam" if kind == "exact" else choose(list(RULES)), None
        if kind == "stock":
            part = choose(["rows", "columns"])
        elif kind == "lazy" and not table.is_keyed:
            part = choose([None] * 4 + [*FIXED, *MOVING])
        # An overwrite hides how the same step has rounded a 16-bit weight that has no copy.
        overwrites = table.dtype == "float32" or kind == "stock"
        options = common_options(choose, averages=kind != "exact", overwrites=overwrites)
        options |= choose([{}, {"weight_decay": 0.25}])
        densifies = kind == "stock" or (kind == "lazy" and choose([True] + [False] * 5))
        scaling = choose([None, None, "fixed", "dynamic", "dynamic"])
        tracks = kind != "stock" and choose([False, True, True])
        mode = choose(MODES)
        if mode == "xla" and table.form == "sparse":  # XLA cannot sort a SparseTensor.
            mode = "function"
        in_collection = choose([False, True])
        # Two optimizers have no common norm for accumulated gradients.
        can_split = kind != "stock" and not {"global_clipnorm", "gradient_accumulation_steps"} <= {
            *options
        }
        is_split = can_split and choose([False, False, True])
        return Training(
            kind, rule, options, part, densifies, scaling, tracks, mode, in_collection, is_split
        )

    def make_optimizer(self, weight, moving_ids):
        """The optimizer, and what it trains of `weight`."""
        options = RULES[self.rule] | self.options
        options |= {"sparse_mode": "exact"} if self.kind == "exact" else {}
        options |= {"track_changes": True} if self.tracks_changes else {}
        options |= {"loss_scale_factor": 4.0} if self.scaling == "fixed" else {}
        family = keras.optimizers if self.kind == "stock" else tso.optimizers
        optimizer, part = getattr(family, self.rule)(RATE, **options), weight
        if self.is_split:
            norm = options.pop("global_clipnorm", None)
            both = [getattr(family, self.rule)(RATE, **options) for _ in range(2)]
            optimizer = tso.optimizers.SplitOptimizer(*both, global_clipnorm=norm)
        if self.part in MOVING:
            part = tso.SliceVariable(weight, indices=moving_ids, axis=MOVING[self.part])
        elif self.part:
            is_sparse = self.part == "sparse rows"
            part = tso.SliceVariable(weight, FIXED[self.part], sparse_gradient=is_sparse)
        if self.part:
            optimizer = tso.optimizers.SliceOptimizer(optimizer, [part])
        if self.scaling == "dynamic":
            optimizer = tso.optimizers.LossScaleOptimizer(optimizer, 2.0, dynamic_growth_steps=5)
        return optimizer, part


class Batch:
    """Some ids, with the bag and the weight of each, and a slope of the loss for each bag.

    The loss is linear, and weights and slopes have few bits. So every gradient is exact, even in
    16 bits, and the programs can check how each step rounds.
    """

    def __init__(self, table, seed):
        self.table, generator = table, np.random.default_rng(seed)
        ids = generator.integers(0, generator.choice([ROWS // 3, ROWS, ROWS]), IDS)
        self.ids = KEYS[ids] if table.is_keyed else ids
        self.count = IDS if table.form == "single" else BAGS
        self.bags = np.arange(IDS) * self.count // IDS
        if table.form in ("ragged", "sparse"):
            self.bags = np.sort(generator.integers(0, BAGS, IDS))
        self.weights = generator.choice([0.5, 1.0, 2.0] if table.weighted else [1.0], IDS)
        self.slopes = generator.integers(-2, 3, (self.count, WIDTH)) / 2
        self.head_slopes = generator.integers(-2, 3, (BAGS, WIDTH)) / 2
        self.moving_ids = generator.integers(0, WIDTH, 3)

    def inputs(self):
        """The arguments of the layer."""
        values = [self.ids, *[self.weights.astype("float32")] * self.table.weighted]
        if self.table.form in ("single", "dense"):
            shape = [IDS] if self.table.form == "single" else [BAGS, -1]
            return [tf.reshape(one, shape) for one in values]
        if self.table.form == "sparse":
            places = np.stack([self.bags, np.arange(IDS)], 1)
            return [tf.SparseTensor(places, one, [BAGS, IDS]) for one in values]
        splits = np.searchsorted(self.bags, np.arange(BAGS + 1))
        return [tf.RaggedTensor.from_row_splits(one, splits, validate=False) for one in values]

    def pool(self, values, rows):
        """Each bag's result and its divisor. `rows` has -1 for an id that does not count."""
        shares = (self.bags == np.arange(self.count)[:, None]) * self.weights * (rows >= 0)
        by_combiner = {"mean": shares.sum(1), "sqrtn": np.linalg.norm(shares, axis=1)}
        divisors = by_combiner.get(self.table.arguments.get("combiner"), np.ones(self.count))
        divisors = np.where(divisors == 0, 1, divisors)[:, None]
        return shares @ values[rows] / divisors, divisors
