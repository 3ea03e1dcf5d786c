"""Host keys, and each way to log in. `uninstall` needs a login and little else, so most of these use it."""

import os
import pty
import select
import subprocess

from hosts import PASSWORD, Host, new_key, sh
from support import FARM, wait_until


def errors(outcomes):
    return {name: outcome["error"] for name, outcome in outcomes.items()}


def test_host_keys_are_checked_on_every_hop(network, operator):
    gateway = Host(network)
    board = Host(network, sshd=f"AllowUsers *@{gateway.address}")
    ssh = {"user": "admin", "key": network.key}
    operator.inventory(board={"host": board.address, "ssh": {**ssh, "jump": f"guest@{gateway.address}"}})
    known_hosts = operator.ssh / "known_hosts"
    right = gateway.known_hosts_line(), board.known_hosts_line()
    wrong = f"{gateway.address} {board.host_keys['ed25519']}", f"{board.address} {gateway.host_keys['ed25519']}"

    for lines, host, said, mend in (
        ([right[1]], gateway, "is not known", f"`ssh ssh://guest@{gateway.address}`"),
        ([right[0]], board, "is not known", f"`ssh -J guest@{gateway.address} admin@{board.address}`"),
        ([wrong[0], right[1]], gateway, "has changed", f"ssh-keygen -f {known_hosts} -R {gateway.address}"),
        ([right[0], wrong[1]], board, "has changed", f"ssh-keygen -f {known_hosts} -R {board.address}"),
        ([*right, f"@revoked * {board.host_keys['ed25519']}"], board, "is marked as revoked", "a new one"),
    ):
        known_hosts.write_text("".join(lines))
        error = operator.agent("install", status=1)["board"]["error"]
        assert f"the host key of {host.address} {said}" in error and mend in error
        assert known_hosts.read_text() == "".join(lines)

    # Hashed, and of a type that is not the host's first choice.
    known_hosts.write_text(gateway.known_hosts_line("ecdsa") + right[1])
    sh("ssh-keygen", "-H", "-f", known_hosts)
    assert operator.agent("install")["board"]["latency_ms"]
    operator.inventory(board={"host": board.address, "ssh": ssh})
    assert "refused the login" in operator.agent("uninstall", status=1)["board"]["error"]


def test_ssh_config_gives_aliases_users_ports_keys_and_jumps(network, operator):
    outer = Host(network)
    inner = Host(network, sshd=f"AllowUsers *@{outer.address}")
    board = Host(network, sshd=f"AllowUsers admin@{inner.address}", port=2222)
    (operator.ssh / "config").write_text("Include lab/*.conf\n")
    (operator.ssh / "lab").mkdir()
    (operator.ssh / "lab/hosts.conf").write_text(f"""
        Host pi
          HostName {board.address}
          Port 2222
          User admin
          ProxyJump outer,inner
        Host outer
          HostName {outer.address}
          HostKeyAlias front-door
        Host inner
          HostName {inner.address}
        Host piped
          HostName {inner.address}
          ProxyCommand ssh -F ~/.ssh/config -W %h:%p outer
        Host circle
          ProxyJump circle
        Host *
          User guest
          IdentityFile {network.key}
          UserKnownHostsFile {operator.ssh}/lab/keys
    """)
    keys = f"front-door {outer.host_keys['ed25519']}", inner.known_hosts_line(), board.known_hosts_line(port=2222)
    (operator.ssh / "lab/keys").write_text("".join(keys))
    operator.inventory(pi={"host": "pi", "install": "onnxruntime"}, piped={"host": "piped"}, circle={"host": "circle"})

    assert operator.agent("install", "pi")["pi"]["latency_ms"]
    assert operator.agent("uninstall", "piped")["piped"]["status"] == "absent"
    assert "loop" in operator.agent("uninstall", "circle", status=1)["circle"]["error"]


