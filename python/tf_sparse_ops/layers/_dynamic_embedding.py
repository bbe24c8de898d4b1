"""An embedding for keys that are not known ahead."""

from __future__ import annotations

import contextlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import key_maps, routing
from tf_sparse_ops._backends.dtypes import arithmetic_type
from tf_sparse_ops._backends.key_maps import Layout, Policy
from tf_sparse_ops._backends.workers import Workers
from tf_sparse_ops._geometry.sizes import reshape, sizes_of
from tf_sparse_ops._private import keras_names, tf_names, trackables
from tf_sparse_ops._private.aliases import Value
from tf_sparse_ops._private.keras_names import Store
from tf_sparse_ops._tables.keys import SAMPLE_BITS, Keys
from tf_sparse_ops._tables.storage import Storage, quantized
from tf_sparse_ops._tables.table import Table, keys_of
from tf_sparse_ops._variables import replicas
from tf_sparse_ops._variables.shares import Share
from tf_sparse_ops.layers._across_workers import answer
from tf_sparse_ops.layers._bags import Batch, FlatBags, Result, check_combiner, pooled_shape
from tf_sparse_ops.layers._keyed import Keyed
from tf_sparse_ops.layers._requests import Request, Shard
from tf_sparse_ops.layers._table_layer import TableLayer

_GRACE_PER_WORKER = 8


def _check_size(name: str, value: object, limit: int) -> None:
    if not isinstance(value, int | np.integer) or not 1 <= value < limit:
        raise ValueError(f"{name} = {value!r}, but it must be an integer from 1 to {limit - 1:,}.")


