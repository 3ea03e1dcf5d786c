"""Agents on boards that the farm never logs in to."""

import json
import shutil
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from hosts import Host, write_wheel


def carry(farm, host, *names):
    for name in names:
        (shutil.copytree if (farm.folder / name).is_dir() else shutil.copy)(
            farm.folder / name, host.path(f"/tmp/{name}")
        )


def test_a_bundle_and_credentials_make_an_agent(farm, network, operator):
    host = Host(network)
    python = host.run("python3 -V").split()[1]
    farm.run("agent", "bundle", "--arch", "x86_64", "--python", python, "--install", "onnx", "--out", "x86.tar.gz")
    farm.run("agent", "bundle", "--arch", "arm64", "--python", "3.10", "--install", "numpy", "--out", "arm.tar.gz")
    farm.run("agent", "enroll", "stick", "--out", "keys")
    carry(farm, host, "x86.tar.gz", "arm.tar.gz", "keys")
    untouched = host.traces()

    def install(arguments):
        return host.run(f"cd /tmp; python3 benchfarm-agent/install.py {arguments} 2>&1 || echo status $?")

    host.run("cd /tmp; tar -xf arm.tar.gz")
    assert "this bundle is for aarch64 with Python 3.10" in install("--credentials keys")
    host.run("cd /tmp; rm -r benchfarm-agent; umask 077; tar --no-same-permissions -xf x86.tar.gz")
    assert "farm agent enroll" in install("")
    assert host.traces() == untouched
    assert install("--credentials keys").startswith("installed")
    assert install("--credentials keys").startswith("unchanged")

    operator.inventory(stick={"host": host.address})
    (result,) = farm.submit({"models": "tiny.onnx"}, "-i", "lab.yaml")["results"]
    assert result["status"] == "ok"
    farm.run("show", result["job"], "--repro", "repro")
    carry(farm, host, "repro")
    assert "failure" not in json.loads(host.run("farm-agent run /tmp/repro"))

    assert "no earlier release" in install("--roll-back")
    assert install("--uninstall") == "uninstalled\n"
    assert host.traces() == untouched


def test_a_devices_bundle_has_its_platform_and_settings(farm, network, operator):
    host = Host(network)
    operator.inventory(board=operator.device(host, port=9000, install="tflite"))

    assert "for x86_64" in farm.run("agent", "bundle", "board", "-i", "lab.yaml").stdout
    farm.run("agent", "enroll", "board", "--out", "keys")
    carry(farm, host, "benchfarm-agent.tar.gz", "keys")
    host.run("cd /tmp; tar -xf benchfarm-agent.tar.gz; python3 benchfarm-agent/install.py --credentials keys")

    assert host.listens(9000)
    (device,) = farm.json("devices", "-i", "lab.yaml")
    assert device["backends"] == ["tflite"]


def test_a_wheel_comes_from_a_url_with_what_the_boards_markers_ask_for(farm):
    requires = ["six; platform_machine == 'aarch64' and python_version < '3.9'", "idna; platform_machine == 'x86_64'"]
    wheel = write_wheel(farm.folder, "vendor-kit", "1", {"vendor_kit.py": ""}, requires)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=farm.folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{wheel.name}"
        farm.run("agent", "bundle", "--arch", "aarch64", "--python", "3.8", "--install", url)
        server.shutdown()

    with tarfile.open(farm.folder / "benchfarm-agent.tar.gz") as archive:
        runtimes = {name.removeprefix("benchfarm-agent/runtimes/default/") for name in archive.getnames()}
    assert {"vendor_kit.py", "six.py"} <= runtimes and "idna" not in runtimes
    assert any(name.startswith("numpy/") and name.endswith("cpython-38-aarch64-linux-gnu.so") for name in runtimes)
