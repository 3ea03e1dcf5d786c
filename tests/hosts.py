"""Test hosts: each has namespaces, a real sshd and a throwaway copy of a root folder, and can reach only its peers."""

import base64
import hashlib
import ipaddress
import json
import os
import random
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import textwrap
import zipfile
from contextlib import ExitStack
from pathlib import Path

import psutil
from uv import find_uv_bin

from support import ROOT, require, wait_until

PASSWORD = "it's a $ecret; #1"
# `admin` has sudo, `careful` has it with a password, and `guest` has none.
_ACCOUNTS = f"""
for user in admin careful guest; do
  useradd --create-home --shell /bin/sh --no-log-init -g users $user
  printf '%s:%s\\n' $user {shlex.quote(PASSWORD)} | chpasswd --crypt-method SHA512
done
usermod -p '*' root
printf 'root ALL=(ALL) ALL\\nadmin ALL=(ALL) NOPASSWD: ALL\\ncareful ALL=(ALL) ALL\\nDefaults !fqdn\\n' > /etc/sudoers
# As on a fresh board: no packages, no pip and no venv module.
rm -rf /usr/lib/python3/dist-packages/* /usr/local/lib/python3* /usr/lib/python3*/ensurepip /usr/lib/python3*/venv
"""
_SSHD = """
HostKey /etc/host/ed25519
HostKey /etc/host/ecdsa
AuthorizedKeysFile /etc/host/authorized_keys
UsePAM {pam}
"""
# Everything is written to memory, and so is gone with the namespace.
OVERLAY = """
set -eu
mount -t tmpfs tmpfs {scratch}; cd {scratch}; mkdir upper work root
mount -t overlay overlay -o lowerdir={lower},upperdir=upper,workdir=work root
"""
_ENTER = """
mount --rbind /dev root/dev; mount -t proc proc root/proc; mount -t sysfs sysfs root/sys
for folder in run tmp var/tmp; do mount -t tmpfs tmpfs root/$folder; done
for folder in opt home root usr/local/bin; do mount -t tmpfs -o mode=755 tmpfs root/$folder; done
chmod 755 root/run; mkdir root/run/sshd root/run/old
"""


def require_hosts(*tools):
    needed = ("ip", "unshare", "nsenter", "ssh", "sshd", "sudo", "/usr/bin/python3", *tools)
    has_tools = all(shutil.which(tool, path=f"{os.environ['PATH']}:/usr/sbin") for tool in needed)
    require(sys.platform == "linux" and os.geteuid() == 0 and has_tools, f"root, with {', '.join(needed)}")


def sh(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}: exit status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


def new_key(path, passphrase="", kind="ed25519"):
    """Returns its public line."""
    sh("ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-C", "", "-f", path)
    return Path(f"{path}.pub").read_text()


class Network(ExitStack):
    """A bridge that this machine is on, in the range set aside for benchmarks. It leads nowhere else."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.bridge = f"bf{secrets.token_hex(4)}"
        routes = [route["dst"] for route in json.loads(sh("ip", "-4", "-json", "route")) if route["dst"] != "default"]
        subnets = ipaddress.ip_network("198.18.0.0/15").subnets(new_prefix=26)
        free = [net for net in subnets if not any(net.overlaps(ipaddress.ip_network(route)) for route in routes)]
        self._addresses = random.SystemRandom().choice(free).hosts()
        self.address = self.next_address()
        # A fixed hardware address: a bridge's would change as hosts come and go.
        sh("ip", "link", "add", self.bridge, "address", f"02:{secrets.token_bytes(5).hex(':')}", "type", "bridge")
        self.callback(sh, "ip", "link", "delete", self.bridge)
        sh("ip", "address", "add", f"{self.address}/26", "dev", self.bridge)
        sh("ip", "link", "set", self.bridge, "up")
        self.key = folder / "key"  # Every account of every host accepts it.
        self.public_key = new_key(self.key)

    def next_address(self):
        return str(next(self._addresses))


class BaseHost:
    def __init__(self, network, sshd, pam):
        self.network = network
        self.address = network.next_address()
        self.folder = network.folder / self.address
        (self.folder / "scratch").mkdir(parents=True)
        self.files = self.folder / "host"  # Becomes /etc/host.
        self.files.mkdir()
        self.host_keys = {kind: new_key(self.files / kind, kind=kind) for kind in ("ed25519", "ecdsa")}
        (self.files / "authorized_keys").write_text(network.public_key)
        (self.files / "sshd_config").write_text(_SSHD.format(pam=pam) + sshd)
        (self.files / "accounts").write_text(_ACCOUNTS)

    def init_pid(self):
        raise NotImplementedError

    def run(self, script, **options):
        """As root."""
        env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}
        return sh(
            shutil.which("nsenter"), "--all", f"--target={self.init_pid()}", "sh", "-ec", script, env=env, **options
        )

    def path(self, path):
        return Path(f"/proc/{self.init_pid()}/root{path}")

    def known_hosts_line(self, kind="ed25519", port=22):
        return f"{self.address if port == 22 else f'[{self.address}]:{port}'} {self.host_keys[kind]}"

    def listens(self, port):
        with socket.socket() as probe:
            probe.settimeout(5)
            return probe.connect_ex((self.address, port)) == 0

    def agent_processes(self):
        """Each as its user and its process id."""
        lines = self.run(
            "for p in /proc/[0-9]*; do echo $(stat -c %U $p) ${p#/proc/} $(tr '\\0' ' ' <$p/cmdline); done"
        )
        return [tuple(line.split()[:2]) for line in lines.splitlines() if "benchfarm_agent.cli import main" in line]

    def traces(self):
        """All that an install could have left."""
        folders = "/opt /home /var/tmp /usr/local/bin /etc/systemd/system /var/lib/systemd/linger"
        files = self.run(f"find {folders} -xdev ! -type d -o -name '*benchfarm*' 2>/dev/null || true")
        return {*files.splitlines(), *self.run("cat /etc/passwd /etc/group").splitlines(), *self.agent_processes()}


class Host(BaseHost):
    """This machine's own system, with no systemd. It dies with the tests, when its first process's input closes."""

    def __init__(self, network, sshd="", mounts=(), start="/usr/sbin/sshd -f /etc/host/sshd_config", port=22):
        """`mounts` pairs this machine's paths with where the host sees them."""
        super().__init__(network, f"Port {port}\n{sshd}", pam="no")
        script = OVERLAY.format(scratch=shlex.quote(str(self.folder / "scratch")), lower="/") + _ENTER
        script += f"cp -a {shlex.quote(str(self.files))} root/etc/host\n"
        for source, target in mounts:
            script += f"mkdir -p root{target}; mount --bind -o ro {shlex.quote(str(source))} root{target}\n"
        script += f"""
            cd root; pivot_root . run/old; cd /; umount --lazy /run/old
            sh -e /etc/host/accounts
            echo ready; read _
            ip link set lo up; ip address add {self.address}/26 dev eth0; ip link set eth0 up
            {{ {start}
            }} </dev/null >&2
            read _ || true
        """
        namespaces = ["--net", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child"]
        self._process = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
            start_new_session=True,
        )
        network.callback(self.close)
        assert self._process.stdout.readline() == b"ready\n"
        link = f"bf{secrets.token_hex(4)}"
        sh("ip", "link", "add", link, "type", "veth", "peer", "name", "eth0", "netns", self.init_pid())
        sh("ip", "link", "set", link, "master", network.bridge, "up")
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        wait_until(lambda: self.listens(port))

    def init_pid(self):
        return psutil.Process(self._process.pid).children()[0].pid

    def close(self):
        if self._process.returncode is None:
            self._process.communicate(timeout=60)


