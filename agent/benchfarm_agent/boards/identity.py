"""The hardware facts and labels of this device."""

from __future__ import annotations

import platform

import psutil

from benchfarm_agent import __version__
from benchfarm_agent.boards import generic, nvidia, sensors
from benchfarm_agent.rpc.agent_pb2 import Hardware


def identify() -> Hardware:
    architecture = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
    gpus = nvidia.gpu_names()
    return Hardware(
        labels=[architecture, platform.system().lower(), *(["nvidia"] if gpus else [])],
        architecture=architecture,
        cpu=generic.cpu_name(),
        cores=generic.usable_cores(),
        memory_mib=psutil.virtual_memory().total >> 20,
        os=generic.os_name(),
        kernel=platform.release(),
        gpus=gpus,
        gpu_driver=nvidia.driver_version(),
        accelerators=["cpu", *(f"cuda:{index}" for index in range(len(gpus)))],
        agent_version=__version__,
        cpus=generic.usable_cpus(),
        governor=generic.governor(),
        has_thermometer=sensors.temperature_c() is not None,
        emulated=generic.is_emulated(),
    )
