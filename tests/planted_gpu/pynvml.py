"""NVML for two GPUs that are not there. They draw 50 W and 200 W, and every worker holds 100 MiB on the second."""

import time
from types import SimpleNamespace

import psutil


class NVMLError(Exception):
    pass


def _processes(gpu):
    if gpu == 0:
        raise NVMLError("Not Supported")
    return [SimpleNamespace(pid=child.pid, usedGpuMemory=100 << 20) for child in psutil.Process().children()]


globals().update(
    nvmlInit=lambda: None,
    nvmlSystemGetDriverVersion=lambda: "1.0",
    nvmlDeviceGetCount=lambda: 2,
    nvmlDeviceGetHandleByIndex=lambda index: index,
    nvmlDeviceGetName=lambda gpu: "Planted GPU",
    nvmlDeviceGetUUID=lambda gpu: f"GPU-{gpu}",
    nvmlDeviceGetTotalEnergyConsumption=lambda gpu: int(time.monotonic() * (50, 200)[gpu] * 1000),
    nvmlDeviceGetComputeRunningProcesses=_processes,
)
