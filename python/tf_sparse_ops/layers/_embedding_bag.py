"""A lookup that gives one row for each bag of ids."""

from __future__ import annotations

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends.dtypes import arithmetic_type
from tf_sparse_ops._geometry.sizes import plain_int
from tf_sparse_ops._private import trackables
from tf_sparse_ops._private.keras_names import Store
from tf_sparse_ops._tables import checkpoint_shards, resharding
from tf_sparse_ops.layers._across_workers import answer
from tf_sparse_ops.layers._bags import Batch, FlatBags, as_row_numbers, check_combiner, pooled_shape
from tf_sparse_ops.layers._requests import Request, Shard
from tf_sparse_ops.layers._table_layer import FixedTableLayer

_NO_LORA = "A table in several shards cannot have a LoRA."


@keras.saving.register_keras_serializable(package="tf_sparse_ops")
class EmbeddingBag(FixedTableLayer):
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
        check_combiner(combiner)
        if not isinstance(shards, int | np.integer) or not 1 <= shards <= input_dim:
            raise ValueError(f"shards = {shards!r}, but it must be from 1 to input_dim.")
        if shards > 1 and kwargs.get("lora_rank"):
            raise ValueError(_NO_LORA)
        initial = kwargs.pop("weights", None)
        super().__init__(*map(plain_int, (input_dim, output_dim)), **kwargs)
        self.combiner, self.shards, self.supports_masking = combiner, int(shards), False
        self.__dict__.update(
            _first_edges=("shard_0", "_embeddings") if shards > 1 else ("shard_0",)
        )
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
        """Quantizes the table, as the stock layer does. Lookups in int8 stay fused."""
        if self.shards == 1:
            super().quantize(mode, type_check, **options)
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
        return answer([self._request(ids, weights, None)])[0]

    def _request(self, ids: Batch, weights: Batch | None, training: bool | None) -> Request:
        bags = FlatBags.of(ids, weights, arithmetic_type(self.variable_dtype), as_row_numbers)
        return Request(
            self.name,
            self._shards(),
            bags,
            self.compute_dtype,
            self.input_dim,
            self.combiner,
            self.mask_zero,
        )

    def _shards(self) -> list[Shard]:
        if self.shards == 1:
            return super()._shards()
        parts = zip(self._parts, self._ranges(), strict=True)
        return [dataclasses.replace(part._shards()[0], first_id=ids.start) for part, ids in parts]

    def compute_mask(self, ids: Batch, mask: Any = None) -> None:
        """Every bag has a result, so nothing is masked."""

    def compute_output_shape(self, ids_shape: Any, weights_shape: Any = None) -> Any:
        return pooled_shape(tuple(ids_shape), self.output_dim)

    def compute_output_spec(self, ids: keras.KerasTensor, weights: Any = None) -> keras.KerasTensor:
        self._note_input(ids)
        return keras.KerasTensor(self.compute_output_shape(ids.shape), dtype=self.compute_dtype)

    def save_own_variables(self, store: Store) -> None:
        if self.shards == 1:
            super().save_own_variables(store)

    def load_own_variables(self, store: Store) -> None:
        if resharding.has_loaded(store, self.weights):  # With the layer that this is a shard of.
            return
        entries = resharding.entries_of_shards(store)
        if len(entries) not in (0, self.shards) and self.built and not self.lora_enabled:
            resharding.load(store, entries, self.path, [x.storage.weights for x in self._shards()])
        elif self.shards == 1:
            super().load_own_variables(store)

    def _adapt_to(self, saved: trackables.SavedObject) -> None:
        if len(checkpoint_shards.shards_of(saved)) not in (0, self.shards):
            self.build()
            checkpoint_shards.adapt(saved, self, [x.storage.weights for x in self._shards()])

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
