"""What an inventory file may hold."""

import os
import shutil
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from benchfarm.spec.document import Document
from benchfarm.spec.errors import BadInput
from benchfarm.spec.fields import Many, Name, PathText, Section, refusal

_Word = Annotated[str, Field(pattern=r"^[^=\x00]+$")]


class DeviceSpec(Section):
    reserved = ("port", "ssh", "install", "tune", "power_meter", "power_cycle")

    host: Annotated[Name, AfterValidator(str.lower)] | None = None
    labels: Annotated[Many[Name] | None, BeforeValidator(lambda labels: labels or None)] = None
    environments: dict[_Word, PathText] = {}
    env: dict[_Word, Annotated[str, Field(pattern=r"^[^\x00]*$")]] = {}
    price: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None

    @model_validator(mode="after")
    def _supported(self) -> "DeviceSpec":
        if self.host not in (None, "local"):
            message = "devices on other hosts are not supported by this version of benchfarm"
            raise refusal(message, "Write `host: local`.", ("host",))
        if "default" in self.environments:
            message = '"default" is the name of the agent\'s own environment'
            raise refusal(message, "Choose another name.", ("environments", "default"))
        return self


class Inventory(Section):
    reserved = ("toolchains",)

    defaults: DeviceSpec = Field(default_factory=DeviceSpec)
    devices: Annotated[dict[Name, Annotated[DeviceSpec, BeforeValidator(lambda v: v or {})]], Field(min_length=1)]


Devices = dict[str, DeviceSpec]


def local_only() -> Devices:
    return {"local": DeviceSpec(host="local")}


def read_inventory(document: Document) -> Devices:
    """Each device with the defaults applied, and its interpreters as absolute paths."""
    inventory = document.validate(Inventory)
    with document.locating():
        defaults = _resolved(inventory.defaults, document, ("defaults",))
        devices = {}
        for name, given in inventory.devices.items():
            own = _resolved(given, document, ("devices", name))
            merged = defaults | own
            for key in ("environments", "env"):
                merged[key] = defaults.get(key, {}) | own.get(key, {})
            merged["labels"] = list(dict.fromkeys(defaults.get("labels", []) + own.get("labels", [])))
            if "host" not in merged:
                raise BadInput(f'device "{name}" has no host', "Add `host: local`.", ("devices", name))
            devices[name] = DeviceSpec(**merged)
    return devices


def _resolved(device: DeviceSpec, document: Document, key: tuple[str, ...]) -> dict[str, Any]:
    values = device.model_dump(exclude_none=True)
    for name, python in device.environments.items():
        # Links are not followed: a virtual environment's python is one.
        found = shutil.which(document.path(python) if "/" in python else python)
        if found is None:
            mend = "Give the path of the environment's bin/python, relative to this file or absolute."
            raise BadInput(f"there is no interpreter at {python}", mend, (*key, "environments", name))
        values["environments"][name] = os.path.abspath(found)  # noqa: PTH100  (also drops "..")
    return values
