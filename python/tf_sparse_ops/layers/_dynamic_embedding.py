"""An embedding for keys that are not known ahead."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import key_maps, linear
from tf_sparse_ops._backends.bags import Bags
from tf_sparse_ops._backends.dtypes import arithmetic_type
from tf_sparse_ops._backends.key_maps import Layout, Policy
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._geometry.sizes import reshape, sizes_of
from tf_sparse_ops._private import keras_names, tf_names, trackables
from tf_sparse_ops._private.aliases import Value
from tf_sparse_ops._tables.keys import SAMPLE_BITS, Keys
from tf_sparse_ops._tables.table import Table, keys_of
from tf_sparse_ops._variables import replicas
from tf_sparse_ops.layers._bags import Batch, FlatBags, check_combiner, pooled_shape
from tf_sparse_ops.layers._embedding_bag import sum_bags

_FEWEST_WAITING = 1024
_GRACE_PER_WORKER = 8


def _as_keys(keys: Value) -> tf.Tensor:
    """Integers or strings, as int64."""
    keys = tf.convert_to_tensor(keys, dtype_hint=None if hasattr(keys, "dtype") else tf.int64)
    if keys.dtype == tf.string:
        return tf.strings.to_hash_bucket_fast(keys, 2**63 - 1)
    if not keys.dtype.is_integer:
        raise TypeError(
            f"Keys must be integers or strings, but have dtype {keys.dtype.name}, which may have "
            'merged some. Give the model a keras.Input with dtype="int64" or "string".'
        )
    return tf.cast(keys, tf.int64)


def _check_size(name: str, value: object, limit: int) -> None:
    if not isinstance(value, int | np.integer) or not 1 <= value < limit:
        raise ValueError(f"{name} = {value!r}, but it must be an integer from 1 to {limit - 1:,}.")


@keras.saving.register_keras_serializable(package="tf_sparse_ops")
class DynamicEmbedding(keras.layers.Layer):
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
        evict: Which key gives up its row when there is no other. "lru" is the one that was seen
            least recently, and "lfu" the one that was seen least often. None raises instead.
        embeddings_initializer: What the values of a new key are drawn from.
        **kwargs: The arguments of any Keras layer.
    """

    built: bool

    def __init__(
        self,
        capacity: int,
        output_dim: int,
        *,
        combiner: str | None = None,
        min_count: int = 1,
        evict: str | None = "lru",
        embeddings_initializer: str | keras.Initializer = "uniform",
        **kwargs: Any,
    ) -> None:
        keras_names.check_backend()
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
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        # XLA on a GPU cannot reach the map, which is in main memory.
        self.supports_jit = not tf.config.get_visible_devices("GPU")
        keras_names.take_inputs_as_given(self)

    def build(self, keys_shape: Any = None, weights_shape: Any = None) -> None:
        """Creates the table, the map and the initializer's sample."""
        if self.built:
            return
        layout = Layout(self.capacity, max(self.capacity, _FEWEST_WAITING) * (self.min_count > 1))
        with keras_names.making_variables_now(), tf_names.creation_scope():
            self.embeddings = self.add_weight(
                (self.capacity, self.output_dim), "zeros", name="embeddings", autocast=False
            )
            with replicas.beside(self.embeddings):
                self.sample = self.add_weight(
                    (2**SAMPLE_BITS, self.output_dim),
                    self.embeddings_initializer,
                    name="sample",
                    trainable=False,
                    autocast=False,
                )
            with replicas.on_host_of(self.embeddings):
                self.key_map = self.add_weight(
                    (layout.words,), "zeros", "int64", name="key_map", trainable=False
                )
        # Workers do not wait for each other, so one worker's step may release keys whose gradient
        # another has yet to apply. The grace protects the keys of the last few lookups.
        on_servers = replicas.is_on_server(self.embeddings)
        others = (
            tf_names.worker_count(tf_names.strategy_of(self.embeddings)) - 1 if on_servers else 0
        )
        policy = Policy(self.min_count, self.evict or "none", grace=_GRACE_PER_WORKER * others)
        Table(self.embeddings, Keys(self.embeddings, self.key_map, self.sample, layout, policy))
        self.built = True

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = dict(super()._trackable_children(save_type, **kwargs))
        if save_type == "savedmodel" and self.built:  # A traced lookup may have captured it.
            children["replacements"] = self._keys.replacements
        return children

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
    ) -> tf.Tensor | tf.RaggedTensor:
        """Looks up the rows for `keys`.

        Args:
            keys: A dense or ragged tensor, or with a `combiner` also a sparse one.
            weights: With a `combiner`, a factor for each key, in the same form.
            training: Whether keys are counted and get rows. A frozen layer does neither.
        """
        if tf.is_tensor(training):
            raise TypeError("training must be a Python bool, but is a tensor.")
        admits = bool(training and self.trainable and self.embeddings.trainable)
        if self.combiner is None and (weights is not None or isinstance(keys, tf.SparseTensor)):
            raise ValueError("Weights and sparse keys need a combiner, but this layer has none.")
        if self.combiner is None and isinstance(keys, tf.RaggedTensor):
            return keys.with_flat_values(self.call(keys.flat_values, training=training))
        is_uneven = isinstance(keys, tf.RaggedTensor | tf.SparseTensor)
        keys = keys if is_uneven else _as_keys(keys)
        batch = tf.reshape(keys, [-1]) if self.combiner is None else keys
        flat = FlatBags.of(batch, weights, arithmetic_type(self.variable_dtype))
        sums, present = self._sum(_as_keys(flat.values), flat, admits=admits)
        if tf_names.could_possibly_record():
            self._keys.was_not_told_of_training = False
            sums = self._reported_in_gradient(sums) if training is None else sums
        if self.combiner is None:
            return tf.cast(reshape(sums, [*sizes_of(keys), self.output_dim]), self.compute_dtype)
        return tf.cast(flat.combine(sums, self.combiner, present), self.compute_dtype)

    def _sum(self, keys: tf.Tensor, flat: FlatBags, *, admits: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """The weighted sum of each bag, and which of the keys have a row."""
        if keras_names.in_stateless_scope() or trackables.in_save_context():
            if admits and not keras_names.in_symbolic_scope():
                raise ValueError(
                    f"{self.name} changes its weights in training, which an export, keras.remat "
                    "or stateless_call cannot do. Call it outside of those, or not in training."
                )
            rows = key_maps.find_in(tf.convert_to_tensor(self.key_map), self._keys.layout, keys)
            present = rows >= 0
            values = tf.gather(tf.convert_to_tensor(self.embeddings), tf.maximum(rows, 0))
            values = tf.where(present[:, None], values, tf.zeros((), values.dtype))
            return Bags(flat.splits, flat.weights_of(present)).sum_rows(values, rows), present

        def read(rows: tf.Tensor) -> tf.Tensor:
            bags = Bags(flat.splits, flat.weights_of(rows >= 0))
            return sum_bags(self.embeddings, Ids(rows, skips_bad_ids=True), bags)

        is_recorded = tf_names.could_possibly_record()
        if not (admits or is_recorded):
            rows, sums = self._keys.look_up(keys, read)
            return sums, rows >= 0
        rows = self._keys.admit(keys, hold=is_recorded) if admits else self._keys.find(keys)
        sums = read(rows)
        if not is_recorded and not tf.executing_eagerly():
            sums = self._checked_in_gradient(sums, keys, rows)
        return sums, rows >= 0

    def _reported_in_gradient(self, sums: tf.Tensor) -> tf.Tensor:
        """Tells the optimizer if a gradient comes through a lookup that was not told its mode.

        That happens after all lookups of a step, so their order does not matter.
        """

        def report(gradient: tf.Tensor) -> tf.Tensor:
            self._keys.was_not_told_of_training = True
            return gradient

        with tf_names.stop_recording():
            same = tf.identity(sums)
        linear.record(same, sums, linear.Derivatives(tf.identity, report))
        return same

    def _checked_in_gradient(self, sums: tf.Tensor, keys: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """A function that was traced without a tape holds no keys, but may be differentiated."""
        message = (
            f"A key of {self.name} was evicted between its lookup and its gradient. Put the tape "
            "inside the tf.function, so that the layer sees it, or raise the capacity."
        )

        def check(gradient: tf.Tensor) -> tf.Tensor:
            kept = tf.reduce_all((rows < 0) | tf.equal(self._keys.find(keys), rows))
            with tf.control_dependencies([tf.Assert(kept, [message])]):
                return tf.identity(gradient)

        return tf_names.with_gradient(lambda values: (tf.identity(values), check), sums)

    @property
    def size(self) -> int:
        """How many keys have a row."""
        return int(self._keys.read_words([key_maps.USED])[0])

    @property
    def evictions(self) -> int:
        """How often a key has lost its row."""
        return int(self._keys.read_words([key_maps.EVICTIONS])[0])

    def items(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys, as int64, and their values. Key `i` has row `i` of `embeddings`."""
        keys, size = self._keys, self.size
        values = self.embeddings.value[:size].numpy()
        return keys.read_words(keys.layout.table.keys + np.arange(size)), values

    def rows_of(self, keys: Value) -> tf.Tensor:
        """The row of each of `keys` in `embeddings`, or -1. It changes nothing."""
        keys = _as_keys(keys)
        return reshape(self._keys.find(tf.reshape(keys, [-1])), sizes_of(keys))

    def insert(self, keys: Value, values: Value) -> None:
        """Gives keys a row at once, whatever `min_count` is, and sets it. Call it eagerly.

        Args:
            keys: A vector of integers or strings. Of a repeated key the last value counts.
            values: A row for each.
        """
        keys, values = _as_keys(keys), tf.convert_to_tensor(values, dtype_hint=self.variable_dtype)
        if keys.shape.rank != 1 or values.shape != (keys.shape[0], self.output_dim):
            raise ValueError(
                f"keys has shape {keys.shape} and values has shape {values.shape}, but [n] and "
                f"[n, {self.output_dim}] are needed."
            )
        self._keys.insert(keys, tf.cast(values, self.variable_dtype))

    def carry_over(self, old: DynamicEmbedding) -> None:
        """Takes over the keys, values and counts of a layer of another capacity. Call it eagerly.

        Each key keeps the number of its row, as an optimizer's `carry_over` expects.

        Args:
            old: The layer. It stays as it is.
        """
        for name in ("output_dim", "evict", "variable_dtype"):
            if getattr(old, name) != getattr(self, name):
                raise ValueError(
                    f"{old.name} has {name} = {getattr(old, name)!r}, but {self.name} has "
                    f"{getattr(self, name)!r}. To copy only values, use insert(*old.items())."
                )
        if self._keys.read_words([key_maps.TIME])[0] or old.size > self.capacity:
            raise ValueError(
                f"{self.name} must be unused and have room for the {old.size} keys of {old.name}, "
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
        ragged = self.combiner is None and getattr(keys, "ragged", False)
        shape = self.compute_output_shape(keys.shape)
        return keras.KerasTensor(shape, dtype=self.compute_dtype, ragged=ragged)

    def get_config(self) -> dict[str, Any]:
        names = ("capacity", "output_dim", "combiner", "min_count", "evict")
        initializer = keras.initializers.serialize(self.embeddings_initializer)
        own = {name: getattr(self, name) for name in names}
        return super().get_config() | own | {"embeddings_initializer": initializer}
