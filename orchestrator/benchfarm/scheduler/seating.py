"""Who uses one device next."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timezone

from benchfarm.store.lab_state import Booking

Tell = Callable[[str], None]


@dataclass
class Tries:
    instance: str | None = None  # The agent process that last had the round.
    faults: int = 0
    breaks: int = 0
    was_sent: bool = False


@dataclass
class Ticket:
    """A run's standing in the queue."""

    run_id: str
    user: str
    priority: int
    keeps_rounds: bool = False  # Set before a fault stops the run, so that resuming collects what was under way.
    local_devices: set[str] = field(default_factory=set)  # As they were when the run was admitted.
    tries: dict[tuple[str, str], Tries] = field(default_factory=dict)  # Of unfinished rounds, by device and id.

    @property
    def share(self) -> tuple[int, str]:
        return self.priority, self.user


@dataclass(eq=False)
class Claim:
    """One run's call on one device."""

    ticket: Ticket
    tell: Tell
    jobs: int = 0
    is_midway: bool = False  # Some of its jobs have had some of their trials.
    last_turn_s: float = 0


class Seating:
    """The highest priority goes first, then the user who has had the least of the device, then the longest wait."""

    def __init__(self, device: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.claims: set[Claim] = set()
        self.holder: Claim | None = None
        self.holds = 0  # Upgrades, which let begun jobs finish and no others start.
        self.is_sealed = False  # They have, and the upgrade has begun.
        self._device = device
        self._clock = clock
        self._booking: Booking | None = None
        self._waiting: dict[Claim, asyncio.Future[None]] = {}
        self._used_s: dict[tuple[int, str], float] = {}
        self._changed = asyncio.Event()

    @property
    def booking(self) -> Booking | None:
        return self._booking if self._booking and self._booking.until_unix_s > time.time() else None

    def book(self, booking: Booking | None) -> None:
        self._booking = booking
        self.settle()

    def let_booking_lapse(self) -> None:
        if self._booking and not self.booking:
            self.book(None)

    def is_open(self, user: str) -> bool:
        return not self.holds and (self.booking is None or self.booking.user == user)

    def join(self, claim: Claim) -> None:
        # A newcomer starts level with the others. Time when they wanted nothing is no credit.
        peers_s = [used_s for (priority, _), used_s in self._used_s.items() if priority == claim.ticket.priority]
        self._used_s.setdefault(claim.ticket.share, min(peers_s, default=0))
        self.claims.add(claim)

    def leave(self, claim: Claim) -> None:
        self.step_aside(claim)
        self.claims.remove(claim)
        if all(other.ticket.share != claim.ticket.share for other in self.claims):
            del self._used_s[claim.ticket.share]

    async def turn(self, claim: Claim) -> None:
        """Give the device up and ask for it again in one step, so that nobody slips in between."""
        self._vacate(claim)
        granted = self._waiting[claim] = asyncio.get_running_loop().create_future()
        try:
            self.settle()
            if not granted.done():
                claim.tell(f"waiting for {self._device}, which {self.occupation()}")
            await granted
        finally:
            self._waiting.pop(claim, None)

    def step_aside(self, claim: Claim) -> None:
        self._vacate(claim)
        self.settle()

    def settle(self) -> None:
        eligible = [claim for claim, granted in self._waiting.items() if not granted.done() and self.admits(claim)]
        if self.holder is None and eligible:
            self.holder = min(eligible, key=lambda c: (-c.ticket.priority, self._used_s[c.ticket.share], c.last_turn_s))
            self.holder.last_turn_s = self._clock()
            self._waiting.pop(self.holder).set_result(None)
        self._changed.set()

    def is_clear_for(self, user: str) -> bool:
        return self.booking is None or self.holder is None or self.holder.ticket.user == user

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def occupation(self) -> str:
        if self.holds:
            return "is being upgraded"
        if booking := self.booking:
            return f"is reserved by {booking.user} until {utc_text(booking.until_unix_s)}"
        return (
            f"is busy with run {self.holder.ticket.run_id} of {self.holder.ticket.user}" if self.holder else "is free"
        )

    def admits(self, claim: Claim) -> bool:
        is_booked_out = self.booking is not None and self.booking.user != claim.ticket.user
        return not (is_booked_out or self.is_sealed) and (claim.is_midway or not self.holds)

    def _vacate(self, claim: Claim) -> None:
        if self.holder is claim:
            self._used_s[claim.ticket.share] += 0 if self.booking else self._clock() - claim.last_turn_s
            self.holder = None


def utc_text(unix_s: float) -> str:
    return f"{datetime.fromtimestamp(unix_s, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
