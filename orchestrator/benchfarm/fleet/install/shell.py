"""Running commands on a board."""

import shlex
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import IO, Any

import paramiko

from benchfarm.spec.errors import FarmError


@dataclass(frozen=True)
class Finished:
    status: int
    output: str  # Both streams.

    @property
    def last_words(self) -> str:
        return " | ".join(self.output.strip().splitlines()[-3:]) or f"exit status {self.status}"


class Shell:
    def __init__(self, connection: Any, password: str | None) -> None:
        self._connection = connection
        self.who = f"{connection.user}@{connection.host}"
        self.password = password  # Of the login, if it took one.

    def run(
        self,
        script: str,
        feed: Callable[[IO[bytes]], object] = lambda stdin: None,
        on_line: Callable[[str], None] = lambda line: None,
        silence_s: float = 120,
    ) -> Finished:
        """`script` is one line for sh, whatever the user's own shell is."""
        lines = []
        try:
            # Not Connection.run, which sends its input as text, a byte at a time.
            with closing(self._connection.create_session()) as channel:
                channel.settimeout(silence_s)
                channel.set_combine_stderr(True)
                channel.exec_command(shlex.join(["sh", "-c", script]))
                try:
                    with channel.makefile_stdin("wb") as stdin:
                        feed(stdin)
                except OSError:
                    if not channel.closed:  # Else it stopped reading, and its output says why.
                        raise
                for line in channel.makefile("rb"):
                    lines.append(line.decode(errors="replace"))
                    on_line(lines[-1])
                status = channel.recv_exit_status()
        except TimeoutError:
            raise FarmError(f"{self.who} said nothing for {silence_s:g} s. Check the board, and try again.") from None
        except (OSError, EOFError, paramiko.SSHException) as error:
            raise FarmError(f"the connection to {self.who} broke: {error}. It is safe to try again.") from None
        if status < 0:
            raise FarmError(f"the connection to {self.who} broke. It is safe to try again.")
        return Finished(status, "".join(lines))
