"""Private names of Keras: variables, layers, optimizers and files."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import inspect
import operator
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf
from keras.src.backend import Variable as KerasVariable
from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import get_stateless_scope, in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_lib
from keras.src.utils import tracking

from tf_sparse_ops._private.aliases import AnyVariable, Optimizer
from tf_sparse_ops._private.tf_names import calls_of, named_under, unique_id

__all__ = ["KerasVariable", "in_stateless_scope", "in_symbolic_scope"]


# The methods of Keras's step, none of which ours calls.
STEP_METHODS = re.compile(
    r"update_step|assign(_add|_sub)?|_backend_\w+|_clip_(by_norm|gradients)|_apply_weight_decay"
    r"|_all_reduce_sum_gradients|_check_variables_are_known|_distributed_tf_update_step"
    r"|_filter_empty_gradients|_(overwrite|update)_model_variables_\w+"
)
OPTIONS_WITH_SLOTS = ("use_ema", "gradient_accumulation_steps")  # Those of every optimizer.
# The attributes by which we find our way in an optimizer's checkpoint.
COUNTER_EDGE, STATE_EDGE, WEIGHTS_EDGE = "_iterations", "_variables", "_trainable_variables"

Store: TypeAlias = Any  # An entry of a Keras file, which acts as a dict of arrays.


def check_backend() -> None:
    """Raises unless the variables of Keras are TensorFlow's."""
    if (name := keras.backend.backend()) != "tensorflow":
        raise RuntimeError(
            f'Keras runs on its "{name}" back end, but tf_sparse_ops needs TensorFlow. Set the '
            "environment variable KERAS_BACKEND=tensorflow before you import Keras."
        )


def is_called_by_tf_keras(arguments: object) -> bool:
    """Whether a layer or model of tf_keras is running, or `arguments` hold a symbol of its own."""
    utils = sys.modules.get("tf_keras.src.engine.base_layer_utils")
    if utils is None:
        return False
    symbol = sys.modules["tf_keras.src.engine.keras_tensor"].KerasTensor
    is_symbolic = any(isinstance(one, symbol) for one in tf.nest.flatten(arguments))
    return is_symbolic or utils.call_context().layer is not None


def is_model_quantizing() -> bool:
    """Whether `Model.quantize` is under way, which visits each layer and then those inside it."""
    return next(calls_of(inspect.unwrap(keras.Model.quantize)), None) is not None


def under_own_path(layer: keras.Layer) -> contextlib.AbstractContextManager[object]:
    """A scope in which a built layer's new weights are named by their whole path in an export."""
    return named_under(layer._parent_path or "")


@contextlib.contextmanager
def replacing_weights(layer: keras.Layer) -> Iterator[None]:
    """A scope in which a built layer may delete weights and make others."""
    layer._tracker.unlock()
    try:
        with under_own_path(layer):
            yield
    finally:
        layer._tracker.lock()


@contextlib.contextmanager
def quantizing(layer: keras.Layer, mode: str) -> Iterator[None]:
    """The same, after which Keras knows the layer as quantized."""
    with replacing_weights(layer):
        yield
    mark_quantized(layer)
    if layer.quantization_mode is None:
        layer.dtype_policy = f"{mode}_from_{layer.dtype_policy.name}"


def mark_quantized(layer: keras.Layer) -> None:
    """Tells Keras that `layer` has made quantized weights."""
    layer._is_quantized = True


def table_weight(layer: keras.layers.Embedding) -> keras.Variable:
    """The weight that holds the table. With LoRA, `layer.embeddings` is a sum and not a weight."""
    return layer._embeddings


def set_table_weight(layer: keras.layers.Embedding, weight: keras.Variable) -> None:
    """Gives the layer that weight, in place of any that it had."""
    if "_embeddings" in vars(layer):
        del layer._embeddings
    layer._embeddings = weight


def is_stock_table(weight: AnyVariable) -> bool:
    """Whether `weight` is the table of a stock `Embedding`.

    A weight does not know its layer, so the first call for one with a table's name searches for it.
    """
    if not isinstance(weight, keras.Variable) or weight.name != "embeddings":
        return False
    if "_tso_is_table" not in vars(weight):
        weight._tso_is_table = False
        _mark_stock_tables()
        if not weight._tso_is_table and gc.get_freeze_count():  # That hides objects from us.
            gc.unfreeze()
            _mark_stock_tables()
    return bool(weight._tso_is_table)


def _mark_stock_tables() -> None:
    for one in gc.get_objects():
        if issubclass(type(one), keras.layers.Embedding) and "_embeddings" in vars(one):
            one._embeddings._tso_is_table = True


def check_edges(optimizer: Optimizer) -> None:
    """Raises if Keras has renamed one of those attributes, since restores would go unchecked."""
    operator.attrgetter(COUNTER_EDGE, STATE_EDGE, WEIGHTS_EDGE)(optimizer)


def take_inputs_as_given(layer: keras.Layer) -> None:
    """Keeps Keras from converting a layer's inputs, which would narrow a list of integers."""
    layer._convert_input_args, layer._allow_non_tensor_positional_args = False, True


