"""The weights that hold a table's rows, and how rows are replaced while requests read them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._private import library, tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Value
from tf_sparse_ops._private.paths import path_of
from tf_sparse_ops._variables import access, pending, replicas

COUNTER_SUFFIX = "_replacements"  # An export names the counter as its table, and then this.


def quantized(values: Value) -> tuple[tf.Tensor, tf.Tensor]:
    """Rows as int8, and the scale of each, as Keras quantizes an embedding."""
    codes, scales = keras.quantizers.abs_max_quantize(values, axis=-1, to_numpy=True)
    return codes, scales[:, 0]


class Storage:
    """A matrix of floats, or one of int8 with a scale for each row.

    Attributes:
        weight: The matrix.
        scales: What each row of int8 is divided by, or None.
        replacements: Counts the starts and ends of `replacing`, so it is odd meanwhile. It is there
            only where a lookup reads more than one weight, and so could see half of a change.
    """

    def __init__(self, weight: AnyVariable, scales: AnyVariable | None = None) -> None:
        self.weight, self.scales = weight, scales
        self.replacements: tf.Variable | None = None

    @property
    def weights(self) -> list[AnyVariable]:
        """The matrix, and any scales."""
        return [self.weight] if self.scales is None else [self.weight, self.scales]

    @property
    def dtype(self) -> tf.DType:
        """That of a row's values."""
        return tf.as_dtype(self.weights[-1].dtype)

    def count_replacements(self) -> None:
        """Makes the counter, unless there is one."""
        if self.replacements is None:
            with replicas.on_host_of(self.weight), tf_names.named_under(""):
                name = path_of(tf_names.copies_of(self.weight)[0]) + COUNTER_SUFFIX
                self.replacements = tf.Variable(0, dtype=tf.int64, trainable=False, name=name)

    def read(self, rows: Value) -> tf.Tensor:
        """The values of some rows."""
        stored = [access.read(weight, _ids(rows)) for weight in self.weights]
        return (
            stored[0]
            if self.scales is None
            else tf.cast(stored[0], self.dtype) / stored[1][:, None]
        )

    def encoded(self, values: Value) -> list[tf.Tensor]:
        """What `weights` hold for some rows."""
        values = tf.cast(values, self.dtype)
        return [values] if self.scales is None else list(quantized(values))

    def write(self, rows: Value, values: Value, by: pending.Owners = ()) -> None:
        """Sets some rows. Of a repeated one, the last value counts."""
        for weight, stored in zip(self.weights, self.encoded(values), strict=True):
            for replica in replicas.each(weight):
                view = access.for_writing(weight, _ids(rows), replica=replica, by=by)
                _backends.write(view.at(_ids(rows)), stored)

    @contextlib.contextmanager
    def replacing(self, rows: Value) -> Iterator[list[tf.Tensor] | None]:
        """A scope for writes of which a lookup on another thread sees all or none.

        A compiled lookup cannot try again, so where it can run, one op must make all the writes.
        There the scope gives the handles for that op.
        """
        assert self.replacements is not None
        devices = [copy.device for weight in self.weights for copy in tf_names.copies_of(weight)]
        is_one_op = devices == [self.replacements.device] * len(self.weights)
        handles = [access.for_writing(weight, _ids(rows)).handle for weight in self.weights]
        self.replacements.assign_add(1)
        try:
            yield handles if is_one_op else None
        finally:
            self.replacements.assign_add(1)

    def replace(self, rows: Value, values: Value) -> None:
        """`write` in that way."""
        with self.replacing(rows) as handles:
            if handles is None:
                self.write(rows, values)
            else:
                library.load().resource_replace_rows(handles, rows, self.encoded(values))


def _ids(rows: Value) -> Ids:
    return Ids(tf.convert_to_tensor(rows, tf.int64))
