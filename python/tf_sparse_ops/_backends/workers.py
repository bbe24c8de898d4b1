"""The processes that train one model together, and the collectives between their CPUs.

Every worker must call the same methods in the same order. Within a graph they keep that order.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tf_sparse_ops._private import tf_names

Outcome = TypeVar("Outcome")

# TensorFlow names the buffers of an all-to-all by its two ranks, with nothing between them. So in a
# group of 12, what rank 1 sends to 11 is mistaken for what 11 sends to 1.
LARGEST_GROUP = 11
_FIRST_GROUP_KEY = 0x74730000  # Far above those that tf.distribute counts up.
# A collective is known by a key, and keeps the shape of its first use. So a message is filled up to
# one of these lengths, and the key tells which.
_LENGTHS = np.unique(np.ceil(np.geomspace(8, 2**40, 800)).astype(np.int64))
_KINDS = ("gather", "int64", "float32", "float64")
_BYTES_AT_A_TIME = 2**20


def _factors(count: int) -> list[int]:
    """Sizes of groups whose product is `count`. Only the last may be too large."""
    size = next((n for n in range(LARGEST_GROUP, 1, -1) if count % n == 0), count)
    return [size] if size == count else [size, *_factors(count // size)]


class Workers:
    """All workers, as one of them sees them.

    Attributes:
        numbers: Those that tf.distribute gives the workers, in the order of a collective. That
            goes by their names, so 10 comes before 2.
        rank: This worker's place in that order. The chief has 0.
        count: How many there are.
        replicas_each: How many devices each one trains on.
        host: This worker's CPU.
    """

    def __init__(
        self,
        number: int = 0,
        count: int = 1,
        replicas_each: int = 1,
        host: str = "",
        timeout: float = 0,
    ) -> None:
        self.count, self.replicas_each, self.host = count, replicas_each, host
        self.numbers, self._timeout = [0], timeout
        if count > 1:
            with tf.device(host):  # A graph runs the ops that take one variable in order.
                self._order = tf_names.scratch_variable(tf.zeros([]))
            self.numbers = self.gather(tf.constant([number], tf.int64)).numpy()[:, 0].tolist()
        self.rank = self.numbers.index(number)

    @staticmethod
    def of(strategy: tf.distribute.Strategy | None = None) -> Workers:
        """Those of our strategy, by default the present one. Any other has just this process."""
        return getattr(strategy or tf.distribute.get_strategy(), "_workers", None) or Workers()

    def check_can_swap(self) -> None:
        """Raises if `swap` would be wrong for this number of workers."""
        if (factor := _factors(self.count)[-1]) > LARGEST_GROUP:
            raise ValueError(
                f"Tables cannot be divided among {self.count} workers. TensorFlow's all-to-all is "
                f"wrong in a group of more than {LARGEST_GROUP}, so the workers form groups within "
                f"groups, and {factor} has no such factor. Use one worker more or fewer."
            )

    def _collective(self, kind: str, size: int, group: int, length: tf.Tensor) -> dict[str, Any]:
        place = tf.searchsorted(_LENGTHS, [length])[0]
        return {
            "group_size": size,
            "group_key": _FIRST_GROUP_KEY + group,
            "instance_key": place * len(_KINDS) + _KINDS.index(kind),
            "ordering_token": [self._order.handle],
            "timeout_seconds": self._timeout,
        }

    def gather(self, values: tf.Tensor) -> tf.Tensor:
        """Stacks an int64 or float64 vector of each worker. All must have one length."""
        if self.count == 1:
            return values[None]
        with tf.device(self.host):
            size = tf.size(values, tf.int64)
            length = _length_for(size)
            sent = tf.pad(tf.bitcast(values, tf.int64), [[0, length - size]])[None]
            arguments = self._collective("gather", self.count, 0, length)
            stack = tf.raw_ops.CollectiveGatherV2(input=sent, **arguments)[:, :size]
            return tf.ensure_shape(tf.bitcast(stack, values.dtype), [self.count, values.shape[0]])

    def swap(self, parts: Sequence[tf.Tensor], width: tf.Tensor) -> tf.Tensor:
        """Sends row `w` of some matrices to worker `w`. It can be differentiated.

        Args:
            parts: Matrices of one dtype, with a row for each worker.
            width: The most columns that they have together, on any worker.

        Returns:
            The rows from all workers, each joined and then filled up with zeros.
        """
        with tf.device(self.host):
            length = _length_for(width)
            spare = length - tf.add_n([tf.shape(part, tf.int64)[1] for part in parts])
            message = tf.concat([*parts, tf.zeros([self.count, spare], parts[0].dtype)], 1)

            def swapped(rows: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
                return self._swap(rows, length), lambda grad: self._swap(grad, length)

            return tf_names.with_gradient(swapped, message)

    def _swap(self, rows: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        """Writes a rank in digits, and swaps within each group whose ranks differ in one digit."""
        factors = _factors(self.count)
        with tf.device(self.host):
            for digit, size in enumerate(factors):
                outer, inner = math.prod(factors[:digit]), math.prod(factors[digit + 1 :])
                first = self.rank - self.rank // inner % size * inner
                group = 1 + digit * self.count + first
                arguments = self._collective(rows.dtype.name, size, group, length)
                rows = tf.transpose(tf.reshape(rows, [outer, size, -1]), [1, 0, 2])
                rows = tf.raw_ops.CollectiveAllToAllV2(input=rows, **arguments)
                rows = tf.transpose(rows, [1, 0, 2])
            return tf.reshape(rows, [self.count, -1])

    # The rest is for eager mode.

    def _parts_of(self, data: bytes) -> Iterator[list[bytes]]:
        """The next part of each worker's bytes."""
        sizes = self.gather(tf.constant([len(data)], tf.int64)).numpy()[:, 0]
        for start in range(0, sizes.max(), _BYTES_AT_A_TIME):
            length = -(-min(_BYTES_AT_A_TIME, sizes.max() - start) // 8) * 8
            own = np.frombuffer(data[start : start + length].ljust(length, b"\0"), np.int64)
            rows = zip(self.gather(tf.constant(own)).numpy(), sizes, strict=True)
            yield [row.tobytes()[: max(size - start, 0)] for row, size in rows]

    def tell(self, value: object) -> list[Any]:
        """What each worker gives, which JSON must be able to hold."""
        parts = zip(*self._parts_of(json.dumps(value).encode()), strict=True)
        return [json.loads(b"".join(own)) for own in parts]

    def collect(self, array: np.ndarray) -> np.ndarray:
        """For the chief, the rows of all workers' arrays. The others get no rows."""
        received = [bytearray() for _ in range(self.count)]
        for parts in self._parts_of(array.tobytes()):
            for own, part in zip(received, parts, strict=True) if self.rank == 0 else ():
                own.extend(part)
        return np.frombuffer(b"".join(received), array.dtype).reshape(-1, *array.shape[1:])

    def together(self, action: Callable[[], Outcome]) -> Outcome:
        """Runs `action`, and waits for the others. If it raises on any worker, all raise."""
        if self.count == 1:
            return action()
        try:
            outcome = action()
        except Exception as error:
            self.tell([isinstance(error, ValueError), f"{type(error).__name__}: {error}"])
            raise
        for number, failure in zip(self.numbers, self.tell(None), strict=True):
            if failure is not None:
                raise (ValueError if failure[0] else OSError)(f"On worker {number}: {failure[1]}")
        return outcome

    def on_chief(self, action: Callable[[], object]) -> None:
        """`together`, where the others only wait."""
        self.together(action if self.rank == 0 else lambda: None)


def _length_for(size: tf.Tensor) -> tf.Tensor:
    return tf.gather(_LENGTHS, tf.searchsorted(_LENGTHS, [size])[0])
