"""The arithmetic behind FLOPs, parameters and bytes, the same for every runtime."""

from __future__ import annotations

import re
from math import prod
from typing import Hashable, Iterable, Sequence

Shape = Sequence[int]

_TOUCHES_NO_DATA = re.compile(r"reshape|flatten|(un)?squeeze|expand_dims|identity|dropout|shape|size|rank|.*_like")
_READS_A_PART = re.compile(r"gather.*|embedding(_lookup)?|index(_select)?|(strided_)?slice")


def weighted_flops(activations: Shape, channels: int, weights: int) -> int:
    """A convolution, dense or recurrent layer applies each weight once at each position of its activations.

    Those are the output, but for a transposed convolution or a recurrent layer the input.
    """
    return 2 * prod(activations) // channels * weights if channels else 0


def product_flops(result: Shape, depth: int) -> int:
    return 2 * prod(result) * depth


def transposable_product_flops(left: Shape, result: Shape) -> int:
    """For operands of two or more dimensions, either of which may be transposed."""
    return product_flops(result, prod(left[-2:]) // max(result[-2], 1))


def attention_flops(query: Shape, result: Shape, key_length: int) -> int:
    """The scores and their product with the values. A causal mask is not taken off."""
    return product_flops(query, key_length) + product_flops(result, key_length)


def einsum_flops(equation: str, operands: Sequence[Shape], result: Shape) -> int | None:
    terms, _, kept = equation.replace(" ", "").partition("->")
    if len(operands) != 2:
        return 0 if len(operands) == 1 else None  # With more, it depends on the order that the runtime picks.
    sizes = []
    for term, shape in zip(terms.split(","), operands):
        before, _, after = term.partition("...")
        sizes.append({**dict(zip(before, shape)), **dict(zip(after[::-1], shape[::-1]))})
    summed = [min(size, sizes[1][label]) for label, size in sizes[0].items() if label in sizes[1] and label not in kept]
    return product_flops(result, prod(summed)) if summed else 0


def total(figures: Iterable[int | None]) -> int | None:
    """Unknown if any part is."""
    parts = list(figures)
    return None if None in parts else sum(part or 0 for part in parts)


def moved_bytes(operator: str, inputs_bytes: int | None, outputs_bytes: int | None) -> int | None:
    name = operator.rpartition("::")[2].lower()
    if _TOUCHES_NO_DATA.fullmatch(name):
        return None
    # A lookup does not read its whole table.
    return total([outputs_bytes if _READS_A_PART.fullmatch(name) else inputs_bytes, outputs_bytes])


class Parameters:
    """Weights by their identity, so that a shared one counts once."""

    def __init__(self) -> None:
        self._elements: dict[Hashable, int] = {}

    def add(self, identity: Hashable, elements: int, in_multiply_add: bool) -> None:
        # Elsewhere a lone number is a constant of a formula, which one format stores as a tensor and another does not.
        if elements > 1 or in_multiply_add:
            self._elements[identity] = max(elements, self._elements.get(identity, 0))

    def add_batch_norm(self, identity: Hashable, channels: int, follows_bias: bool | None) -> None:
        """`follows_bias` is whether the convolution or dense layer before it has a bias, and None after anything else.

        Fused, it is that layer's bias. Alone, it is a scale and a shift.
        """
        self._elements["batch norm", identity] = {None: 2, False: 1, True: 0}[follows_bias] * channels

    def discard(self, identity: Hashable) -> None:
        self._elements.pop(identity, None)

    def count(self) -> int:
        return sum(self._elements.values())
