"""The FLOPs of one ONNX Runtime kernel, from the shapes that it ran on."""

from __future__ import annotations

import re
from math import prod
from typing import Sequence

from benchfarm_agent.operators import counting, precision
from benchfarm_agent.operators.counting import Shape
from benchfarm_agent.operators.onnx_census import Survey

_PRODUCT = re.compile(r"(QLinear|DynamicQuantize)?MatMul(Integer(16|ToFloat)?|NBits|Bnb4)?")
_ALSO_HEAVY = re.compile(r"Q?MoE|Linear(Classifier|Regressor)|SVM.*|CDist|EPContext")
# The layout optimiser names a convolution after the tensor that it replaces.
_BLOCKED = re.compile(r"(.*?)(_bn|_mul)?_nchwc(_token)?(_\d+)?")


def flops(name: str, operator: str, inputs: Sequence[Shape], outputs: Sequence[Shape], survey: Survey) -> int | None:
    """0 for an operator that is no multiply-add, None for one that has no formula."""
    if not precision.is_multiply_add(operator) and not _ALSO_HEAVY.fullmatch(operator):
        return 0
    if not inputs or not outputs:
        return None
    first, result = inputs[0], outputs[0]
    if _PRODUCT.fullmatch(operator):
        return counting.product_flops(result, first[-1])
    if operator in ("Gemm", "FusedGemm", "QGemm", "FusedMatMul"):
        if len(result) < max(len(first), 2) or len(first) < 2:
            return counting.product_flops(result, first[-1])
        return counting.transposable_product_flops(first, result) if result[-2] in first[-2:] else None
    if operator == "Einsum":
        return counting.einsum_flops(survey.equations[name], inputs, result) if name in survey.equations else None
    if operator in ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"):
        return counting.weighted_flops(first, first[-1], prod(inputs[1]) + prod(inputs[2]))
    if operator in ("Attention", "QAttention", "MultiHeadAttention"):
        return _attention(inputs, outputs)
    if operator == "Conv" and (blocked := _BLOCKED.fullmatch(name)):
        # Its channels are padded to whole blocks, and a lone batch norm or scaling is run as a convolution.
        weights = 0 if blocked[2] else survey.filter_elements(blocked[1])
        return None if weights is None else counting.weighted_flops(result, result[1], weights)
    if operator in ("Conv", "FusedConv", "NhwcFusedConv", "ConvInteger", "QLinearConv", "DeformConv"):
        # By the filter's own count of channels, since the activations may have theirs last.
        filters = inputs[3 if operator == "QLinearConv" else 1]
        return counting.weighted_flops(result, filters[0], prod(filters))
    if operator in ("ConvTranspose", "QLinearConvTranspose"):
        filters = inputs[1 if operator == "ConvTranspose" else 3]
        return counting.weighted_flops(first, filters[0], prod(filters))
    return None


def _attention(inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int | None:
    query, result = inputs[0], outputs[0]
    if len(inputs) < 3 and len(query) == 5:
        return None  # Packed.
    if len(inputs[1]) == 2:
        # Microsoft's operator also makes the query, the key and the value, with one matrix.
        key_length = outputs[1][-2] if len(outputs) > 1 else query[1]
        projected = [*query[:2], (inputs[1][1] - result[-1]) // 2]
        projection = counting.weighted_flops(query, query[-1], prod(inputs[1]))
        return projection + counting.attention_flops(projected, result, key_length)
    key = outputs[1] if len(outputs) > 2 else inputs[1]  # The output includes the cache.
    return counting.attention_flops(query, result, key[-2]) if len(key) < 5 else None
