"""What any Linux or macOS host can say about itself."""

from __future__ import annotations

import math
import os
import platform
import re
from pathlib import Path

import psutil


def read_text(path: str | Path) -> str:
    """A system file's content, or nothing where it is absent or unreadable."""
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


def cpu_name() -> str:
    return _field(read_text("/proc/cpuinfo"), r"(?:model name|Model|Hardware)\s*: (.+)") or platform.machine()


def os_name() -> str:
    return _field(read_text("/etc/os-release"), r'PRETTY_NAME="?([^"\n]+)') or platform.system()


def usable_cores() -> int:
    """Physical cores, less those that the affinity mask or a container's quota withholds."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    siblings = {
        read_text(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in os.sched_getaffinity(0)
    }
    return max(1, math.floor(min(len(siblings), _quota_cores())))


def oom_kill_count() -> int:
    return int(_field(read_text("/proc/vmstat"), r"oom_kill (\d+)") or 0)


def _quota_cores() -> float:
    version_1 = [read_text(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")]
    quota_us, period_us = read_text("/sys/fs/cgroup/cpu.max").split() or version_1
    return int(quota_us) / int(period_us) if quota_us.isdigit() else math.inf


def _field(text: str, pattern: str) -> str | None:
    found = re.search(f"^{pattern}", text, re.MULTILINE)
    return found[1] if found else None
