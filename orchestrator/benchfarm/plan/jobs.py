"""A sweep's jobs: model × shapes × backend setting × device."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from benchfarm.analysis.devices import device_facts
from benchfarm.plan import placement
from benchfarm.plan.selection import Selection
from benchfarm.plan.variants import FileReader, Shaped, count_variants, expand_model
from benchfarm.rpc.coordinator_pb2 import Device
from benchfarm.spec.errors import BadInput, FarmError, Key
from benchfarm.spec.job import Job, ReferencePlace, Variant
from benchfarm.spec.measure import Measure
from benchfarm.spec.model import Model
from benchfarm.spec.result import BackendFacts, DeviceFacts, JobError, Setting
from benchfarm.spec.sweep import MAX_JOBS, BackendSpec, Sweep, too_many_jobs
from benchfarm_agent.rpc.agent_pb2 import Backend

_SPARE_REFERENCE_DEVICES = 4


@dataclass
class Expansion:
    devices: dict[str, DeviceFacts]
    chosen_as_free: dict[str, int]
    references: dict[str, list[ReferencePlace]] = field(default_factory=dict)
    variants: list[Variant] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)

    def drop_unused_devices(self) -> None:
        """Or every small run would store the whole lab. A few stay, to compute references for those that cannot."""
        used = {job.device for job in self.jobs}
        self.devices = {name: facts for name, facts in self.devices.items() if name in used}
        for format_, places in self.references.items():
            own = [place for place in places if place.device in used]
            others = [place for place in places if place.device not in used]
            self.references[format_] = own + others[: _SPARE_REFERENCE_DEVICES * (len(own) < len(used))]


@dataclass(frozen=True)
class _Pairing:
    """One entry of `backends`, as it applies to one model."""

    name: str
    spec: BackendSpec
    key: Key
    options: dict[str, bool | int | float | str]
    devices: list[Device]


@dataclass(frozen=True)
class _Placed:
    key: Key
    title: str
    device: str
    axes: dict[str, Any]
    backend: BackendFacts
    error: JobError | None


def expand_sweep(sweep: Sweep, models: list[Model], devices: list[Device], read_file: FileReader) -> Expansion:
    known = placement.known_backends(devices)
    if not known:
        first, environments = devices[0], devices[0].capabilities.environments
        cause = environments[0].problem if environments else first.status.detail
        raise FarmError(f'no device can start a worker. "{first.name}": {cause}')
    selection = Selection(devices)
    pairings = [_pairings(model, sweep, devices, known, selection) for model in models]
    selection.select(sweep.devices, ("devices",))
    total = sum(
        count_variants(model) * pairing.spec.count() * len(pairing.devices)
        for model, own in zip(models, pairings, strict=True)
        for pairing in own
    )
    if total > MAX_JOBS:
        raise too_many_jobs(total)

    # In the other modes the latency holds more than the inference, and a ratio would mislead.
    times_reference = sweep.measure.profile and sweep.measure.mode == "burst"
    expansion = Expansion({device.name: device_facts(device) for device in devices}, selection.chosen_as_free)
    open_first = sorted(devices, key=lambda device: not device.status.is_open)
    for model, own in zip(models, pairings, strict=True):
        placed = [each for pairing in own for each in _place(model, pairing, sweep.measure)]
        _refuse_twins(placed)
        format_ = str(model.info.format)
        if format_ not in expansion.references:
            found = ((device.name, placement.reference_runtime(device, format_)) for device in open_first)
            expansion.references[format_] = [ReferencePlace(device=name, backend=each) for name, each in found if each]
        references = {place.device: place.backend for place in expansion.references[format_] if times_reference}
        for shaped in expand_model(model, read_file):
            for each in placed:
                timed_reference = references.get(each.device)
                expansion.jobs.append(_job(model, shaped, len(expansion.variants), each, timed_reference))
            expansion.variants.append(shaped.variant)
    return expansion


def _pairings(
    model: Model, sweep: Sweep, devices: list[Device], known: dict[str, Backend], selection: Selection
) -> list[_Pairing]:
    own_runtime = str(placement.own_backend(known, model.info.format))
    own_key = (*(model.key if model.spec.devices else ()), "devices")
    selected = selection.select(model.spec.devices or sweep.devices, own_key)
    pairings = []
    for index, spec in enumerate(model.spec.backends or sweep.backends or [BackendSpec()]):
        name, key = spec.name or own_runtime, (*(model.key if model.spec.backends else ()), "backends", index)
        options = placement.check_backend(name, spec, key, devices, known)
        pairings.append(_Pairing(name, spec, key, options, selection.select(spec.devices, (*key, "devices"), selected)))
    if not any(pairing.devices for pairing in pairings):
        message = f'model "{model.facts.name}" and its backends select no device in common'
        raise BadInput(message, "Widen `devices` on the one or the other.", model.key)
    return pairings


def _place(model: Model, pairing: _Pairing, measure: Measure) -> Iterator[_Placed]:
    name, spec, axes = pairing.name, pairing.spec, pairing.spec.axes()
    for values, device in product(product(*axes.values()), pairing.devices):
        asked = dict(zip(axes, values, strict=True))
        threads = asked.get("threads", device.capabilities.hardware.cores or None)
        requested = Setting(precision=asked.get("precision"), threads=threads, accelerator=asked.get("accelerator"))
        backend = BackendFacts(name=name, label=spec.label, options=pairing.options, requested=requested)
        error = None
        try:
            backend.environment, runtime = placement.find_runtime(
                device, name, asked.get("environment"), requested.accelerator
            )
            backend.package = runtime.package
            requested.accelerator = requested.accelerator or runtime.accelerators[0]
            _check_fit(model, name, list(runtime.formats), requested.precision)
            if "cpus" in asked:
                backend.cpus, cores = placement.pin(device, asked["cpus"])
                requested.threads = asked.get("threads", cores)
            if measure.cooldown_c is not None and not device.capabilities.hardware.has_thermometer:
                raise placement.Unsupported(f'device "{device.name}" has no temperature sensor, for cooldown_c')
        except placement.Unsupported as reason:
            error = placement.device_failure(device, name)
            error = error or JobError(kind="unsupported", phase="plan", message=str(reason))
        if spec.label is None:  # Something has to tell this job from one without the options.
            asked |= {f"options.{option}": str(value) for option, value in pairing.options.items()}
        yield _Placed(pairing.key, spec.label or name, device.name, asked, backend, error)


def _check_fit(model: Model, backend: str, formats: list[str], precision: str | None) -> None:
    if model.info.format not in formats:
        raise placement.Unsupported(
            f"{backend} reads {', '.join(formats)} files, and this model is {model.info.format}"
        )
    if precision and model.info.precisions and precision not in model.info.precisions:
        has = " and ".join(sorted(model.info.precisions))
        raise placement.Unsupported(f"the model is {has}, and {backend} cannot lower it to {precision}")


def _refuse_twins(placed: list[_Placed]) -> None:
    seen = set()
    for each in placed:
        identity = (each.title, each.device, *each.axes.items())
        if identity in seen:
            message = f'two entries of backends give the same job for "{each.title}"'
            raise BadInput(message, "Remove one, or give each its own `label`.", each.key)
        seen.add(identity)


def _job(model: Model, shaped: Shaped, variant: int, placed: _Placed, timed_reference: BackendFacts | None) -> Job:
    names = {"model": model.facts.name, "backend": placed.title, "device": placed.device}
    settings = ",".join(f"{name}={value}" for name, value in sorted((shaped.given | placed.axes).items()))
    return Job(
        key="/".join([*names.values(), *([settings] if settings else [])]),
        axes=names | shaped.given | shaped.chosen | placed.axes,
        variant=variant,
        device=placed.device,
        backend=placed.backend,
        timed_reference=timed_reference,
        error=placed.error or shaped.error,
    )
