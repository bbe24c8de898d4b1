"""Saves a model and its optimizer from all workers, and loads them into any number of workers."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends.workers import Workers
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.paths import path_of
from tf_sparse_ops._private.tf_names import unique_id
from tf_sparse_ops._tables.table import keys_of, table_of
from tf_sparse_ops._tuning.trained import trained_by
from tf_sparse_ops._tuning.weights import weights_of
from tf_sparse_ops._variables import access
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops._variables.shares import Share, share_of
from tf_sparse_ops.distribute import _folder, _moving, _shards
from tf_sparse_ops.distribute._folder import Block, Written
from tf_sparse_ops.distribute._shards import WEIGHT, Label, Saved
from tf_sparse_ops.optimizers._nesting import nested
from tf_sparse_ops.optimizers._saving.keeping import KeepsState
from tf_sparse_ops.optimizers._saving.manifest import OPTIONAL, REMADE, Manifest
from tf_sparse_ops.optimizers._step.trained import target_of

_SEED = "seed"


def _labelled(model: keras.Model, weights: Sequence[AnyVariable]) -> dict[Label, AnyVariable]:
    """All variables of a model and its optimizer, but for those of metrics."""
    found: dict[Label, AnyVariable] = {(i, "", WEIGHT, 0): w for i, w in enumerate(weights)}
    seeds = [one for one in model.variables if one.name == "seed_generator_state"]
    found |= {(-1, "", _SEED, number): seed for number, seed in enumerate(seeds)}
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None or not optimizer.built:
        return found
    positions = {unique_id(weight): i for i, weight in enumerate(weights)}
    trained = list(map(target_of, trained_by(model)))
    owners = list(dict.fromkeys(positions[unique_id(weight_of(one))] for one in trained))
    labels = Manifest.of(optimizer.variables, trained, with_values=False).labels
    for (part, role, count), variable in zip(labels, optimizer.variables, strict=True):
        found[(owners[part[0]], part[1], role, count) if part else (-1, "", role, count)] = variable
    return found


def _is_optional(label: Label) -> bool:
    """Whether an optimizer can make that variable anew."""
    return f"_{label[2]}".endswith(OPTIONAL)


def _is_state(label: Label) -> bool:
    return label[2] not in (WEIGHT, _SEED)


def save_checkpoint(model: keras.Model, folder: str | os.PathLike[str]) -> None:
    """Saves the weights of a model, and the state of its optimizer. Every worker must call it.

    Each worker writes its own rows. Until all have, the folder keeps the checkpoint that it had.

    >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    >>> tso.distribute.save_checkpoint(model, "latest")

    Args:
        model: A built model of Keras 3, on any number of workers or in one process.
        folder: The same for all workers, on a file system of `tf.io.gfile` that they share.
    """
    save(model, os.fsdecode(folder), {})


def save(model: keras.Model, folder: str, notes: Mapping[str, int]) -> None:
    """`save_checkpoint`, with some numbers that `load` gives back."""
    workers, weights = Workers.of(model.distribute_strategy), weights_of(model)
    for keys in filter(None, map(keys_of, weights)):
        if (owner := keys.ownership.owner()) is not None:
            keys.reset_renewed(owner)  # Another number of workers would lose the list of those.
    labelled = _labelled(model, weights)
    arrays = {
        number: Written(tuple(one.shape), tf.as_dtype(one.dtype).name, _parts(one))
        for number, one in enumerate(labelled.values())
        if workers.rank == 0 or share_of(one)
    }
    fields = {"weights": list(map(path_of, weights)), "labels": list(labelled), "notes": notes}
    _folder.write(folder, workers, arrays, fields)


def _parts(variable: AnyVariable) -> Iterator[np.ndarray]:
    values = access.for_reading(variable).read_parent()  # It shares the variable's memory.
    values = values if values.shape.rank else values[None]
    for rows in _folder.stretches(variable.shape, variable.dtype):
        yield values[rows.start : rows.stop].numpy()


def load_checkpoint(model: keras.Model, folder: str | os.PathLike[str]) -> None:
    """Undoes `save_checkpoint`, on any number of workers or in one process. All must call it.

    If the checkpoint is damaged or does not fit on any worker, all raise and nothing changes.

    >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    >>> tso.distribute.save_checkpoint(model, "latest")
    >>> other = keras.models.clone_model(model)
    >>> tso.distribute.load_checkpoint(other, "latest")
    >>> np.array_equal(other.get_weights()[0], model.get_weights()[0])
    True

    Args:
        model: A built model with the same layers. A `DynamicEmbedding` may have another capacity,
            and an `EmbeddingBag` other shards. If the model is compiled, its optimizer gets the
            saved state.
        folder: That of the checkpoint.
    """
    load(model, os.fsdecode(folder))


def load(model: keras.Model, folder: str) -> dict[str, int]:
    """`load_checkpoint`. Returns the notes."""
    workers = Workers.of(model.distribute_strategy)
    fields, blocks = workers.together(lambda: _folder.read(folder))
    saved: dict[Label, list[Block]] = {
        tuple(label): blocks[number] for number, label in enumerate(fields["labels"])
    }
    if len(set(workers.tell(os.path.basename(blocks[0][0].file)))) > 1:
        raise ValueError(f"The workers find different checkpoints in {folder}.")
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and not optimizer.built and any(map(_is_state, saved)):
        with model.distribute_strategy.scope():
            optimizer.build(model.trainable_weights)
    writes = workers.together(lambda: _Load(model, folder, fields["weights"], saved).writes())
    workers.together(lambda: [write() for write in writes])
    return dict(fields["notes"])


@dataclasses.dataclass
class _Load:
    """Checks all that this worker is about to load."""

    model: keras.Model
    folder: str
    paths: Sequence[str]
    saved: Saved

    def _misfit(self, problem: object) -> ValueError:
        return ValueError(f"The checkpoint in {self.folder} does not fit this model: {problem}")

    def _variables(self) -> dict[Label, AnyVariable]:
        """The live variables, labelled by the positions that their weights have in the file."""
        try:
            weights, self.saved, is_resized = _shards.paired(self.model, self.paths, self.saved)
        except ValueError as error:
            raise self._misfit(error) from None
        if is_resized:  # So a chain of deltas starts anew.
            self.saved = {x: y for x, y in self.saved.items() if not f"_{x[2]}".endswith(REMADE)}
        live = _labelled(self.model, weights)
        if any(map(_is_state, live)) and not any(map(_is_state, self.saved)):
            if tf.convert_to_tensor(self.model.optimizer.iterations):
                raise self._misfit("it has no optimizer state. Make a new optimizer.")
            return {label: one for label, one in live.items() if not _is_state(label)}
        wanted = [x for x in self.saved if not _is_state(x) or any(map(_is_state, live))]
        for label in sorted(x for x in live.keys() ^ wanted if not _is_optional(x)):
            raise self._misfit(
                f"only {'the model' if label in live else 'the checkpoint'} has {label[2]!r}"
                + (f" for {path_of(weights[label[0]])}" if label[0] >= 0 else "")
                + ". Use the same optimizer and trainable weights, or load before compiling."
            )
        return live

    def writes(self) -> list[Callable[[], object]]:
        """Functions that load everything."""
        live, writes, skipped = self._variables(), list[Callable[[], object]](), False
        labels = {unique_id(variable): label for label, variable in live.items()}
        moves = {x[0]: self._move(live[x], x, labels) for x in live if x[2] == WEIGHT}
        maps = {unique_id(keys.words): moves[x[0]] for x in live if (keys := keys_of(live[x]))}
        for label, variable in live.items():
            move, blocks = moves.get(label[0]), self.saved.get(label)
            if isinstance(by_key := maps.get(unique_id(variable)), _moving.ByKey):
                writes.append(by_key.load_map)
            elif blocks is None or (move and _is_optional(label)):
                skipped = True
            elif move:
                self._check(move.needs(blocks).values(), variable, first_axis=1)
                writes.append(functools.partial(move.load, blocks, variable))
            else:
                share = share_of(variable)
                self._check([block := blocks[share.workers.rank if share else 0]], variable)
                writes.append(functools.partial(_copy, block, variable))
        keepers = nested(self.model.optimizer) if skipped else []
        return writes + [one._restored for one in keepers if isinstance(one, KeepsState)]

    def _check(self, blocks: Iterable[Block], variable: AnyVariable, first_axis: int = 0) -> None:
        now = tuple(variable.shape)[first_axis:], tf.as_dtype(variable.dtype).name
        for block in blocks:
            if (tuple(block.shape)[first_axis:], block.dtype) != now:
                raise self._misfit(
                    f"{path_of(variable)} has shape {tuple(variable.shape)} and dtype {now[1]}, "
                    f"but had {tuple(block.shape)} and {block.dtype}."
                )
            block.check()

    def _move(
        self, weight: AnyVariable, label: Label, labels: Mapping[str, Label]
    ) -> _moving.ById | _moving.ByKey | None:
        """How the rows of a table move. None if every worker gets back just what it saved."""
        if table_of(weight) is None:
            return None
        blocks, keys = self.saved[label], keys_of(weight)
        share = share_of(weight) or Share(Workers(), weight.shape[0])
        total = sum(block.shape[0] for block in blocks)
        is_same = (len(blocks), total) == (share.workers.count, share.total)
        if keys is None:
            if total != share.total:
                raise self._misfit(f"{path_of(weight)} has {share.total} rows, but had {total}.")
            return None if is_same else _moving.ById(share)
        maps = self.saved[labels[unique_id(keys.words)]]
        if is_same and maps[share.workers.rank].shape[0] == keys.layout.words:
            return None
        for block in maps:
            block.check()
        return _moving.ByKey(keys, share, blocks, maps)


def _copy(block: Block, variable: AnyVariable) -> None:
    if share_of(variable) or table_of(variable):
        _moving.copy(block, variable)
    else:
        variable.assign(block.read())
