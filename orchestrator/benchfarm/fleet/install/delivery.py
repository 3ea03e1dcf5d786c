"""Sending a bundle to a board and running its install script."""

import shlex
from collections.abc import Callable
from typing import IO

from benchfarm.fleet.install.bundle import TOP, Bundle
from benchfarm.fleet.install.shell import Shell
from benchfarm.fleet.install.sudo import Sudo
from benchfarm.spec.errors import FarmError

_SILENCE_S = 3600  # Compiling torch on a small board takes minutes.


def deliver(
    shell: Shell, python: str, sudo: Sudo | None, bundle: Bundle, arguments: list[str], notify: Callable[[str], None]
) -> None:
    # The password is the first line of input, and only shell builtins touch it: it shows in no process list.
    as_root = """printf '%s\\n' "$password" | sudo -S -p '' """ if sudo else ""
    steps = [
        "IFS= read -r password",
        "folder=$(mktemp -d /var/tmp/benchfarm.XXXXXX) || exit",  # /tmp is often a small part of the memory.
        """trap 'rm -rf "$folder"' EXIT""",
        "trap 'exit 1' HUP PIPE TERM",
        'tar -xzmf - -C "$folder" || exit',
        f'{as_root}{shlex.quote(python)} -I "$folder/{TOP}/install.py" {shlex.join(arguments)}'
        + (f' --credentials "$folder/{TOP}/credentials"' if bundle.credentials else ""),
    ]

    def feed(stdin: IO[bytes]) -> None:
        stdin.write(f"{sudo.password if sudo else ''}\n".encode())
        bundle.write(stdin)

    def on_line(line: str) -> None:
        if line.startswith("waiting"):
            notify(line.strip())

    done = shell.run("; ".join(steps), feed, on_line, _SILENCE_S)
    if done.status:
        _, mark, reason = f"\n{done.output}".partition("\nerror: ")
        is_full = "No space left" in done.output
        mend = " Free some space in /var/tmp and where the agent goes." if is_full else ""
        raise FarmError((reason.strip() if mark else f"the install script did not finish: {done.last_words}.") + mend)
