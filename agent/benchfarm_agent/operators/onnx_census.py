"""What an ONNX file shows without a run: its layers, its weights and its kinds of operator."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from math import prod

from benchfarm_agent.backends.base import Census
from benchfarm_agent.operators import counting, precision
from benchfarm_agent.operators.onnx_file import Graph, Model, Node, Stored

_RANDOM = re.compile(r"Random.*|Bernoulli|Multinomial|Sampling")
_SELECTS = re.compile(r"ArgM(ax|in)|TopK|NonMaxSuppression|NonZero|Unique|Hardmax|Compress|.*Search|.*Classifier")
_PASSES_ON = re.compile(r"Identity|Cast(Like)?|Transpose|Reshape|Flatten|(Uns|S)queeze|(Deq|Q)uantizeLinear")
# Where other operands are scales, zero points, sizes or initial states: the positions that hold weights.
_WEIGHT_POSITIONS = {
    "QLinearConv": (3, 8), "QLinearConvTranspose": (3, 8), "QLinearMatMul": (0, 3), "QGemm": (0, 3, 6),
    "QLinearAdd": (0, 3), "QLinearMul": (0, 3), "ConvInteger": (1,), "MatMulInteger": (0, 1),
    "MatMulIntegerToFloat": (0, 1, 6), "DynamicQuantizeMatMul": (1, 4), "QAttention": (1, 2), "MatMulNBits": (1, 5),
    "MatMulBnb4": (1,), "GatherBlockQuantized": (0,), "QEmbedLayerNormalization": (2, 3, 4, 5, 6),
    "LSTM": (1, 2, 3, 7), "DynamicQuantizeLSTM": (1, 2, 3, 7), "GRU": (1, 2, 3), "RNN": (1, 2, 3),
    "Resize": (0,), "Upsample": (0,), "Shape": (), "Size": (), "OneHot": (), "QuantizeLinear": (),
    "DequantizeLinear": (),
}  # fmt: skip
_INTEGER_BIASES = {("QLinearConv", 8), ("QLinearConvTranspose", 8), ("QGemm", 6)}


@dataclass(frozen=True)
class _Value:
    is_constant: bool = False
    stored: Stored | None = None  # What it is, but for its layout and type.
    is_dequantized: bool = False
    is_scale: bool = False
    has_bias: bool | None = None  # Set on the output of a layer that a batch norm can be fused into.
    filter_elements: int | None = None  # Of the nearest convolution before it, following first operands.


class Survey:
    def __init__(self, model: Model) -> None:
        self._functions = model.functions
        self._parameters = counting.Parameters()
        self._layers = 0
        self._is_random = self._selects = self._has_uncounted_weights = False
        self._values: dict[str, _Value] = {}
        self.equations: dict[str, str] = {}  # Of Einsum nodes, by the name that a profile gives them.
        self._walk(model.graph, self._values)
        for index, node in enumerate(node for node in model.graph.nodes if node.type != "Constant"):
            if "equation" in node.attributes and not node.name:
                self.equations[f"{node.type}_{index}"] = node.attributes["equation"]

    def census(self, flops: int | None) -> Census:
        params = None if self._has_uncounted_weights else self._parameters.count()
        return Census(self._layers, params, flops, is_random=self._is_random, selects=self._selects)

    def filter_elements(self, tensor: str) -> int | None:
        return self._values.get(tensor, _Value()).filter_elements

    def _walk(self, graph: Graph, values: dict[str, _Value]) -> None:
        values.update((name, _Value(True, stored)) for name, stored in graph.stored.items())
        for node in graph.nodes:
            operands = [values.get(name, _Value(is_constant=not name)) for name in node.inputs]
            if function := self._functions.get((node.domain, node.type)):
                inner = dict(zip(function.inputs, operands))
                self._walk(function, inner)
                values.update(zip(node.outputs, (inner.get(name, _Value()) for name in function.outputs)))
                continue
            bodies = [body for body in node.attributes.values() if isinstance(body, Graph)]
            for body in bodies:
                self._walk(body, {**values, **dict.fromkeys(body.inputs, _Value())})
            result = self._visit(node, operands, has_body=bool(bodies))
            self._layers += not result.is_constant
            values.update((name, result) for name in node.outputs if name)
            if node.type == "DynamicQuantizeLinear":
                values[node.outputs[1]] = replace(result, is_scale=True)

    def _visit(self, node: Node, operands: list[_Value], has_body: bool) -> _Value:
        first = operands[0] if operands else _Value()
        if node.type == "Constant":
            return _Value(True, next((value for value in node.attributes.values() if isinstance(value, Stored)), None))
        if node.type == "ConstantOfShape" and first.stored and first.stored.values:
            filler = node.attributes.get("value")
            return _Value(True, Stored(first.stored.values, not filler or filler.is_weight))
        if first.is_constant and _PASSES_ON.fullmatch(node.type):
            return replace(first, is_dequantized=first.is_dequantized or node.type == "DequantizeLinear")
        is_random = _draws(node, operands)
        self._is_random |= is_random
        self._selects |= bool(_SELECTS.fullmatch(node.type))
        # Trees and linear models of this domain keep their weights in attributes.
        self._has_uncounted_weights |= node.domain == "ai.onnx.ml"
        if "equation" in node.attributes:
            self.equations[node.name] = node.attributes["equation"]
        self._count_weights(node, operands)
        is_constant = all(operand.is_constant for operand in operands) and not is_random and not has_body
        result = _Value(is_constant, filter_elements=first.filter_elements)
        if node.type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and operands[1].is_constant:
            result = replace(result, has_bias=any(node.inputs[2:]))
        elif node.type == "Add" and operands[1].is_constant and first.has_bias is False:
            result = replace(result, has_bias=True)
        if node.type in ("Conv", "FusedConv"):
            result = replace(result, filter_elements=prod(operands[1].stored.shape) if operands[1].stored else None)
        return result

    def _count_weights(self, node: Node, operands: list[_Value]) -> None:
        if node.type == "BatchNormalization" and (scale := operands[1].stored):
            identity = tuple(operand.stored for operand in operands[1:])
            self._parameters.add_batch_norm((node.inputs[0], identity), prod(scale.shape), operands[0].has_bias)
            return
        if any(operand.is_scale for operand in operands) and node.type == "Mul":
            return
        for position, operand in enumerate(operands):
            stored = operand.stored
            if not stored or position not in _WEIGHT_POSITIONS.get(node.type, (position,)):
                continue
            if stored.is_weight or operand.is_dequantized or (node.type, position) in _INTEGER_BIASES:
                is_packed = node.type in ("MatMulNBits", "MatMulBnb4") and position == 1
                elements = node.attributes["K"] * node.attributes["N"] if is_packed else prod(stored.shape)
                self._parameters.add(stored, elements, precision.is_multiply_add(node.type))
                # Its table may hold two weights in each byte.
                self._has_uncounted_weights |= node.type == "GatherBlockQuantized"


def _draws(node: Node, operands: list[_Value]) -> bool:
    if node.type == "Dropout" and any(node.inputs[2:]):
        training = operands[2].stored
        return not training or training.values != [0]
    return bool(_RANDOM.fullmatch(node.type))
