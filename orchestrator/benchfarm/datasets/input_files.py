"""Reading the file that a sweep gives for an input: .npy, .npz, ONNX's .pb, or raw bytes."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from benchfarm.spec.errors import BadInput, suggest
from benchfarm.spec.model import StoredArray
from benchfarm_agent.service.artifact_cache import ArtifactCache
from benchfarm_agent.worker.tensors import Tensor, write_tensors


def store_input_file(path: Path, names: list[str], dtype: str | None, cache: ArtifactCache) -> StoredArray:
    """`names` are the input's, for an .npz of several arrays. `dtype` is its type, if known."""
    if not path.is_file():
        raise BadInput(f"there is no file {path}", "Paths are relative to the sweep.")
    suffix = path.suffix.lower()
    is_raw = suffix not in (".npy", ".npz", ".pb")
    try:
        array = _raw(path, dtype) if is_raw else _protobuf(path) if suffix == ".pb" else _numpy(path, names)
    except BadInput:
        raise
    except Exception as error:  # Damaged bytes can fail in any way, deep in a parser.
        raise BadInput(
            f"cannot read {path.name}: {error}", "Save the array with numpy.save, without objects."
        ) from None
    tensor = Tensor.of(names[0], array)
    if dtype and "int" in dtype and array.dtype.kind in "iu" and array.size:
        limits = np.iinfo(dtype)
        if array.min() < limits.min or array.max() > limits.max:
            raise BadInput(f"the values in {path.name} do not fit {dtype}", f"Save them as {dtype}.")
    content = io.BytesIO()
    write_tensors(content, [tensor])
    return StoredArray(cache.add([content.getvalue()]), tensor.dtype, None if is_raw else list(array.shape), array.size)


def _numpy(path: Path, names: list[str]) -> Any:
    loaded = np.load(path, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        found = [name for name in names if name in loaded] or loaded.files
        if len(found) != 1:
            raise BadInput(f'{path.name} has no array "{names[0]}"', suggest(names[0], loaded.files, "arrays"))
        return loaded[found[0]]


def _protobuf(path: Path) -> Any:
    import onnx

    return onnx.numpy_helper.to_array(onnx.load_tensor(path))


def _raw(path: Path, dtype: str | None) -> Any:
    if dtype in (None, "string", "bfloat16"):
        raise BadInput(f"raw bytes cannot be read as {dtype or 'an unknown type'}", "Use an .npy file, or give dtype.")
    if path.stat().st_size % np.dtype(dtype).itemsize:
        raise BadInput(f"{path.name} is not a whole number of {dtype} values", "Check the file, or use an .npy file.")
    return np.fromfile(path, dtype)
