"""Where a job can run: which environment of a device serves a backend."""

import json
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from benchfarm.rpc.coordinator_pb2 import Device
from benchfarm.spec.errors import BadInput, Key, suggest
from benchfarm.spec.fields import Whole
from benchfarm.spec.result import BackendFacts, JobError, Setting
from benchfarm.spec.sweep import RESERVED_BACKENDS, BackendSpec
from benchfarm_agent.rpc.agent_pb2 import Backend, Environment

_OPTION_TYPES: dict[str, Any] = {"bool": bool, "int": Whole, "float": float, "str": str}


class Unsupported(Exception):
    pass


def known_backends(devices: Iterable[Device]) -> dict[str, Backend]:
    """Every adapter that some environment has, whether or not its runtime is installed."""
    known: dict[str, Backend] = {}
    for device in devices:
        for environment in device.capabilities.environments:
            for backend in environment.backends:
                if backend.name not in known or not known[backend.name].formats:
                    known[backend.name] = backend
    return known


def check_backend(
    backend: str, spec: BackendSpec, key: Key, devices: list[Device], known: dict[str, Backend]
) -> dict[str, bool | int | float | str]:
    """Refuse names that no device knows, and return the options in their own types."""
    if backend not in known and backend in RESERVED_BACKENDS:
        message = f'the backend "{backend}" is not supported by this version of benchfarm'
        raise BadInput(message, f"The backends are: {', '.join(known)}.", (*key, "name"))
    if backend not in known:
        raise BadInput(f'there is no backend "{backend}"', suggest(backend, known, "backends"), (*key, "name"))
    environments = [each.name for device in devices for each in device.capabilities.environments]
    for index, name in enumerate(spec.environment or ()):
        if name not in environments:
            mend = suggest(name, environments, "environments") + " Add others to the inventory."
            raise BadInput(f'no device has an environment "{name}"', mend, (*key, "environment", index))
    declared = {option.name: option for option in known[backend].options}
    options = {}
    for name, given in spec.options.items():
        if name not in declared:
            message = f'{backend} has no option "{name}"'
            raise BadInput(message, suggest(name, declared, "options"), (*key, "options", name))
        option = declared[name]
        if isinstance(given, list):
            raise BadInput(
                "an option is not an axis", "Write one entry of backends for each value.", (*key, "options", name)
            )
        try:
            adapter = TypeAdapter(_OPTION_TYPES[option.type], config={"coerce_numbers_to_str": True})
            options[name] = adapter.validate_python(given)
        except ValidationError:
            mend = "Write true or false." if option.type == "bool" else f"Write a value of the type {option.type}."
            raise BadInput(f'{name} cannot be "{given}"', mend, (*key, "options", name)) from None
        if option.choices and options[name] not in option.choices:
            mend = suggest(str(given), option.choices, "choices")
            raise BadInput(f'{name} cannot be "{given}"', mend, (*key, "options", name))
    return options


def find_runtime(device: Device, name: str, environment: str | None, accelerator: str | None) -> tuple[str, Backend]:
    """The first environment that can run the backend as asked."""
    if accelerator and with_index(accelerator) not in device.capabilities.hardware.accelerators:
        has = ", ".join(device.capabilities.hardware.accelerators)
        raise Unsupported(f'device "{device.name}" has no {accelerator}; it has {has}')
    reasons = []
    for candidate in device.capabilities.environments:
        if environment in (None, candidate.name):
            try:
                runtime = _runtime(candidate, name, accelerator)
                if device.is_shielded and not runtime.is_contained:
                    raise Unsupported(f"its models can reach files, and {device.name} is the coordinator's own machine")
                return candidate.name, runtime
            except Unsupported as reason:
                reasons.append(f'{name} cannot run in environment "{candidate.name}": {reason}')
    raise Unsupported("\n".join(reasons) or f'device "{device.name}" has no environment "{environment}"')


def _runtime(environment: Environment, name: str, accelerator: str | None) -> Backend:
    backend = next((backend for backend in environment.backends if backend.name == name), None)
    if backend is None or backend.problem:
        raise Unsupported(backend.problem if backend else environment.problem or "its plug-in is not installed there")
    if accelerator and accelerator.partition(":")[0] not in backend.accelerators:
        raise Unsupported(f"it runs on {', '.join(backend.accelerators)} there, not on {accelerator}")
    return backend


def device_failure(device: Device, backend: str) -> JobError | None:
    """Why a job fails before it starts. It is not `unsupported`, since it is meant to run there."""
    if not device.HasField("capabilities"):
        message = f'device "{device.name}" has never answered: {device.status.detail} Then submit the sweep again.'
        return JobError(kind="device", phase="plan", message=message)
    environments = device.capabilities.environments
    problems = [each.problem for environment in environments for each in environment.backends if each.name == backend]
    if backend in device.installed and all(problems):
        cause = problems[0] if problems else environments[0].problem
        message = f'the inventory installs {backend} on "{device.name}", but {cause}'
        return JobError(kind="runtime", phase="plan", message=message) if cause else None
    return None


def pin(device: Device, cpus: str) -> tuple[list[int], int]:
    """The CPUs that a name or a list stands for, and how many physical cores they have."""
    usable = {cpu.id: cpu for cpu in device.capabilities.hardware.cpus}
    if not usable:
        raise Unsupported(f'device "{device.name}" cannot pin a process to CPUs')
    if cpus in ("big", "little"):
        capacities = [cpu.capacity for cpu in usable.values()]
        # Cores of one kind differ by a few percent, in their highest clocks.
        little = [cpu.id for cpu in usable.values() if cpu.capacity < min(1.1 * min(capacities), 0.9 * max(capacities))]
        chosen = little if cpus == "little" else [cpu for cpu in usable if cpu not in little]
    else:
        spans = [[int(end) for end in span.split("-")] for span in cpus.split(",")]
        chosen = sorted({cpu for span in spans for cpu in range(span[0], span[-1] + 1)})
    if not chosen or not usable.keys() >= set(chosen):
        raise Unsupported(f'device "{device.name}" lacks the CPUs {cpus}; it has {", ".join(map(str, usable))}')
    return chosen, min(len({usable[cpu].core for cpu in chosen}), device.capabilities.hardware.cores)


def reference_runtime(device: Device, model_format: str | None) -> BackendFacts | None:
    """The format's own runtime, with one CPU thread and no delegate, if the device has it."""
    name = own_backend(known_backends([device]), model_format)
    try:
        environment, runtime = find_runtime(device, name or "", None, "cpu")
    except Unsupported:
        return None
    return BackendFacts(
        name=runtime.name,
        package=runtime.package,
        version=runtime.version,
        environment=environment,
        options=json.loads(runtime.reference_options_json),
        requested=Setting(threads=1, accelerator="cpu"),
    )


def own_backend(known: dict[str, Backend], model_format: str | None) -> str | None:
    return next((backend.name for backend in known.values() if model_format in backend.formats), None)


def with_index(accelerator: str) -> str:
    return accelerator if accelerator == "cpu" or ":" in accelerator else f"{accelerator}:0"
