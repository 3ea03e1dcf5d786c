"""`farm init`."""

from pathlib import Path

from benchfarm.models.samples import SAMPLES, as_onnx, as_tflite
from benchfarm.spec.errors import BadInput

_SWEEP = """\
# Run this with `farm submit sweep.yaml`, then put your own models in place of these two.
models:                       # files, globs, folders, https://... or hf://owner/repo/file
  - path: models/starter.onnx
    name: starter-onnx
    dims: {batch: [1, 8]}     # a list is an axis: one job for each value
  - path: models/starter.tflite
    name: starter-tflite

# Without `backends`, each model runs on the runtime of its own format, on every core.
# backends:
#   - {name: onnxruntime, threads: [1, 2]}
#   - tflite

measure:
  trials: 3                   # fresh processes for each job; the interval is taken across them

# gates:                      # the exit status is 1 unless these hold
#   - latency_ms.median <= 1000
"""


def write_starter(folder: Path) -> list[Path]:
    files = {
        folder / "sweep.yaml": _SWEEP.encode(),
        folder / "models" / "starter.onnx": as_onnx(SAMPLES["small"]),
        folder / "models" / "starter.tflite": as_tflite(SAMPLES["small"]),
    }
    for path, content in files.items():
        if path.exists() and path.read_bytes() != content:
            raise BadInput(f"{path} already exists", "Move it away, or name another folder: farm init DIR.")
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return list(files)