def test_passphrases_and_ssh_agent(farm, network, operator):
    host = Host(network, sshd="PasswordAuthentication no\nKbdInteractiveAuthentication no")
    locked, plain = farm.folder / "locked", farm.folder / "plain"
    host.path("/etc/host/authorized_keys").write_text(new_key(locked, "open sesame") + new_key(plain, kind="rsa"))
    operator.inventory(
        locked=operator.device(host, ssh={"key": locked}),
        keyless=operator.device(host, port=1, ssh={"key": None}),
        missing=operator.device(host, port=2, ssh={"key": "nowhere"}),
    )

    found = errors(operator.agent("uninstall", status=1))
    assert "it needs FARM_SSH_PASSPHRASE" in found["locked"]
    assert "tried: nothing" in found["keyless"] and "FARM_SSH_PASSWORD" not in found["keyless"]
    assert f"cannot read the key {farm.folder}/nowhere" in found["missing"]
    wrong = operator.agent("uninstall", "locked", status=1, env={"FARM_SSH_PASSPHRASE": "open barley"})
    assert "wrong passphrase" in wrong["locked"]["error"]
    operator.agent("uninstall", "locked", env={"FARM_SSH_PASSPHRASE": "open sesame"})

    socket = network.folder / "agent"
    env = {"SSH_AUTH_SOCK": str(socket)}
    agent = subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL)
    network.callback(agent.wait)
    network.callback(agent.terminate)
    wait_until(socket.exists)
    sh("ssh-add", plain, env={**os.environ, **env})
    operator.agent("uninstall", "keyless", "locked", env=env)


def test_passwords_come_from_the_environment_and_are_kept_nowhere(farm, network, operator):
    host = Host(network)
    by_key = operator.device(host, "careful", port=7462, install=[])
    guest = operator.device(host, "guest", port=7463, install=[])
    operator.inventory(by_password=operator.device(host, "careful", ssh={"key": None}), by_key=by_key, guest=guest)

    assert "FARM_SSH_PASSWORD" in operator.agent("install", "by_password", status=1)["by_password"]["error"]
    wrong = errors(
        operator.agent("install", "by_*", status=1, env={"FARM_SSH_PASSWORD": "x", "FARM_SUDO_PASSWORD": "x"})
    )
    assert "tried: a password" in wrong["by_password"] and "sudo refused the password" in wrong["by_key"]

    # The login's password serves for sudo too.
    assert operator.agent("install", "by_password", env={"FARM_SSH_PASSWORD": PASSWORD})["by_password"]["latency_ms"]
    printed = operator.last.stdout + operator.last.stderr
    outcomes = operator.agent("install", "by_key", "guest", env={"FARM_SUDO_PASSWORD": PASSWORD})

    assert "may not use sudo" in outcomes["guest"]["notes"][0]
    assert sorted(user for user, _ in host.agent_processes()) == ["benchfarm-agent", "benchfarm-agent", "guest"]
    assert "ecret" not in printed + operator.last.stdout + operator.last.stderr
    assert not [path for path in farm.home.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]
    assert "ecret; #1" not in host.run(
        "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline /opt/benchfarm/*/agent.log || true"
    )
    assert "root installed this agent" in operator.agent("uninstall", "by_key", status=1)["by_key"]["error"]


def test_passwords_are_asked_for_at_a_terminal(farm, network, operator):
    one, two = Host(network), Host(network)
    operator.inventory(
        one=operator.device(one, "careful", install=[]), two=operator.device(two, ssh={"key": None}, install=[])
    )
    ours, theirs = pty.openpty()
    network.callback(os.close, ours)
    command = ["setsid", "--ctty", FARM, "agent", "install", "-i", "lab.yaml"]
    process = subprocess.Popen(command, cwd=farm.folder, env=farm.env, stdin=theirs, stdout=theirs, stderr=theirs)
    network.callback(process.kill)
    network.callback(os.close, theirs)
    screen, answered = "", 0

    def has_ended():
        nonlocal screen, answered
        while select.select([ours], [], [], 0)[0]:
            screen += os.read(ours, 4096).decode()
        if screen.count("password of") > answered and screen.endswith(": "):
            answered += os.write(ours, f"{PASSWORD}\n".encode()) > 0
        return process.poll() is not None

    wait_until(has_ended, timeout_s=240)

    assert process.returncode == 0, screen
    assert f"sudo password of careful@{one.address}" in screen and f"SSH password of admin@{two.address}" in screen
    assert "ecret" not in screen
    assert [user for user, _ in one.agent_processes() + two.agent_processes()] == ["benchfarm-agent"] * 2
