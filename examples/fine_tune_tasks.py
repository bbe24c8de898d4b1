"""The two tasks of fine_tune.py: each has a pretrained model, and data from WordNet's nouns.

DistilBERT and distilgpt2 are the work of Hugging Face. WordNet is the work of Princeton University.
"""

from __future__ import annotations

import abc
import pathlib

import huggingface_hub
import keras
import keras_hub
import numpy as np
import tokenizers

LENGTH = 16  # The tokens in an example.
FIRST_CATEGORY, CATEGORIES = 3, 26  # Nouns are in the lexicographer files 3 to 28.

Examples = tuple[dict[str, np.ndarray], np.ndarray]  # A model's inputs, and their targets.


class Task(abc.ABC):
    """`head` matches the weights of the task's new head, if it has one."""

    preset: str
    measure: str
    head: str | None = None

    def __init__(self, folder: pathlib.Path, blocks: int, dtype: str) -> None:
        with (folder / "data.noun").open(encoding="latin-1") as file:
            lines = [line for line in file if not line.startswith(" ")]
        self.ids, self.targets = self.encode(np.random.default_rng(0).permutation(lines).tolist())
        self.dtype = dtype
        backbone = keras_hub.models.Backbone.from_preset(
            f"hf://{self.preset}", num_layers=blocks, dtype=dtype
        )
        self._kind, self._config = type(backbone), backbone.get_config()
        self._values = backbone.get_weights()

    def examples(self, rows: np.ndarray | slice) -> Examples:
        ids = self.ids[rows]
        return {"token_ids": ids, "padding_mask": self.mask(ids)}, self.targets[rows]

    def new_model(self) -> tuple[keras.Model, keras.Model]:
        """The model, and the pretrained backbone in it."""
        backbone = self._kind.from_config(self._config)
        backbone.set_weights(self._values)
        return keras.Model(backbone.input, self.logits(backbone)), backbone

    @abc.abstractmethod
    def encode(self, lines: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The token ids and the targets for some lines of WordNet."""

    @abc.abstractmethod
    def mask(self, ids: np.ndarray) -> np.ndarray:
        """1 for each token that is not padding."""

    @abc.abstractmethod
    def logits(self, backbone: keras.Model) -> keras.KerasTensor:
        """The model's output."""


class Categories(Task):
    """DistilBERT tells a noun's category from the start of its gloss."""

    preset, measure, head = "distilbert/distilbert-base-uncased", "accuracy", "head/"

    def encode(self, lines: list[str]) -> tuple[np.ndarray, np.ndarray]:
        vocabulary = huggingface_hub.hf_hub_download(self.preset, "vocab.txt")
        tokenizer = tokenizers.BertWordPieceTokenizer(vocabulary)
        tokenizer.enable_truncation(LENGTH)
        tokenizer.enable_padding(length=LENGTH)
        glosses = tokenizer.encode_batch([line.partition("|")[2] for line in lines])
        labels = [int(line.split()[1]) - FIRST_CATEGORY for line in lines]
        return np.array([gloss.ids for gloss in glosses], np.int32), np.array(labels)

    def mask(self, ids: np.ndarray) -> np.ndarray:
        return (ids > 0).astype(np.int32)

    def logits(self, backbone: keras.Model) -> keras.KerasTensor:
        pool = keras.layers.GlobalAveragePooling1D(dtype=self.dtype)
        mean = pool(backbone(backbone.input), mask=backbone.input["padding_mask"])
        return keras.layers.Dense(CATEGORIES, name="head", dtype=self.dtype)(mean)


class Dictionary(Task):
    """distilgpt2 predicts the next token of a dictionary's entry, such as "oak (n.): a tree"."""

    preset, measure = "distilbert/distilgpt2", "loss"

    def encode(self, lines: list[str]) -> tuple[np.ndarray, np.ndarray]:
        path = huggingface_hub.hf_hub_download(self.preset, "tokenizer.json")
        entries = [
            f"{line.split()[4].replace('_', ' ')} (n.): {line.partition('|')[2].strip()}"
            for line in lines
        ]
        encoded = tokenizers.Tokenizer.from_file(path).encode_batch(entries)
        ids = np.array([one.ids[: LENGTH + 1] for one in encoded if len(one) > LENGTH], np.int32)
        return ids[:, :-1], ids[:, 1:]

    def mask(self, ids: np.ndarray) -> np.ndarray:
        return np.ones_like(ids)

    def logits(self, backbone: keras.Model) -> keras.KerasTensor:
        return backbone.token_embedding(backbone(backbone.input), reverse=True)


TASKS = {"categories": Categories, "dictionary": Dictionary}
