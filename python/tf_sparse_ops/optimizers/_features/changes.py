"""What an optimizer with `track_changes` remembers of the last delta. A step never touches it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import keras
import tensorflow as tf

from tf_sparse_ops._backends import key_maps
from tf_sparse_ops._geometry.sizes import count_up
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer
from tf_sparse_ops._private.keras_names import OptimizerState
from tf_sparse_ops._tables.snapshots import Snapshot
from tf_sparse_ops._variables import access, replicas
from tf_sparse_ops._variables.core import SliceCore, original_of, weight_of
from tf_sparse_ops.optimizers._step.step import Feature
from tf_sparse_ops.optimizers._step.trained import Trained, slot_prefix

CHAIN = "_delta_chain"
STAMPS = "_change_stamps"  # What format 2 has in place of row hashes.
_BEFORE_THE_FIRST = 1  # Stands for the digest until there is a delta. Format 2 has 0 there.


class Changes(Feature):
    """The state of a chain of deltas. Its variables are saved with the optimizer's.

    Attributes:
        chain: How many deltas have been saved, and the digest of the model in the last.
        shipped: The record of each weight that the optimizer trains, by the weight's id.
        others: The hashes of all other weights by their id, under the digest that they belong to.
            They are not saved, since the optimizer does not know those weights when it is built.
    """

    options: ClassVar = {"track_changes": False}
    optional = (CHAIN, "_row_hashes", STAMPS)

    def __init__(self, optimizer: Optimizer, trained: Sequence[Trained]) -> None:
        super().__init__(optimizer, trained)
        self.others: dict[int, dict[str, tf.Tensor]] = {}
        by_weight: dict[str, list[AnyVariable]] = {}
        if optimizer.track_changes:
            with replicas.beside(OptimizerState(optimizer).calls):
                first = keras.initializers.Constant([0, _BEFORE_THE_FIRST])
                self.chain = optimizer.add_variable([2], first, "int64", name=CHAIN)
            for one in trained:
                weight = tf_names.unique_id(weight_of(one.variable))
                by_weight.setdefault(weight, []).append(one.variable)
        self.shipped = {uid: Shipped(parts, optimizer) for uid, parts in by_weight.items()}

    def restored(self, before: Feature | None = None) -> None:
        if isinstance(before, Changes) and self.shipped:  # The chain goes on.
            self.chain.assign(before.chain)
            self.others = before.others
            for uid, one in self.shipped.items():
                one._variable.assign(before.shipped[uid]._variable)


class Shipped:
    """The hash of each row of a weight as it was last shipped, and then two digests.

    The first is that delta's. The second is the share in it of the large weights that nothing
    trains, by which a new process can tell that they have not changed.

    Hashes that come with another digest than the chain's are not used. So a file that lacks them,
    or a save that was interrupted, makes the next delta larger and never wrong.

    Attributes:
        slices: The regions of the weight's fixed slices. Each delta holds them, so the hashes
            leave them out.
    """

    def __init__(self, parts: Sequence[AnyVariable], optimizer: Optimizer) -> None:
        weight = weight_of(parts[0])
        self.slices = [original_of(part)._region for part in parts if isinstance(part, SliceCore)]
        snapshot = Snapshot(weight)
        hashes, _ = snapshot.hashes(without=self.slices)
        # The first delta holds every row that has had a key, so it fits a copy with fewer or more.
        if snapshot.keys is not None:
            (used,) = snapshot.keys.read_words([key_maps.USED])
            hashes += tf.cast(count_up(len(hashes)) < used, tf.int64)
        with replicas.on_host_of(weight):
            self._variable = optimizer.add_variable(
                [math.prod(weight.shape[:1]) + 2],
                lambda *_, **__: _joined(hashes, _BEFORE_THE_FIRST, 0),
                "int64",
                name=f"{slot_prefix(parts[0])}_row_hashes",
            )

    def hashes(self, digest: int) -> tf.Tensor | None:
        """The hashes, if they are those of the delta that has `digest`."""
        stored = access.for_reading(self._variable).read_parent()
        return stored[:-2] if int(stored[-2]) == digest else None

    def has_digests(self, digest: int, frozen: int) -> bool:
        """Whether `note` was last given these."""
        stored = access.for_reading(self._variable).read_parent()
        return stored[-2:].numpy().tolist() == [digest, frozen]

    def note(self, hashes: tf.Tensor, digest: int, frozen: int) -> None:
        """Remembers a delta that has been written."""
        self._variable.assign(_joined(hashes, digest, frozen))


def _joined(hashes: tf.Tensor, *digests: int) -> tf.Tensor:
    return tf.concat([hashes, tf.constant(digests, tf.int64)], 0)
