"""`farm agent bundle` and `enroll`, for boards that the farm does not log in to."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchfarm.api.agents import Notify, entries_of, select_remote
from benchfarm.api.fleet import owners_inventory, require_own_farm
from benchfarm.fleet.enrolments import Enrolments
from benchfarm.fleet.install.board import Platform, survey_board
from benchfarm.fleet.install.bundle import Bundle, describe_release
from benchfarm.fleet.install.connection import connect
from benchfarm.fleet.install.entries import read_entries
from benchfarm.fleet.install.parts import gather_parts
from benchfarm.fleet.install.passwords import Passwords
from benchfarm.fleet.install.wheels import NoWheels, Wheelhouse
from benchfarm.home import Home
from benchfarm.spec.errors import BadInput, FarmError
from benchfarm.spec.inventory import DeviceSpec

_ARCHITECTURES = {"arm64": "aarch64", "amd64": "x86_64"}


def stated_platform(architecture: str | None, python: str | None, glibc: str | None) -> Platform | None:
    if not (architecture or python or glibc):
        return None
    if not (architecture and python):
        mend = "Give both, as `uname -m` and `python3 -V` print them on the board: --arch aarch64 --python 3.10."
        raise BadInput("a platform needs --arch and --python", mend)
    platform = Platform(
        architecture=_ARCHITECTURES.get(architecture.lower(), architecture.lower()),
        python=_version(python, "--python"),
        glibc=_version(glibc or "2.31", "--glibc"),
    )
    try:
        platform.check()
    except FarmError as error:
        raise BadInput(str(error)) from None
    return platform


def write_bundle(
    home: Home,
    inventory: Path | None,
    device: str | None,
    platform: Platform | None,
    install: Sequence[str] | None,
    out: Path,
    notify: Notify,
) -> Platform:
    """A device gives its settings and, unless one is stated, its platform."""
    if out.is_dir() or not out.absolute().parent.is_dir():
        raise BadInput(f"cannot write {out}", "Name a file in a folder that exists.", source="--out")
    spec, entries = DeviceSpec(), read_entries(install)
    if device is not None:
        devices = select_remote(owners_inventory(home, inventory), [device])
        if len(devices) > 1:
            raise BadInput(f'"{device}" matches {", ".join(devices)}', "Name one. Its bundle fits all of its kind.")
        ((name, spec),) = devices.items()
        entries = entries if install else entries_of(devices, inventory)[name]
        if platform is None:
            with connect(spec, Passwords()) as shell:
                board = survey_board(shell, spec.python)
            board.check()
            platform = board.platform
    if platform is None:
        raise BadInput("a bundle is for one platform", "Name a device of the inventory, or give --arch and --python.")
    notify(f"gathering wheels for {platform}")
    with tempfile.TemporaryDirectory(prefix="benchfarm-") as scratch:
        try:
            parts, notes = gather_parts(Wheelhouse(Path(scratch)), platform, entries)
        except NoWheels as error:
            raise BadInput(str(error)) from None
        for note in notes:
            notify(note)
        partial = Path(scratch, "bundle")
        with partial.open("wb") as file:
            Bundle(describe_release(None, spec, platform, entries, parts), parts).write(file)
        shutil.move(partial, out)
    return platform


def enroll(home: Home, device: str, out: Path) -> None:
    require_own_farm("enrol a device")
    if not device or (out.exists() and not out.is_dir()):
        raise BadInput(f"cannot enrol {device!r} into {out}", "Give the device's name, and a folder for --out.")
    Enrolments(home.folder("keys")).credentials("agent", device).write(out)


def _version(text: str, option: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d+)\.(\d+)(\.\d+)?", text)):
        raise BadInput(f'"{text}" is not a version', "Write two numbers with a dot between them.", source=option)
    return int(found[1]), int(found[2])
