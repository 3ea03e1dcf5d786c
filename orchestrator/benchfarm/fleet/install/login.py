"""Proving who we are to one host: first what needs no question, then passphrases, then a password."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from paramiko.pkey import UnknownKeyType

from benchfarm.fleet.install.passwords import Passwords
from benchfarm.spec.errors import FarmError


class Login:
    """Paramiko's own sequence cannot ask only when needed, and tries a password as every key's passphrase."""

    def __init__(self, user: str, host: str, files: Sequence[Path], only_files: bool, passwords: Passwords) -> None:
        self._user = user
        self._who = f"{user}@{host}"
        self._files = [path for path in dict.fromkeys(files) if os.path.isfile(path)]  # noqa: PTH113  (never raises)
        self._only_files = only_files
        self._passwords = passwords
        self._tried: list[str] = []
        self.password: str | None = None  # The one that worked.

    def authenticate(self, transport: paramiko.Transport) -> None:
        try:
            transport.auth_none(self._user)
            methods = []
        except paramiko.BadAuthenticationType as refusal:
            methods = refusal.allowed_types
        if "publickey" in methods:
            with closing(paramiko.Agent()) as agent:
                for name, key in self._keys(agent):
                    with suppress(paramiko.SSHException):
                        methods = transport.auth_publickey(self._user, key) or methods
                    self._tried.append(name)
                    if transport.is_authenticated() or not transport.is_active() or "publickey" not in methods:
                        break
        takes_password = bool({"password", "keyboard-interactive"}.intersection(methods))
        if takes_password and transport.is_active() and not transport.is_authenticated():
            self._send_password(transport)
        if not transport.is_authenticated():
            mend = ", or give the password in FARM_SSH_PASSWORD or at a terminal" if takes_password else ""
            raise FarmError(
                f"{self._who} refused the login; tried: {', '.join(self._tried) or 'nothing'}. "
                f"Check `ssh.user`, and name a key that it accepts in `ssh.key`{mend}."
            )

    def _send_password(self, transport: paramiko.Transport) -> None:
        if password := self._passwords.get("FARM_SSH_PASSWORD", f"SSH password of {self._who}"):
            self._tried.append("a password")
            with suppress(paramiko.SSHException):
                transport.auth_password(self._user, password)
                self.password = password

    def _keys(self, agent: paramiko.Agent) -> Iterator[tuple[str, paramiko.PKey]]:
        locked = []
        in_agent = {key.get_base64(): key for key in agent.get_keys()}
        for path in self._files:
            if (public := _public_half(path)) in in_agent:
                yield f"{path} in ssh-agent", in_agent.pop(public)
                continue
            try:
                yield str(path), paramiko.PKey.from_path(path)
            except TypeError:  # How cryptography says that it is encrypted.
                locked.append(path)
            except (ValueError, OSError, paramiko.SSHException, UnknownKeyType, UnsupportedAlgorithm):
                self._tried.append(f"not {path} (unreadable as a private key)")
        if not self._only_files:
            yield from (("a key in ssh-agent", key) for key in in_agent.values())
        for path in locked:
            passphrase = self._passwords.get("FARM_SSH_PASSPHRASE", f"Passphrase of {path}")
            try:
                yield str(path), paramiko.PKey.from_path(path, (passphrase or "").encode())  # type: ignore[arg-type]
            except (TypeError, ValueError, paramiko.SSHException):
                reason = "wrong passphrase" if passphrase else "it needs FARM_SSH_PASSPHRASE, ssh-agent or a terminal"
                self._tried.append(f"not {path} ({reason})")


def _public_half(path: Path) -> str:
    with suppress(OSError, IndexError, ValueError):
        return Path(f"{str(path).removesuffix('.pub')}.pub").read_text().split()[1]
    return ""
