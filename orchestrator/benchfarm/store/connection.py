"""The SQLite file. Every transaction is durable."""

import fcntl
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchfarm.spec.errors import FarmError
from benchfarm.store.migrations import migrate


class Connection:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._mutex = threading.RLock()
        # SQLite's own time-out does not cover two processes that both switch a new file to WAL.
        with self._explained(), path.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._database = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
            self._database.execute("PRAGMA journal_mode = WAL")
            self._database.execute("PRAGMA synchronous = FULL")
            migrate(self._database)

    def close(self) -> None:
        self._database.close()

    def rows(self, query: str, *parameters: object) -> list[Any]:
        with self._mutex, self._explained():
            return self._database.execute(query, parameters).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """One inside another is part of it."""
        with self._mutex, self._explained():
            if self._database.in_transaction:
                yield self._database
                return
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                yield self._database

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise FarmError(f"cannot use the store {self._path}: {error}") from error
