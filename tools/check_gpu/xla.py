"""Calls the XLA handler through JAX, which has the same XLA as TensorFlow."""

from __future__ import annotations

import ctypes

import jax
import numpy as np
import torch

from . import cases
from .jobs import DOT_BAGS, SUM_BAGS, Call, Job, call_of
from .layer import HOST, Layer
from .report import Report
from .results import differing


def _to_jax(tensor: torch.Tensor) -> jax.Array:
    return jax.numpy.asarray(tensor.double().numpy().astype(str(tensor.dtype).split(".")[1]))


def _through_jax(call: Call) -> bool:
    """Leaves the results in the call's tensors. Returns whether the variables kept their memory."""
    updated = len(call.variables) if call.action == "update" else 0
    handler = jax.ffi.ffi_call(
        "tf_sparse_ops",
        [jax.ShapeDtypeStruct(result.shape, _to_jax(result).dtype) for result in call.results],
        input_output_aliases={i: i for i in range(updated)},
    )
    count = np.int64(len(call.variables))
    function = jax.jit(
        lambda *operands: handler(*operands, action=call.action, text=call.text, variables=count),
        donate_argnums=range(updated),
    )
    operands = [_to_jax(tensor).copy() for tensor in (*call.variables, *call.inputs)]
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
    job = cases.make_job(layer.rules, "Adam", regions[2], cases.DTYPES[0], rng)
    report.check("A gradient of the wrong shape", _faults_with_bad_input(layer, job))
