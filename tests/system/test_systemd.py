"""Agents under a real systemd."""

import sys
from pathlib import Path

import psutil
import pytest

from hosts import PASSWORD, require_hosts
from hosts_special import SystemdHost
from support import ROOT, wait_until

COORDINATOR_UNIT = ROOT / "deploy/benchfarm-coordinator.service"
pytestmark = pytest.mark.timeout(900)  # The first makes a Debian root.


@pytest.fixture
def host(network):
    require_hosts("debootstrap", "systemd-nspawn")
    return SystemdHost(network)


@pytest.mark.parametrize(
    ("login", "service", "user"), [("careful", "system unit", "benchfarm-agent"), ("guest", "user unit", "guest")]
)
def test_the_agent_comes_back_after_a_kill_and_a_reboot(farm, operator, host, login, service, user):
    farm.env["FARM_SUDO_PASSWORD"] = PASSWORD
    host.run('usermod --home "/home/g u\'e%st" --move-home guest')
    operator.inventory(board=operator.device(host, login))
    untouched = host.traces()

    outcome = operator.agent("install")["board"]

    assert (outcome["service"], list(outcome["latency_ms"])) == (service, ["onnxruntime"])
    ((owner, pid),) = host.agent_processes()
    assert owner == user
    assert host.run(f"stat -c %i /proc/{pid}/root/tmp/benchfarm.lock") == host.run("stat -c %i /tmp/benchfarm.lock")
    host.run(f"kill -KILL {pid}")
    wait_until(lambda: host.agent_processes() not in ([], [(owner, pid)]))

    operator.use_changed_agent("broken", "def _serve(arguments): raise SystemExit('this release is broken')\n")
    error = operator.agent("upgrade", status=1)["board"]["error"]
    assert "rolled back" in error and (login == "guest" or "this release is broken" in error)
    del farm.env["PYTHONPATH"]

    host.reboot()

    wait_until(lambda: host.listens(7461))
    assert host.run("loginctl list-sessions --no-legend") == ""
    assert farm.submit({"models": "tiny.onnx"}, "-i", "lab.yaml")["results"][0]["status"] == "ok"
    operator.agent("uninstall")
    assert host.traces() == untouched


def test_a_user_who_may_not_linger_is_told_and_gets_a_unit_later(operator, host):
    host.run("systemctl mask --now polkit")
    operator.inventory(board=operator.device(host, "guest", install=[]))

    outcome = operator.agent("install")["board"]

    assert outcome["service"] == "detached"
    (mend,) = (note.split("`")[1] for note in outcome["notes"] if "will not survive a reboot" in note)
    host.run(mend)
    assert operator.agent("install")["board"]["service"] == "user unit"
    assert len(host.agent_processes()) == 1


def test_the_coordinators_unit_serves_a_user_after_a_reboot(farm, network):
    require_hosts("debootstrap", "systemd-nspawn")
    ours = {sys.prefix, sys.base_prefix, ROOT, Path(psutil.__file__).parent.parent} - {"/usr"}
    host = SystemdHost(network, mounts=ours)
    host.path("/etc/systemd/system/benchfarm-coordinator.service").write_text(COORDINATOR_UNIT.read_text())
    host.run(f"""
        chmod 755 /root; ln -s {sys.prefix} /opt/benchfarm-coordinator
        useradd --system --home-dir /var/lib/benchfarm benchfarm
        mkdir /etc/benchfarm; echo 'devices: {{desk: {{host: local}}}}' > /etc/benchfarm/inventory.yaml
        systemctl enable --now benchfarm-coordinator
    """)
    wait_until(lambda: host.listens(7460), timeout_s=180)
    owner = "sudo -u benchfarm env FARM_HOME=/var/lib/benchfarm /opt/benchfarm-coordinator/bin/farm"
    credentials = host.run(f"cd /; {owner} user enroll ada --out /tmp/ada >&2; cat /tmp/ada")
    stopped = host.run("systemctl stop benchfarm-coordinator; systemctl show -p Result benchfarm-coordinator")
    assert stopped == "Result=success\n"

    host.reboot()

    wait_until(lambda: host.listens(7460), timeout_s=180)
    farm.env |= {"FARM_ADDRESS": f"{host.address}:7460", "FARM_CREDENTIALS": str(farm.write(credentials, "ada"))}
    (result,) = farm.submit({"models": "tiny.onnx"})["results"]
    assert (result["device"]["name"], result["status"]) == ("desk", "ok")
