"""PyTorch, on traced or scripted modules saved by `torch.jit.save`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any, Callable, ClassVar

from benchfarm_agent.backends.torch_base import TorchBackend


class TorchScriptBackend(TorchBackend):
    formats = ("torchscript",)
    options: ClassVar = {**TorchBackend.options, "freeze": bool}

    def load(self, model_path: Path) -> None:
        jit = self.runtime.jit
        self._module = jit.load(str(model_path), map_location=self.device).eval()
        if self.settings.options.get("freeze"):
            self._module = jit.freeze(self._module)

    def bind(self, tensors: dict[str, Any]) -> Callable[[], Any]:
        arguments = {
            parameter.name: tensors[parameter.name].item()
            if str(parameter.type) in ("int", "float", "bool")
            else tensors[parameter.name]
            for parameter in self._module.forward.schema.arguments[1:]
            if parameter.name in tensors
        }
        return partial(self._module.forward, **arguments)
