"""Two small image models with seeded weights, in ONNX and in TFLite, for `farm init` and the demo."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tflite

from benchfarm.models.onnx_schema import onnx_schema

Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class ConvNet:
    """Stride-2 3x3 convolutions with ReLU, then the mean of each channel. The batch is dynamic."""

    side: int
    channels: tuple[int, ...]

    def filters(self) -> list[Array]:
        """Each as (out, in, height, width)."""
        random = np.random.default_rng(0)
        return [
            random.normal(0, (2 / 9 / inner) ** 0.5, (outer, inner, 3, 3)).astype(np.float32)
            for inner, outer in pairwise((3, *self.channels))
        ]


SAMPLES = {"small": ConvNet(64, (16, 32, 10)), "large": ConvNet(224, (32, 64, 128, 256, 10))}


def as_onnx(net: ConvNet) -> bytes:
    onnx = onnx_schema()
    model = onnx.ModelProto(ir_version=8, producer_name="benchfarm", opset_import=[{"version": 17}])
    graph, previous = model.graph, "image"
    graph.name = "convnet"
    attributes = [
        {"name": "strides", "ints": [2, 2], "type": "INTS"},
        {"name": "auto_pad", "s": b"SAME_UPPER", "type": "STRING"},
    ]
    for layer, weights in enumerate(net.filters()):
        graph.initializer.add(name=f"w{layer}", data_type=1, dims=weights.shape, raw_data=weights.tobytes())
        graph.node.add(op_type="Conv", input=[previous, f"w{layer}"], output=[f"conv{layer}"], attribute=attributes)
        graph.node.add(op_type="Relu", input=[f"conv{layer}"], output=[previous := f"relu{layer}"])
    graph.node.add(op_type="GlobalAveragePool", input=[previous], output=["mean"])
    graph.node.add(op_type="Flatten", input=["mean"], output=["scores"])
    for values, name, sizes in (
        (graph.input, "image", (3, net.side, net.side)),
        (graph.output, "scores", net.channels[-1:]),
    ):
        dimensions = [{"dim_param": "batch"}, *({"dim_value": size} for size in sizes)]
        values.add(name=name, type={"tensor_type": {"elem_type": 1, "shape": {"dim": dimensions}}})
    return bytes(model.SerializeToString())


def as_tflite(net: ConvNet) -> bytes:
    graph = TfliteGraph()
    side = net.side
    previous = image = graph.tensor("image", [-1, side, side, 3])
    options = tflite.Conv2DOptionsT(
        padding=tflite.Padding.SAME, strideW=2, strideH=2, fusedActivationFunction=tflite.ActivationFunctionType.RELU
    )
    for layer, weights in enumerate(net.filters()):
        side = (side + 1) // 2
        kernel = graph.constant(f"w{layer}", weights.transpose(0, 2, 3, 1))
        bias = graph.constant(f"b{layer}", np.zeros(len(weights), np.float32))
        output = graph.tensor(f"conv{layer}", [-1, side, side, len(weights)])
        graph.operator("CONV_2D", [previous, kernel, bias], [output], options)
        previous = output
    scores = graph.tensor("scores", [-1, net.channels[-1]])
    graph.operator(
        "MEAN", [previous, graph.constant("axes", np.array([1, 2], np.int32))], [scores], tflite.ReducerOptionsT()
    )
    return graph.serialize([image], [scores])


class TfliteGraph:
    """Writes a TFLite model of one subgraph."""

    def __init__(self) -> None:
        self._graph = tflite.SubGraphT(tensors=[], operators=[])
        self._model = tflite.ModelT(version=3, operatorCodes=[], subgraphs=[self._graph], buffers=[tflite.BufferT()])

    def tensor(self, name: str, shape: list[int], dtype: str = "float32", **fields: Any) -> int:
        kind = getattr(tflite.TensorType, dtype.upper())
        sizes = [abs(size) for size in shape]
        self._graph.tensors.append(tflite.TensorT(name=name, shape=sizes, shapeSignature=shape, type=kind, **fields))
        return len(self._graph.tensors) - 1

    def constant(self, name: str, values: Array, **fields: Any) -> int:
        self._model.buffers.append(tflite.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return self.tensor(name, list(values.shape), values.dtype.name, buffer=len(self._model.buffers) - 1, **fields)

    def operator(self, name: str, inputs: list[int], outputs: list[int], options: Any = None) -> None:
        code = getattr(tflite.BuiltinOperator, name)
        operator = tflite.OperatorT(opcodeIndex=len(self._model.operatorCodes), inputs=inputs, outputs=outputs)
        self._model.operatorCodes.append(tflite.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=min(code, 127)))
        if options is not None:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(tflite.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self._graph.operators.append(operator)

    def serialize(self, inputs: list[int], outputs: list[int]) -> bytes:
        self._graph.inputs, self._graph.outputs = inputs, outputs
        builder = flatbuffers.Builder()
        builder.Finish(self._model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())
