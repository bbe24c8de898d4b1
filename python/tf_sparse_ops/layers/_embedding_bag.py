"""A lookup that gives one row for each bag of ids."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import id_checks, id_ops, id_padding
from tf_sparse_ops._backends.bags import Bags
from tf_sparse_ops._backends.dtypes import arithmetic_type
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._geometry.sizes import plain_int
from tf_sparse_ops._gradients.pooling import Pooling
from tf_sparse_ops._private import keras_names, tf_names, trackables
from tf_sparse_ops._private.keras_names import Store
from tf_sparse_ops._variables import access, replicas
from tf_sparse_ops.layers._bags import Batch, FlatBags, check_combiner, pooled_shape
from tf_sparse_ops.layers._embedding import sharing_table

_NO_LORA = "A table in several shards cannot have a LoRA."


def sum_bags(weight: keras.Variable, ids: Ids, bags: Bags) -> tf.Tensor:
    """The weighted sum of each bag's rows of `weight`, by the fused lookup."""
    weights, device = bags.weights, replicas.local(weight).device
    if not ids.skips_bad_ids:
        ids = Ids(id_checks.under_xla(ids.values, weight.shape[0], device))
    if id_padding.is_needed(ids.values):
        padding = id_padding.pad_ids(ids.values)
        ids = Ids(padding.ids, skips_bad_ids=True)
        weights = None if weights is None else id_padding.pad_values(weights, padding)
    splits, by_bag = bags.splits, None
    if id_padding.is_needed(splits):  # The padding is empty bags.
        by_bag = id_padding.pad_ids(splits[1:], (None, weight.shape[1]))
        ends = tf.pad(by_bag.ids, [[1, 0]])
        splits = tf.where(ends < 0, tf.reduce_max(ends), ends)
    tf_names.variable_accessed(replicas.local(weight))
    source = access.for_reading(weight, Ids(ids.values, skips_bad_ids=True))
    with tf.device(source.handle.device):
        sums = Pooling(source, ids, splits).read(weights)
    return sums if by_bag is None else id_padding.trim_values(sums, by_bag)


