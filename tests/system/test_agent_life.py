"""Installing, repeating, upgrading and removing agents on hosts with a real sshd."""

import json

import pytest

from benchfarm.fleet.enrolments import Enrolments
from builders import tflite_subtraction
from hosts import Host, planted_wheel
from support import QUICK, planted, wait_until


def statuses(outcomes):
    return {name: outcome["status"] for name, outcome in outcomes.items()}


def release_of(host):
    return host.run("readlink /opt/benchfarm/7461/current")


def test_a_fleet_is_installed_swept_mended_and_removed(farm, network, operator):
    one, two, dark = Host(network), Host(network), Host(network)
    two.run("usermod --home \"/home/g u'e\\$t\" --move-home guest; echo 'umask 077; echo hello' > /root/.bashrc")
    operator.inventory(
        one=operator.device(one, install=None, labels=["desk"]),
        twin=operator.device(one, port=7462, labels=["desk"]),
        **{"two; $(reboot)": operator.device(two, "guest", install="tflite")},
        dark=operator.device(dark, ssh={"port": 23}),
        here={"host": "local"},
    )
    untouched = one.traces(), two.traces()

    outcomes = operator.agent("install", status=1)

    assert statuses(outcomes) == dict.fromkeys(["one", "twin", "two; $(reboot)"], "installed") | {"dark": "failed"}
    assert f"cannot reach SSH on {dark.address}, port 23" in outcomes["dark"]["error"]
    assert [sorted(outcome["latency_ms"]) for outcome in outcomes.values()] == [
        ["onnxruntime", "tflite"], ["onnxruntime"], ["tflite"], []
    ]  # fmt: skip
    assert [user for user, _ in one.agent_processes() + two.agent_processes()] == [*["benchfarm-agent"] * 2, "guest"]
    assert "video" in one.run("id -nG benchfarm-agent").split()
    assert one.run("stat -c '%a %U' /opt/benchfarm/7461/credentials/key.pem").split() == ["600", "benchfarm-agent"]
    assert "tflite" in two.run("su guest -c '~/.local/bin/farm-agent probe'")

    tflite_subtraction(farm.folder / "minus.tflite")
    sweep = {"models": ["tiny.onnx", "minus.tflite"], "devices": ["desk", "two*"]}
    results = farm.submit(sweep, "-i", "lab.yaml")["results"]
    assert sorted((r["device"]["name"], r["backend"]["name"]) for r in results if r["status"] == "ok") == [
        ("one", "onnxruntime"), ("one", "tflite"), ("twin", "onnxruntime"), ("two; $(reboot)", "tflite")
    ]  # fmt: skip

    # A repeat restarts nothing, and needs no index.
    running = one.agent_processes()
    no_index = {"UV_OFFLINE": "1", "UV_NO_CACHE": "1"}
    assert statuses(operator.agent("install", "desk", env=no_index)) == {"one": "unchanged", "twin": "unchanged"}
    assert statuses(operator.agent("upgrade", "tw?n")) == {"twin": "unchanged"}
    assert one.agent_processes() == running

    one.run("rm -r /opt/benchfarm/7462/current/runtimes/default/onnxruntime")
    assert statuses(operator.agent("install", "twin")) == {"twin": "repaired"}

    assert statuses(operator.agent("uninstall", "twin", "two*")) == dict.fromkeys(
        ["twin", "two; $(reboot)"], "uninstalled"
    )
    assert Enrolments(farm.home / "keys").names("agent") == ["one"]
    assert one.listens(7461) and "onnxruntime" in one.run("farm-agent probe")
    assert statuses(operator.agent("uninstall", "desk")) == {"one": "uninstalled", "twin": "absent"}
    assert (one.traces(), two.traces()) == untouched


