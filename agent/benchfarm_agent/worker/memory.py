"""This process's memory."""

from __future__ import annotations

import re
from pathlib import Path


def peak_rss_bytes() -> int | None:
    # Not ru_maxrss: that survives exec, so it would report the agent's peak.
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else None
