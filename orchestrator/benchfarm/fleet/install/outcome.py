"""How it went for one device."""

from dataclasses import dataclass, field
from typing import Literal

Status = Literal["installed", "upgraded", "repaired", "unchanged", "uninstalled", "absent", "refused", "failed"]


@dataclass
class Outcome:
    device: str
    status: Status = "failed"
    platform: str | None = None
    service: str | None = None
    runtimes: list[dict[str, str]] = field(default_factory=list)  # Each has environment, backend, package and version.
    latency_ms: dict[str, float] = field(default_factory=dict)  # Of the closing benchmark, by backend.
    error: str | None = None
    notes: list[str] = field(default_factory=list)

    def fail(self, error: object, status: Status = "failed") -> None:
        self.status, self.error = status, str(error)