def test_an_upgrade_waits_for_the_running_job(farm, network, operator):
    host = Host(network)
    operator.inventory(board=operator.device(host, install=[planted_wheel(farm.folder).name]))
    farm.run("up", "-i", "lab.yaml")
    assert operator.agent("install")["board"]["latency_ms"]
    before = host.agent_processes()
    # The worker's write to this pipe blocks until the test reads it.
    host.run("mkfifo -m 666 /tmp/gate")
    writes = json.dumps({1: {"/tmp/started": ""}, 2: {"/tmp/gate": ""}})
    sweep = {"models": "tiny.onnx", "backends": [planted("held", writes=writes)], "measure": {**QUICK, "check": False}}
    job = farm.start("submit", farm.write(sweep), "--format", "json")
    wait_until(host.path("/tmp/started").exists)

    operator.use_changed_agent("later", "# A later release.\n")
    upgrade = farm.start("agent", "upgrade", "--format", "json")
    assert any("waiting for the running jobs" in line for line in upgrade.stderr)
    assert host.agent_processes() == before
    host.run("cat /tmp/gate; rm /tmp/gate")

    assert [result["status"] for result in json.loads(farm.finish(job).stdout)["results"]] == ["ok"]
    (outcome,) = json.loads(farm.finish(upgrade).stdout)
    assert outcome["status"] == "upgraded" and outcome["latency_ms"]
    assert len(host.agent_processes()) == 1 and host.agent_processes() != before
    assert "A later release" in host.run("cat /opt/benchfarm/7461/current/agent/benchfarm_agent/cli.py")


CRASHES = """
    def _serve(arguments):
        raise SystemExit("this release is broken")
"""
ONLY_LISTENS = """
    def _serve(arguments):
        import socket
        with socket.create_server(("", 7461)) as server:
            while True:
                server.accept()[0].close()
"""


@pytest.mark.parametrize(
    ("ending", "said"), [(CRASHES, "this release is broken"), (ONLY_LISTENS, "no good")], ids=["crashes", "is mute"]
)
def test_an_upgrade_is_rolled_back_if_the_new_agent(farm, network, operator, ending, said):
    host = Host(network)
    operator.inventory(board=operator.device(host))
    operator.agent("install")
    before = release_of(host)

    operator.use_changed_agent("broken", ending)
    outcome = operator.agent("upgrade", status=1)["board"]

    assert "rolled back" in outcome["error"] and said in outcome["error"]
    assert release_of(host) == before
    assert len(host.run("ls /opt/benchfarm/7461/releases").split()) == 1
    del farm.env["PYTHONPATH"]
    assert farm.submit({"models": "tiny.onnx"}, "-i", "lab.yaml")["results"][0]["status"] == "ok"


def test_a_changed_port_moves_the_agent_and_another_farm_is_refused(farm, network, operator):
    host = Host(network)
    operator.inventory(board=operator.device(host, install=[]))
    assert "no agent to upgrade" in operator.agent("upgrade", status=1)["board"]["error"]
    assert "no benchmark" in operator.agent("install")["board"]["notes"][-1]

    stranger = operator.agent("install", status=1, env={"FARM_HOME": str(farm.folder / "other")})["board"]
    assert (stranger["status"], "belongs to another farm" in stranger["error"]) == ("refused", True)

    operator.inventory(board=operator.device(host, install=[], port=22))
    assert "another program listens on port 22" in operator.agent("install", status=1)["board"]["error"]
    operator.inventory(board=operator.device(host, install=[], port=9000))
    operator.agent("install")
    assert (host.run("ls /opt/benchfarm").split(), host.listens(7461), host.listens(9000)) == (["9000"], False, True)


def test_a_full_disk_leaves_the_board_as_it_was(network, operator):
    small_tmp, small_opt = Host(network), Host(network)
    small_tmp.run("mount -o remount,size=2M /var/tmp")
    small_opt.run("mount -o remount,size=2M /opt")
    operator.inventory(tmp=operator.device(small_tmp), opt=operator.device(small_opt))
    untouched = small_tmp.traces(), small_opt.traces()

    for outcome in operator.agent("install", status=1).values():
        assert "No space left" in outcome["error"] and "Free some space" in outcome["error"]
    assert (small_tmp.traces(), small_opt.traces()) == untouched


def test_a_lab_that_lacks_the_device_says_so(farm, network, operator):
    farm.run("up")
    operator.inventory(board=operator.device(Host(network)))

    outcome = operator.agent("install")["board"]

    assert (outcome["status"], outcome["latency_ms"]) == ("installed", {})
    assert "coordinator lacks this device" in outcome["notes"][-1]
