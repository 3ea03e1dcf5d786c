"""Agents under a real systemd."""

import pytest

from hosts import PASSWORD, require_hosts
from hosts_special import SystemdHost
from support import ROOT, wait_until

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


def test_the_units_in_deploy_are_valid(host):
    programs = "/opt/benchfarm-coordinator/bin/farm /opt/benchfarm/7461/current/serve"
    host.run(f"for program in {programs}; do install -D /bin/true $program; done")
    units = sorted((ROOT / "deploy").rglob("*.service"))
    assert len(units) == 3
    for unit in units:
        host.path(f"/tmp/{unit.name}").write_text(unit.read_text())
        assert host.run(f"systemd-analyze verify /tmp/{unit.name.replace('@', '@7461')} 2>&1") == ""
