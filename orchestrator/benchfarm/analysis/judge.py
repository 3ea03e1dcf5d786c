"""From what an agent observed in a job's trials to the job's result."""

import statistics
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from benchfarm.analysis.devices import with_hardware
from benchfarm.analysis.statistics import Samples, summarize
from benchfarm.spec.job import Variant
from benchfarm.spec.result import ErrorKind, JobError, Memory, OutputFacts, Phases, Power, Result, Setting
from benchfarm_agent.rpc.agent_pb2 import GpuReading, Observation, Report
from benchfarm_agent.worker.tensors import Tensor

_MIB = 1 << 20


def judge(planned: Result, variant: Variant, trials: Sequence[Report], outputs: Sequence[Tensor]) -> Result:
    result = planned.model_copy(update={"backend": planned.backend.model_copy()})
    result.device = with_hardware(result.device, trials[0].hardware)
    result.windows = [_window(each) for each in observed(trials, "execute")] or None
    for start in observed(trials[:1], "start"):
        result.backend.version = start.runtime_version
    for described in observed(trials, "describe"):
        result.backend.actual = _actual(described)
        result.backend.operators_by_precision = dict(sorted(described.actual.operators_by_precision.items())) or None
    result.error = find_error(planned, variant, trials)
    result.status = result.error.status if result.error else "ok"
    if result.error:
        return result

    result.latency_ms = summarize([samples_ms(each) for each in observed(trials, "execute")])
    result.outputs = [_output_facts(tensor) for tensor in outputs]
    result.batch = variant.batch if variant.batch is not None else _static_batch(variant, outputs)
    result.fps = result.batch * 1000 / result.latency_ms.median
    durations_ms = {name: [each.duration_ns / 1e6 for each in observed(trials, name)] for name in Phases.model_fields}
    result.phases_ms = Phases(**{name: statistics.median(values) for name, values in durations_ms.items()})
    _add_resources(result, trials)
    return result


def find_error(planned: Result, variant: Variant, trials: Sequence[Report]) -> JobError | None:
    """Why these trials give no latency. Once there is a reason, further trials would be wasted."""
    for trial in trials:
        if trial.HasField("failure"):
            failure = trial.failure
            kind: Any = failure.kind if failure.kind in get_args(ErrorKind) else "runtime"
            message = failure.message
            if kind in ("model", "runtime") and failure.phase in ("prepare", "first_run"):
                message += _guesses(variant, failure.phase)
            return JobError(kind=kind, phase=failure.phase, message=message)
    versions = {start.runtime_version for start in observed(trials, "start")}
    if len(versions) > 1:
        message = f"the runtime changed between trials: {' and '.join(sorted(versions))}"
        return JobError(kind="device", phase="start", message=message)
    return _deviation(planned, _actual(observed(trials, "describe")[0]))


def observed(trials: Sequence[Report], phase: str) -> list[Observation]:
    return [each for trial in trials for each in trial.observations if each.phase == phase]


def samples_ms(observation: Observation) -> Samples:
    return np.asarray(np.frombuffer(observation.samples_ns, "<i8") / 1e6)


def _window(observation: Observation) -> list[float]:
    return [observation.started_unix_s, observation.started_unix_s + observation.duration_ns / 1e9]


def _actual(described: Observation) -> Setting:
    return Setting(**{name: getattr(described.actual, name) or None for name in Setting.model_fields})


def _deviation(planned: Result, actual: Setting) -> JobError | None:
    """A time is never published under a setting that was not in effect."""
    name, asked = planned.backend.name, planned.backend.requested
    if not f"{actual.accelerator}:".startswith(f"{asked.accelerator}:"):
        message = f"{asked.accelerator} was asked for, but {name} ran on {actual.accelerator or 'an unknown unit'}"
        return JobError(kind="fallback", phase="describe", message=message)
    if asked.precision not in (None, actual.precision):
        message = f"{asked.precision} was asked for, but {name} computes this model in {actual.precision} here"
    elif "threads" in planned.axes and asked.threads != actual.threads:
        message = f"{name} cannot be set to {asked.threads} threads; it used {actual.threads or 'an unknown number'}"
    else:
        return None
    return JobError(kind="unsupported", phase="describe", message=message)


def _guesses(variant: Variant, phase: str) -> str:
    hints = [f"benchfarm {note}" for note in variant.notes]
    guessed = [feed for feed in variant.feeds if not feed.given and phase == "first_run"]
    if guessed:
        values = "; ".join(f"{feed.name}: {feed.facts().values}" for feed in guessed)
        keys = " or ".join(f"inputs.{feed.name}" for feed in guessed)
        hints.append(f"These inputs were generated: {values}. If the model needs other values, set {keys}")
    return "".join(f"\n{hint}" for hint in hints)


def _output_facts(tensor: Tensor) -> OutputFacts:
    array = tensor.array
    has_order = array.dtype.kind in "biuf" and array.size > 0 and not np.isnan(array).all()
    argmax = int(np.nanargmax(array)) if has_order else None
    return OutputFacts(name=tensor.name, dtype=tensor.dtype, shape=list(array.shape), argmax=argmax)


def _static_batch(variant: Variant, outputs: Sequence[Tensor]) -> int:
    """A fixed first axis is a batch on an image, or if every input and the first output have it."""
    shapes = [feed.shape for feed in variant.feeds if feed.shape]
    if not shapes or len(shapes[0]) < 2:
        return 1
    shapes += [list(tensor.array.shape) for tensor in outputs[:1]]
    is_image = len(shapes[0]) == 4 and 3 in (shapes[0][1], shapes[0][3])
    return max(1, shapes[0][0]) if is_image or all(shape[:1] == shapes[0][:1] for shape in shapes) else 1


def _add_resources(result: Result, trials: Sequence[Report]) -> None:
    executed = observed(trials, "execute")
    uuid = observed(trials, "describe")[0].actual.gpu_uuid
    readings: list[GpuReading] = [gpu for each in executed for gpu in each.gpus if gpu.uuid == uuid]
    result.memory_mib = Memory(
        peak_rss=max(each.peak_rss_bytes for each in executed) / _MIB or None,
        accelerator=max((gpu.worker_memory_bytes for gpu in readings), default=0) / _MIB or None,
    )
    if len(readings) == len(executed) and all(gpu.HasField("mean_w") for gpu in readings) and result.latency_ms:
        time_s = sum(each.duration_ns for each in executed) / 1e9
        energy_j = sum(gpu.mean_w * each.duration_ns / 1e9 for gpu, each in zip(readings, executed, strict=True))
        energy_mj_per_run = 1000 * energy_j / result.latency_ms.runs
        result.power = Power(
            mean_w=energy_j / time_s, energy_mj_per_run=energy_mj_per_run, source="nvml", scope="module"
        )
