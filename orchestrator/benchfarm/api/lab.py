"""`farm up` and `farm down`."""

import fcntl
from collections.abc import Callable
from contextlib import closing

from benchfarm.home import Home
from benchfarm.rpc.coordinator_pb2 import Device
from benchfarm.scheduler import launcher
from benchfarm.scheduler.client import CoordinatorClient
from benchfarm.scheduler.presence import HostRecord, Presence, locked
from benchfarm.spec.errors import BadInput, FarmError
from benchfarm.spec.inventory import Devices, local_only


def up(
    home: Home,
    inventory: Devices | None,
    foreground: bool,
    notify: launcher.Notify,
    on_ready: Callable[[list[Device]], None],
) -> None:
    running = launcher.running_lab(home)
    if running and (foreground or inventory not in (None, running.inventory)):
        difference = "" if foreground else ", with another inventory"
        raise BadInput(f"a coordinator is already running{difference}", "Stop it first with `farm down`.")
    presence = Presence(home)
    wanted = HostRecord(inventory=inventory or local_only(), is_lab=True, exit_when_idle=foreground)
    with launcher.coordinator(home, wanted, notify) as record, closing(CoordinatorClient(home, notify)) as client:
        try:
            on_ready(client.list_devices())
            if foreground:
                locked(presence.alive, fcntl.LOCK_SH).close()
                if presence.address.exists():  # An orderly stop removes it.
                    raise FarmError(f"the coordinator died; its log is {presence.log}")
        except BaseException:
            if running is None:
                launcher.stop(presence, record)
            raise


def down(home: Home) -> bool:
    """Whether there was one to stop."""
    record = launcher.running_lab(home)
    if record:
        launcher.stop(Presence(home), record)
    return record is not None
