"""The command line of a bundle's install.py."""

from __future__ import annotations

import argparse
import fcntl
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchfarm_agent.service.host_lock import HostLock, default_lock_path
from benchfarm_agent.setup import survey
from benchfarm_agent.setup.commands import SetupError
from benchfarm_agent.setup.installation import Installation
from benchfarm_agent.setup.layout import Layout
from benchfarm_agent.setup.release import Release


def main(bundle: str) -> None:
    parser = argparse.ArgumentParser(description="Install the benchfarm agent: as root for the system, else for you.")
    verb = parser.add_mutually_exclusive_group()
    verb.add_argument("--credentials", type=Path, metavar="DIR", help="from `farm agent enroll`; needed the first time")
    verb.add_argument("--roll-back", action="store_true", help="go back to the release before this one")
    verb.add_argument("--uninstall", action="store_true", help="remove the agent and all that it keeps")
    parser.add_argument("--port", type=int, help="default: the bundle's")
    arguments = parser.parse_args()

    os.umask(0o022)
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    signal.signal(signal.SIGHUP, lambda *_: None)  # A dropped login must not stop this between two releases.
    try:
        print(_carry_out(Path(bundle), arguments))
    except (SetupError, OSError) as error:
        sys.exit(f"error: {error}")


def _carry_out(bundle: Path, arguments: argparse.Namespace) -> str:
    installs = not (arguments.roll_back or arguments.uninstall)
    written = json.loads((bundle / "release.json").read_bytes()) if installs or not arguments.port else {}
    layout = Layout(arguments.port or written["port"])
    release = Release(**{**written, "port": layout.port}) if installs else None
    if release:
        _check_platform(release)
    # Agents of one host share an account and a unit file, so they are installed one at a time.
    layout.base.parent.mkdir(parents=True, exist_ok=True)
    fcntl.flock(os.open(layout.base.parent, os.O_RDONLY), fcntl.LOCK_EX)
    installation = Installation(layout)
    # Shared, so that no timed round is disturbed or cut short, whichever farm sent it.
    with HostLock(default_lock_path()).hold(exclusive=False, on_wait=_tell_of_wait):
        if arguments.uninstall:
            installation.uninstall()
            return "uninstalled"
        if release is None:
            installation.roll_back()
            return "rolled back"
        changed = installation.install(bundle, release, arguments.credentials or layout.credentials)
    record = layout.record()
    outcome = f"{'installed' if changed else 'unchanged'}: {layout.root} ({record['service']})"
    return "\n".join([outcome, *record["notes"]])


def _tell_of_wait() -> None:
    with suppress(OSError):
        os.write(sys.stdout.fileno(), b"waiting for a benchmark on the board to end\n")


def _check_platform(release: Release) -> None:
    board: Any = survey.survey()
    fits = (board["architecture"], board["python"]) == (release.architecture, release.python)
    if not fits or (board["glibc"] or []) < release.glibc:
        raise SetupError(
            f"this bundle is for {_platform(release.architecture, release.python, release.glibc)}, and this is "
            f"{_platform(board['architecture'], board['python'], board['glibc'])}. Make one with those values."
        )


def _platform(architecture: str, python: list[int], glibc: list[int] | None) -> str:
    library = "glibc {}.{}".format(*glibc) if glibc else "no glibc"
    return f"{architecture} with Python {python[0]}.{python[1]} and {library}"
