"""Parts of ops that work element by element: the same op on parts, with broadcasting."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_ops._geometry.sizes import as_shape, reshape, sizes_of
from tf_sparse_ops._gradients.parts.copies import copy_of
from tf_sparse_ops._gradients.parts.picks import Request, Solve

_UNARY = """Abs Cast Conj Cos Erf Exp Expm1 Identity Log Log1p LogicalNot Neg Reciprocal Relu Rsqrt
Sigmoid Sign Sin Snapshot Softplus Sqrt Square StopGradient Tanh ZerosLike OnesLike"""
_OTHERS = """Add AddV2 Div DivNoNan Equal Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr
Maximum Minimum Mul MulNoNan NotEqual Pow RealDiv SelectV2 SquaredDifference Sub
EluGrad ReciprocalGrad ReluGrad RsqrtGrad SigmoidGrad SoftplusGrad SqrtGrad TanhGrad"""
OPS = (*_UNARY.split(), *_OTHERS.split())


def part_of_elementwise(op: tf.Operation, request: Request, solve: Solve) -> tf.Tensor | None:
    """The rule for `OPS`."""
    if len(op.inputs) == 1:
        return copy_of(op, [solve(op.inputs[0], request)])
    # An unknown size may be 1, and so broadcast, unless only scalars stand beside it.
    alone = sum(tensor.shape.rank != 0 for tensor in op.inputs) == 1
    if alone:
        return copy_of(op, [x if x.shape.rank == 0 else solve(x, request) for x in op.inputs])
    if not all(_is_clear(tensor, request) for tensor in op.inputs):
        return None
    if tuple(op.outputs[0].shape) != request.shape:
        return None
    return copy_of(op, [_broadcast_part(tensor, request, solve) for tensor in op.inputs])


def part_of_total(op: tf.Operation, request: Request, solve: Solve) -> tf.Tensor:
    """The rule for `AddN`."""
    return tf.add_n([solve(tensor, request) for tensor in op.inputs])


def part_of_checked(op: tf.Operation, request: Request, solve: Solve) -> tf.Tensor | None:
    """The rule for `EnsureShape`. The request checks the same."""
    implied = tf.TensorShape(request.shape).is_subtype_of(op.outputs[0].shape)
    return solve(op.inputs[0], request) if implied else None


def part_of_repeated(op: tf.Operation, request: Request, solve: Solve) -> tf.Tensor | None:
    """The rule for `Fill`, `BroadcastTo`, and a `Tile` that only broadcasts."""
    source = op.inputs[op.type == "Fill"]
    if not (source.shape.is_fully_defined() and op.outputs[0].shape.is_fully_defined()):
        return None
    sizes = zip(source.shape[::-1], request.shape[::-1], strict=False)
    if None in request.shape or any(own not in (1, wanted) for own, wanted in sizes):
        return None
    part = _broadcast_part(source, request, solve)
    return tf.broadcast_to(part, as_shape(list(map(request.count, request.picks))))


def _is_clear(tensor: tf.Tensor, request: Request) -> bool:
    """Whether it is known how `tensor` is broadcast along each axis of which a part is picked."""
    if tensor.shape.rank is None:
        return False
    extra = len(request.shape) - tensor.shape.rank
    unknown = [extra + axis for axis, size in enumerate(tensor.shape) if size is None]
    return all(request.on(axis).is_whole for axis in unknown)


def _broadcast_part(tensor: tf.Tensor, request: Request, solve: Solve) -> tf.Tensor:
    """What the part needs of `tensor`, with size 1 along the picks that it is broadcast over."""
    extra, shape = len(request.shape) - tensor.shape.rank, tuple(tensor.shape)
    if extra == 0 and shape == request.shape:
        return solve(tensor, request)
    kept = [a for a, size in enumerate(shape) if size is None or size == request.shape[extra + a]]
    if len(kept) < len(shape):
        tensor = tf.squeeze(tensor, [axis for axis in range(len(shape)) if axis not in kept])
    own = [pick.renamed({extra + a: i for i, a in enumerate(kept)}) for pick in request.picks]
    if not kept:
        return tensor
    part = solve(tensor, Request(tuple(tensor.shape), tuple(filter(None, own)), is_gradient=False))
    sizes = iter(sizes_of(part))
    return reshape(part, [1 if pick is None else next(sizes) for pick in own])
