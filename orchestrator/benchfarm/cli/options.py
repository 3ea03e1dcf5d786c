"""Options that several commands share."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer


class Format(str, Enum):
    table = "table"
    json = "json"
    csv = "csv"
    markdown = "markdown"
    junit = "junit"
    profile = "profile"
    one_csv = "one-csv"


class ListFormat(str, Enum):
    table = "table"
    json = "json"
    csv = "csv"
    markdown = "markdown"


Texts = list[str] | None
FormatOption = Annotated[Format, typer.Option("--format", case_sensitive=False, help="What to print.")]
ListFormatOption = Annotated[ListFormat, typer.Option("--format", case_sensitive=False, help="What to print.")]
SaveOption = Annotated[Texts, typer.Option(metavar="FORMAT=FILE", help="Also write this. May repeat.")]
InventoryOption = Annotated[Path | None, typer.Option("--inventory", "-i", metavar="FILE", help="The devices.")]
SetOption = Annotated[Texts, typer.Option("--set", metavar="KEY=VALUE", help="Change the sweep: measure.trials=5.")]
OnlyOption = Annotated[Texts, typer.Option(metavar="EXPR", help="Only these jobs: 'model.name == yolo*'.")]
TagOption = Annotated[Texts, typer.Option(metavar="K=V", help="Find the run later as tag:K=V. May repeat.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="List the jobs, and why any cannot run.")]
RunArgument = Annotated[
    str | None, typer.Argument(help="The start of an id, a sweep's name or tag:K=V. Default: your latest.")
]
JobArgument = Annotated[str, typer.Argument(help="A job's id, or its number or key in your latest run.")]
