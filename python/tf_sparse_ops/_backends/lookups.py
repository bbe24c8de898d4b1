"""The lookups that a back end is asked to make, and their first stage in stock ops.

That stage turns a layer's ids into rows of one table, and works out what the combiner multiplies
each bag's sum by. It is the twin of `core/lookup.h`.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterable

import tensorflow as tf

from tf_sparse_ops._backends import id_ops
from tf_sparse_ops._backends.bags import Bags
from tf_sparse_ops._backends.dtypes import arithmetic_type
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._geometry.sizes import sizes_of


@dataclasses.dataclass(frozen=True, eq=False)
class Lookup:
    """Combines the rows of each bag of ids.

    Attributes:
        table: A whole matrix.
        ids: A matrix with a bag in each row, or a vector. Without `splits`, each id there is a bag.
        splits: As in `Bags`.
        weights: The same. They go only with the combiner "sum".
        combiner: "sum", "mean" or "sqrtn".
        limit: Ids are below this. None stands for the number of rows.
        first_id: The id of the first row. The table may be one of several shards.
        mask_zero: Whether id 0 is padding.
        from_end: Whether a negative id counts from `limit`.
        skips_bad_ids: Whether an id out of range stands for nothing, and is not an error.
        scales: What each row is divided by, if the table holds int8.
        values: A tensor that is read in place of the table's variable.
        name: What an error calls the ids.
    """

    table: View
    ids: tf.Tensor
    splits: tf.Tensor | None = None
    weights: tf.Tensor | None = None
    combiner: str = "sum"
    limit: int | None = None
    first_id: int = 0
    mask_zero: bool = False
    from_end: bool = False
    skips_bad_ids: bool = False
    scales: View | None = None
    values: tf.Tensor | None = None
    name: str = ""

    @property
    def dtype(self) -> tf.DType:
        """That of the sums."""
        return tf.float32 if self.scales is not None else arithmetic_type(self.table.dtype)

    @property
    def size(self) -> int:
        """The number that ids are below."""
        return int(self.limit or self.table.shape[0])

    def counts(self) -> tuple[int | None, int | None]:
        """The numbers of ids and of bags, where they are known."""
        ends = self.ids.shape[0] if self.splits is None else self.splits.shape[0]
        return self.ids.shape.num_elements(), ends and ends - (self.splits is not None)

    def flattened(self) -> Lookup:
        """The same with a vector of ids that do not count from the end, and with splits."""
        ids, splits = self.ids, self.splits
        if splits is None:
            count, *length = sizes_of(ids)
            splits = id_ops.multiples(math.prod(length), count + 1)
            ids = tf.reshape(ids, [-1]) if length else ids
        ids = id_ops.from_end(ids, self.size) if self.from_end else ids
        return dataclasses.replace(self, ids=ids, splits=splits, from_end=False)

    def found(
        self, sums: tf.Tensor, factors: tf.Tensor, rows: tf.Tensor, splits: tf.Tensor
    ) -> Found:
        """Wraps the results of our kernel, and tells their shapes."""
        (ids, bags), (size, width) = self.counts(), self.table.shape
        if not tf.executing_eagerly():
            sums.set_shape([bags, width])
            rows.set_shape([ids])
            splits.set_shape([None if bags is None else bags + 1])
        skips = self.skips_bad_ids or self.mask_zero or size < self.size
        checked = Ids(rows, skips_bad_ids=skips, are_checked=True)
        return Found(sums, None if self.combiner == "sum" else factors, checked, splits)

    def compose(self, sum_rows: Callable[[Ids, Bags], tf.Tensor]) -> Found:
        """Makes the lookup from stock ops. `sum_rows` gives the weighted sum of each bag's rows."""
        flat = self.flattened()
        counts = (flat.ids >= int(self.mask_zero)) & (flat.ids < self.size)
        rows = tf.cast(flat.ids, tf.int64) - self.first_id
        rows = tf.where(counts & (rows >= 0) & (rows < self.table.shape[0]), rows, -1)
        sums, factors = (
            sum_rows(Ids(rows, skips_bad_ids=True), Bags(flat.splits, self.weights)),
            None,
        )
        if self.combiner != "sum":
            totals = Bags(flat.splits).sum_rows(tf.cast(counts, self.dtype)[:, None], rows)
            factors = tf.math.reciprocal_no_nan(
                totals if self.combiner == "mean" else tf.sqrt(totals)
            )
            sums *= factors
        return self.found(sums, factors, rows, flat.splits)


@dataclasses.dataclass(frozen=True, eq=False)
class Found:
    """The result of a lookup.

    Attributes:
        sums: A row for each bag, times its factor.
        factors: A column of those. None under the combiner "sum".
        rows: The table's row for each id, or -1 for an id that does not count.
        splits: Divides `rows` into the bags.
    """

    sums: tf.Tensor
    factors: tf.Tensor | None
    rows: Ids
    splits: tf.Tensor


class LookupCall:
    """Lookups as lines of text, with the variables and inputs that the lines refer to by number.

    Attributes:
        lines: One for each lookup. `core/lookup_spec.cc` parses them.
        variables: A view of each variable, once.
        inputs: The tensors.
    """

    def __init__(self, lookups: Iterable[Lookup]) -> None:
        self.variables: list[View] = []
        self.inputs: list[tf.Tensor] = []
        self._places: dict[int, int] = {}
        self.lines = list(map(self._describe, lookups))

    def _describe(self, one: Lookup) -> str:
        fields: dict[str, object] = {}
        for name, view in {
            "var": one.table if one.values is None else None,
            "scales": one.scales,
        }.items():
            if view is not None:
                fields[name] = self._places.setdefault(id(view.handle), len(self.variables))
                self.variables += [view] * (fields[name] == len(self.variables))
        tensors = {
            "table": one.values,
            "indices": one.ids,
            "splits": one.splits,
            "weights": one.weights,
        }
        for name, tensor in tensors.items():
            if tensor is not None:
                fields[name] = len(self.inputs)
                self.inputs.append(tensor)
        fields |= {
            "combiner": one.combiner,
            "limit": one.limit,
            "first_id": one.first_id,
            "mask_zero": one.mask_zero and "true",
            "from_end": one.from_end and "true",
            "bad_indices_policy": one.skips_bad_ids and "IGNORE",
            "name": re.sub(r'[\s"\\]', "_", one.name),  # Those would end the field or the text.
        }
        given = {name: x for name, x in fields.items() if not (x is None or x is False or x == "")}
        return " ".join(f"{name}={value}" for name, value in given.items())