@keras.saving.register_keras_serializable(package="tf_sparse_ops")
class EmbeddingBag(keras.layers.Embedding):
    """Looks up the ids along the last axis, which make a bag, and combines their rows into one.

    No tensor has a row for each id, in the lookup or in the update by one of our optimizers.

    >>> table = np.array([[0.0], [1.0], [5.0]])
    >>> layer = tso.layers.EmbeddingBag(3, 1, combiner="mean", weights=table)
    >>> layer(tf.ragged.constant([[1, 2], [], [2]])).numpy().tolist()
    [[3.0], [0.0], [5.0]]

    Args:
        input_dim: The number of rows. Ids are below it.
        output_dim: The width of a row.
        combiner: "sum" adds the rows, each times its weight. "mean" divides that by the sum of the
            weights, and "sqrtn" by the root of the sum of their squares. An empty bag gives zeros.
        shards: Into how many weights the rows are divided, for parameter servers to share.
        **kwargs: The other arguments of `keras.layers.Embedding`. With `mask_zero`, an id of 0 is
            padding, and counts as absent.
    """

    built: bool

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        combiner: str = "mean",
        *,
        shards: int = 1,
        **kwargs: Any,
    ) -> None:
        keras_names.check_backend()
        check_combiner(combiner)
        if not isinstance(shards, int | np.integer) or not 1 <= shards <= input_dim:
            raise ValueError(f"shards = {shards!r}, but it must be from 1 to input_dim.")
        if shards > 1 and kwargs.get("lora_rank"):
            raise ValueError(_NO_LORA)
        initial = kwargs.pop("weights", None)
        super().__init__(*map(plain_int, (input_dim, output_dim)), **kwargs)
        self.combiner, self.shards, self.supports_masking = combiner, int(shards), False
        if initial is not None:
            self.build()
            (table,) = initial if isinstance(initial, list) and len(initial) == 1 else [initial]
            if len(table) != input_dim:
                raise ValueError(f"weights has {len(table)} rows, but input_dim is {input_dim}.")
            self.set_weights([table[rows.start : rows.stop] for rows in self._ranges()])

    @property
    def embeddings(self) -> keras.Variable | tf.Tensor:
        """The table, if it is one weight."""
        if self.shards > 1:
            raise AttributeError("A table in several shards has no embeddings. Use its weights.")
        return super().embeddings

    def enable_lora(self, *args: Any, **kwargs: Any) -> None:
        """As in the stock layer. Lookups are then no longer fused."""
        if self.shards > 1:
            raise ValueError(_NO_LORA)
        super().enable_lora(*args, **kwargs)

    def _ranges(self) -> list[range]:
        """The ids of each shard."""
        ends = [self.input_dim * i // self.shards for i in range(self.shards + 1)]
        return list(map(range, ends, ends[1:]))

    def build(self, ids_shape: Any = None, weights_shape: Any = None) -> None:
        """Creates the table."""
        if self.built:
            return
        if self.shards == 1:
            with sharing_table(self):
                super().build(ids_shape)
            return
        options = ("embeddings_regularizer", "embeddings_constraint", "quantization_config")
        self._parts = []
        for number, rows in enumerate(self._ranges()):
            part = EmbeddingBag(
                len(rows),
                self.output_dim,
                embeddings_initializer=_reseeded(self.embeddings_initializer, number),
                dtype=self.dtype_policy,
                name=f"shard_{number}",
                trainable=self.trainable,
                **{name: getattr(self, name) for name in options if hasattr(self, name)},
            )
            part.build()
            self._parts.append(part)
            trackables.track(self, part.name, part)  # A checkpoint does not follow the list.
        self.built = True

    def quantize(self, mode: Any = None, type_check: bool = True, **options: Any) -> None:
        """Quantizes the table, as the stock layer does. Lookups are then no longer fused."""
        if self.shards == 1:
            super().quantize(mode, type_check and type(self) is not EmbeddingBag, **options)
        elif not self.built:
            raise ValueError(f"{self.name} has no table to quantize yet. Call its build first.")
        for part in getattr(self, "_parts", []):
            part.quantize(mode, **options)

    def quantized_call(self, ids: Batch, weights: Batch | None = None) -> tf.Tensor:
        return self.call(ids, weights)

    @tf.autograph.experimental.do_not_convert
    def call(self, ids: Batch, weights: Batch | None = None) -> tf.Tensor:
        """Gives a row for each bag.

        Args:
            ids: A dense tensor, or a ragged or sparse one of rank 2. In a vector, each id is a bag.
            weights: A factor for each id, in the same form. It can be differentiated too.
        """
        flat = FlatBags.of(ids, weights, arithmetic_type(self.variable_dtype))
        values = flat.values if flat.values.dtype.is_integer else tf.cast(flat.values, tf.int32)
        values = id_ops.as_ids(values, "ids")
        present = tf.not_equal(values, 0) if self.mask_zero else None
        bags = Bags(flat.splits, flat.weights_of(present))
        if self.shards == 1 and present is None:
            sums = self._sum(Ids(values), bags)
        else:
            if not trackables.in_save_context():
                values = id_ops.checked(values, self.input_dim)
            if present is not None:
                values = tf.where(present, values, -tf.ones_like(values))
            parts = zip(getattr(self, "_parts", [self]), self._ranges(), strict=True)
            sums = tf.add_n(
                [
                    part._sum(Ids(values - rows.start, skips_bad_ids=True), bags)
                    for part, rows in parts
                ]
            )
        return tf.cast(flat.combine(sums, self.combiner, present), self.compute_dtype)

    def _sum(self, ids: Ids, bags: Bags) -> tf.Tensor:
        is_stock = self.lora_enabled or self.quantization_mode is not None
        if not (is_stock or keras_names.in_stateless_scope() or trackables.in_save_context()):
            return sum_bags(self.embeddings, ids, bags)
        if not ids.skips_bad_ids:
            ids = Ids(id_checks.under_xla(ids.values, self.input_dim))
        inside = (ids.values >= 0) & (ids.values < self.input_dim)
        # The stock lookup would count a negative id from the end.
        spare = tf.constant(0 if ids.skips_bad_ids else self.input_dim, ids.values.dtype)
        look_up = super().call if self.quantization_mode is None else super().quantized_call
        rows = look_up(tf.where(inside, ids.values, spare))
        rows = tf.cast(rows, arithmetic_type(self.variable_dtype))
        return bags.sum_rows(tf.where(inside[:, None], rows, tf.zeros((), rows.dtype)), ids.values)

    def compute_mask(self, ids: Batch, mask: Any = None) -> None:
        """Every bag has a result, so nothing is masked."""

    def compute_output_shape(self, ids_shape: Any, weights_shape: Any = None) -> Any:
        return pooled_shape(tuple(ids_shape), self.output_dim)

    def compute_output_spec(self, ids: keras.KerasTensor, weights: Any = None) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(ids.shape), dtype=self.compute_dtype)

    def save_own_variables(self, store: Store) -> None:
        if self.shards == 1:
            super().save_own_variables(store)

    def load_own_variables(self, store: Store) -> None:
        if self.shards == 1:
            super().load_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | {"combiner": self.combiner, "shards": self.shards}
        for part in getattr(self, "_parts", [])[:1]:  # A model quantizes the shards themselves.
            own = part.get_config()
            config |= {name: own[name] for name in own.keys() & {"dtype", "quantization_config"}}
        return config


def _reseeded(initializer: keras.Initializer, number: int) -> keras.Initializer:
    """A copy of `initializer` with a seed of its own, or all shards would start alike."""
    config = initializer.get_config() if isinstance(initializer, keras.Initializer) else {}
    if "seed" not in config:
        return initializer
    seed = config["seed"] + number if isinstance(config["seed"], int) else None
    return type(initializer).from_config(config | {"seed": seed})
