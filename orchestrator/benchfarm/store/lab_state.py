"""What a coordinator must still know after a restart, besides the runs."""

import time
from typing import NamedTuple

from benchfarm.rpc.coordinator_pb2 import Entry
from benchfarm.store.connection import Connection
from benchfarm_agent.rpc.agent_pb2 import Capabilities


class Booking(NamedTuple):
    user: str
    until_unix_s: float


class LabState:
    def __init__(self, connection: Connection) -> None:
        self._rows = connection.rows

    def add_detached(self, entry: Entry, host_id: str) -> None:
        max_wait_s = entry.max_wait_s if entry.HasField("max_wait_s") else None
        self._rows("REPLACE INTO detached VALUES (?, ?, ?, ?)", entry.run_id, entry.priority, max_wait_s, host_id)

    def remove_detached(self, run_id: str) -> None:
        self._rows("DELETE FROM detached WHERE run_id = ?", run_id)

    def detached(self, host_id: str | None) -> list[Entry]:
        """Those of one host process, or of all."""
        query = "SELECT run_id, priority, max_wait_s FROM detached WHERE host_id = ifnull(?, host_id) ORDER BY rowid"
        return [Entry(run_id=row[0], priority=row[1], max_wait_s=row[2]) for row in self._rows(query, host_id)]

    def book(self, device: str, booking: Booking | None) -> None:
        self._rows("REPLACE INTO reservations VALUES (?, ?, ?)", device, *(booking or Booking("", 0)))

    def bookings(self) -> dict[str, Booking]:
        rows = self._rows("SELECT device, user, until_s FROM reservations WHERE until_s > ?", time.time())
        return {device: Booking(user, until_s) for device, user, until_s in rows}

    def remember(self, device: str, capabilities: Capabilities) -> None:
        self._rows("REPLACE INTO devices VALUES (?, ?)", device, capabilities.SerializeToString())

    def capabilities(self) -> dict[str, Capabilities]:
        return {name: Capabilities.FromString(blob) for name, blob in self._rows("SELECT * FROM devices")}
