"""Passwords and passphrases, from the environment or the terminal. They stay in this process's memory."""

import getpass
import os
import sys
import termios
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Variable = Literal["FARM_SSH_PASSWORD", "FARM_SSH_PASSPHRASE", "FARM_SUDO_PASSWORD"]
_VARIABLES: tuple[Variable, ...] = ("FARM_SSH_PASSWORD", "FARM_SSH_PASSPHRASE", "FARM_SUDO_PASSWORD")


class Passwords:
    def __init__(self) -> None:
        # Taken out, or the coordinator that we start would hold them for as long as it lives.
        self.given = {variable: os.environ.pop(variable, None) for variable in _VARIABLES}
        self.terminal = threading.Lock()  # Whoever prints holds it, so that no line lands in a prompt.
        self._typed: dict[str, str | None] = {}
        self._latest: dict[Variable, str] = {}

    def get(self, variable: Variable, prompt: str) -> str | None:
        """None if there is nobody to ask, or the answer is empty. Each prompt is shown once."""
        if self.given[variable] or not os.isatty(0):
            return self.given[variable] or None
        with self.terminal:
            if prompt not in self._typed:
                # One host's password goes to another only when the user says so.
                latest = self._latest.get(variable)
                try:
                    answer = getpass.getpass(f"{prompt}{' (Enter: the same again)' if latest else ''}: ") or latest
                except EOFError:
                    answer = None
                self._typed[prompt] = answer or None
                if answer:
                    self._latest[variable] = answer
            return self._typed[prompt]


@contextmanager
def terminal_restored() -> Iterator[None]:
    """Ctrl-C reaches the main thread, so a prompt in another would leave the echo off."""
    before = termios.tcgetattr(sys.stdin) if os.isatty(0) else None
    try:
        yield
    except KeyboardInterrupt:
        if before:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
        raise
