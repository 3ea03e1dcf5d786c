"""A submit listens on loopback only and tries no outside address, by the record of its system calls."""

import ipaddress
import os
import re
import shutil
import subprocess

import pytest

from builders import tflite_subtraction, torch_models
from support import planted, require

NAMESPACE = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
OPT_OUTS = re.compile(r"RAY_.*|ORT_.*|HF_.*|GRPC_.*|DO_NOT_TRACK|CI|.*TELEMETRY.*|.*_proxy", re.IGNORECASE)


@pytest.fixture
def traced(farm):
    tools = all(map(shutil.which, ("strace", "unshare", "ip")))
    require(tools and subprocess.run([*NAMESPACE, "true"]).returncode == 0, "strace, ip and network namespaces")
    farm.env = {name: value for name, value in farm.env.items() if not OPT_OUTS.fullmatch(name)}
    farm.env["HOME"] = str(farm.folder)  # No settings file opts out either.

    def submit(sweep):
        log = farm.folder / "strace.log"
        calls = "trace=connect,sendto,sendmsg,sendmmsg,listen"
        strace = ["strace", "-f", "--seccomp-bpf", "-yy", "-s", "0", "-e", calls, "-e", "signal=none", "-o", log]
        prefix = [*NAMESPACE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *strace]
        farm.run("submit", farm.write(sweep), "-i", farm.planted_inventory(), prefix=prefix)
        return log.read_text()

    return submit


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def destinations(log):
    pattern = r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"'
    return {(host, int(port)) for port, host in re.findall(pattern, log)}


def outside_attempts(log):
    # A name lookup counts even where the resolver is on loopback.
    return {(host, port) for host, port in destinations(log) if port == 53 or not is_loopback(host)}


def test_a_submit_stays_on_loopback(farm, traced):
    import torch

    models = [tflite_subtraction(farm.folder / "sub.tflite")]
    models += torch_models(farm.folder, "linear", torch.nn.Linear(2, 2), torch.ones(1, 2))
    log = traced({"models": models, "measure": {"trials": 1}})
    # ONNX Runtime first calls home nine seconds after it starts, so its worker has to live that long.
    log += traced({"models": "tiny.onnx", "measure": {"trials": 1, "min_time_s": 12}})

    listeners = re.findall(r"listen\(\d+<(?:TCP|TCPv6):\[\[?(.*?)]?(?::\d+)?]>", log)
    assert len(listeners) >= 4, "the agent, the coordinator and Ray's servers should have been seen"
    assert [host for host in listeners if not is_loopback(host)] == []
    assert destinations(log), "the trace should have seen connections"
    assert outside_attempts(log) == set()


def test_a_planted_attempt_is_seen(traced):
    log = traced({"models": "tiny.onnx", "backends": planted("spy", fault="phone_home"), "measure": {"trials": 1}})

    assert outside_attempts(log) == {("192.0.2.1", 443)}
