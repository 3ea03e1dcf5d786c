"""Debian root folders for test hosts. Each is made once and kept under build/."""

import fcntl
import hashlib
import shutil
import subprocess

from support import ROOT

_SUITE = "bookworm"


def systemd_root():
    # polkit is what lets a user turn on lingering for themselves.
    packages = "systemd,systemd-sysv,dbus,libpam-systemd,polkitd,openssh-server,sudo,iproute2,python3"
    return _cached("systemd", [f"--include={packages}"], lambda root: None)


def foreign_python_root(architecture):
    """Unpacked but not configured, so making it needs no emulator."""

    def unpack(root):
        for package in root.glob("var/cache/apt/archives/*.deb"):
            if package.name.startswith(("lib", "python", "zlib")):
                subprocess.run(["dpkg-deb", "--extract", package, root], check=True)

    return _cached(architecture, ["--download-only", f"--arch={architecture}", "--include=python3"], unpack)


def _cached(name, options, finish):
    folder = ROOT / "build/roots"
    folder.mkdir(parents=True, exist_ok=True)
    root = folder / f"{name}-{hashlib.sha256(repr([_SUITE, options]).encode()).hexdigest()[:8]}"
    with (folder / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            partial = root.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            # In a namespace, so that what it mounts is gone even if it is killed.
            command = ["unshare", "--mount", "debootstrap", "--variant=minbase", *options, _SUITE, partial]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout[-2000:] + done.stderr
            finish(partial)
            shutil.rmtree(partial / "var/cache/apt/archives")
            partial.rename(root)
    return root
