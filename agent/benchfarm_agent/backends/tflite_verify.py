"""Refusing a damaged TFLite file. LiteRT verifies what it loads, but tflite-runtime follows any offset."""

from __future__ import annotations

import ctypes
import os
import re
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

from benchfarm_agent.backends.base import BackendError
from benchfarm_agent.operators import tflite_file

_DAMAGED = "it is not a valid TFLite file: it is damaged, cut short or of another format"
_SYMPTOMS = re.compile(
    r"not a valid flatbuffer|model identifier|hold identifier|mmap of size 0|out of range|required_?bytes|overflow"
    r"|missing registration|QuantizationParam",
    re.I,
)
# tflite::impl::FlatBufferModel's VerifyAndBuildFromFile and its destructor.
_VERIFY = "_ZN6tflite4impl15FlatBufferModel22VerifyAndBuildFromFileEPKcPNS_14TfLiteVerifierEPNS_13ErrorReporterE"
_DESTROY = "_ZN6tflite4impl15FlatBufferModelD1Ev"


class _UniquePointer(ctypes.Structure):
    # C++ returns it through a hidden pointer. C does the same only for a structure too large for registers.
    _fields_ = (("address", ctypes.c_void_p), ("padding", ctypes.c_void_p * 7))


@contextmanager
def verified(model_path: Path, interpreter_module: Any) -> Iterator[None]:
    """Around the making of an interpreter."""
    is_old = interpreter_module.__name__.startswith("tflite_runtime")
    if is_old and not _is_sound(model_path, interpreter_module._interpreter_wrapper.__file__):
        raise BackendError("model", _DAMAGED)
    try:
        yield
    except ValueError as error:
        if _SYMPTOMS.search(str(error)):
            raise BackendError("model", _DAMAGED) from error
        raise


def _is_sound(model_path: Path, library_path: str) -> bool:
    library = ctypes.CDLL(library_path)
    if not (hasattr(library, _VERIFY) and hasattr(library, _DESTROY)):
        # Slower, and blind to damage inside an operator's options.
        try:
            return bool(tflite_file.read(model_path))
        except (ValueError, IndexError):
            return False
    verify = library[_VERIFY]
    verify.restype = _UniquePointer
    model = verify(os.fsencode(model_path), None, None)
    if model.address:
        library[_DESTROY](ctypes.c_void_p(model.address))  # Unmaps the file.
    return bool(model.address)
