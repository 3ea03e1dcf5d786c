"""This process's memory, on Linux."""

from __future__ import annotations

import re
from pathlib import Path


def read_memory(with_pss: bool) -> dict[str, int]:
    """PSS takes a walk through all pages, which is slow for a large model."""
    # Not ru_maxrss: that survives exec, so it would report the agent's peak.
    fields = {"rss_bytes": ("status", "VmRSS"), "hwm_bytes": ("status", "VmHWM")}
    if with_pss:
        fields["pss_bytes"] = ("smaps_rollup", "Pss")
    memory = {}
    for name, (file, label) in fields.items():
        path = Path("/proc/self", file)
        found = re.search(rf"^{label}:\s*(\d+) kB", path.read_text(), re.MULTILINE) if path.exists() else None
        if found:
            memory[name] = int(found[1]) * 1024
    return memory
