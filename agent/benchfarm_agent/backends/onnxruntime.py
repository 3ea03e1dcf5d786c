"""ONNX Runtime, on its CPU provider."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, ClassVar, Sequence

from benchfarm_agent.backends.base import Actual, Backend, Census, Kernel
from benchfarm_agent.operators import counting, kernels, onnx_census, onnx_file, onnxruntime_profile, precision

if TYPE_CHECKING:
    from benchfarm_agent.operators.onnxruntime_profile import Event
    from benchfarm_agent.worker.tensors import Tensor

_LEVELS = {"disable": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}


class OnnxRuntimeBackend(Backend):
    formats = ("onnx",)
    is_contained = True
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
        # The file's types prove nothing: without fp16 kernels, the runtime casts to fp32. A profile shows that.
        counts = precision.count_operators(onnxruntime_profile.element_types(self._profiled(1)))
        accelerator = "cpu" if provider == "CPUExecutionProvider" else provider
        return Actual(precision.dominant(counts), threads, accelerator, operators_by_precision=counts)

    def census(self) -> Census:
        del self._session
        survey = onnx_census.Survey(onnx_file.read(self._model_path))
        runs = self._profiled(1, level="disable", prepack=False)
        return survey.census(counting.total(event.flops(survey) for event in runs[0]) if runs else None)

    def profile(self, runs: int) -> list[Kernel]:
        del self._session
        survey = onnx_census.Survey(onnx_file.read(self._model_path))
        timed = self._profiled(kernels.DISCARDED_RUNS + runs)[kernels.DISCARDED_RUNS :]
        return onnxruntime_profile.typical(timed, self._profiled(1, prepack=False), survey)

    def _open(self, profiling: bool, level: str | None = None, prepack: bool = True) -> Any:
        ort, given = self.runtime, self.settings.options
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.settings.threads
        options.inter_op_num_threads = 1
        options.enable_profiling = profiling
        level = _LEVELS[level or given.get("graph_optimization_level", "all")]
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{level}")
        options.enable_cpu_mem_arena = given.get("enable_cpu_mem_arena", True)
        options.enable_mem_pattern = given.get("enable_mem_pattern", True)
        if "allow_spinning" in given:
            options.add_session_config_entry("session.intra_op.allow_spinning", str(int(given["allow_spinning"])))
        if not prepack:
            options.add_session_config_entry("session.disable_prepacking", "1")
        # A name that ends in .ort would otherwise select another reader.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        session = ort.InferenceSession(str(self._model_path), options, providers=["CPUExecutionProvider"])
        session.disable_fallback()
        return session

    def _profiled(self, runs: int, level: str | None = None, prepack: bool = True) -> list[list[Event]]:
        session = self._open(profiling=True, level=level, prepack=prepack)
        for _ in range(runs):
            session.run(self._output_names, self._feed)
        return onnxruntime_profile.read(Path(session.end_profiling()))
