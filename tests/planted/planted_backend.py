"""A plug-in backend that misbehaves on request. It returns its inputs."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from benchfarm_agent.backends.base import Actual, Backend

__version__ = "1"


def segfault():
    print("about to read address 0", file=sys.stderr)
    ctypes.string_at(0)


def hang():
    print("entering a call that never returns")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.PyDLL(None).sleep(3600)  # PyDLL keeps the GIL, as a careless runtime would.


def orphan_then_die():
    subprocess.Popen(["sleep", "3600"], start_new_session=True)
    if os.fork() == 0:  # This one keeps the worker's pipe open.
        time.sleep(3600)
    os.kill(os.getpid(), signal.SIGKILL)


def fill_cgroup():
    Path(os.environ["PLANTED_CGROUP"], "cgroup.procs").write_text(str(os.getpid()))
    return [b"x" * (1 << 20) for _ in range(2000)]


def phone_home():
    with socket.socket() as connection:
        connection.connect_ex(("192.0.2.1", 443))


def pollute():
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="77")


def fail():
    raise RuntimeError("planted \x1b[2J<b>error</b> | =1+1")


FAULTS = {
    "none": lambda: None,
    "exit": lambda: os._exit(7),
    "too_much": lambda: bytearray(1 << 60),
    "chatter": lambda: print("x" * 3_000_000),
    **{fault.__name__: fault for fault in (segfault, hang, orphan_then_die, fill_cgroup, phone_home, pollute, fail)},
}


class PlantedBackend(Backend):
    formats = ("onnx",)
    modules = {"planted_backend": ("planted-backend",)}
    options = {
        "fault": tuple(FAULTS),
        "at_run": int,  # The run that the fault strikes in, from 1. 0 is the load.
        "while_file": str,  # The fault strikes only while this exists.
        "load_ms": float,
        "run_ms": float,
        "journal": str,  # A file that gets a line for each worker.
        "claim_accelerator": str,
        "claim_threads": int,
        "mode": str,
    }

    def load(self, model_path):
        self.given = self.settings.options
        self.runs = 0
        self._strike()
        time.sleep(self.given.get("load_ms", 0) / 1000)
        if "journal" in self.given:
            facts = {"pid": os.getpid(), "env": dict(os.environ), "path": sys.path, "options": self.given}
            with Path(self.given["journal"]).open("a") as journal:
                print(json.dumps(facts), file=journal)

    def prepare(self, inputs):
        def run():
            self.runs += 1
            self._strike()
            time.sleep(self.given.get("run_ms", 0) / 1000)
            return inputs

        return run

    def outputs(self, returned):
        return list(returned)

    def describe(self):
        print(f"ran {self.runs} times")
        threads = self.given.get("claim_threads", self.settings.threads)
        return Actual("fp32", threads, self.given.get("claim_accelerator", "cpu"))

    def _strike(self):
        if self.runs == self.given.get("at_run", 1) and Path(self.given.get("while_file", "/")).exists():
            FAULTS[self.given.get("fault", "none")]()
