"""An inventory's devices, with what each can run."""

from benchfarm.rpc.coordinator_pb2 import Device
from benchfarm.spec.inventory import Devices, DeviceSpec
from benchfarm_agent.rpc.agent_pb2 import Capabilities
from benchfarm_agent.service.capabilities import Environments


def describe_device(name: str, spec: DeviceSpec, capabilities: Capabilities) -> Device:
    labels = dict.fromkeys([*(spec.labels or ()), *capabilities.hardware.labels])
    return Device(name=name, labels=labels, price=spec.price, capabilities=capabilities)


def survey_local(inventory: Devices) -> list[Device]:
    """What their agents would answer. Asking here lets a bad sweep be refused before Ray starts."""
    return [
        describe_device(name, spec, Environments(spec.environments).describe(spec.env))
        for name, spec in inventory.items()
    ]
