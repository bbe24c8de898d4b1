"""Parts of matrix products, batched products and einsum: the same product of parts."""

from __future__ import annotations

import dataclasses
import math
import string
from collections.abc import Collection, Iterable

import tensorflow as tf

from tf_sparse_ops._geometry.sizes import as_shape, sizes_of
from tf_sparse_ops._gradients.parts import elementwise, layouts, picks
from tf_sparse_ops._gradients.parts.picks import Pick, Request, Solve

OPS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")

# An entry that is computed alone costs about as much as this many inside a matrix product.
_COST_OF_A_SAMPLE = 400
# Each such entry needs a copy of a line of both operands. This bounds that memory, in operands.
_MOST_COPIES = 4


@dataclasses.dataclass(frozen=True)
class Operand:
    """A tensor with a letter for each axis, as in einsum."""

    tensor: tf.Tensor
    labels: str


@dataclasses.dataclass(frozen=True)
class Product:
    """An einsum of two operands. Along the labels in `batch`, a size that is not known may be 1."""

    left: Operand
    right: Operand
    output: str
    batch: str

    @staticmethod
    def of(op: tf.Operation) -> Product | None:
        """What one of `OPS` computes, if it is understood."""
        tensors = list(op.inputs)
        ranks = [tensor.shape.rank for tensor in tensors]
        if (
            len(tensors) != 2
            or None in ranks
            or {x.dtype for x in tensors} != {op.outputs[0].dtype}
        ):
            return None
        if op.type == "Einsum":
            equation = op.get_attr("equation").decode()
        else:
            names = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
            turned = [op.get_attr(name) for name in names]
            equation = f"...{'ki' if turned[0] else 'ik'},...{'jk' if turned[1] else 'kj'}->...ij"
            if op.type != "MatMul":
                tensors = [
                    tf.math.conj(x) if t else x for x, t in zip(tensors, turned, strict=True)
                ]
        *subscripts, output = equation.replace("->", ",").split(",")
        counts = [
            rank - len(s.replace("...", "")) for s, rank in zip(subscripts, ranks, strict=True)
        ]
        spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
        batch = spare[: max(counts)]
        left, right = (
            Operand(tensor, labels.replace("...", batch[len(batch) - count :]))
            for tensor, labels, count in zip(tensors, subscripts, counts, strict=True)
        )
        output = output.replace("...", batch)
        if any(len(set(x)) < len(x) for x in (left.labels, right.labels, output)):
            return None  # A diagonal.
        return Product(*_without_ones(left, right, batch), output, batch)

    def summed(self, axes: Collection[int]) -> Product:
        """The product, summed over `axes` of its output."""
        kept = [label for axis, label in enumerate(self.output) if axis not in axes]
        return dataclasses.replace(self, output="".join(kept))

    def part(self, request: Request) -> tf.Tensor | None:
        """The requested part of the output."""
        if not all(self._is_worth_sampling(pick, request) for pick in request.picks):
            return picks.through_box(request, self.part)
        names = {pick: self.output[pick.axes[0]] for pick in request.picks}
        # To broadcast an input needs the shape of the gradient. If its part is taken before that,
        # the rest of it can be freed in the forward pass.
        kept = [label for label in self.batch if label in self.output]
        left, right = _broadcast(self.left, self.right, kept)
        left, right = (self._operand_for(x, request, names) for x in (left, right))
        left, right = _broadcast(left, right, [x for x in self.batch if x not in kept])
        equation = f"{left.labels},{right.labels}->{''.join(names.values())}"
        return tf.einsum(equation, left.tensor, right.tensor)

    def _is_worth_sampling(self, pick: Pick, request: Request) -> bool:
        """Whether to compute the entries of a pick that spans both operands one by one."""
        labels = {self.output[axis] for axis in pick.axes}
        if len(labels) == 1 or not all(labels & set(x.labels) for x in (self.left, self.right)):
            return True
        count = request.count(pick)
        if tf.is_tensor(count) or labels & set(self.left.labels) & set(self.right.labels):
            return False
        box, _ = picks.bounding_box(request)
        lines = [
            math.prod(box.count(box.on(a)) for a in pick.axes if self.output[a] in x.labels)
            for x in (self.left, self.right)
        ]
        return count * _COST_OF_A_SAMPLE < math.prod(lines) and count <= _MOST_COPIES * sum(lines)

    def _operand_for(self, operand: Operand, request: Request, names: dict[Pick, str]) -> Operand:
        """What the part needs of `operand`. Its axes keep their order."""
        axes = {
            a: operand.labels.index(x) for a, x in enumerate(self.output) if x in operand.labels
        }
        own = {Pick((a,)): x for a, x in enumerate(operand.labels) if a not in axes.values()}
        own |= {part: name for pick, name in names.items() if (part := pick.renamed(axes))}
        shape = operand.tensor.shape.as_list()
        for axis, place in axes.items():
            shape[place] = request.shape[axis]
        order = tuple(sorted(own, key=lambda pick: min(pick.axes)))
        part = _take(operand.tensor, Request(tuple(shape), order))
        return Operand(part, "".join(own[pick] for pick in order))


