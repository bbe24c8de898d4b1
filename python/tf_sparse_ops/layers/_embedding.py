"""Layers that work with `sparse_mode="exact"`."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._backends import id_checks, id_ops
from tf_sparse_ops._geometry.sizes import plain_int
from tf_sparse_ops._private import keras_names, trackables
from tf_sparse_ops._tables.table import table_of
from tf_sparse_ops.layers._across_workers import answer
from tf_sparse_ops.layers._bags import Batch, FlatBags, as_row_numbers
from tf_sparse_ops.layers._requests import Request
from tf_sparse_ops.layers._table_layer import FixedTableLayer


@keras.saving.register_keras_serializable(package="tf_sparse_ops")
class Embedding(FixedTableLayer):
    """`keras.layers.Embedding`, whose lookups include the steps that an exact optimizer deferred.

    It has the stock layer's arguments, masking and weights, and with any other optimizer it behaves
    as that does. Reading, setting or saving the whole table first brings every row up to date.

    >>> layer = tso.layers.Embedding(1000, 8)
    >>> model = keras.Sequential([keras.Input([3], dtype="int32"), layer])
    >>> model.compile(tso.optimizers.Adam(sparse_mode="exact"), loss="mse")
    >>> model(np.array([[7, 7, 2]])).shape
    TensorShape([1, 3, 8])

    Args:
        input_dim: The number of rows. Ids are below it.
        output_dim: The width of a row.
        **kwargs: The other arguments of `keras.layers.Embedding`.
    """

    def __init__(self, input_dim: int, output_dim: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(plain_int(input_dim), plain_int(output_dim), *args, **kwargs)

    def _request(self, ids: Batch, weights: Batch | None, training: bool | None) -> Request:
        bags = FlatBags.singly(ids, weights, as_row_numbers)
        return Request(
            self.name, self._shards(), bags, self.compute_dtype, self.input_dim, from_end=True
        )

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any) -> Any:
        """Looks up the rows for `inputs`."""
        if self._share is not None:
            return answer([self._request(inputs, None, None)])[0]
        table = None if self.lora_enabled else table_of(self.embeddings)
        if (
            table is None
            or keras_names.in_stateless_scope()
            or trackables.in_save_context()
            or isinstance(inputs, tf.SparseTensor)
        ):
            return super().call(self._checked(inputs))
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_flat_values(self.call(inputs.flat_values))
        ids = tf.convert_to_tensor(inputs)
        ids = ids if ids.dtype in (tf.int32, tf.int64) else tf.cast(ids, tf.int32)
        rows = table.lookup(id_ops.from_end(tf.reshape(ids, [-1]), self.input_dim))
        rows = tf.reshape(rows, tf.concat([tf.shape(ids), [self.output_dim]], 0))
        rows.set_shape(ids.shape.concatenate([self.output_dim]))
        return tf.cast(rows, self.compute_dtype)

    def quantized_call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._shards()[0].gather is None and not isinstance(inputs, tf.SparseTensor):
            return answer([self._request(inputs, None, None)])[0]
        return super().quantized_call(self._checked(inputs), *args, **kwargs)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        self._note_input(inputs)
        return super().compute_output_spec(inputs)

    def _checked(self, inputs: Any) -> Any:
        """`inputs` for the stock lookup, which under XLA would take a bad id for the nearest."""
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_flat_values(self._checked(inputs.flat_values))
        if not isinstance(inputs, tf.Tensor):
            return inputs
        ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
        return id_checks.under_xla(id_ops.from_end(ids, self.input_dim), self.input_dim)
