"""Whether a login can act as root."""

from dataclasses import dataclass, field

from benchfarm.fleet.install.passwords import Passwords
from benchfarm.fleet.install.shell import Finished, Shell
from benchfarm.spec.errors import FarmError


@dataclass(frozen=True)
class Sudo:
    password: str = field(default="", repr=False)


@dataclass(frozen=True)
class NoSudo:
    reason: str


def find_sudo(shell: Shell, passwords: Passwords) -> Sudo | NoSudo:
    answer = shell.run("LC_ALL=C sudo -n true")
    if answer.status == 0:
        return Sudo()
    if "password is required" not in answer.output:
        return NoSudo("the host has no sudo" if answer.status == 127 else f"sudo refuses: {answer.last_words}")
    # The login's own password is the likely one, and goes to nobody new.
    password = passwords.given["FARM_SUDO_PASSWORD"] or shell.password
    answer = _try(shell, password) if password else answer
    if _is_wrong(answer) and not passwords.given["FARM_SUDO_PASSWORD"]:
        password = passwords.get("FARM_SUDO_PASSWORD", f"sudo password of {shell.who}")
        if not password:
            return NoSudo("sudo needs a password, from FARM_SUDO_PASSWORD or a terminal")
        answer = _try(shell, password)
    if _is_wrong(answer):
        raise FarmError(f"sudo refused the password of {shell.who}. Check FARM_SUDO_PASSWORD, or type it again.")
    return Sudo(password or "") if answer.status == 0 else NoSudo(f"{shell.who} may not use sudo")


def _try(shell: Shell, password: str) -> Finished:
    return shell.run("LC_ALL=C sudo -S -p '' true", lambda stdin: stdin.write(f"{password}\n".encode()))


def _is_wrong(answer: Finished) -> bool:
    return answer.status != 0 and any(
        words in answer.output for words in ("password is required", "incorrect password")
    )
