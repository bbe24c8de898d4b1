"""A weight as it was at one moment, and the hashes by which a chain of deltas compares its rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import key_maps
from tf_sparse_ops._backends.id_ops import as_vector
from tf_sparse_ops._geometry.numpy_keys import Key
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private import library
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._tables.table import keys_of
from tf_sparse_ops._variables import access, replicas
from tf_sparse_ops._variables.shares import share_of

_POSITION_SHIFT = 40  # A weight has fewer than 2^40 rows.


def with_zeros_in(values: tf.Tensor, regions: Sequence[Region]) -> np.ndarray:
    """`values`, with zeros in some static regions."""
    array = np.asarray(values.numpy() if regions else values)  # `numpy` makes a copy.
    for region in regions:
        key: Key = (*map(slice, *region.bounds), ...)
        view = array[key]
        if region.indices is None:
            view[...] = 0
        else:
            count = len(region.index_axes)
            ids = tuple(region.indices.reshape(-1, count).T)
            np.moveaxis(view, region.index_axes, range(count))[ids] = 0
    return array


class Snapshot:
    """The values of a weight. They share its memory, until a write makes the weight copy them.

    Attributes:
        values: The values.
        keys: The keys of its rows, if it is the table of a `DynamicEmbedding`.
        words: The map of those keys, which was read just before the values.
        share: Which rows they are, if the table is divided among workers.
    """

    def __init__(self, weight: AnyVariable) -> None:
        self.keys, self._host = keys_of(weight), replicas.host_of(weight)
        self._device = replicas.local(weight).device
        self.share = share_of(weight)
        self.words = self.keys and access.for_reading(self.keys.words).read_parent()
        self.values = access.for_reading(weight).read_parent()

    def hashes(self, position: int = 0, without: Sequence[Region] = ()) -> tuple[tf.Tensor, int]:
        """A hash of each row and its key, and the weight's share of its model's digest.

        Args:
            position: The weight's place among those of the model. Only the digest depends on it.
            without: Regions that the hashes leave out. The digest covers them.
        """
        hashes, digest = self._hash(self.values, position)
        if without:
            hashes, _ = self._hash(with_zeros_in(self.values, without), position)
        if self.keys is not None:
            keys, scores = self.keys.layout.table.split(self.words)
            hashes += tf.where(scores > 0, key_maps.hash_keys(keys) + 1, 0)
        return hashes, digest

    def digest_of_keys(self, position: int) -> int:
        """The share that the map, whose place is `position`, has in the model's digest."""
        assert self.keys is not None
        return self._hash(self.keys.layout.table.split(self.words)[0], position)[1]

    def _hash(self, values: tf.Tensor | np.ndarray, position: int) -> tuple[tf.Tensor, int]:
        with tf.device(self._device if values is self.values else self._host):
            hashes, digest = library.load().tensor_hash_rows(values, position << _POSITION_SHIFT)
        if self.share is not None:  # The digest goes by the rows' numbers in the whole table.
            digest = tf.reduce_sum(self._terms(hashes, position))
        return hashes, int(digest)

    def _terms(self, hashes: tf.Tensor, position: int) -> tf.Tensor:
        """What a digest sums."""
        rows = as_vector(self.share.rows if self.share else range(len(hashes)))
        return key_maps.hash_keys(hashes + key_maps.hash_keys(rows + (position << _POSITION_SHIFT)))

    def digest_without(self, rows: np.ndarray) -> int:
        """A digest of all other rows, and their keys. Those of a table's shares add up."""
        terms = self._terms(self.hashes()[0], 0).numpy()
        return int(np.delete(terms, rows.astype(np.int64)).sum())