@keras.saving.register_keras_serializable(package="tf_sparse_ops")
class DynamicEmbedding(TableLayer):
    """Gives each int64 or string key a row of its own when training first sees it.

    A key without a row reads as zeros, and does not count in a mean. Outside training, nothing
    changes. Train the layer with an optimizer of `tf_sparse_ops.optimizers`, which gives a row's
    new owner fresh state.

    >>> layer = tso.layers.DynamicEmbedding(1000, 2, embeddings_initializer="ones")
    >>> _ = layer(tf.constant(["cat", "dog", "cat"]), training=True)
    >>> layer(tf.constant(["dog", "yak"])).numpy().tolist(), layer.size
    ([[1.0, 1.0], [0.0, 0.0]], 2)

    Args:
        capacity: The number of rows.
        output_dim: The width of a row.
        combiner: None gives a row for each key. "sum", "mean" and "sqrtn" combine the keys along
            the last axis, as `EmbeddingBag` does.
        min_count: How often training must see a key before it gets a row.
        evict: Which key gives up its row when there is no other. "lfu" is the one that was seen
            least often, where old sightings fade. "lru" is the one that was seen least recently.
            None raises instead.
        mask_zero: Whether key 0 and the empty string are padding. That reads as zeros, gets no row,
            and does not count in a mean.
        embeddings_initializer: What the values of a new key are drawn from.
        **kwargs: The arguments of any Keras layer.
    """

    built: bool
    _first_edges = ("embeddings",)

    def __init__(
        self,
        capacity: int,
        output_dim: int,
        *,
        combiner: str | None = None,
        min_count: int = 1,
        evict: str | None = "lfu",
        mask_zero: bool = False,
        embeddings_initializer: str | keras.Initializer = "uniform",
        **kwargs: Any,
    ) -> None:
        _check_size("capacity", capacity, 2**31)
        _check_size("output_dim", output_dim, 2**31)
        _check_size("min_count", min_count, 2**24)
        if combiner is not None:
            check_combiner(combiner)
        if evict not in ("lru", "lfu", None):
            raise ValueError(f'evict = {evict!r}, but it must be "lru", "lfu" or None.')
        super().__init__(**{"autocast": False, **kwargs})
        self.capacity, self.output_dim = int(capacity), int(output_dim)
        self.combiner, self.min_count, self.evict = combiner, int(min_count), evict
        self.mask_zero = bool(mask_zero)
        self.supports_masking = self.mask_zero and combiner is None
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        # XLA on a GPU cannot reach the map, which is in main memory. Keras turns XLA on for a
        # hidden GPU too, and string keys would then fail.
        self.supports_jit = not tf.config.list_physical_devices("GPU")
        keras_names.take_inputs_as_given(self)

    def build(self, keys_shape: Any = None, weights_shape: Any = None) -> None:
        """Creates the table, the map and the initializer's sample."""
        if self.built:
            return
        with keras_names.making_variables_now(), tf_names.creation_scope():
            self.embeddings = self._add_table(
                self.variable_dtype if self.quantization_mode is None else "int8"
            )
            # All workers have the same sample, so a key's first values do not depend on its worker.
            with contextlib.nullcontext() if self._share else replicas.beside(self.embeddings):
                self.sample = self.add_weight(
                    (2**SAMPLE_BITS, self.output_dim),
                    self.embeddings_initializer,
                    name="sample",
                    trainable=False,
                    autocast=False,
                )
            with replicas.on_host_of(self.embeddings):
                self.key_map = self.add_weight(
                    (self._new_layout.words,), "zeros", "int64", name="key_map", trainable=False
                )
            if self.quantization_mode is not None:
                self._check_can_quantize(self.quantization_mode)
                self._add_scales()
                keras_names.mark_quantized(self)
        self._share_table()
        self.built = True

    def _add_table(self, dtype: str) -> keras.Variable:
        shape, trainable = (self._rows, self.output_dim), dtype != "int8"
        with self._share.making_variables() if self._share else replicas.unpartitioned():
            return self.add_weight(
                shape, "zeros", dtype, trainable=trainable, autocast=False, name="embeddings"
            )

    @property
    def _rows(self) -> int:
        """How many of the rows this process has."""
        return len(self._share.rows) if self._share else self.capacity

    @property
    def _new_layout(self) -> Layout:
        return Layout.of(self._rows, has_waiting_list=self.min_count > 1)

    @property
    def _table_shape(self) -> tuple[int, int]:
        return self.capacity, self.output_dim

    def _obstacle_to_dividing(self) -> str | None:
        obstacles = {
            "been built already. Make the collection first": self.built,
            "a quantized table": self.quantization_mode,
            "evict=None, under which one worker could be full before the rest": not self.evict,
        }
        return next((name for name, has in obstacles.items() if has), None)

    def _divide(self, workers: Workers) -> None:
        self._share = Share(workers, self.capacity)

    def _add_scales(self) -> None:
        with replicas.beside(self.embeddings):
            self.embeddings_scale = self.add_weight(
                (self.capacity,), "ones", name="embeddings_scale", trainable=False, autocast=False
            )

    def _share_table(self) -> None:
        # Workers do not wait for each other, so one worker's step may release keys whose gradient
        # another has yet to apply. That gradient is dropped. The grace makes this rare, by keeping
        # the keys of the last few lookups.
        on_servers = replicas.is_on_server(self.embeddings)
        others = (
            tf_names.worker_count(tf_names.strategy_of(self.embeddings)) - 1 if on_servers else 0
        )
        grace = _GRACE_PER_WORKER * others
        policy = Policy(self.min_count, self.evict or "none", grace=grace, mask_zero=self.mask_zero)
        layout = Layout.fitting(self._rows, self.key_map.shape[0])
        storage = Storage(self.embeddings, getattr(self, "embeddings_scale", None))
        Table(storage, Keys(storage, self.key_map, self.sample, layout, policy))

    def _check_can_quantize(self, mode: str | None) -> None:
        if mode != "int8":
            raise NotImplementedError(f'{self.name} can be quantized only to "int8", not {mode!r}.')
        super()._check_can_quantize(mode)

    def quantize(
        self, mode: str | None = None, type_check: bool = True, config: Any = None
    ) -> None:
        """Stores the rows as "int8", with a scale for each. The table is then not trained."""
        self._check_can_quantize(mode or getattr(config, "mode", None))
        if not self.built or self._is_quantized_table:
            problem = (
                "is already quantized" if self.built else "has no table yet. Call its build first"
            )
            raise ValueError(f"{self.name} {problem}.")
        codes, scales = quantized(self.embeddings)
        with keras_names.quantizing(self, "int8"), replicas.scope_of(self.embeddings):
            del self.embeddings
            self.embeddings = self._add_table("int8")
            self._add_scales()
            self.embeddings.assign(codes)
            self.embeddings_scale.assign(scales)
        self._share_table()

    @property
    def _stored(self) -> list[keras.Variable]:
        """The weights in the order of a file, which `quantize` does not change."""
        return [self.embeddings, self.sample, self.key_map, *self._keys.storage.weights[1:]]

    def save_own_variables(self, store: Store) -> None:
        for number, weight in enumerate(self._stored if self.built else ()):
            store[str(number)] = weight

    def load_own_variables(self, store: Store) -> None:
        if not len(store.keys()) and not self.built:
            return
        if len(store.keys()) != len(self._stored):
            raise ValueError(
                f"{self.name} has {len(self._stored)} weights, but the file has "
                f"{len(store.keys())}. Load a file before you quantize, and an int8 file after."
            )
        table, sample, words, *scales = (
            np.asarray(store[str(i)]) for i in range(len(self._stored))
        )
        (table, *scales), words = self._keys.fitter.fitted([table, *scales], words)
        for weight, values in zip(self._stored, (table, sample, words, *scales), strict=True):
            weight.assign(values)

    def _adapt_to(self, saved: trackables.SavedObject) -> None:
        table, words = map(saved.children.get, ("embeddings", "key_map"))
        if table and words and not self._share and table.shape[0] != self.capacity:
            self._keys.fitter.prepare(table, words)
        elif words and not self._share and words.shape[0] != self._new_layout.words:
            self.build()  # The map is fitted only if the restore brings all weights at once.

    @property
    def _keys(self) -> Keys:
        if not self.built:
            self.build()
        keys = keys_of(self.embeddings)
        assert keys is not None
        return keys

    @tf.autograph.experimental.do_not_convert
    def call(
        self, keys: Batch, weights: Batch | None = None, training: bool | None = None
    ) -> Result:
        """Looks up the rows for `keys`.

        Args:
            keys: A dense or ragged tensor, or with a `combiner` also a sparse one.
            weights: With a `combiner`, a factor for each key, in the same form.
            training: Whether keys are counted and get rows. A frozen layer does neither.
        """
        return answer([self._request(keys, weights, training)])[0]

    def quantized_call(
        self, keys: Batch, weights: Batch | None = None, training: bool | None = None
    ) -> Result:
        return self.call(keys, weights, training)

    def _request(self, ids: Batch, weights: Batch | None, training: bool | None) -> Request:
        if tf.is_tensor(training):
            raise TypeError("training must be a Python bool, but is a tensor.")
        if self.combiner is None:
            bags = FlatBags.singly(ids, weights, self._as_keys)
        else:
            bags = FlatBags.of(ids, weights, arithmetic_type(self.variable_dtype), self._as_keys)
        admits = bool(training and self.trainable and self.embeddings.trainable)
        keyed = Keyed(self.name, self._keys, training, admits)
        return Request(
            self.name,
            self._shards(),
            bags,
            self.compute_dtype,
            self._rows,
            self.combiner or "sum",
            keyed=keyed,
        )

    def _shards(self) -> list[Shard]:
        return [Shard(self._keys.storage)]

    def _as_keys(self, keys: Value) -> tf.Tensor:
        """Integers or strings, as int64."""
        keys = tf.convert_to_tensor(keys, dtype_hint=None if hasattr(keys, "dtype") else tf.int64)
        if keys.dtype == tf.string:
            hashes = tf.strings.to_hash_bucket_fast(keys, 2**63 - 1)
            return hashes * tf.cast(tf.not_equal(keys, ""), tf.int64) if self.mask_zero else hashes
        if not keys.dtype.is_integer:
            raise TypeError(
                f"Keys must be integers or strings, but have dtype {keys.dtype.name}, which may "
                'have merged some. Give the model a keras.Input with dtype="int64" or "string".'
            )
        return tf.cast(keys, tf.int64)

    def compute_mask(self, keys: Batch, mask: Any = None) -> Any:
        """With `mask_zero` and no combiner, which of the keys are not padding."""
        if not self.supports_masking or isinstance(keys, tf.RaggedTensor):
            return None
        if isinstance(keys, keras.KerasTensor):
            return keras.KerasTensor(keys.shape, "bool")
        return tf.not_equal(self._as_keys(keys), 0)

    @property
    def size(self) -> int:
        """How many keys have a row. Of a table that is divided among workers, how many here."""
        return len(self._keys.rows_in_use())

    @property
    def evictions(self) -> int:
        """How often a key has lost its row."""
        return int(self._keys.read_words([key_maps.EVICTIONS])[0])

    def items(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys, as int64, and their values, in the order of their rows."""
        keys, rows = self._keys, self._keys.rows_in_use()
        return keys.read_words(keys.layout.table.keys + rows), keys.storage.read(rows).numpy()

    def rows_of(self, keys: Value) -> tf.Tensor:
        """The row of each of `keys` in `embeddings`, or -1. It changes nothing."""
        keys = self._as_keys(keys)
        return reshape(self._keys.find(tf.reshape(keys, [-1])), sizes_of(keys))

    def insert(self, keys: Value, values: Value) -> None:
        """Gives keys a row at once, whatever `min_count` is, and sets it. Call it eagerly.

        Args:
            keys: A vector of integers or strings. Of a repeated key the last value counts.
            values: A row for each.
        """
        keys = self._as_keys(keys)
        values = tf.convert_to_tensor(values, dtype_hint=self.variable_dtype)
        if keys.shape.rank != 1 or values.shape != (keys.shape[0], self.output_dim):
            raise ValueError(
                f"keys has shape {keys.shape} and values has shape {values.shape}, but [n] and "
                f"[n, {self.output_dim}] are needed."
            )
        if self.mask_zero and not tf.reduce_all(tf.not_equal(keys, 0)):
            raise ValueError(
                "With mask_zero, key 0 and the empty string are padding, and take no row."
            )
        if self._share is not None:  # Each worker is given all keys, and takes its own.
            workers = self._share.workers
            is_own = routing.owners_of(keys.numpy(), workers.count) == workers.rank
            keys, values = keys[is_own], values[is_own]
        self._keys.insert(keys, tf.cast(values, self.variable_dtype))

    def remove(self, keys: Value) -> None:
        """Erases keys, with their values, counts and optimizer state. Call it eagerly.

        Their rows are free again, and the next delta of a chain removes them from a served copy.

        Args:
            keys: Integers or strings, in any shape. Those that are not known are passed over.
        """
        self._check_eager("remove")
        self._keys.remove(tf.reshape(self._as_keys(keys), [-1]))

    def expire(self, unseen_for: int) -> int:
        """Removes the keys that training has not seen for a while. Call it eagerly.

        Args:
            unseen_for: How many of the last training calls, and calls of `insert`, must have passed
                without the key. A step of a collection is one call.

        Returns:
            How many keys have lost their row.
        """
        self._check_eager("expire")
        if not isinstance(unseen_for, int | np.integer) or not 0 <= unseen_for < 2**63:
            raise ValueError(
                f"unseen_for = {unseen_for!r}, but it must be an integer of at least 0."
            )
        return self._keys.remove(tf.zeros([0], tf.int64), int(unseen_for))

    def _check_eager(self, method: str) -> None:
        if not tf.executing_eagerly() or tf_names.replica_id() is not None:
            raise RuntimeError(f"Call {method} eagerly and outside Strategy.run, as in a callback.")

    def carry_over(self, old: DynamicEmbedding) -> None:
        """Takes over the keys, values and counts of a layer of another capacity. Call it eagerly.

        Each key keeps the number of its row, as an optimizer's `carry_over` expects.

        Args:
            old: The layer. It stays as it is.
        """
        for layer in (self, old):
            layer._check_is_whole("carry keys over")
        for name in ("output_dim", "variable_dtype", "quantization_mode"):
            if getattr(old, name) != getattr(self, name):
                raise ValueError(
                    f"{old.name} has {name} = {getattr(old, name)!r}, but {self.name} has "
                    f"{getattr(self, name)!r}. To copy only values, use insert(*old.items())."
                )
        needed = old._keys.rows_in_use().max(initial=-1) + 1
        if self._keys.read_words([key_maps.TIME])[0] or needed > self.capacity:
            raise ValueError(
                f"{self.name} must be unused and have room for the {needed} rows of {old.name}, "
                f"but has {self.size} keys and a capacity of {self.capacity}."
            )
        self._keys.copy_from(old._keys)

    def compute_output_shape(self, keys_shape: Any, weights_shape: Any = None) -> Any:
        if self.combiner is None:
            return (*keys_shape, self.output_dim)
        return pooled_shape(tuple(keys_shape), self.output_dim)

    def compute_output_spec(
        self, keys: keras.KerasTensor, weights: Any = None, training: bool | None = None
    ) -> keras.KerasTensor:
        self._note_input(keys)
        ragged = self.combiner is None and getattr(keys, "ragged", False)
        shape = self.compute_output_shape(keys.shape)
        return keras.KerasTensor(shape, dtype=self.compute_dtype, ragged=ragged)

    def get_config(self) -> dict[str, Any]:
        names = ("capacity", "output_dim", "combiner", "min_count", "evict", "mask_zero")
        initializer = keras.initializers.serialize(self.embeddings_initializer)
        own = {name: getattr(self, name) for name in names}
        return super().get_config() | own | {"embeddings_initializer": initializer}
