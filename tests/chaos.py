"""A seeded run of many jobs, during which one thing after another breaks and is mended."""

import math
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import pairwise

import psutil

from benchfarm.home import Home
from benchfarm.scheduler.presence import Presence
from benchfarm.spec.errors import FarmError
from benchfarm.store.database import Store
from boards import SmallDisk, damage, wrong_clock
from builders import heavy_model
from support import QUICK, wait_until

_MODEL_MIB = 4


class Chaos:
    def __init__(self, fleet, seed):
        self.fleet, self.farm = fleet, fleet.farm
        self.random = random.Random(seed)
        self.done = Counter()
        self.runs = []
        self.seen = {}
        self._coordinator = threading.Lock()
        self._healthy = {}

    def run(self, agents, jobs, faults):
        fleet, farm = self.fleet, self.farm
        with ExitStack() as cleanup:
            self.disk = cleanup.enter_context(closing(SmallDisk(farm.home, 96)))
            cleanup.callback(farm.run, "down")
            self._healthy = {fleet.add(f"board{n}", disk_mib=48): threading.Lock() for n in range(agents)}
            fleet.up()
            for number in range(2):
                heavy_model(farm.folder / f"model{number}.onnx", _MODEL_MIB, number)
                self._submit(number, math.ceil(jobs / agents / 2))
            self.models = {result.model.sha256 for run in self.runs for result in fleet.results(run)}
            self._strike(faults, jobs)
            documents = [farm.json("watch", run, status=None) for run in self.runs]
            self._note_results()
            self._check([result for document in documents for result in document["results"]], jobs, faults)
        for board in fleet.boards.values():
            wait_until(
                lambda board=board: board.process.poll() is None and not psutil.Process(board.process.pid).children()
            )
            board.kill()
        assert farm.processes() == []

    def _submit(self, number, count, **keys):
        backends = [self.fleet.job(f"job{number}-{n}", run_ms=20) for n in range(count)]
        model, measure = self.farm.folder / f"model{number}.onnx", {**QUICK, "trials": 2 - number}
        self.farm.env["LOGNAME"] = f"user{number}"
        self.runs.append(self.fleet.detach(self.fleet.sweep(*backends, models=model, measure=measure, **keys)))

    def _busy_until(self, board, condition):
        """A device that has run out of jobs is given another."""
        for _ in range(20):
            with suppress(AssertionError):
                return wait_until(condition, 10)
            with self._coordinator:
                self._submit(1, 1, devices=board.name)
        raise AssertionError(f"{board.name} does not work")

    def _strike(self, faults, jobs):
        on_boards = [(kind, moment) for kind in ("kill", "freeze", "cut") for moment in ("in a job", "in a transfer")]
        on_boards += [(kind, "") for kind in ("fill", "damage", "clock")]
        on_coordinator = [
            "ray::Coordinator",
            "raylet/raylet",
            "fill",
            "damage",
            "benchfarm.scheduler.host",
            "gcs_server",
        ]
        kinds = [*on_boards, *on_coordinator]
        plan = (kinds * faults)[:faults]
        self.random.shuffle(plan)
        with ThreadPoolExecutor(4) as pool:
            strikes = []
            for index, kind in enumerate(plan):
                board, length_s = self.random.choice(list(self._healthy)), self.random.choice([1, 3, 11])
                # Spread over the first two thirds of the jobs.
                wait_until(lambda index=index: self._note_results() >= index * jobs * 2 // 3 // faults, 300)
                wait_until(lambda: sum(not each.done() for each in strikes) < 4, 300)
                strike = (self._on_coordinator, kind) if kind in on_coordinator else (self._on_board, board, *kind)
                strikes.append(pool.submit(*strike, length_s))
            for strike in strikes:
                strike.result()

    def _on_board(self, board, kind, moment, length_s):
        begin, end = {
            "kill": (board.kill, board.start),
            "freeze": (board.freeze, board.thaw),
            "cut": (board.wire.cut, board.wire.mend),
            "fill": (board.disk.fill, board.disk.empty),
            "damage": (lambda: list(map(damage, board.cached())), lambda: None),
            "clock": (board.kill, lambda: board.start(**wrong_clock("-45y" if length_s > 1 else "+25y"))),
        }[kind]
        with self._healthy[board]:
            if moment == "in a transfer":
                struck = board.wire.after(_MODEL_MIB << 18, begin)
                for path in board.cached():
                    path.unlink(missing_ok=True)
                self._busy_until(board, struck.is_set)
            else:
                self._busy_until(board, lambda: not moment or psutil.Process(board.process.pid).children())
                begin()
            time.sleep(length_s)
            end()
        self.done[f"{kind} {moment}".strip()] += 1

    def _on_coordinator(self, kind, length_s):
        farm = self.farm
        with self._coordinator:
            if kind == "fill":
                self.disk.fill()
                time.sleep(length_s)
                self.disk.empty()
            elif kind == "damage":  # Only its user has a model, and they have left.
                list(map(damage, (path for path in farm.home.glob("artifacts/*") if path.name not in self.models)))
            else:
                wait_until(lambda: farm.processes(kind))
                victims = [each for each in farm.processes(kind) if kind in " ".join(each.cmdline()[:3])]
                victims[0].kill()
                if kind != "ray::Coordinator":  # What its systemd unit would do.
                    wait_until(lambda: not Presence(Home(farm.home)).is_alive())
                farm.run("up", "-i", farm.folder / "lab.yaml")
        self.done[f"coordinator: {kind}"] += 1

    def _note_results(self):
        """A result that has been seen never changes."""
        time.sleep(0.5)
        with suppress(FarmError, OSError), closing(Store(Home(self.farm.home).database)) as store:
            for result in (result for run in self.runs for result in store.results(run)):
                if result.status != "pending" or result.job in self.seen:
                    assert self.seen.setdefault(result.job, result) == result
        return len(self.seen)

    def _check(self, results, jobs, faults):
        print(dict(self.done), Counter(result["status"] for result in results), f"{len(self.fleet.started())} workers")
        assert sum(self.done.values()) == faults
        assert len({result["job"] for result in results}) == len(results) == len(self.seen) >= jobs
        # Three faults may happen to hit one round. It is then taken for their cause, as it should be.
        failed = [result["error"] for result in results if result["status"] != "ok"]
        assert len(failed) <= 2 and all("failed 3 times" in error["message"] for error in failed), failed
        windows = defaultdict(list)
        for result in (result for result in results if result["status"] == "ok"):
            assert result["latency_ms"]["runs"] == 3 * len(result["windows"]) == (6 if "model0" in result["key"] else 3)
            assert result["reference"] is None or result["outputs"][0]["max_abs_error"] == 0
            windows[result["device"]["name"]] += result["windows"]
        for own in windows.values():
            assert all(earlier[1] <= later[0] for earlier, later in pairwise(sorted(own)))
