"""What the user's SSH settings say about a host. OpenSSH reads them, since Fabric knows no Include."""

import os
import pwd
import re
import shutil
import subprocess
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from benchfarm.spec.errors import FarmError

Settings = dict[str, list[str]]


def real_host(alias: str) -> str:
    """The name or address behind an alias of ~/.ssh/config. Any other name comes back as it is."""
    with suppress(FarmError):
        return settings_of(alias)["hostname"][0]
    return alias


def settings_of(destination: str, user: str | None = None, port: int | None = None) -> Settings:
    """Each option's values, by its name in lower case."""
    if not shutil.which("ssh"):
        raise FarmError("there is no `ssh` here to read ~/.ssh/config. Install OpenSSH's client.")
    command = ["ssh", "-G", "-T", *(["-l", user] if user else []), *(["-p", str(port)] if port else [])]
    # OpenSSH ignores HOME, which containers and CI runners often move.
    account_home, home = _account_home(), Path.home()
    if home != account_home:
        config = home / ".ssh/config"
        command += ["-F", str(config) if config.exists() else os.devnull]
    try:
        done = subprocess.run(
            [*command, "--", destination], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30
        )
    except subprocess.TimeoutExpired:
        raise FarmError(f"`ssh -G {destination}` hangs. Check the Match lines of ~/.ssh/config.") from None
    if done.returncode:
        raise FarmError(f"ssh cannot read its settings for {destination}: {done.stderr.strip()}")
    settings = defaultdict(list)
    for line in done.stdout.splitlines():
        name, _, value = line.partition(" ")
        if name == "userknownhostsfile" and account_home:
            value = value.replace(f"{account_home / '.ssh'}/", f"{home / '.ssh'}/")
        settings[name].append(value)
    return settings


def expand_tokens(text: str, alias: str, settings: Settings) -> str:
    """`ssh -G` leaves these in IdentityFile and ProxyCommand."""
    tokens = {"h": settings["hostname"][0], "p": settings["port"][0], "r": settings["user"][0], "n": alias}
    tokens |= {"d": str(Path.home()), "%": "%"}
    return re.sub(r"%(.)", lambda found: tokens.get(found[1], found[0]), text)


def _account_home() -> Path | None:
    with suppress(KeyError):
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    return None
