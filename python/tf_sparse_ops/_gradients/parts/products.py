"""Parts of matrix products, batched products and einsum: the same product of parts."""

from __future__ import annotations

import dataclasses
import math
import string
from collections.abc import Collection

import tensorflow as tf

from tf_sparse_ops._geometry.sizes import as_shape, sizes_of
from tf_sparse_ops._gradients.parts import picks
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
    """An einsum of two operands, in which a label has one size wherever it stands."""

    left: Operand
    right: Operand
    output: str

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
        return Product(*_broadcast(left, right, batch), output)

    def summed(self, axes: Collection[int]) -> Product:
        """The product, summed over `axes` of its output."""
        kept = [label for axis, label in enumerate(self.output) if axis not in axes]
        return dataclasses.replace(self, output="".join(kept))

    def part(self, request: Request) -> tf.Tensor | None:
        """The requested part of the output."""
        if not all(self._is_worth_sampling(pick, request) for pick in request.picks):
            return picks.through_box(request, self.part)
        names = {pick: self.output[pick.axes[0]] for pick in request.picks}
        left, right = (self._operand_for(x, request, names) for x in (self.left, self.right))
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
        part = picks.take(operand.tensor, Request(tuple(shape), order))
        return Operand(part, "".join(own[pick] for pick in order))


def _broadcast(left: Operand, right: Operand, batch: str) -> tuple[Operand, Operand]:
    """The operands, with equal sizes on each of the axes `batch` that both keep."""
    for label in batch:
        if label not in left.labels or label not in right.labels:
            continue
        first, second = (x.tensor.shape[x.labels.index(label)] for x in (left, right))
        if first == 1:
            left = _without(left, label)
        elif second == 1:
            right = _without(right, label)
        elif None in (first, second):
            a, b = (sizes_of(x.tensor)[x.labels.index(label)] for x in (left, right))
            size = first or second or tf.where(tf.equal(a, 1), b, a)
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
