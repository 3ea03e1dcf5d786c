"""Runs, results and raw observations in SQLite. Every write is one durable transaction."""

import fcntl
import json
import sqlite3
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchfarm.spec.errors import FarmError
from benchfarm.spec.job import RunPlan
from benchfarm.spec.result import Result, RunFacts, now
from benchfarm.spec.sweep import GateSpec
from benchfarm.store.migrations import migrate
from benchfarm_agent.rpc.agent_pb2 import Report


class Store:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._mutex = threading.Lock()
        # SQLite's own time-out does not cover two processes that both switch a new file to WAL.
        with self._explained(), path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._database = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
            self._database.execute("PRAGMA journal_mode = WAL")
            self._database.execute("PRAGMA synchronous = FULL")
            migrate(self._database)

    def close(self) -> None:
        self._database.close()

    def add_run(self, plan: RunPlan) -> None:
        """Does nothing if the run is already there."""
        gates_json = json.dumps([gate.model_dump() for gate in plan.gates])
        jobs = [
            (plan.job_id(position), plan.id, position, job.key, job.error.status if job.error else "pending")
            for position, job in enumerate(plan.jobs)
        ]
        with self._transaction() as database:
            run = (plan.id, plan.name, plan.user, json.dumps(plan.tags), now(), gates_json)
            if database.execute("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?, ?, NULL, ?)", run).rowcount:
                database.execute("INSERT INTO plans VALUES (?, ?)", (plan.id, plan.model_dump_json(exclude_none=True)))
                database.executemany("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, 1, NULL)", jobs)
                _close_if_done(database, plan.id)

    def add_round(self, job_id: str, attempt: int, name: str, report: Report) -> None:
        row = (job_id, attempt, name, _packed(report))
        with self._transaction() as database:
            database.execute("INSERT OR IGNORE INTO rounds VALUES (?, ?, ?, ?)", row)

    def add_reference(self, key: str, report: Report) -> None:
        with self._transaction() as database:
            database.execute("INSERT OR REPLACE INTO reference_cache VALUES (?, ?)", (key, _packed(report)))

    def finish_job(self, run_id: str, result: Result) -> None:
        row = (result.status, result.model_dump_json(), result.job)
        with self._transaction() as database:
            database.execute("UPDATE jobs SET status = ?, result_json = ? WHERE id = ? AND status = 'pending'", row)
            _close_if_done(database, run_id)

    def retry_failed(self, run_id: str) -> None:
        """Start a new attempt at them. The rounds of the old one are kept, and no longer count."""
        # A job that failed in planning has no result of its own, and would only fail again.
        again = "status IN ('failed', 'mismatch') AND result_json IS NOT NULL"
        with self._transaction() as database:
            changes = "status = 'pending', attempt = attempt + 1, result_json = NULL"
            if database.execute(f"UPDATE jobs SET {changes} WHERE run_id = ? AND {again}", (run_id,)).rowcount:
                database.execute("UPDATE runs SET finished_at = NULL WHERE id = ?", (run_id,))

    def plan(self, run_id: str) -> RunPlan:
        return RunPlan.model_validate_json(self._rows("SELECT plan_json FROM plans WHERE run_id = ?", run_id)[0][0])

    def pending(self, run_id: str) -> dict[int, int]:
        """The attempt of each unfinished job, by its position."""
        query = "SELECT position, attempt FROM jobs WHERE run_id = ? AND status = 'pending' ORDER BY position"
        return dict(self._rows(query, run_id))

    def rounds(self, job_id: str) -> dict[str, Report]:
        """Those of the job's latest attempt, by name, in the order in which they ran."""
        query = """SELECT name, report_zlib FROM rounds JOIN jobs ON jobs.id = job_id
                   WHERE job_id = ? AND rounds.attempt = jobs.attempt ORDER BY rounds.rowid"""
        return {name: _unpacked(blob) for name, blob in self._rows(query, job_id)}

    def reference(self, key: str) -> Report | None:
        rows = self._rows("SELECT report_zlib FROM reference_cache WHERE key = ?", key)
        return _unpacked(rows[0][0]) if rows else None

    def runs(self) -> list[tuple[RunFacts, str]]:
        """Each run and its user, newest first."""
        return [(_run_facts(row), row[2]) for row in self._rows("SELECT * FROM runs ORDER BY rowid DESC")]

    def run(self, run_id: str) -> tuple[RunFacts, list[GateSpec]]:
        row = self._rows("SELECT * FROM runs WHERE id = ?", run_id)[0]
        return _run_facts(row), [GateSpec(**gate) for gate in json.loads(row[6])]

    def jobs_by_status(self, run_id: str) -> dict[str, int]:
        return dict(self._rows("SELECT status, count(*) FROM jobs WHERE run_id = ? GROUP BY status", run_id))

    def job_keys(self, run_id: str) -> dict[str, int]:
        return dict(self._rows("SELECT key, position FROM jobs WHERE run_id = ? ORDER BY position", run_id))

    def results(self, run_id: str, position: int | None = None) -> list[Result]:
        query = "SELECT position, result_json FROM jobs WHERE run_id = ?1 AND position = ifnull(?2, position)"
        rows = sorted(self._rows(query, run_id, position))
        plan = self.plan(run_id) if any(text is None for _, text in rows) else None
        return [plan.unmeasured(at) if plan and text is None else Result.model_validate_json(text) for at, text in rows]

    def _rows(self, query: str, *parameters: object) -> list[Any]:
        with self._mutex, self._explained():
            return self._database.execute(query, parameters).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._mutex, self._explained(), self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield self._database

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise FarmError(f"cannot use the store {self._path}: {error}") from error


def _close_if_done(database: sqlite3.Connection, run_id: str) -> None:
    unfinished = "SELECT 1 FROM jobs WHERE run_id = runs.id AND status = 'pending'"
    database.execute(f"UPDATE runs SET finished_at = ? WHERE id = ? AND NOT EXISTS ({unfinished})", (now(), run_id))


def _run_facts(row: Any) -> RunFacts:
    return RunFacts(id=row[0], name=row[1], tags=json.loads(row[3]), started_at=row[4], finished_at=row[5])


def _packed(report: Report) -> bytes:
    return zlib.compress(report.SerializeToString(), 1)


def _unpacked(blob: bytes) -> Report:
    return Report.FromString(zlib.decompress(blob))
