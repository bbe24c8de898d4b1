"""Calls the XLA handler through JAX, which has the same XLA as TensorFlow."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import torch

from . import calls, cases
from .jobs import DOT_BAGS, SUM_BAGS, Call, Job, call_of
from .layer import HOST, Layer
from .report import Report
from .results import differing

Compute = Callable[[], jax.Array]


def _to_jax(tensor: torch.Tensor) -> jax.Array:
    return jax.device_put(tensor.double().numpy().astype(str(tensor.dtype).split(".")[1]))


def _through_jax(call: Call, computed: tuple[torch.Tensor, Compute] | None = None) -> bool:
    """Leaves the results in the call's tensors. Returns whether the variables kept their memory.

    `computed` is an input that the compiled program works out for itself, and how it does.
    """
    updated = len(call.variables) if call.action == "update" else 0
    handler = jax.ffi.ffi_call(
        "tf_sparse_ops",
        [jax.ShapeDtypeStruct(result.shape, _to_jax(result).dtype) for result in call.results],
        input_output_aliases={i: i for i in range(updated)},
    )
    count = np.int64(len(call.variables))
    tensors = [*call.variables, *call.inputs]

    def run(*given: jax.Array) -> list[jax.Array]:
        operands = [
            computed[1]() if computed and tensor is computed[0] else operand
            for tensor, operand in zip(tensors, given, strict=True)
        ]
        return handler(*operands, action=call.action, text=call.text, variables=count)

    function = jax.jit(run, donate_argnums=range(updated))
    operands = list(map(_to_jax, tensors))
    operands[:updated] = [one.copy() for one in operands[:updated]]  # NumPy's cannot be donated.
    addresses = [operand.unsafe_buffer_pointer() for operand in operands[:updated]]
    results = function(*operands)
    in_place = addresses == [result.unsafe_buffer_pointer() for result in results[:updated]]
    for tensor, result in zip(call.results, results, strict=True):
        tensor.copy_(torch.from_numpy(np.array(result, np.float64)))
    return in_place


def _faults(layer: Layer, jobs: list[Job]) -> list[str]:
    actual = [job.copy_to(HOST) for job in jobs]
    faults = [] if _through_jax(call_of(actual, layer.rules)) else ["a variable was copied"]
    return faults + differing(actual, layer.run(jobs, on_cpu=not layer.is_gpu))


def _faults_after_a_convolution(layer: Layer, rng: np.random.Generator) -> list[str]:
    """A kernel's gradient leaves cuDNN in another order. Small integers sum exactly."""
    images, incoming = (rng.integers(-2, 3, s).astype("f") for s in ((4, 9, 9, 32), (4, 7, 7, 16)))
    windows = np.lib.stride_tricks.sliding_window_view(images, (3, 3), axis=(1, 2))
    region = cases.Region("", (3, 3, 32, 64), np.s_[:, :, :, 8:24])
    job = cases.make_job(layer.rules, "Adam", region, cases.DTYPES[0], rng)
    job.tensors["grad"].copy_(torch.from_numpy(np.einsum("nhwcij,nhwf->ijcf", windows, incoming)))
    actual = job.copy_to(HOST)

    def loss(kernel: jax.Array) -> jax.Array:
        # Without the barrier, XLA could work out the gradient while it compiles.
        x, dy = jax.lax.optimization_barrier((images, incoming))
        axes = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=axes)
        return (y * dy).sum()

    def gradient() -> jax.Array:  # An algorithm such as Winograd's rounds even on integers.
        return jax.grad(loss)(np.zeros((3, 3, 32, 16), "f")).round()

    _through_jax(call_of([actual], layer.rules), (actual.tensors["grad"], gradient))
    return differing([actual], layer.run([job], on_cpu=not layer.is_gpu))


def _faults_of_case(layer: Layer, case: calls.Case) -> list[str]:
    has_message = case.call.action == "look_up" and not layer.is_gpu
    results = [*case.call.results, *[torch.zeros(8, dtype=torch.int64)] * has_message]
    _through_jax(dataclasses.replace(case.call, results=results))
    return case.faults(case.call.results)


def _faults_with_bad_input(layer: Layer, job: Job) -> list[str]:
    job.tensors["grad"] = job.tensors["grad"][1:]
    try:
        _through_jax(call_of([job], layer.rules))
    except (RuntimeError, ValueError) as error:
        return [] if "grad has shape" in str(error) else [f"the error was {error}"]
    return ["no error"]


def check(layer: Layer, report: Report, handlers: str) -> None:
    """The handler must give the bits of a direct call. Without a GPU, the CPU's handler is used."""
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cuda" if layer.is_gpu else "cpu")
    library = ctypes.CDLL(handlers)
    symbol = library.TsoCallOnGpu if layer.is_gpu else library.TsoCallOnCpu
    platform = "CUDA" if layer.is_gpu else "cpu"
    jax.ffi.register_ffi_target("tf_sparse_ops", jax.ffi.pycapsule(symbol), platform=platform)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")

    rng = np.random.default_rng(2)
    regions = cases.regions()
    for name in ("Adam", "RowwiseAdagrad", "AdamCatchUp", "ExactAdam", SUM_BAGS, DOT_BAGS):
        for region in regions:
            for dtypes in cases.DTYPES[::5] if name == "Adam" or region.can_be_bags else ():
                job = cases.make_job(layer.rules, name, region, dtypes, rng)
                report.check(f"{name}, {region.name}, {dtypes}", _faults(layer, [job]))
    report.check("26 tables", _faults(layer, cases.tables(layer.rules, 9_000, rng)))
    report.check("A convolution's gradient", _faults_after_a_convolution(layer, rng))
    for case in calls.cases(rng):
        if case.call.action != "hash_rows":  # No compiled program asks for those.
            report.check(case.name, _faults_of_case(layer, case))
    job = cases.make_job(layer.rules, "Adam", regions[2], cases.DTYPES[0], rng)
    report.check("A gradient of the wrong shape", _faults_with_bad_input(layer, job))
