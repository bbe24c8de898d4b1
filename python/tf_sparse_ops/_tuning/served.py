"""The weights of a served copy, which is a Keras model or a loaded SavedModel."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import id_ops
from tf_sparse_ops._backends.key_maps import Layout, Policy
from tf_sparse_ops._private import model_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops._private.paths import path_of
from tf_sparse_ops._tables.keys import Keys
from tf_sparse_ops._tables.storage import COUNTER_SUFFIX, Storage
from tf_sparse_ops._tables.table import Table, table_of
from tf_sparse_ops._tuning.delta_file import BaseWeight, Entry
from tf_sparse_ops._tuning.weights import weights_of
from tf_sparse_ops._variables import pairing


@dataclasses.dataclass(frozen=True)
class Served:
    """What a delta is loaded into.

    Attributes:
        weights: Those that hold numbers.
        name: That of the model, which its paths may start with.
        classes: The names of its layers' classes, or None for an export.
    """

    weights: list[AnyVariable]
    name: str
    classes: set[str] | None

    @staticmethod
    def of(model: Model) -> Served:
        """Raises unless `model` is a built model, or what `tf.saved_model.load` gave."""
        if hasattr(model, "signatures") and not hasattr(model, "trainable_weights"):
            return Served(_exported_weights(model), "", None)
        weights, layers = weights_of(model), model_names.weights_by_layer(model)
        return Served(weights, model.name, {type(layer).__name__ for layer, _ in layers})

    @property
    def is_quantized(self) -> bool:
        """Whether it has any weight in int8."""
        return any(weight.dtype == "int8" for weight in self.weights)

    def find(self, saved: Sequence[BaseWeight]) -> list[AnyVariable]:
        """The weight for each one that a delta lists. Raises unless each has its partner."""
        live = self.weights
        if not any(weight.dtype == "int8" for weight in saved):  # A float model has no scales.
            scales = {id(storage.scales) for storage in map(int8_storage_of, live) if storage}
            live = [weight for weight in live if id(weight) not in scales]
        then = [weight.path for weight in saved]
        if self.classes is None:  # An export also has the variables of metrics and optimizers.
            names = set(map(_last_name, then))
            live = [weight for weight in live if _last_name(path_of(weight)) in names]
        now = list(map(path_of, live))
        try:
            return [live[place] for place in pairing.pair_all(then, now)]
        except ValueError:
            # In the export of a subclassed model, names lack their layer. But the order is kept.
            if self.classes is None and [*map(_last_name, now)] == [*map(_last_name, then)]:
                return live
            raise


def _last_name(path: str) -> str:
    return path.rpartition("/")[2]


def int8_storage_of(weight: AnyVariable) -> Storage | None:
    """The storage, if `weight` is the int8 table of one of our layers."""
    table = table_of(weight)
    return table.storage if table is not None and table.storage.scales is not None else None


def is_converted(weight: AnyVariable, dtype: str | np.dtype) -> bool:
    """Whether values of `dtype` are quantized on their way into `weight`."""
    return int8_storage_of(weight) is not None and bool(tf.as_dtype(dtype).is_floating)


def whole_rows(entry: Entry, weight: AnyVariable) -> tuple[np.ndarray, np.ndarray]:
    """The rows that `entry` writes, and their values. Only a whole row has a scale."""
    region, width = entry.region, weight.shape[1]
    if region.ranges[1] != range(width) or 1 in region.index_axes:
        raise ValueError(f"it writes a part of each row of {path_of(weight)}, which holds int8.")
    return id_ops.rows_of(region).numpy(), entry.values.reshape(-1, width)


def _exported_weights(loaded: object) -> list[tf.Variable]:
    """Its variables. Those of our layers become tables again, which we know by their names."""
    reached = [*getattr(loaded, "variables", ()), *tf.train.TrackableView(loaded).descendants()]
    found = {id(one): one for one in reached}.values()
    variables = [one for one in found if isinstance(one, tf.Variable) and one.dtype != tf.string]
    by_path = {path_of(variable): variable for variable in variables}
    for path, weight in by_path.items():
        layer, _, name = path.rpartition("/")
        words, sample, scales = (
            by_path.get(f"{layer}/{x}") for x in ("key_map", "sample", "embeddings_scale")
        )
        counter = by_path.get(path + COUNTER_SUFFIX)
        if name != "embeddings" or table_of(weight) or (words is None and counter is None):
            continue
        if counter is None:
            raise ValueError(
                f"The lookup in {path} was exported by an earlier release, so a request could get "
                "another key's row while a delta is loaded. Export the model again."
            )
        if sum(path_of(variable) == path for variable in variables) > 1:
            raise ValueError(
                f"The export has several tables named {path}. Give each a name of its own."
            )
        storage, keys = Storage(weight, scales), None
        storage.replacements = counter
        if words is not None:
            layout = Layout.fitting(weight.shape[0], words.shape[0])
            keys = Keys(storage, words, sample, layout, Policy())
        Table(storage, keys)
    return variables
