"""Running an inventory's `power_cycle` command."""

import asyncio
import logging
import math
import subprocess
import time

_log = logging.getLogger(__name__)
_COMMAND_WITHIN_S = 60
_AGAIN_AFTER_S = 600  # A board must get the time to boot, and to check its disk.


class PowerSwitch:
    def __init__(self, device: str) -> None:
        self.problem: str | None = None
        self._device = device
        self._cycled_s = -math.inf

    def is_due(self) -> bool:
        return time.monotonic() - self._cycled_s > _AGAIN_AFTER_S

    def rearm(self) -> None:
        self._cycled_s = -math.inf

    async def cycle(self, command: list[str]) -> None:
        _log.warning('power-cycling "%s"', self._device)
        self._cycled_s = time.monotonic()
        self.problem = await asyncio.to_thread(_problem_of, command)
        if self.problem:
            _log.error('cannot power-cycle "%s": %s', self._device, self.problem)


def _problem_of(command: list[str]) -> str | None:
    """It names only the program, since the arguments may hold a password."""
    try:
        status = subprocess.run(command, stdin=subprocess.DEVNULL, timeout=_COMMAND_WITHIN_S).returncode
    except subprocess.TimeoutExpired:
        return f"{command[0]} did not end in {_COMMAND_WITHIN_S} s"
    except OSError as error:
        return f"{command[0]} does not start: {error.strerror}"
    return f"{command[0]} exited with status {status}" if status else None
