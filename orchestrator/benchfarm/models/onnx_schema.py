"""ONNX's protobuf classes, without `import onnx`, which takes up to a second."""

import importlib.util
from functools import cache
from pathlib import Path
from typing import Any


@cache
def onnx_schema() -> Any:
    package = importlib.util.find_spec("onnx")
    assert package and package.origin
    spec = importlib.util.spec_from_file_location("onnx_ml_pb2", Path(package.origin).with_name("onnx_ml_pb2.py"))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
