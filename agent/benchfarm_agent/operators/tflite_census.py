"""Counting a TFLite model: the operators of its file, at the shapes of an interpreter that has run it."""

from __future__ import annotations

import re
from math import prod
from typing import Callable, Iterator, Sequence

from benchfarm_agent.backends.base import Census
from benchfarm_agent.operators import counting, precision
from benchfarm_agent.operators.counting import Shape
from benchfarm_agent.operators.tflite_file import Operator, Subgraph

_DETECTION = "TFLite_Detection_PostProcess"
_RANDOM = re.compile(r"random|multinomial|rng", re.I)
_SELECTS = re.compile(rf"ARG_M..|TOPK_V2|NON_MAX_SUPPRESSION_V.|UNIQUE|WHERE|STABLEHLO_SORT|{_DETECTION}")
_RECURRENT = re.compile(r".*(LSTM|RNN)|SVDF")
_OPAQUE = ("STABLEHLO_CONVOLUTION", "STABLEHLO_DOT_GENERAL", "STABLEHLO_CUSTOM_CALL", "STABLEHLO_CASE")


class Survey:
    def __init__(self, subgraphs: Sequence[Subgraph], shape: Callable[[int, int], Shape]) -> None:
        """`shape` takes a tensor's index and its subgraph's."""
        self.subgraphs, self._shape = subgraphs, shape
        self._constants = [_constants(graph) for graph in subgraphs]

    def census(self, entry: int) -> Census:
        running = [(index, op) for index in self._reached(entry, False) for op in self.subgraphs[index].operators]
        types = [operator.type for _, operator in running]
        has_variables = any(self.subgraphs[index].tensors[t].is_variable for index, op in running for t in _given(op))
        return Census(
            layers=sum(not self.is_constant(index, operator) for index, operator in running),
            params=None if "STABLEHLO_CASE" in types else self._params(entry),
            flops=self._subgraph_flops(entry),
            is_stateful=has_variables or "ASSIGN_VARIABLE" in types,
            is_random=any(map(_RANDOM.search, types)),
            selects=any(map(_SELECTS.fullmatch, types)),
        )

    def is_constant(self, subgraph: int, operator: Operator) -> bool:
        return bool(operator.outputs) and operator.outputs[0] in self._constants[subgraph]

    def flops(self, subgraph: int, operator: Operator) -> int | None:
        """0 for an operator that is no multiply-add, None for one that cannot be counted."""
        kind = operator.type
        if kind in _OPAQUE or (operator.is_custom and kind != _DETECTION):
            return None
        if operator.bodies and kind != "CALL_ONCE":
            inside = counting.total(map(self._subgraph_flops, operator.bodies))
            # The interpreter does not tell which branch it took, or how often it looped.
            return inside if kind == "STABLEHLO_COMPOSITE" or not inside else None
        if not precision.is_multiply_add(kind) and kind != "SVDF":
            return 0
        inputs = [self._shape(tensor, subgraph) for tensor in _given(operator)]
        result = self._shape(operator.outputs[0], subgraph)
        if kind == "BATCH_MATMUL":
            return counting.transposable_product_flops(inputs[0], result)
        if _RECURRENT.fullmatch(kind):
            stored = [shape for t, shape in zip(_given(operator), inputs) if t in self._constants[subgraph]]
            weights = sum(prod(shape) for shape in stored if len(shape) == 2)
            return counting.weighted_flops(inputs[0], inputs[0][-1], weights) or None
        activations = inputs[2] if "TRANSPOSE" in kind else result
        return counting.weighted_flops(activations, activations[-1], prod(inputs[1]))

    def moved_bytes(self, subgraph: int, operator: Operator, name: str) -> int | None:
        def size_bytes(index: int) -> int | None:
            bits = self.subgraphs[subgraph].tensors[index].element_bits
            return bits and bits * prod(self._shape(index, subgraph)) // 8

        sides = (counting.total(map(size_bytes, side)) for side in (_given(operator), operator.outputs))
        return counting.moved_bytes(name, *sides)

    def _subgraph_flops(self, subgraph: int) -> int | None:
        return counting.total(self.flops(subgraph, operator) for operator in self.subgraphs[subgraph].operators)

    def _params(self, entry: int) -> int:
        parameters = counting.Parameters()
        for subgraph in self._reached(entry, True):
            graph = self.subgraphs[subgraph]
            for operator, index in ((op, operand) for op in graph.operators for operand in _given(op)):
                tensor = graph.tensors[index]
                if not tensor.data or not tensor.is_weight or tensor.is_variable:
                    continue
                shape = self._shape(index, subgraph)
                # The converter gives a layer without a bias one of zeros, and starts a state at zeros.
                is_filler = len(shape) == 1 or operator.type in ("ASSIGN_VARIABLE", "WHILE")
                if not is_filler or any(tensor.data):
                    parameters.add(tensor.buffer, prod(shape), precision.is_multiply_add(operator.type))
        return parameters.count()

    def _reached(self, entry: int, with_initializers: bool) -> list[int]:
        reached = [entry]
        for subgraph in reached:
            for operator in self.subgraphs[subgraph].operators:
                if with_initializers or operator.type != "CALL_ONCE":
                    reached.extend(body for body in operator.bodies if body not in reached)
        return reached


def _given(operator: Operator) -> Iterator[int]:
    return (index for index in operator.inputs if index >= 0)


def _constants(graph: Subgraph) -> set[int]:
    """Stored tensors, and those made of them alone, such as fp16 weights that are widened."""
    constants = {index for index, tensor in enumerate(graph.tensors) if tensor.data and not tensor.is_variable}
    for operator in graph.operators:
        can_vary = not operator.inputs or operator.bodies or _RANDOM.search(operator.type)
        if not can_vary and constants.issuperset(_given(operator)):
            constants.update(operator.outputs)
    return constants
