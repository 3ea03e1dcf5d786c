"""One job in full."""

from collections.abc import Mapping
from typing import Any

from benchfarm.reports.text import Table, number, printable
from benchfarm.spec.result import Result
from benchfarm_agent.rpc.agent_pb2 import Report

_TABULATED = ("inputs", "outputs")


def describe(result: Result) -> str:
    fields = result.model_dump(exclude_none=True, exclude={"axes", "windows"})
    lists = {name: fields.pop(name, None) for name in _TABULATED}
    lines = []
    for name, value in fields.items():
        if isinstance(value, dict):
            lines += [name, *(_line(f"  {key}", inner) for key, inner in value.items() if inner not in ({}, []))]
        elif value != []:
            lines.append(_line(name, value))
    text = printable("\n".join(lines)) + "\n"
    for name, entries in lists.items():
        if entries:
            header = list(dict.fromkeys(key for entry in entries for key in entry))
            rows = [
                [str(entry[key]) if key == "shape" else _text(entry.get(key)) for key in header] for entry in entries
            ]
            text += "\n" + Table([name, *header[1:]], rows).plain()
    return text


def logs(reports: Mapping[str, Report]) -> str:
    return "".join(
        f"--- {name} ---\n{printable(log).rstrip() or '(no output)'}\n"
        for name, report in reports.items()
        for log in report.logs
    )


def _line(name: str, value: Any) -> str:
    return f"{name:26}" + _text(value).replace("\n", "\n" + " " * 26)


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_text(inner)}" for key, inner in value.items())
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return number(value) if value is None or isinstance(value, float) else str(value)
