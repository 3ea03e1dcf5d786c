"""Checking a host's key against known_hosts. Fabric, left alone, accepts any."""

import os
import re
import shlex
import subprocess
from typing import Any

import paramiko

from benchfarm.fleet.ssh_config import Settings
from benchfarm.spec.errors import FarmError


class KnownKeys(paramiko.MissingHostKeyPolicy):
    """The client loads no keys of its own, so every key comes here."""

    def __init__(self, settings: Settings, login_command: str) -> None:
        host, port = settings["hostname"][0], settings["port"][0]
        self._name = next(iter(settings["hostkeyalias"]), host if port == "22" else f"[{host}]:{port}")
        self._login_command = login_command
        self._files: dict[tuple[str, str], str] = {}  # By each known key's type and text.
        self._revoked: set[tuple[str, str]] = set()
        for paths in (*settings["userknownhostsfile"], *settings["globalknownhostsfile"]):
            for path in re.split(r" (?=[/~])", paths):
                self._read(os.path.expanduser(path))  # noqa: PTH111  (Path's raises on an unknown user)

    def transport(self, sock: Any, **options: Any) -> paramiko.Transport:
        """Asks first for a type of key that is known, since a host has several."""
        transport = paramiko.Transport(sock, **options)
        known = {kind for kind, _ in self._files}
        offer = transport.get_security_options()
        offer.key_types = sorted(
            offer.key_types, key=lambda kind: re.sub(r"rsa-sha2-\d+", "ssh-rsa", kind) not in known
        )
        return transport

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        shown, entry = f"{key.get_name()} {key.fingerprint}", (key.get_name(), key.get_base64())
        if entry in self._revoked:
            raise FarmError(f"the host key of {self._name} is marked as revoked ({shown}). Give the host a new one.")
        if not self._files:
            raise FarmError(
                f"the host key of {self._name} is not known ({shown}). "
                f"Run `{self._login_command}` once, and accept the key if it is the host's."
            )
        if entry not in self._files:
            forget = shlex.join(["ssh-keygen", "-f", next(iter(self._files.values())), "-R", self._name])
            raise FarmError(
                f"the host key of {self._name} has changed, to {shown}: another machine may be answering. "
                f"If the host was set up anew, run `{forget}`, then `{self._login_command}`."
            )

    def _read(self, path: str) -> None:
        # Unlike paramiko's reader, this knows patterns and markers.
        command = ["ssh-keygen", "-F", self._name, "-f", path]
        for line in subprocess.run(command, capture_output=True, text=True, errors="replace").stdout.splitlines():
            match line.split():
                case ["@revoked", _, kind, text, *_]:
                    self._revoked.add((kind, text))
                case [hosts, kind, text, *_] if not hosts.startswith(("#", "@")):
                    self._files[kind, text] = path
