"""Opening a Fabric connection to a device, through its jump hosts."""

import logging
import os
import shlex
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import fabric
import paramiko

from benchfarm.fleet.install.host_keys import KnownKeys
from benchfarm.fleet.install.login import Login
from benchfarm.fleet.install.passwords import Passwords
from benchfarm.fleet.install.shell import Shell
from benchfarm.fleet.ssh_config import expand_tokens, settings_of
from benchfarm.spec.errors import FarmError
from benchfarm.spec.inventory import DeviceSpec

_TIMEOUT_S = 30
_MAX_HOPS = 8
_logins = threading.Semaphore(8)  # A jump host's sshd starts to drop connections at 10 that have not logged in.
logging.getLogger("paramiko").addHandler(logging.NullHandler())  # Else it prints the tracebacks of what it raises.


@dataclass(frozen=True)
class _Hop:
    destination: str
    user: str | None = None
    port: int | None = None
    jump: str | None = None
    key: str | None = None


@contextmanager
def connect(spec: DeviceSpec, passwords: Passwords) -> Iterator[Shell]:
    assert spec.host
    if spec.ssh.key and not os.access(spec.ssh.key, os.R_OK):
        raise FarmError(f"cannot read the key {spec.ssh.key}. Check `ssh.key`.")
    with ExitStack() as stack:
        with _logins:
            hop = _Hop(spec.host, spec.ssh.user, spec.ssh.port, spec.ssh.jump, spec.ssh.key)
            connection, login = _open(hop, passwords, stack, _MAX_HOPS)
        yield Shell(connection, login.password)


def _open(hop: _Hop, passwords: Passwords, stack: ExitStack, hops_left: int) -> tuple[Any, Login]:
    settings = settings_of(hop.destination, hop.user, hop.port)
    host, port, user = (settings[name][0] for name in ("hostname", "port", "user"))
    jumps = hop.jump or next(iter(settings["proxyjump"]), None)
    gateway, options = None, dict[str, Any]()
    if not hops_left:
        raise FarmError(f"the jump hosts of {host} form a loop. Give the first one `ProxyJump none` in ~/.ssh/config.")
    if jumps and jumps != "none":
        earlier, _, last = jumps.rpartition(",")
        through = replace(hop, destination=f"ssh://{last.removeprefix('ssh://')}", user=None, port=None, jump=earlier)
        gateway, _ = _open(through, passwords, stack, hops_left - 1)
    elif not jumps and settings["proxycommand"]:
        command = expand_tokens(settings["proxycommand"][0], hop.destination, settings)
        options["sock"] = paramiko.ProxyCommand(shlex.join(["sh", "-c", f"exec {command}"]))

    by_hand = ["ssh", *(["-J", hop.jump] if hop.jump else []), *(["-p", str(hop.port)] if hop.port else [])]
    known = KnownKeys(
        settings, shlex.join([*by_hand, f"{hop.user}@{hop.destination}" if hop.user else hop.destination])
    )
    files = [*filter(None, [hop.key]), *(expand_tokens(f, hop.destination, settings) for f in settings["identityfile"])]
    paths = [Path(os.path.expanduser(file)) for file in files]  # noqa: PTH111  (Path's raises on an unknown user)
    login = Login(user, host, paths, settings["identitiesonly"] == ["yes"], passwords)
    options |= {"auth_strategy": login, "transport_factory": known.transport, "banner_timeout": _TIMEOUT_S}
    config = fabric.Config(ssh_config=paramiko.SSHConfig(), lazy=True)
    connection = fabric.Connection(
        host, user, int(port), config, gateway, connect_timeout=_TIMEOUT_S, connect_kwargs=options
    )
    connection.client.set_missing_host_key_policy(known)
    stack.callback(connection.client.close)
    try:
        connection.open()
    except (OSError, EOFError, paramiko.SSHException) as error:
        way = f" from {gateway.host}" if gateway else ""
        raise FarmError(
            f"cannot reach SSH on {host}, port {port}{way}: {getattr(error, 'strerror', None) or error}. "
            "Check that it is on and runs sshd, then `host` and `ssh.port`."
        ) from None
    connection.transport.set_keepalive(_TIMEOUT_S)
    return connection, login
