"""What `farm agent` did to each device."""

from collections.abc import Sequence
from dataclasses import asdict

from benchfarm.fleet.install.outcome import Outcome
from benchfarm.reports.listings import Listing
from benchfarm.reports.text import Table, number


def outcome_listing(outcomes: Sequence[Outcome]) -> Listing:
    header = ["device", "status", "platform", "service", "runtimes", "benchmark", "notes"]
    rows = []
    for outcome in outcomes:
        runtimes = dict.fromkeys(f"{runtime['package']} {runtime['version']}" for runtime in outcome.runtimes)
        latencies = (f"{backend} {number(ms)} ms" for backend, ms in outcome.latency_ms.items())
        facts = [outcome.platform, outcome.service, ", ".join(runtimes), ", ".join(latencies)]
        notes = "; ".join(filter(None, [outcome.error, *outcome.notes]))
        rows.append([outcome.device, outcome.status, *(fact or "-" for fact in facts), notes])
    return Listing(Table(header, rows), [asdict(outcome) for outcome in outcomes])
