"""The FLOPs of one torch operator, from its arguments and its result."""

from __future__ import annotations

import re
from typing import Any, Sequence

from benchfarm_agent.operators import counting, precision

_ALSO_HEAVY = re.compile(r"::_?(bi|tri|mkldnn_)linear$|(mm|mv|dot)_?$|addmm|::inner|transformer|cdist")
_ONLY_LOOKS_HEAVY = re.compile(r"(pre|un)pack|::_use_|flatten_weight|_choice")
# Where the left matrix is among the arguments.
_PRODUCTS = {
    "mm": 0, "bmm": 0, "mv": 0, "dot": 0, "vdot": 0, "_int_mm": 0, "_scaled_mm": 0, "_weight_int8pack_mm": 0,
    "addmm": 1, "baddbmm": 1, "addmv": 1, "_addmm_activation": 1, "linear": 0, "matmul": 0,
}  # fmt: skip
_CONVOLUTION = re.compile(r"conv(_transpose)?[123]d(_\w+)?|_?convolution|(mkldnn|cudnn)_convolution(_relu|_add_relu)?")
_RECURRENT = re.compile(r"(quantized_)?(lstm|gru|rnn_tanh|rnn_relu)")


def is_multiply_add(operator: str) -> bool:
    looks_heavy = precision.is_multiply_add(operator) or _ALSO_HEAVY.search(operator)
    return bool(looks_heavy) and not _ONLY_LOOKS_HEAVY.search(operator)


def flops(operator: str, arguments: Sequence[Any], result: Any, packed: Sequence[Any]) -> int | None:
    """None if it has no formula. `packed` are the weights that a quantised operator keeps in an object."""
    name = operator.rpartition("::")[2].rstrip("_")
    first = arguments[0]
    if getattr(first, "is_nested", False):
        return None
    if name in _PRODUCTS or (packed and name.startswith("linear")):
        return counting.product_flops(result.shape, arguments[_PRODUCTS.get(name, 0)].shape[-1])
    if name == "addbmm":
        return counting.product_flops(result.shape, arguments[1].shape[0] * arguments[1].shape[-1])
    if _CONVOLUTION.fullmatch(name):
        filters = packed[0] if packed else arguments[1]
        is_transposed = arguments[6] if name in ("convolution", "_convolution") else "transpose" in name
        activations = first if is_transposed else result
        # An input may come without a batch, and packed 1-D filters have a height of 1.
        spatial = int(found[1]) if (found := re.search(r"(\d)d", name)) else filters.dim() - 2
        return counting.weighted_flops(activations.shape, activations.shape[-1 - spatial], filters.numel())
    if _RECURRENT.fullmatch(name):
        weights = arguments[2] if isinstance(arguments[3], bool) else arguments[3]  # Else a packed sequence.
        return counting.weighted_flops(first.shape, first.shape[-1], _matrix_elements(packed or weights))
    if "scaled_dot_product" in name:
        attended = result[0] if isinstance(result, tuple) else result
        return counting.attention_flops(first.shape, attended.shape, arguments[1].shape[-2])
    if name == "_native_multi_head_attention":
        key, width = arguments[1], first.shape[-1]
        projections = 2 * counting.product_flops(first.shape, width) + 2 * counting.product_flops(key.shape, width)
        return projections + counting.attention_flops(first.shape, first.shape, key.shape[-2])
    if name == "_transformer_encoder_layer_fwd":
        dense = counting.weighted_flops(first.shape, first.shape[-1], _matrix_elements(arguments[3:18]))
        return dense + counting.attention_flops(first.shape, first.shape, first.shape[-2])
    return None


def _matrix_elements(values: Sequence[Any]) -> int:
    return sum(value.numel() for value in values if getattr(value, "ndim", 0) == 2)
