"""ONNX Runtime, on its CPU provider."""

from __future__ import annotations

import json
import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, ClassVar, Iterator, Sequence

from benchfarm_agent.backends import precision
from benchfarm_agent.backends.base import Actual, Backend

if TYPE_CHECKING:
    from benchfarm_agent.worker.tensors import Tensor

_LEVELS = {"disable": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
# These take float activations, and multiply in int8.
_DYNAMIC_INT8 = re.compile(r"DynamicQuantize(MatMul|LSTM)")


class OnnxRuntimeBackend(Backend):
    formats = ("onnx",)
    modules: ClassVar = {"onnxruntime": ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino")}
    options: ClassVar = {
        "graph_optimization_level": tuple(_LEVELS),
        "enable_cpu_mem_arena": bool,
        "enable_mem_pattern": bool,
        "allow_spinning": bool,
    }

    def start(self) -> str:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read once, at the import.
        return super().start()

    def load(self, model_path: Path) -> None:
        self._model_path = model_path
        self._session = self._open(profiling=False)

    def prepare(self, inputs: Sequence[Tensor]) -> Callable[[], Any]:
        self._feed = {t.name: t.array.astype(object) if t.dtype == "string" else t.array for t in inputs}
        self._output_names = [output.name for output in self._session.get_outputs()]
        return partial(self._session.run, self._output_names, self._feed)

    def outputs(self, returned: Any) -> list[Tensor]:
        from benchfarm_agent.worker.tensors import Tensor, flatten

        return [Tensor.of(*leaf) for output in zip(self._output_names, returned) for leaf in flatten(*output)]

    def describe(self) -> Actual:
        threads = self._session.get_session_options().intra_op_num_threads
        provider = self._session.get_providers()[0]
        del self._session
        counts = precision.count_operators(self._kernels())
        accelerator = "cpu" if provider == "CPUExecutionProvider" else provider
        return Actual(precision.dominant(counts), threads, accelerator, operators_by_precision=counts)

    def _open(self, profiling: bool) -> Any:
        ort, given = self.runtime, self.settings.options
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.settings.threads
        options.inter_op_num_threads = 1
        options.enable_profiling = profiling
        level = _LEVELS[given.get("graph_optimization_level", "all")]
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{level}")
        options.enable_cpu_mem_arena = given.get("enable_cpu_mem_arena", True)
        options.enable_mem_pattern = given.get("enable_mem_pattern", True)
        if "allow_spinning" in given:
            options.add_session_config_entry("session.intra_op.allow_spinning", str(int(given["allow_spinning"])))
        # A name that ends in .ort would otherwise select another reader.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        session = ort.InferenceSession(str(self._model_path), options, providers=["CPUExecutionProvider"])
        session.disable_fallback()
        return session

    def _kernels(self) -> Iterator[tuple[str, str]]:
        """The file's types prove nothing: without fp16 kernels, the runtime casts to fp32. A profile shows that."""
        session = self._open(profiling=True)
        session.run(self._output_names, self._feed)
        for event in json.loads(Path(session.end_profiling()).read_text()):
            details = event.get("args", {})
            operator = details.get("op_name", "")
            operands = details.get("input_type_shape", [])
            if _DYNAMIC_INT8.fullmatch(operator):
                yield operator, "int8"
            elif operands:
                # Without a weight, the first operand may be a mask or an index: the result tells more.
                telling = operands if precision.is_multiply_add(operator) else details.get("output_type_shape")
                yield operator, next(iter((telling or operands)[0]))