@contextlib.contextmanager
def making_variables_now() -> Iterator[None]:
    """While Keras infers shapes it puts off making variables, and so loses their scopes."""
    scope = get_stateless_scope()
    global_state.set_global_attribute("stateless_scope", None)
    try:
        yield
    finally:
        global_state.set_global_attribute("stateless_scope", scope)


def replace_stored(variable: keras.Variable, value: tf.Variable) -> None:
    """Makes a Keras variable wrap another TensorFlow variable of the same shape."""
    variable._value = value


def show_averages(wrapper: Optimizer, *inner: Optimizer) -> None:
    """Lets SwapEMAWeights, which unwraps one optimizer only, find the averages of `inner`."""
    if averaging := [one for one in inner if hasattr(one, "_model_variables_moving_average")]:
        for name in ("_trainable_variables", "_model_variables_moving_average"):
            vars(wrapper)[name] = tuple(x for one in averaging for x in getattr(one, name))


def entry_path(store: Store) -> str | None:
    """Where in a Keras file `store` reads or writes at present. None for a plain dict."""
    return None if isinstance(store, dict) else str(store._h5_entry_path)


@dataclasses.dataclass(frozen=True)
class Load:
    """The loading of a `.keras` or weights file. Keras tells an optimizer nothing about it."""

    _store: weakref.ref[object]
    _model: Callable[[], keras.Model | None]

    @property
    def model(self) -> keras.Model | None:
        """The innermost model that is being loaded."""
        return self._model()

    def is_under_way(self) -> bool:
        """Whether the caller is a part of it."""
        return any(
            one["weights_store"] is self._store() for one in calls_of(saving_lib._load_state)
        )


def load_under_way() -> Load | None:
    """The load that the caller is a part of, if it is that of a model."""
    for call in calls_of(saving_lib._load_state):
        if isinstance(call["saveable"], keras.Model):
            return Load(weakref.ref(call["weights_store"]), weakref.ref(call["saveable"]))
    return None


def running_models() -> list[keras.Model]:
    """The models that have a method under way in this thread."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return [owner for owner in owners if issubclass(type(owner), keras.Model)]


def forget_inference_functions(model: keras.Model) -> None:
    """Makes `evaluate` and `predict` trace again. Keras frees a function only if it is replaced."""
    model.make_test_function(force=True)
    model.make_predict_function(force=True)


def weights_to_build_for(given: Sequence[AnyVariable]) -> list[AnyVariable]:
    """`given`, unless the loader of legacy `.h5` files gave them. It leaves out those of layers."""
    caller = sys._getframe(2)
    if caller.f_code is legacy_h5_format.load_model_from_hdf5.__code__:
        return list(caller.f_locals["model"].trainable_weights)
    return list(given)


def choices_of(multi_optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers of a `MultiOptimizer`. Our `SplitOptimizer` uses the same names."""
    return list(multi_optimizer._inner_optimizers)


def choice_of(multi_optimizer: Optimizer, variable: AnyVariable) -> Optimizer:
    """The optimizer to which a `MultiOptimizer` gives `variable`."""
    return multi_optimizer._optimizer_map(variable)


class OptimizerState:
    """The private state of a Keras optimizer, under stable names."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._optimizer = optimizer

    @property
    def calls(self) -> keras.Variable:
        """How often `apply` has run. With gradient accumulation this is more than `iterations`."""
        return self._optimizer._iterations

    @property
    def own_variables(self) -> list[keras.Variable]:
        """Those that a checkpoint lists for it, which are not those of any optimizer inside it."""
        return list(self._optimizer._variables)

    def decays(self, variable: AnyVariable) -> bool:
        """Whether weight decay, if there is any, applies to `variable`."""
        return bool(self._optimizer._use_weight_decay(variable))

    def unbuild(self, kept: int) -> None:
        """Undoes `build`, before which the optimizer had `kept` variables."""
        optimizer = self._optimizer
        with tracking.DotNotTrackScope():
            optimizer._variables = list(optimizer._variables)[:kept]
            optimizer._trainable_variables, optimizer._trainable_variables_indices = [], {}
            is_variable, _ = optimizer._tracker.config["variables"]
            optimizer._tracker = tracking.Tracker(
                {"variables": (is_variable, optimizer._variables)}
            )
        optimizer.built = False

    def inherit_exclusion(self, variable: AnyVariable, source: Any) -> None:
        """Excludes `variable` from weight decay if `source` was."""
        excluded: set[str] = getattr(self._optimizer, "_exclude_from_weight_decay", set())
        pattern = getattr(self._optimizer, "_exclude_from_weight_decay_pattern", None)
        if unique_id(source) in excluded or (pattern is not None and pattern.search(source.name)):
            excluded.add(unique_id(variable))

    def overwrite_with_gradients(self, grads: Any, variables: Any) -> None:
        """Sets the scale variables of float8 layers, which take no update."""
        self._optimizer._overwrite_variables_directly_with_gradients(grads, variables)


def label(variable: AnyVariable) -> str:
    """What a message or a file calls `variable`."""
    return str(variable.path if isinstance(variable, keras.Variable) else variable.name)
