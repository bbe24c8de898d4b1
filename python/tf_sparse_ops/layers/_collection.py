"""Many features, and their tables, in one layer."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends.workers import Workers
from tf_sparse_ops._private import keras_names, trackables
from tf_sparse_ops._private.keras_names import Store
from tf_sparse_ops.layers._across_workers import answer
from tf_sparse_ops.layers._bags import Batch, Result
from tf_sparse_ops.layers._dynamic_embedding import DynamicEmbedding
from tf_sparse_ops.layers._embedding import Embedding
from tf_sparse_ops.layers._embedding_bag import EmbeddingBag
from tf_sparse_ops.layers._table_layer import TableLayer, TableUser

_KINDS = (Embedding, EmbeddingBag, DynamicEmbedding)
_SMALLEST_DIVIDED = 2**16  # In numbers. To keep a copy of a smaller table costs next to nothing.


class TableConfig(Protocol):
    """What we read of keras-rs's class of this name."""

    name: str
    vocabulary_size: int
    embedding_dim: int
    initializer: str | keras.Initializer
    combiner: str


class FeatureConfig(Protocol):
    """The same."""

    table: TableConfig
    input_shape: tuple[int | None, ...]
    output_shape: tuple[int | None, ...]


@keras.saving.register_keras_serializable(package="tf_sparse_ops")
class EmbeddingCollection(TableUser):
    """Looks up many features at once, and gives for each what its own layer would give.

    All lookups are one call, so a model with many features is traced and compiled quickly. Features
    that share a `DynamicEmbedding` count as one batch, so none evicts the keys of another.

    >>> items = tso.layers.EmbeddingBag(1000, 8)
    >>> users = tso.layers.DynamicEmbedding(500, 4)
    >>> layer = tso.layers.EmbeddingCollection({"user": users, "item": items, "history": items})
    >>> rows = layer({"user": tf.constant(["ann"]), "item": [7], "history": [[3, 9]]})
    >>> {name: tuple(row.shape) for name, row in rows.items()}
    {'user': (1, 4), 'item': (1, 8), 'history': (1, 8)}

    Args:
        features: For the name of each feature, an `Embedding`, `EmbeddingBag` or `DynamicEmbedding`
            of this package. Features that are given the same layer share its table.
        sharding: With "auto", under a `tso.distribute.MultiWorkerStrategy`, each worker keeps only
            its own rows of each table that has at least 65,536 numbers. Elsewhere it does nothing.
        **kwargs: The arguments of any Keras layer.
    """

    built: bool

    def __init__(
        self, features: Mapping[str, TableLayer], *, sharding: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        if not isinstance(features, Mapping) or not features:
            raise ValueError(
                f"features must be a dict with at least one layer, but is {features!r}."
            )
        if sharding not in (None, "auto"):
            raise ValueError(f'sharding = {sharding!r}, but it must be "auto" or None.')
        for name, layer in features.items():
            _check_feature(name, layer)
        self.sharding = sharding
        # Files go by the tables' order, so that must not depend on the order of the dict.
        self._tables = list({id(features[n]): features[n] for n in sorted(features)}.values())
        places = {id(layer): place for place, layer in enumerate(self._tables)}
        self.__dict__.update(_places={name: places[id(x)] for name, x in features.items()})
        for name, layer in features.items():  # A checkpoint does not follow the list.
            trackables.track(self, f"feature_{name}", layer)
        if sharding and _divide_large(self._tables):
            self.supports_jit = False
        self.supports_masking = any(layer.supports_masking for layer in self._tables)
        if not kwargs.get("trainable", True):
            self.trainable = False  # Now that it has the tables, this reaches them.
        keras_names.take_inputs_as_given(self)

    @classmethod
    def from_feature_configs(
        cls, configs: Mapping[str, FeatureConfig], **kwargs: Any
    ) -> EmbeddingCollection:
        """Makes the layer that keras-rs's `DistributedEmbedding` would be for a CPU or GPU.

        As there, a table's `optimizer` is not used. Give one to `SplitOptimizer`.

        Args:
            configs: A `FeatureConfig` for the name of each feature.
            **kwargs: The arguments of any Keras layer.
        """
        keeps_axis: dict[int, set[bool]] = {}
        for config in configs.values():
            if (rank := len(config.input_shape)) > 1:
                keeps_axis.setdefault(id(config.table), set()).add(len(config.output_shape) > rank)
        layers: dict[int, TableLayer] = {}
        for uid, table in {id(one.table): one.table for one in configs.values()}.items():
            sizes = table.vocabulary_size, table.embedding_dim
            options: dict[str, Any] = {
                "embeddings_initializer": table.initializer,
                "name": table.name,
            }
            if len(kinds := keeps_axis.get(uid, {False})) > 1:
                raise ValueError(
                    f"The table {table.name} has features that are pooled and others that are not. "
                    "Give the others an input_shape that ends in 1, and so a bag for each id."
                )
            pooled = not any(kinds)
            layers[uid] = (
                EmbeddingBag(*sizes, table.combiner, **options)
                if pooled
                else Embedding(*sizes, **options)
            )
        return cls({name: layers[id(config.table)] for name, config in configs.items()}, **kwargs)

    @property
    def features(self) -> dict[str, TableLayer]:
        """The layer of each feature."""
        return {name: self._tables[place] for name, place in self._places.items()}

    def __dir__(self) -> list[str]:
        # Keras saves what it finds here, and would find the tables under several names.
        return [name for name in super().__dir__() if name != "features"]

    def build(self, ids_shape: Any = None, weights_shape: Any = None) -> None:
        """Creates the tables."""
        for layer in self._tables:
            if not layer.built:
                layer.build()
        self.built = True

    def __call__(self, ids: Mapping[str, Batch], weights: Any = None, **kwargs: Any) -> Any:
        # Keras refuses a dict that has both tensors and arrays.
        return super().__call__(_as_tensors(ids), _as_tensors(weights), **kwargs)

    def _layers_for(self, ids: object, weights: object = None) -> dict[str, TableLayer]:
        """The layer for each feature of a call."""
        if not isinstance(ids, Mapping) or not isinstance(weights, Mapping | None):
            kind = type(weights if isinstance(ids, Mapping) else ids).__name__
            raise TypeError(
                f"{self.name} takes dicts by the name of the feature, but got a {kind}."
            )
        if unknown := [name for name in ids if name not in self._places]:
            raise ValueError(
                f"{self.name} has no feature {unknown[0]!r}, but only {list(self._places)}."
            )
        if unused := [name for name in weights or () if name not in ids]:
            raise ValueError(f"There are weights for {unused[0]!r}, but no ids.")
        return {name: self._tables[self._places[name]] for name in ids}

    @tf.autograph.experimental.do_not_convert
    def call(
        self,
        ids: Mapping[str, Batch],
        weights: Mapping[str, Batch] | None = None,
        training: bool | None = None,
    ) -> dict[str, Result]:
        """Gives the result of each feature's layer.

        Args:
            ids: The ids or keys of some or all features, as their layers take them.
            weights: The weights of those among them that have any.
            training: Whether keys are counted and get rows.
        """
        requests = []
        for name, layer in self._layers_for(ids, weights).items():
            try:
                request = layer._request(ids[name], (weights or {}).get(name), training)
            except (TypeError, ValueError) as error:
                raise type(error)(f"In the feature {name!r}: {error}") from error
            requests.append(dataclasses.replace(request, name=name))
        return dict(zip(ids, answer(requests), strict=True))

    def quantize(self, mode: Any = None, type_check: bool = True, **options: Any) -> None:
        """Quantizes each table that is not quantized yet. `mode` is "int8"."""
        if keras_names.is_model_quantizing():  # It comes to the tables by itself.
            return
        if not self.built:
            raise ValueError(f"{self.name} has no tables to quantize yet. Call its build first.")
        for layer in self._tables:
            layer._check_can_quantize(mode or getattr(options.get("config"), "mode", None))
        for layer in self._tables:
            if not layer._is_quantized_table:
                layer.quantize(mode, **options)

    def compute_mask(self, ids: Mapping[str, Batch], mask: Any = None) -> dict[str, Any] | None:
        """The mask of each feature's layer, or None."""
        if not self.supports_masking:
            return None
        return {
            name: layer.compute_mask(ids[name]) for name, layer in self._layers_for(ids).items()
        }

    def compute_output_shape(self, ids_shape: Any, weights_shape: Any = None) -> dict[str, Any]:
        layers = self._layers_for(ids_shape)
        return {name: layer.compute_output_shape(ids_shape[name]) for name, layer in layers.items()}

    def compute_output_spec(
        self,
        ids: Mapping[str, keras.KerasTensor],
        weights: Mapping[str, keras.KerasTensor] | None = None,
        training: bool | None = None,
    ) -> dict[str, keras.KerasTensor]:
        layers = self._layers_for(ids, weights)
        return {name: layer.compute_output_spec(ids[name]) for name, layer in layers.items()}

    def save_own_variables(self, store: Store) -> None:
        for layer in self._tables:
            layer._check_is_whole("be saved in a Keras file")
        store["features"] = np.frombuffer(json.dumps(self._places).encode(), np.uint8)

    def load_own_variables(self, store: Store) -> None:
        """Raises if a Keras file, which goes by the tables' order, would give one to another."""
        for layer in self._tables:
            layer._check_is_whole("load a Keras file")
        saved = json.loads(np.asarray(store["features"]).tobytes())
        common = saved.keys() & self._places.keys()
        unnamed = {*self._places.values()} - {self._places[name] for name in common}
        if len(unnamed) > 1 or any(saved[name] != self._places[name] for name in common):
            raise ValueError(
                f"The file has the features {sorted(saved)}, and its tables would go to other "
                f"features of {self.name}. Load it into a collection with those, and then put "
                "that one's layers into the new collection."
            )

    def get_config(self) -> dict[str, Any]:
        # Keras marks a layer as shared from its second config on. Its mark on the first one would
        # come too late, when ours has been copied.
        tables = list(map(keras.layers.serialize, self._tables * 2))[len(self._tables) :]
        own = {"tables": tables, "features": list(self._places.items()), "sharding": self.sharding}
        return super().get_config() | own

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> EmbeddingCollection:
        config = dict(config)
        tables = list(map(keras.layers.deserialize, config.pop("tables")))
        return cls({name: tables[place] for name, place in config.pop("features")}, **config)


def _divide_large(tables: list[TableLayer]) -> bool:
    """Divides the large tables among the workers, if there are any. Returns whether it did."""
    workers, strategy = Workers.of(), tf.distribute.get_strategy()
    is_stock = type(strategy) is tf.distribute.MultiWorkerMirroredStrategy
    if is_stock and strategy.num_replicas_in_sync > len(strategy.extended.worker_devices):
        raise ValueError('sharding="auto" needs a tso.distribute.MultiWorkerStrategy.')
    large = [
        layer
        for layer in tables
        if math.prod(layer._table_shape) >= _SMALLEST_DIVIDED
        and 1 < workers.count <= layer._table_shape[0]
    ]
    if large:
        workers.check_can_swap()
    if large and workers.replicas_each > 1:
        raise ValueError(
            f'sharding="auto" needs one device for each worker, but this one has '
            f"{workers.replicas_each}. Start a worker for each GPU, with CUDA_VISIBLE_DEVICES."
        )
    new = [layer for layer in large if layer._share is None]
    for layer in new:
        if obstacle := layer._obstacle_to_dividing():
            raise ValueError(f"{layer.name} cannot be divided among workers: it has {obstacle}.")
    for layer in new:
        layer._divide(workers)
    return bool(large)


def _as_tensors(given: object) -> object:
    """Converts the arrays and lists in a dict. Integers in a list become int64, as keys need."""
    if not isinstance(given, Mapping):
        return given
    return {
        name: tf.convert_to_tensor(x, dtype_hint=tf.int64 if isinstance(x, list) else None)
        if isinstance(x, np.ndarray | list)
        else x
        for name, x in given.items()
    }


def _check_feature(name: object, layer: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"The name of a feature must be a string, but one is {name!r}.")
    if not isinstance(layer, _KINDS):
        raise TypeError(
            f"The feature {name!r} needs an Embedding, EmbeddingBag or DynamicEmbedding of "
            f"tf_sparse_ops.layers, but has a {type(layer).__module__}.{type(layer).__name__}."
        )
    if layer.activity_regularizer is not None or all(
        type(layer).call is not kind.call for kind in _KINDS
    ):
        raise ValueError(
            f"The layer of the feature {name!r} has an activity_regularizer or a call of its own, "
            "which a collection would not run. Call that layer by itself."
        )
