"""The benchmark that ends an install: one run, through the coordinator, on every new agent."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from benchfarm.api.fleet import owners_inventory
from benchfarm.api.request import read_request
from benchfarm.api.running import Queueing, run_request
from benchfarm.fleet.install.outcome import Outcome
from benchfarm.home import Home
from benchfarm.models.samples import SAMPLES, as_onnx, as_tflite
from benchfarm.spec.document import Document
from benchfarm.spec.errors import BadInput, FarmError
from benchfarm.spec.events import Observer
from benchfarm.spec.inventory import Devices

_MODELS = {"onnxruntime": ("sample.onnx", as_onnx), "tflite": ("sample.tflite", as_tflite)}
_QUEUEING = Queueing(priority=100, max_wait_s=900)  # Ahead of the queue, since someone is watching.


def benchmark(
    home: Home, devices: Devices, outcomes: Sequence[Outcome], folder: Path, notify: Callable[[str], None]
) -> None:
    """Adds each device's latencies to its outcome, or fails it."""
    try:
        known = owners_inventory(home, None)
    except BadInput:  # No lab is running.
        known = devices
    backends = {}
    for outcome in outcomes:
        usable = _MODELS.keys() & {runtime["backend"] for runtime in outcome.runtimes}
        if outcome.device not in known:
            outcome.notes.append("no benchmark: the running coordinator lacks this device; add it to its inventory")
        elif not usable:
            outcome.notes.append(f"no benchmark: that needs {' or '.join(_MODELS)} in `install`")
        else:
            backends[outcome.device] = usable
    if not backends:
        return
    models = []
    for backend in sorted(set().union(*backends.values())):
        name, make = _MODELS[backend]
        (folder / name).write_bytes(make(SAMPLES["small"]))
        models.append({"path": name, "name": f"sample-{backend}", "backends": backend})
    sweep = {"name": "agent-install", "models": models, "measure": {"trials": 1, "warmup": 3, "runs": 20}}
    request = replace(read_request(Document(sweep, folder), None), inventory={name: devices[name] for name in backends})
    measured = {outcome.device: outcome for outcome in outcomes if outcome.device in backends}
    notify(f"running a benchmark on {', '.join(measured)}")
    try:
        document = run_request(home, request, _Notices(notify), _QUEUEING)
    except (BadInput, FarmError) as error:
        for outcome in measured.values():
            outcome.fail(f"the agent answers, but the benchmark could not run: {error}")
        return
    assert document
    for result in document.results:
        outcome, backend = measured[result.device.name], result.backend.name
        if result.status == "ok" and result.latency_ms:
            outcome.latency_ms[backend] = result.latency_ms.median
        elif backend in backends[outcome.device]:
            reason = result.error.message if result.error else result.status
            outcome.fail(f"the agent answers, but {backend} failed (`farm logs {result.job}`): {reason}")


class _Notices(Observer):
    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify

    def notice(self, text: str) -> None:
        self._notify(text)
