"""The unprivileged user that an agent runs as, when root installs it."""

from __future__ import annotations

import grp
import os
import pwd
from pathlib import Path
from typing import Any

from benchfarm_agent.setup.commands import run

_NAME = "benchfarm-agent"
_DEVICE_GROUPS = ("video", "render")  # They own the device nodes of GPUs and NPUs.


def create() -> None:
    if os.geteuid() != 0:
        return
    if not _exists():
        run("useradd", "--system", "--user-group", "--home-dir=/nonexistent", "--shell=/usr/sbin/nologin", _NAME)
    for group in grp.getgrall():
        if group.gr_name in _DEVICE_GROUPS and _NAME not in group.gr_mem:
            run("usermod", "--append", "--groups", group.gr_name, _NAME)


def delete() -> None:
    if os.geteuid() == 0 and _exists():
        run("userdel", _NAME)


def hand_over(path: Path) -> None:
    user = _user()
    os.chown(path, user.pw_uid, user.pw_gid, follow_symlinks=False)


def as_agent(home: Path) -> dict[str, Any]:
    """The options that start a subprocess as the agent's unit would."""
    user = _user()

    def drop_privileges() -> None:
        if os.geteuid() == 0:
            os.initgroups(user.pw_name, user.pw_gid)
            os.setgid(user.pw_gid)
            os.setuid(user.pw_uid)

    env = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": str(home), "USER": user.pw_name}
    return {"preexec_fn": drop_privileges, "cwd": "/", "env": env}


def _user() -> pwd.struct_passwd:
    return pwd.getpwnam(_NAME) if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())


def _exists() -> bool:
    try:
        return bool(pwd.getpwnam(_NAME))
    except KeyError:
        return False
