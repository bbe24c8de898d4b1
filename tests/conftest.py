import gc
import os
import pathlib
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import hypothesis
import keras
import pytest
import tensorflow as tf

import tf_sparse_ops as tso

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# Two logical CPUs, for MirroredStrategy. This must precede any other use of TensorFlow.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
if not pathlib.Path(tso.library_path()).with_name("libtso_cuda.so").exists():
    tf.config.set_visible_devices([], "GPU")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # For the processes that tests start.
for gpu in tf.config.get_visible_devices("GPU"):
    tf.config.experimental.set_memory_growth(gpu, True)
tf.config.experimental.enable_tensor_float_32_execution(False)

DEVICES = ["CPU"] + ["GPU"] * bool(tf.config.get_visible_devices("GPU"))


def pytest_collection_finish():
    gc.freeze()  # Or each of the many collections would visit all that has been imported.


@pytest.fixture(params=DEVICES)
def device(request):
    """Runs a test on the CPU, and on a GPU where there is one."""
    with tf.device(f"/{request.param}:0"):
        yield request.param


@pytest.fixture
def cpu():
    """For what only the CPU does, such as raising for an id out of range."""
    with tf.device("/CPU:0"):
        yield


@pytest.fixture(scope="session")
def mirrored():
    """The only one: the collective ops of two strategies in a process would share their keys."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.fixture(params=["kernels", "portable"])
def xla_backend(request, monkeypatch):
    """Has XLA call our kernels, and then do without them."""
    monkeypatch.setenv("TSO_XLA_KERNELS", "cpu" if request.param == "kernels" else "none")
    return request.param


@pytest.fixture(params=["eager", "function", "xla"])
def run(request):
    """Wraps a Python function so that it runs in each mode."""
    if request.param == "eager":
        return lambda function: function
    return lambda function: tf.function(function, jit_compile=request.param == "xla")


@pytest.fixture(autouse=True, scope="session")
def _forbid_comparing_tensors_with_operators():
    """In a v1 graph `==` compares identity, which would make the package silently wrong there."""

    def guard(compare):
        def guarded(self, other):
            caller = sys._getframe(1).f_globals.get("__name__", "")
            assert not caller.startswith("tf_sparse_ops."), f"{caller} must use tf.equal."
            return compare(self, other)

        return guarded

    with pytest.MonkeyPatch.context() as patch:
        for name in ("__eq__", "__ne__"):
            patch.setattr(tf.Tensor, name, guard(getattr(tf.Tensor, name)))
        yield


@pytest.fixture(autouse=True)
def _seed():
    keras.utils.set_random_seed(0)
