"""What our embedding layers share."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._backends.id_ops import as_vector
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._backends.workers import Workers
from tf_sparse_ops._private import keras_names, patches, tf_names, trackables, trainer_names
from tf_sparse_ops._tables import first_rows
from tf_sparse_ops._tables.storage import Storage
from tf_sparse_ops._tables.table import Table, table_of
from tf_sparse_ops._variables import access, replicas
from tf_sparse_ops._variables.shares import Share, not_whole
from tf_sparse_ops.layers._bags import Batch
from tf_sparse_ops.layers._requests import Request, Shard


def _has_uneven(structure: object) -> bool:
    return any(isinstance(x, tf.RaggedTensor | tf.SparseTensor) for x in tf.nest.flatten(structure))


def _leave_xla() -> None:
    """Has Keras take its later steps without XLA, which would compile for each number of ids.

    This is for a model that has no `keras.Input` to tell that in time.
    """
    model, batch = trainer_names.step_being_traced() or (None, None)
    if model is not None and model.jit_compile and _has_uneven(batch):
        warnings.warn(
            f"XLA would compile {model.name} anew for each number of ids in its ragged or sparse "
            "inputs, so it goes on with jit_compile=False. To use XLA, pad the bags to one length.",
            stacklevel=2,
        )
        model.jit_compile = False
        model.make_train_function(force=True)
        keras_names.forget_inference_functions(model)


class TableUser(keras.Layer):
    """A layer that works only on TensorFlow, and only in a model of Keras 3."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        keras_names.check_backend()
        super().__init__(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if keras_names.is_called_by_tf_keras((args, kwargs)):
            raise TypeError(
                f"{self.name} is a layer of Keras 3, so a model of tf_keras would neither train "
                "nor save its table. There, use tf_keras.layers.Embedding with "
                "tso.compat.LazyAdam. docs/migration.md shows how."
            )
        if tf.inside_function() and _has_uneven((args, kwargs)):
            _leave_xla()
        return super().__call__(*args, **kwargs)


class TableLayer(TableUser, trackables.Adapts):
    """A layer with one table, whose lookup a collection can make together with others."""

    _share: Share | None = None  # This worker's rows, if the table is divided among workers.
    _first_edges: tuple[str, ...] = ()  # In a checkpoint that may need `_adapt_to`.
    _asks_again: str | None = None

    def _adapt_to(self, saved: trackables.SavedObject) -> None:
        """A plain table has only one size."""

    def _lookup_dependency(self, name: str, cached_dependencies: object = None) -> Any:
        """A restore shows us the saved layer only for an edge that we lack. So it asks twice.

        Only a restore passes the second argument, which is stale if adapting has built the layer.
        """

        def adapt(end: trackables.SavedObject) -> None:
            self._adapt_to(saved := end.owner(name))
            if saved.children.get(name) == end:  # Adapting may have replaced the edge.
                saved.add_edge(name, end)
                self._asks_again = name

        if name == self._asks_again:
            self._asks_again = None
        elif name in self._first_edges and cached_dependencies is not None:
            patches.on_unmatched_edge(self, name, adapt)
            return None
        return super()._lookup_dependency(name)

    def _divide(self, workers: Workers) -> None:
        """Makes the layer keep only this worker's rows."""
        raise NotImplementedError

    def _obstacle_to_dividing(self) -> str | None:
        """What the layer has that needs the whole table, if anything."""
        raise NotImplementedError

    @property
    def _table_shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def _check_is_whole(self, action: str) -> None:
        if self._share is not None:
            raise not_whole(self.name, action)

    def _request(self, ids: Batch, weights: Batch | None, training: bool | None) -> Request:
        """What a call with these arguments asks for."""
        raise NotImplementedError

    def _shards(self) -> list[Shard]:
        """The table of the built layer."""
        raise NotImplementedError

    def _check_can_quantize(self, mode: str | None) -> None:
        """Raises if `quantize` would."""
        self._check_is_whole("be quantized")
        if mode == "int8" and self.compute_dtype == "float16":
            raise ValueError(
                f"Keras has no int8 for float16, as {self.name} has. Use bfloat16 or float32."
            )

    @property
    def _is_quantized_table(self) -> bool:
        return any(tf.as_dtype(shard.storage.weight.dtype).is_integer for shard in self._shards())

    def _note_input(self, ids: keras.KerasTensor) -> None:
        """Turns off Keras's XLA for ragged or sparse ids. It would compile anew for each batch."""
        if getattr(ids, "ragged", False) or getattr(ids, "sparse", False):
            self.supports_jit = False

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = dict(super()._trackable_children(save_type, **kwargs))
        if save_type == "savedmodel" and self.built:  # A traced lookup may have captured these.
            for number, shard in enumerate(self._shards()):
                if shard.storage.replacements is not None:
                    children[f"replacements_{number}"] = shard.storage.replacements
        return children


class FixedTableLayer(TableLayer, keras.layers.Embedding):
    """The stock layer, with a table that our optimizers and lookups can find."""

    built: bool

    @contextlib.contextmanager
    def _sharing_table(self) -> Iterator[None]:
        """A scope around a stock method that makes the table's weights."""
        with (
            keras_names.making_variables_now(),
            tf_names.creation_scope(),
            replicas.unpartitioned(),
        ):
            yield
        weight = keras_names.table_weight(self)
        # On parameter servers the stock lookup is used, since exact mode is refused there.
        servers = tf.distribute.experimental.ParameterServerStrategy
        if self.quantization_mode == "int8":
            Table(Storage(weight, self.embeddings_scale))
        elif self.quantization_mode is None and not isinstance(
            tf.distribute.get_strategy(), servers
        ):
            Table(Storage(weight))

    def build(self, input_shape: Any = None) -> None:
        """Creates the table."""
        if self.built:
            return
        with self._sharing_table():
            if self._share is None:
                keras.layers.Embedding.build(self, input_shape)
            else:
                weight = self._add_share(self._share)
                first_rows.initialize(weight, self._share, self.embeddings_initializer)
        self.built = True

    def _add_share(self, share: Share) -> keras.Variable:
        shape, constraint = (len(share.rows), self.output_dim), self.embeddings_constraint
        with share.making_variables():
            weight = self.add_weight(shape, "zeros", constraint=constraint, name="embeddings")
        keras_names.set_table_weight(self, weight)
        return weight

    @property
    def _table_shape(self) -> tuple[int, int]:
        return self.input_dim, self.output_dim

    def _obstacle_to_dividing(self) -> str | None:
        axes = tf.nest.flatten(getattr(self.embeddings_constraint, "axis", []))
        obstacles = {
            "several shards": getattr(self, "shards", 1) > 1,
            "a LoRA": self.lora_rank,
            "a quantized table": self.quantization_mode,
            "a regularizer. The optimizer's weight_decay works": self.embeddings_regularizer,
            "a constraint that ties rows together": any(x is None or x % 2 == 0 for x in axes),
            f"an initializer that may need all rows. {first_rows.ADVICE}": not (
                self.built or first_rows.can_make_some(self.embeddings_initializer)
            ),
        }
        return next((name for name, has in obstacles.items() if has), None)

    def _divide(self, workers: Workers) -> None:
        self._share = share = Share(workers, self.input_dim)
        if self.built:  # As with `weights=`.
            whole = keras_names.table_weight(self)
            with self._sharing_table(), keras_names.replacing_weights(self):
                weight = self._add_share(share)
                weight.trainable = whole.trainable
                first_rows.fill(weight, share, lambda x: access.read(whole, Ids(as_vector(x))))

    def enable_lora(self, *args: Any, **kwargs: Any) -> None:
        """As in the stock layer."""
        self._check_is_whole("have a LoRA")
        super().enable_lora(*args, **kwargs)

    def quantize(self, mode: Any = None, type_check: bool = True, **options: Any) -> None:
        """Quantizes the table, as the stock layer does. Lookups in int8 stay fused."""
        self._check_is_whole("be quantized")
        is_subclass = not type(self).__module__.startswith(__package__)
        with self._sharing_table(), keras_names.under_own_path(self):
            super().quantize(mode, type_check and is_subclass, **options)

    def _shards(self) -> list[Shard]:
        weight, stock = keras_names.table_weight(self), keras.layers.Embedding
        table = table_of(weight)
        storage = Storage(weight) if table is None else table.storage
        if self.lora_enabled or (self.quantization_mode is not None and storage.scales is None):
            call = stock.call if self.quantization_mode is None else stock.quantized_call
            return [Shard(storage, gather=lambda rows: call(self, rows))]
        return [Shard(storage)]
