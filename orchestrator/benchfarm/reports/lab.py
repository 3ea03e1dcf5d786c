"""How the lab stands: its queue, its devices' health and its caches."""

import json
from collections.abc import Sequence

from benchfarm.reports.listings import Listing
from benchfarm.reports.text import Table, number
from benchfarm.rpc.coordinator_pb2 import Diagnosis, FreedCache, Status

_DEVICE_FIELDS = ("name", "state", "queued_jobs", "detail")
_RUN_FIELDS = ("id", "name", "user", "state", "priority", "is_detached", "finished_jobs", "total_jobs", "detail")


def render_status(status: Status, format_: str) -> str:
    if format_ == "json":
        devices = [{name: getattr(device, name) for name in _DEVICE_FIELDS} for device in status.devices]
        runs = [{name: getattr(run, name) for name in _RUN_FIELDS} for run in status.runs]
        return json.dumps({"devices": devices, "runs": runs}, indent=2) + "\n"
    if format_ == "csv":  # One table, with the columns of both.
        header = ["kind", *dict.fromkeys(_RUN_FIELDS + _DEVICE_FIELDS)]
        entries = [*(("device", each) for each in status.devices), *(("run", each) for each in status.runs)]
        return Table(header, [[kind, *(str(getattr(e, name, "")) for name in header[1:])] for kind, e in entries]).csv()
    tables = [
        Table(
            ["device", "state", "queued", "detail"],
            [[each.name, each.state, str(each.queued_jobs), each.detail] for each in status.devices],
            numeric=("queued",),
        ),
        Table(
            ["run", "name", "user", "state", "priority", "jobs", "detail"],
            [
                [r.id, r.name, r.user, r.state, str(r.priority), f"{r.finished_jobs} of {r.total_jobs}", r.detail]
                for r in status.runs
            ],
            numeric=("priority", "jobs"),
        ),
    ]
    render = Table.markdown if format_ == "markdown" else Table.plain
    return "\n".join(render(table) for table in tables if table.rows)


def diagnoses(found: Sequence[Diagnosis]) -> Listing:
    listing = Listing(Table(["device", "health", "cause", "mend"]), [])
    for each in found:
        rows = [[each.device, "fault" if f.stops_jobs else "note", f.cause, f.mend] for f in each.findings]
        listing.table.rows += rows or [[each.device, "ok", "", ""]]
        findings = [{"stops_jobs": f.stops_jobs, "cause": f.cause, "mend": f.mend} for f in each.findings]
        is_healthy = not any(finding.stops_jobs for finding in each.findings)
        listing.records.append({"device": each.device, "healthy": is_healthy, "findings": findings})
    return listing


def freed_caches(found: Sequence[FreedCache]) -> Listing:
    listing = Listing(Table(["cache", "freed MB", "kept MB", "problem"], numeric=("freed MB", "kept MB")), [])
    for each in found:
        sizes = {name: None if each.problem else getattr(each, name) for name in ("freed_bytes", "kept_bytes")}
        cells = ["0" if size == 0 else number(size and size / 1e6) for size in sizes.values()]
        listing.table.rows.append([each.owner, *cells, each.problem])
        listing.records.append({"cache": each.owner, **sizes, "problem": each.problem or None})
    return listing
