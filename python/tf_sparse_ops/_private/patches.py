"""Every change that this package makes to TensorFlow or Keras, or to their objects.

docs/architecture.md lists them. Variables that are not ours act as before.
"""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.ops import (
    gen_resource_variable_ops,
    gen_state_ops,
    gen_training_ops,
    resource_variable_ops,
)
from tensorflow.python.trackable.base import Trackable, WeakTrackableReference

from tf_sparse_ops._private.trackables import SavedObject

OpArguments = dict[str, Any]

_plain_python = tf.autograph.experimental.do_not_convert


def redirect_ops(handle_type: type, ours: dict[str, Callable[[OpArguments], object]]) -> None:
    """Makes each stock op named in `ours` call that function if its handle is a `handle_type`.

    The training and scatter ops take `var.handle` for a tensor, and have no dispatch hook.
    """
    # The generated modules have each op twice: `ResourceApplyAdam` and `resource_apply_adam`.
    lower_case = collections.defaultdict(list)
    for module in (
        gen_training_ops,
        gen_resource_variable_ops,
        gen_state_ops,
        resource_variable_ops,
    ):
        for name in vars(module):
            if name.startswith("resource_"):
                lower_case[name.replace("_", "")].append((module, name))
    raw_modules = {tf.raw_ops, tf.compat.v1.raw_ops, tf.compat.v2.raw_ops}
    for op, function in ours.items():
        for module, name in [*lower_case[op.lower()], *((raw, op) for raw in raw_modules)]:
            setattr(module, name, _redirected(getattr(module, name), handle_type, function))


def _redirected(
    stock: Callable[..., object], handle_type: type, ours: Callable[[OpArguments], object]
) -> Callable[..., object]:
    signature = inspect.signature(stock)
    first = next(iter(signature.parameters))

    @functools.wraps(stock)
    def wrapper(*args: object, **kwargs: object) -> object:
        if isinstance(args[0] if args else kwargs.get(first), handle_type):
            return ours(dict(signature.bind(*args, **kwargs).arguments))
        return stock(*args, **kwargs)

    return _plain_python(wrapper)


def wrap_tapes(
    gradient: Callable[..., object], watch: Callable[..., object], jvp: Callable[..., object]
) -> None:
    """Wraps the three methods that take a target or a primal for a tensor.

    Each function is called with the stock method, and then with that method's arguments.
    """
    _wrap_method(tf.GradientTape, "gradient", gradient)
    _wrap_method(tf.autodiff.ForwardAccumulator, "_watch", watch)
    _wrap_method(tf.autodiff.ForwardAccumulator, "jvp", jvp)


@functools.cache
def key_without_reading(variable_type: type) -> None:
    """Keeps stock optimizers from asking a `variable_type` for its value just to identify it.

    A `MultiOptimizer` does so on each step, which would bring all rows of a table up to date. They
    ask its method `identity_for` instead, which may refuse them.
    """

    def var_key(stock: Callable[..., str], optimizer: object, variable: keras.Variable) -> str:
        is_ours: bool = type(variable) is variable_type
        return stock(optimizer, variable.identity_for(optimizer) if is_ours else variable)

    _wrap_method(keras.optimizers.Optimizer, "_var_key", var_key)


def _wrap_method(cls: type, name: str, ours: Callable[..., object]) -> None:
    stock = getattr(cls, name)

    @functools.wraps(stock)
    def wrapper(*args: object, **kwargs: object) -> object:
        return ours(stock, *args, **kwargs)

    setattr(cls, name, _plain_python(wrapper))


def give_class(variable: keras.Variable | tf.Variable, subclass: type) -> None:
    """Changes the class of one variable, since neither library has a hook for its uses."""
    variable.__class__ = subclass


class _Dependencies(list[Any]):
    """The checkpoint dependencies of a variable that has slices."""

    def __init__(self, links: list[Any]) -> None:
        super().__init__(links)
        self.names = {link.name for link in links}

    def __reduce__(self) -> tuple[Any, ...]:
        # A Keras variable pickles this list, and a copy of it has no slices.
        return list, ([link for link in self if not isinstance(link, WeakTrackableReference)],)


def link_weakly(owner: Trackable, prefix: str, dependency: Trackable) -> None:
    """Makes checkpoints of `owner` reach `dependency` while it lives, as `prefix` and a number."""
    owner._maybe_initialize_trackable()
    links = owner._unconditional_checkpoint_dependencies
    if not isinstance(links, _Dependencies):
        links = _Dependencies(links)
        object.__setattr__(owner, "_self_unconditional_checkpoint_dependencies", links)
    name = next(name for i in itertools.count() if (name := f"{prefix}{i}") not in links.names)
    links.append(WeakTrackableReference(name, dependency))
    links.names.add(name)
    weakref.finalize(dependency, _unlink, weakref.ref(links), name).atexit = False
    owner._handle_deferred_dependencies(name, dependency)


def _unlink(reference: weakref.ref[_Dependencies], name: str) -> None:
    if (links := reference()) is not None:
        links.names.discard(name)
        del links[next(i for i, link in enumerate(links) if link.name == name)]


def on_unmatched_edge(owner: Trackable, name: str, notify: Callable[[SavedObject], None]) -> None:
    """Calls `notify` when a restore finds that `owner` lacks the edge `name`, before any write."""
    waiting = owner._deferred_dependencies.get(name, [])  # Those of other restores.

    class Listener(list[Any]):
        def append(self, position: Any) -> None:
            del owner._deferred_dependencies[name]
            owner._deferred_dependencies.update({name: [*waiting]} if waiting else {})
            notify(SavedObject(position.checkpoint, position.proto_id))

    owner._deferred_dependencies[name] = Listener()