class Operator:
    """Someone who runs `farm agent`, with a home folder of their own."""

    def __init__(self, farm, network):
        self.farm = farm
        self.network = network
        self.ssh = farm.folder / "operator/.ssh"
        self.ssh.mkdir(parents=True)
        farm.env.setdefault("UV_CACHE_DIR", sh(find_uv_bin(), "cache", "dir").strip())
        farm.env["HOME"] = str(self.ssh.parent)
        farm.env.pop("SSH_AUTH_SOCK", None)

    def trust(self, *lines):
        with (self.ssh / "known_hosts").open("a") as file:
            file.writelines(lines)

    def device(self, host, user="admin", **settings):
        """An inventory's entry for a host, which is trusted from now on."""
        self.trust(host.known_hosts_line())
        ssh = {"user": user, "key": self.network.key, **settings.pop("ssh", {})}
        return {"host": host.address, "ssh": ssh, "install": ["onnxruntime"], **settings}

    def inventory(self, **devices):
        return self.farm.write({"devices": devices}, "lab.yaml")

    def agent(self, verb, *arguments, status=0, env=None):
        """The outcomes by device."""
        before, self.farm.env = self.farm.env, {**self.farm.env, **(env or {})}
        arguments = ("agent", verb, *arguments, "-i", "lab.yaml", "--format", "json")
        try:
            self.last = self.farm.run(*arguments, status=status, stdin=subprocess.DEVNULL)
        finally:
            self.farm.env = before
        return {outcome["device"]: outcome for outcome in json.loads(self.last.stdout)}

    def use_changed_agent(self, name, ending):
        """From now on `farm` is a later release, in which this text ends the agent's cli.py."""
        package = self.farm.folder / name / "benchfarm_agent"
        shutil.copytree(ROOT / "agent/benchfarm_agent", package)
        with (package / "cli.py").open("a") as file:
            file.write(textwrap.dedent(ending))
        self.farm.env["PYTHONPATH"] = str(package.parent)


def write_wheel(folder, name, version, files, requires=()):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    files = {name.format(info=f"{stem}.dist-info"): text for name, text in files.items()}
    files[f"{stem}.dist-info/METADATA"] = "\n".join(metadata) + "\n"
    files[f"{stem}.dist-info/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    hashes = {name: base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()) for name, text in files.items()}
    lines = (f"{name},sha256={hashes[name].decode().rstrip('=')},{len(files[name].encode())}\n" for name in files)
    files[f"{stem}.dist-info/RECORD"] = "".join(lines) + f"{stem}.dist-info/RECORD,,\n"
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return path


def planted_wheel(folder):
    """The planted backend, as a plug-in that `install` can name."""
    files = {
        "planted_backend.py": (ROOT / "tests/planted/planted_backend.py").read_text(),
        "{info}/entry_points.txt": (ROOT / "tests/planted/planted_backend-1.dist-info/entry_points.txt").read_text(),
    }
    return write_wheel(folder, "planted-backend", "1", files, ["onnxruntime"])
