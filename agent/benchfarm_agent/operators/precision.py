"""One rule for naming the precision that a model computed in, from the operators that ran."""

from __future__ import annotations

import re
from collections import Counter
from typing import Iterable

_NAMES = {
    "float": "fp32", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "double": "fp64", "float64": "fp64",
    "uint8": "int8", "qint8": "int8", "quint8": "int8", "bytes_": "string", "bool_": "bool",
}  # fmt: skip
_ARITHMETIC = ("fp32", "fp16", "bf16", "fp64", "int8", "int16")
_MULTIPLY_ADD = re.compile(
    r"conv(?!ert)|mat_?mul|gemm|::linear|::(add|b|badd|addb)?mm$|fully_connected|lstm|gru|rnn|attention|einsum", re.I
)
_CONVERSION = re.compile(r"cast|(dynamic|de)?quantize(linear)?|aten::(to|(de)?quantize.*)", re.I)


def is_multiply_add(operator: str) -> bool:
    return bool(_MULTIPLY_ADD.search(operator))


def count_operators(operators: Iterable[tuple[str, str]]) -> dict[str, int]:
    """Count (operator, element type) pairs by precision: the multiply-add ones, else those that come closest."""
    named = [(operator, _NAMES.get(element, element)) for operator, element in operators]
    heavy = [precision for operator, precision in named if is_multiply_add(operator)]
    computing = [precision for operator, precision in named if not _CONVERSION.fullmatch(operator)]
    arithmetic = [precision for precision in computing if precision in _ARITHMETIC]
    return dict(Counter(heavy or arithmetic or computing or [precision for _, precision in named]))


def dominant(counts: dict[str, int]) -> str | None:
    # In a tie the wider type wins, so that a label never promises more lowering than there was.
    return max(counts, key=lambda name: (counts[name], name == "fp32", name), default=None)
