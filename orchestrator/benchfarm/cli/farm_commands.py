"""Commands about the farm itself."""

import json
import sys
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from benchfarm.cli import options as o
from benchfarm.cli.output import Output

if TYPE_CHECKING:
    from benchfarm.rpc.coordinator_pb2 import Device


class SchemaName(str, Enum):
    sweep = "sweep"
    inventory = "inventory"
    run = "run"


def up(
    inventory: o.InventoryOption = None,
    foreground: Annotated[bool, typer.Option("--foreground", help="Stay, until Ctrl-C or SIGTERM.")] = False,
) -> None:
    """Start a coordinator that stays, for later commands to use."""
    from benchfarm.api.request import load_inventory

    wanted = load_inventory(inventory)
    from benchfarm.api import lab
    from benchfarm.home import Home

    def on_ready(found: list["Device"]) -> None:
        _tell(f"the coordinator is up, with {', '.join(device.name for device in found)}; `farm down` stops it")

    lab.up(Home.of_user(), wanted, foreground, _tell, on_ready)


def down() -> None:
    """Stop the coordinator. Unfinished runs can be resumed."""
    from benchfarm.api import lab
    from benchfarm.home import Home

    _tell("the coordinator has stopped" if lab.down(Home.of_user()) else "no coordinator is up")


def devices(
    inventory: o.InventoryOption = None, format_: o.ListFormatOption = o.ListFormat.table, save: o.SaveOption = None
) -> None:
    """List the devices."""
    from benchfarm.reports import listings

    Output(format_, save).listing(listings.devices(_devices(inventory)))


def backends(
    inventory: o.InventoryOption = None, format_: o.ListFormatOption = o.ListFormat.table, save: o.SaveOption = None
) -> None:
    """List what each device can run, and how to get the rest."""
    from benchfarm.reports import listings

    Output(format_, save).listing(listings.backends(_devices(inventory)))


def schema(name: SchemaName) -> None:
    """Print a JSON Schema, for editors and scripts."""
    from benchfarm.spec.inventory import Inventory
    from benchfarm.spec.result import RunDocument
    from benchfarm.spec.sweep import Sweep

    if name is SchemaName.run:
        found = RunDocument.model_json_schema(mode="serialization")
    else:
        found = (Sweep if name is SchemaName.sweep else Inventory).model_json_schema()
    print(json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **found}, indent=2))


def _devices(inventory: Path | None) -> list["Device"]:
    from benchfarm.api.planning import find_devices
    from benchfarm.api.request import load_inventory
    from benchfarm.home import Home

    return find_devices(Home.of_user(), load_inventory(inventory), _tell)[1]


def _tell(text: str) -> None:
    from benchfarm.reports.text import one_line

    print(one_line(text), file=sys.stderr, flush=True)
