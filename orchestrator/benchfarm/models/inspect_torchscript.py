"""Reading an archive of `torch.jit.save`, without torch and without running its pickles."""

import ast
import pickle
import pickletools
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchfarm.spec.model import InputInfo, ModelInfo, Use

_DTYPES = {
    "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Double": "float64", "Long": "int64",
    "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool",
}  # fmt: skip
_PRECISIONS = {"Float": "fp32", "Half": "fp16", "BFloat16": "bf16", "QInt8": "int8", "QUInt8": "int8"}
_SCALARS = {"int": "int64", "float": "float64", "bool": "bool"}


@dataclass(frozen=True)
class _Example:
    dtype: str
    shape: list[int]
    storage: str


class _ExampleReader(pickle.Unpickler):
    """Every name in the pickle gets a stand-in, so nothing of the file's is imported or called."""

    def find_class(self, module: str, name: str) -> Any:
        if name.endswith("Storage"):
            return _DTYPES.get(name.removesuffix("Storage"), name)
        if name == "_rebuild_tensor_v2":
            return lambda storage, _offset, shape, *_: _Example(storage[1], list(shape), storage[2])
        return lambda value=None, *_: value

    def persistent_load(self, pid: Any) -> Any:
        return pid


def inspect(path: Path) -> ModelInfo:
    with zipfile.ZipFile(path) as archive:
        root = zipfile.Path(archive, archive.namelist()[0].partition("/")[0] + "/")
        state, constants = (_globals(root / name) for name in ("data.pkl", "constants.pkl"))
        module, class_name = state[0]
        inputs = _parameters((root / "code" / f"{module.replace('.', '/')}.py").read_text("utf-8"), class_name)
        storages = {name.removesuffix("Storage") for _, name in state + constants}
        info = ModelInfo("torchscript", {None: inputs}, shapes_are_examples=True)
        info.precisions = {_PRECISIONS[storage] for storage in storages if storage in _PRECISIONS}
        if (root / "traced_inputs.pkl").exists():
            with (root / "traced_inputs.pkl").open("rb") as file:
                examples = _ExampleReader(file).load().get("forward", [])
            for each, example in zip(inputs, examples, strict=False):
                if isinstance(example, _Example):
                    _adopt(each, example, root, info)
    return info


def _globals(entry: zipfile.Path) -> list[list[str]]:
    return [str(name).split() for code, name, _ in pickletools.genops(entry.read_bytes()) if code.name == "GLOBAL"]


def _parameters(source: str, class_name: str) -> list[InputInfo]:
    body = re.search(rf"^class {re.escape(class_name)}\(.*?(?=^class |\Z)", source, re.MULTILINE | re.DOTALL)
    header = body and re.search(r"def forward\(.*?\) -> ", body[0], re.DOTALL)
    if not header:
        raise ValueError("its module has no forward method")
    function: Any = ast.parse(header[0] + "None: pass").body[0]
    parameters = function.args.args[1:]
    inputs = []
    for position, parameter in enumerate(parameters):
        kind = re.sub(r"Optional\[(.*)]", r"\1", ast.unparse(parameter.annotation))
        info = InputInfo(parameter.arg, None if kind == "Tensor" else _SCALARS.get(kind, kind), None)
        info.optional = position >= len(parameters) - len(function.args.defaults)
        if kind in _SCALARS:
            info.shape, info.uses = [], [Use("shape", "forward")] if kind == "int" else []
        inputs.append(info)
    return inputs


def _adopt(info: InputInfo, example: _Example, root: zipfile.Path, model: ModelInfo) -> None:
    info.dtype, info.shape = example.dtype, list(example.shape)
    if len(example.shape) > 1 and model.example_sizes.setdefault("batch", example.shape[0]) == example.shape[0]:
        info.shape[0] = "batch"
    if example.dtype in ("int32", "int64"):
        # The code does not say how large its tables are, but the example's values are known to fit.
        stored = (root / "traced_inputs" / example.storage).read_bytes()
        values = memoryview(stored).cast("i") if example.dtype == "int32" else memoryview(stored).cast("q")
        info.uses.append(Use("index", "the traced example", max(max(values, default=0), 0) + 1))
