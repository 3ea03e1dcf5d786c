"""Running the board's own tools."""

from __future__ import annotations

import subprocess
from typing import Any

_TIMEOUT_S = 600


class SetupError(Exception):
    """Gives the cause, and the mend where one is known."""


def attempt(*command: object, **options: Any) -> tuple[bool, str]:
    """Whether it succeeded, and what it printed."""
    try:
        done = subprocess.run(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_TIMEOUT_S,
            **options,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    said = done.stdout.decode(errors="replace").strip()
    return done.returncode == 0, said or (f"exit status {done.returncode}" if done.returncode else "")


def run(*command: object, **options: Any) -> str:
    succeeded, said = attempt(*command, **options)
    if not succeeded:
        raise SetupError(f"`{' '.join(map(str, command))}` failed: {last_lines(said)}")
    return said


def last_lines(text: str, count: int = 3) -> str:
    return " | ".join(line.strip() for line in text.strip().splitlines()[-count:])
