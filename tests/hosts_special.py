"""Hosts that need a Debian root of their own: a real systemd, and other processors under qemu."""

import secrets
import shlex
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from hosts import OVERLAY, BaseHost, Host, sh
from hosts_roots import foreign_python_root, systemd_root
from support import require, wait_until

_BOOT = """
[Unit]
DefaultDependencies=no
Before=sysinit.target
[Service]
Type=oneshot
ExecStart=ip address add {address}/26 dev host0
ExecStart=ip link set host0 up
[Install]
WantedBy=sysinit.target
"""
# qemu passes on this machine's, in which the runtimes would find no Arm core.
_ARM_CPU = """processor\t: {}
BogoMIPS\t: 108.00
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3

"""
# A user namespace has a binfmt_misc of its own (Linux 6.7), so this machine's stays as it is.
_ARM_START = """
mount --bind /etc/host/cpuinfo /proc/cpuinfo
echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start
ln -s /opt/arm/lib/aarch64-linux-gnu/ld-linux-aarch64.so.1 /lib/
mkdir -p /usr/lib/aarch64-linux-gnu
cp -as --remove-destination /opt/arm/lib/aarch64-linux-gnu/*.so* /opt/arm/usr/lib/aarch64-linux-gnu/*.so* \\
  /usr/lib/aarch64-linux-gnu/ 2>/dev/null || true
ln -s /opt/arm/usr/bin/python3 /usr/local/bin/
mkfifo /run/unshared /run/mapped
unshare --user --mount sh -c 'echo > /run/unshared; read _ < /run/mapped; exec sh -ec "
  mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
  cat /usr/lib/binfmt.d/qemu-aarch64.conf > /proc/sys/fs/binfmt_misc/register
  /usr/sbin/sshd -f /etc/host/sshd_config"' &
read _ < /run/unshared
for map in uid_map gid_map; do echo 0 0 65536 > /proc/$!/$map; done
echo > /run/mapped; wait $!
"""


def aarch64_host(network):
    """Its python3 is Debian's for arm64."""
    cpuinfo = shlex.quote("".join(map(_ARM_CPU.format, range(psutil.cpu_count()))))
    start = f"printf %s {cpuinfo} > /etc/host/cpuinfo\n{_ARM_START}"
    return Host(network, mounts=[(foreign_python_root("arm64"), "/opt/arm")], start=start)


def armhf_host(network):
    """Its python3 is Debian's for 32-bit ARM."""
    host = Host(network, mounts=[(foreign_python_root("armhf"), "/opt/arm")])
    python = host.path("/usr/local/bin/python3")
    python.write_text('#!/bin/sh\nexec qemu-arm-static -L /opt/arm /opt/arm/usr/bin/python3 "$@"\n')
    python.chmod(0o755)
    return host


class SystemdHost(BaseHost):
    """Debian, booted by systemd-nspawn. Its files outlast a reboot, and nothing else does."""

    def __init__(self, network, mounts=()):
        """It sees this machine's `mounts` at their own paths."""
        super().__init__(network, "", pam="yes")
        (self.files / "address.service").write_text(_BOOT.format(address=self.address))
        name = f"bf{secrets.token_hex(4)}"
        # Cgroups of its own, since this machine may have no systemd to make them.
        own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        trees = {"systemd": own.get("name=systemd"), "unified": own.get("")} if len(own) > 1 else {"": own[""]}
        self._cgroups = [Path(f"/sys/fs/cgroup/{tree}{path}", name) for tree, path in trees.items() if path]
        script = OVERLAY.format(scratch=shlex.quote(str(self.folder / "scratch")), lower=systemd_root())
        script += f"""
            for cgroup in {shlex.join(map(str, self._cgroups))}; do mkdir $cgroup; echo $$ > $cgroup/cgroup.procs; done
            mount -t tmpfs tmpfs /run
            cp -a {shlex.quote(str(self.files))} root/etc/host
            cp root/etc/host/sshd_config root/etc/ssh/
            chroot root sh -e /etc/host/accounts
            systemctl --quiet --root=root enable /etc/host/address.service
            status=133  # How nspawn reports a reboot.
            while [ $status = 133 ]; do
              status=0
              setpriv --pdeathsig TERM systemd-nspawn --quiet --boot --directory=root --machine={name} --register=no \\
                --keep-unit --network-bridge={network.bridge} --resolv-conf=off --link-journal=no --console=passive \\
                --kill-signal=SIGKILL {shlex.join(f"--bind-ro={path}" for path in mounts)} || status=$?
            done
        """
        with (self.folder / "console.log").open("w") as console:
            command = ["setpriv", "--pdeathsig", "KILL", "unshare", "--mount", "bash", "-c", script]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=console)
        network.callback(self.close)
        self._await_boot()

    def init_pid(self):
        with suppress(psutil.Error):
            for nspawn in psutil.Process(self._process.pid).children():
                return next((child.pid for child in nspawn.children() if child.name() == "systemd"), None)
        return None

    def reboot(self):
        before = self.init_pid()
        psutil.Process(before).send_signal(signal.SIGRTMIN + 5)  # What `systemctl reboot` starts.
        wait_until(lambda: self.init_pid() not in (None, before), timeout_s=180)
        self._await_boot()

    def close(self):
        if self._process.poll() is None:
            if pid := self.init_pid():
                psutil.Process(pid).kill()
            self._process.wait(timeout=60)
        for cgroup in filter(Path.exists, self._cgroups):
            sh("find", cgroup, "-depth", "-type", "d", "-delete")

    def _await_boot(self):
        wait_until(lambda: self._process.poll() is not None or self.listens(22), timeout_s=180)
        assert self._process.poll() is None, "systemd-nspawn has exited"
        self.run("systemctl is-system-running --wait || true")


def old_python_host(network, version):
    """Its python3 is this version, from pyenv."""
    prefix = subprocess.run(f"pyenv prefix {version}", shell=True, capture_output=True, text=True).stdout.strip()
    require(prefix, f"Python {version} from pyenv")
    host = Host(network, mounts=[(prefix, prefix)])
    # Its own packages are hidden: a board has none of this machine's.
    host.run(f"mount -t tmpfs -o mode=755 tmpfs {prefix}/lib/python{version}/site-packages")
    host.path("/usr/local/bin/python3").symlink_to(f"{prefix}/bin/python3")
    return host
