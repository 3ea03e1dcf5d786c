"""Generic Linux sensors. They are read on both sides of a step, so nothing polls beside the timed runs."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path
from typing import Any, Sequence

from benchfarm_agent.boards import nvidia
from benchfarm_agent.boards.system_files import field, find, number, text
from benchfarm_agent.rpc.agent_pb2 import Reading

_TICK_S = 1 / os.sysconf("SC_CLK_TCK")
_CPU_THERMOMETERS = ("coretemp", "k10temp", "zenpower")
# Jetson's PMIC zone always reads 50 or 100 degrees, and the others are not the processor's.
_OTHER_ZONES = re.compile(r"pmic|wifi|batt|charger|nvme|pch_|int340", re.IGNORECASE)
_THROTTLES = re.compile(r"cpufreq|devfreq|Processor|powerclamp")  # Fans are cooling devices too.


def temperature_c() -> float | None:
    paths = [
        zone / "temp"
        for zone in find("sys/class/thermal/thermal_zone*")
        if not _OTHER_ZONES.search(text(zone / "type"))
    ]
    paths += [
        chip / "temp1_input" for chip in find("sys/class/hwmon/hwmon*") if text(chip / "name") in _CPU_THERMOMETERS
    ]
    # Powered-down blocks fail to read, or read far below zero.
    return max((milli / 1000 for milli in map(number, paths) if milli and -50_000 < milli < 150_000), default=None)


class Meter:
    """Made before a step, and read after it."""

    def __init__(self, worker_pid: int, cpus: Sequence[int], uses_gpu: bool) -> None:
        self._pid = worker_pid
        self._cpus = set(cpus)
        self._was_cooling = _is_cooling()
        self._throttle_events = _throttle_events()
        self._counters = _counters(worker_pid)
        self._started_s = time.monotonic()
        self._gpus = nvidia.Meter() if uses_gpu else None
        self._energies_uj = _energies_uj()

    def read(self) -> Reading:
        energy_j = self._cpu_energy_j()
        duration_s = time.monotonic() - self._started_s
        gpus = self._gpus.read(self._pid) if self._gpus else []
        now = _counters(self._pid)
        used: dict[str, Any] = {
            name: max(0, now[name] - self._counters[name]) for name in now if name in self._counters
        }
        busy_s = used.pop("busy_s", None)
        if busy_s is not None:
            used["others_cpu_s"] = max(0, busy_s - used.get("worker_cpu_s", 0))
        events = _throttle_events()
        signs = [self._was_cooling, _is_cooling(), None if events is None else events != self._throttle_events]
        return Reading(
            duration_s=duration_s,
            temperature_c=temperature_c(),
            cpu_mhz=self._cpu_mhz(),
            throttled=None if signs == [None] * 3 else any(signs),
            cpu_energy_j=energy_j,
            gpus=gpus,
            **used,
        )

    def _cpu_mhz(self) -> float | None:
        clocks_khz = [
            number(policy / "cpuinfo_cur_freq") or number(policy / "scaling_cur_freq") or 0
            for policy in find("sys/devices/system/cpu/cpufreq/policy*")
            if not self._cpus or self._cpus & set(map(int, text(policy / "related_cpus").split()))
        ]
        return max(clocks_khz, default=0) / 1000 or None

    def _cpu_energy_j(self) -> float | None:
        total_uj = 0
        for zone, after_uj in _energies_uj().items():
            before_uj, range_uj = self._energies_uj.get(zone), number(zone / "max_energy_range_uj")
            if after_uj is None or before_uj is None or not range_uj:
                return None  # The sum of only some packages would be a wrong number.
            total_uj += (after_uj - before_uj) % range_uj
        return total_uj / 1e6 or None


def _counters(pid: int) -> dict[str, float]:
    counters: dict[str, float] = {}
    ticks = [int(each) for each in (field("proc/stat", r"cpu +([\d ]+)") or "").split()]
    if len(ticks) >= 8:
        user, nice, system, _, _, irq, softirq, steal = ticks[:8]
        counters.update(busy_s=(user + nice + system + irq + softirq) * _TICK_S, steal_s=steal * _TICK_S)
    swapped = re.findall(r"^pswp(?:in|out) (\d+)", text("proc/vmstat"), re.MULTILINE)
    if swapped:
        counters["swapped_pages"] = sum(map(int, swapped))
    own = text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if own:
        counters["worker_cpu_s"] = sum(map(int, own[11:15])) * _TICK_S
    waits_ns = [field(path, r"\d+ (\d+)") for path in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    if any(waits_ns):
        counters["worker_wait_s"] = sum(int(each or 0) for each in waits_ns) / 1e9
    return counters


def _is_cooling() -> bool | None:
    devices = [each for each in find("sys/class/thermal/cooling_device*") if _THROTTLES.search(text(each / "type"))]
    states = [state for state in (number(each / "cur_state") for each in devices) if state is not None]
    return max(states) > 0 if states else None


def _throttle_events() -> int | None:
    """Intel's thermal events, and the times that a container's quota stopped its processes."""
    counts = [text(path) for path in find("sys/devices/system/cpu/cpu*/thermal_throttle/*_throttle_count")]
    counts += [
        field(f"sys/fs/cgroup/{name}", r"nr_throttled ([1-9]\d*)") or "" for name in ("cpu.stat", "cpu/cpu.stat")
    ]
    known = [int(count) for count in counts if count.isdigit()]
    return sum(known) if known else None


def _energies_uj() -> dict[Path, int | None]:
    # Cores lie inside their package, and psys overlaps everything, so packages alone add up.
    zones = [
        zone for zone in find("sys/class/powercap/intel-rapl/intel-rapl:*") if text(zone / "name").startswith("package")
    ]
    return {zone: number(zone / "energy_uj") for zone in zones}