def _take(tensor: tf.Tensor, request: Request) -> tf.Tensor:
    """`picks.take_early`, but for an elementwise product, as in a gated MLP, from its factors.

    The backward pass needs those anyway. So under `keras.remat` the whole product is not computed
    again.
    """
    op, part = tensor.op, None
    is_plain = not op.control_inputs and "_gradient_op_type" not in op.node_def.attr
    is_static = tensor.shape.is_fully_defined() and tuple(tensor.shape) == request.shape
    if is_plain and is_static and not all(pick.is_whole for pick in request.picks):
        if op.type == "Reshape" and op.inputs[0].op.type == "Mul":
            part = layouts.part_of_reshape(op, request, _take)
        elif op.type == "Mul":
            part = elementwise.part_of_elementwise(op, request, picks.take_early)
    return picks.take_early(tensor, request) if part is None else part


def _sizes_along(label: str, *operands: Operand) -> list[int | None]:
    """The operands' sizes along `label`, or nothing unless all of them have it."""
    if any(label not in x.labels for x in operands):
        return []
    return [x.tensor.shape[x.labels.index(label)] for x in operands]


def _without_ones(left: Operand, right: Operand, batch: str) -> tuple[Operand, Operand]:
    """The operands, without the axes of `batch` along which one is known to be broadcast."""
    for label in batch:
        sizes = _sizes_along(label, left, right)
        if sizes[:1] == [1]:
            left = _without(left, label)
        elif sizes[1:] == [1]:
            right = _without(right, label)
    return left, right


def _broadcast(left: Operand, right: Operand, labels: Iterable[str]) -> tuple[Operand, Operand]:
    """The operands, with equal sizes along `labels`, even where those are not known yet."""
    for label in labels:
        if None in (sizes := _sizes_along(label, left, right)):
            a, b = (sizes_of(x.tensor)[x.labels.index(label)] for x in (left, right))
            size = sizes[0] or sizes[1] or tf.where(tf.equal(a, 1), b, a)
            left, right = _stretched(left, label, size), _stretched(right, label, size)
    return left, right


def _without(operand: Operand, label: str) -> Operand:
    tensor = tf.squeeze(operand.tensor, operand.labels.index(label))
    return Operand(tensor, operand.labels.replace(label, ""))


def _stretched(operand: Operand, label: str, size: int | tf.Tensor) -> Operand:
    axis, sizes = operand.labels.index(label), sizes_of(operand.tensor)
    if operand.tensor.shape[axis] is not None:
        return operand
    sizes[axis] = size
    return Operand(tf.broadcast_to(operand.tensor, as_shape(sizes)), operand.labels)


def part_of_product(op: tf.Operation, request: Request, solve: Solve) -> tf.Tensor | None:
    """The rule for `OPS`."""
    product = Product.of(op)
    return None if product is None else product.part(request)
