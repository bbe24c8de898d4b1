"""Private names of Keras's trainer. It tells a strategy or an optimizer nothing about a call."""

from __future__ import annotations

import inspect
import traceback
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import context

from tf_sparse_ops._private.tf_names import calls_of

_TRAINER = keras.Model.make_train_function.__module__


def _call_of(method: str) -> dict[str, Any] | None:
    return next(calls_of(inspect.unwrap(getattr(keras.Model, method))), None)


def model_that_wants_a_batch() -> keras.Model | None:
    """The model, if `fit` or `evaluate` is asking its strategy for a batch to learn the shapes."""
    call = _call_of("_maybe_symbolic_build")
    return call["self"] if call is not None and call["data_batch"] is None else None


def is_predicting() -> bool:
    """Whether `predict` is under way."""
    return _call_of("predict") is not None


def callbacks_of_fit() -> list[keras.callbacks.Callback]:
    """Those of the running `fit`, if there is one."""
    given = (_call_of("fit") or {}).get("callbacks")
    return list(keras.tree.flatten(getattr(given, "callbacks", given) or []))


def examples_in_mean() -> tf.Tensor | None:
    """The size of the batch, if the stock `train_step` is under way and its loss is a mean."""
    call = _call_of("train_step")
    if call is None or type(call["self"]).compute_loss is not keras.Model.compute_loss:
        return None
    reductions = {
        getattr(one, "reduction", "mean") for one in keras.tree.flatten(call["self"].loss)
    }
    if not reductions <= {"sum_over_batch_size", "mean"}:
        return None
    return tf.shape(next(one for one in keras.tree.flatten(call["x"]) if one is not None))[0]


def step_being_traced() -> tuple[keras.Model, object] | None:
    """The model and the batch, if a step of `fit`, `evaluate` or `predict` is under way."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "one_step_on_data" and frame.f_globals["__name__"] == _TRAINER:
            return frame.f_locals["self"], frame.f_locals["data"]
    return None


def start_at_epoch(model: keras.Model, epoch: int | None) -> None:
    """Makes the running `fit` begin with that epoch. None undoes it."""
    model._initial_epoch = epoch


def has_global_seed() -> bool:
    """Whether `tf.random.set_seed` has been called."""
    return context.global_seed() is not None
