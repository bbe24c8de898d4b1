"""Calls our XLA handler from a function that XLA compiles.

`XlaCallModule` is the one op that lets a result share the memory of an operand. It takes a small
program in StableHLO, XLA's input language, which here is a single custom call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_ops._private.xla_names import gen_xla_ops

_ELEMENT_TYPES = {
    tf.float16: "f16",
    tf.bfloat16: "bf16",
    tf.float32: "f32",
    tf.float64: "f64",
    tf.int8: "i8",
    tf.int32: "i32",
    tf.int64: "i64",
}
_MODULE_VERSION = 9


class Like(NamedTuple):
    """A size that follows from that of an axis of an operand."""

    operand: int
    axis: int
    times: int = 1
    plus: int = 0


Size = int | Like  # That of a result.


def _type(dtype: tf.DType, sizes: Sequence[Size | None]) -> str:
    words = [str(size) if isinstance(size, int) else "?" for size in sizes]
    return f"tensor<{'x'.join([*words, _ELEMENT_TYPES[dtype]])}>"


def _shape_ops(name: str, sizes: Sequence[Size], types: Sequence[str]) -> list[str]:
    """The lines that compute `sizes` as the vector `name`."""
    if not sizes:
        return [f"{name} = stablehlo.constant dense<> : tensor<0xi32>"]
    lines, parts = [], [f"{name}_{axis}" for axis in range(len(sizes))]
    for part, size in zip(parts, sizes, strict=True):
        if isinstance(size, int):
            lines.append(f"{part} = stablehlo.constant dense<{size}> : tensor<1xi32>")
            continue
        lines.append(
            f"{part}_0 = stablehlo.get_dimension_size %x{size.operand}, dim = {size.axis}"
            f" : ({types[size.operand]}) -> tensor<i32>"
        )
        steps = [("multiply", size.times)] * (size.times != 1) + [("add", size.plus)] * bool(
            size.plus
        )
        for i, (op, number) in enumerate(steps):
            lines += [
                f"{part}_by{i} = stablehlo.constant dense<{number}> : tensor<i32>",
                f"{part}_{i + 1} = stablehlo.{op} {part}_{i}, {part}_by{i} : tensor<i32>",
            ]
        lines.append(
            f"{part} = stablehlo.reshape {part}_{len(steps)} : (tensor<i32>) -> tensor<1xi32>"
        )
    signature = f"({', '.join(['tensor<1xi32>'] * len(parts))}) -> tensor<{len(parts)}xi32>"
    return [*lines, f"{name} = stablehlo.concatenate {', '.join(parts)}, dim = 0 : {signature}"]


def _alias(position: int, results: int) -> str:
    place = position if results > 1 else ""  # A single result is no tuple.
    return (
        f"#stablehlo.output_operand_alias<output_tuple_indices = [{place}],"
        f" operand_index = {position}, operand_tuple_indices = []>"
    )


def _layouts(ranks: Sequence[int]) -> str:
    """Row-major order for arrays of these ranks. XLA would otherwise pick any order it likes."""
    orders = [str(list(range(rank))[::-1]) if rank else "" for rank in ranks]
    each = (
        f"dense<{order}> : tensor<{rank}xindex>" for order, rank in zip(orders, ranks, strict=True)
    )
    return f"[{', '.join(each)}]"


def call(
    action: str,
    text: str,
    variables: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    *,
    platform: str,
    writes: bool,
    outputs: Sequence[tuple[tf.DType, Sequence[Size]]] = (),
    always_runs: bool = False,
) -> list[tf.Tensor]:
    """Runs `action` of `ffi/actions.h`. Returns the variables if it `writes`, then `outputs`.

    XLA drops a call whose results are not used, unless it `always_runs`.
    """
    operands = [*variables, *inputs]
    names = [f"%x{i}" for i in range(len(operands))]
    types = [_type(operand.dtype, operand.shape) for operand in operands]
    arguments = ", ".join(f"{name}: {kind}" for name, kind in zip(names, types, strict=True))
    results = [
        (x.dtype, [Like(i, axis) if size is None else size for axis, size in enumerate(x.shape)])
        for i, x in enumerate(variables if writes else [])
    ]
    aliases = [_alias(i, len(results) + len(outputs)) for i in range(len(results))]
    results += [(dtype, list(sizes)) for dtype, sizes in outputs]
    result_types = ", ".join(_type(*result) for result in results)

    escaped = text.replace("\n", "\\0A")
    config = f'action = "{action}", text = "{escaped}", variables = {len(variables)} : i64'
    attributes = ["api_version = 4 : i32", f"backend_config = {{{config}}}"]
    attributes += ["has_side_effect = true"] * always_runs
    attributes.append(f"output_operand_aliases = [{', '.join(aliases)}]")
    lines, ranks = [], [operand.shape.rank for operand in operands]
    if "?" in result_types:  # XLA finds such sizes when it compiles, from operands that hold them.
        places = list(range(len(names), len(names) + len(results)))
        attributes.append(
            f"indices_of_shape_operands = dense<{places}> : tensor<{len(places)}xi64>"
        )
        for i, (_, sizes) in enumerate(results):
            lines += _shape_ops(f"%shape{i}", sizes, types)
            names, types = [*names, f"%shape{i}"], [*types, f"tensor<{len(sizes)}xi32>"]
            ranks.append(1)
    attributes.append(f"operand_layouts = {_layouts(ranks)}")
    attributes.append(f"result_layouts = {_layouts([len(sizes) for _, sizes in results])}")
    lines += [
        f"%y:{len(results)} = stablehlo.custom_call @tf_sparse_ops({', '.join(names)})"
        f" {{{', '.join(attributes)}}} : ({', '.join(types)}) -> ({result_types})",
        f"return {', '.join(f'%y#{i}' for i in range(len(results)))} : {result_types}",
    ]
    polymorphic = "true" if "?" in arguments else "false"
    module = "\n".join(
        [
            f"module @tf_sparse_ops attributes {{jax.uses_shape_polymorphism = {polymorphic}}} {{",
            f"func.func public @main({arguments}) -> ({result_types}) {{",
            *lines,
            "}}",
        ]
    )
    return gen_xla_ops.xla_call_module(
        operands,
        version=_MODULE_VERSION,
        module=module.encode(),
        Tout=[dtype for dtype, _ in results],
        Sout=[[s if isinstance(s, int) else None for s in sizes] for _, sizes in results],
        platforms=[platform],
    )
