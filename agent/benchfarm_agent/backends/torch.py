"""PyTorch, on programs saved by `torch.export.save` (.pt2)."""

from __future__ import annotations

import pickle
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Callable

from benchfarm_agent.backends.base import BackendError
from benchfarm_agent.backends.torch_base import TorchBackend


class ExportedProgramBackend(TorchBackend):
    formats = ("pt2",)

    def start(self) -> str:
        version = super().start()
        # Imported here, or the load phase would be charged for them.
        self._archive = import_module("torch.export.pt2_archive._package")
        self._passes = import_module("torch.export.passes")
        return version

    def load(self, model_path: Path) -> None:
        try:
            # Not torch.export.load: it hides the cause of a failure, and asks for the suffix .pt2.
            with model_path.open("rb") as file:
                program = self._archive.load_pt2(file).exported_programs["model"]
        except pickle.UnpicklingError as error:
            message = "loading it would run pickled code; set `trust: true` on the model if you trust its author"
            raise BackendError("model", message) from error
        self._program = self._passes.move_to_device_pass(program, self.device)
        self._module = self._program.module()

    def bind(self, tensors: dict[str, Any]) -> Callable[[], Any]:
        leaves = []
        for spec in self._program.graph_signature.input_specs:
            if spec.kind.name == "USER_INPUT":
                # Arguments that were not tensors are constants of the program.
                leaves.append(tensors.get(spec.arg.name, getattr(spec.arg, "value", None)))
        args, kwargs = self._program.call_spec.in_spec.unflatten(leaves)
        return partial(self._module, *args, **kwargs)
