"""Looking after the devices, the caches and who is let in."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from benchfarm.api.request import load_inventory
from benchfarm.api.session import Session
from benchfarm.fleet.enrolments import Enrolments, Kind
from benchfarm.home import Home, current_user, is_remote
from benchfarm.plan.selection import Selection
from benchfarm.rpc.coordinator_pb2 import Diagnosis, FreedCache, Status
from benchfarm.scheduler import launcher
from benchfarm.spec.errors import BadInput, suggest
from benchfarm.spec.inventory import Devices, local_only
from benchfarm.spec.sweep import Selector


def require_own_farm(what: str) -> None:
    if is_remote():
        mend = "Run it on the coordinator's machine, with FARM_ADDRESS and FARM_CREDENTIALS unset."
        raise BadInput(f"only the farm's owner can {what}", mend)


def owners_inventory(home: Home, path: Path | None) -> Devices:
    require_own_farm("look after its agents")
    if inventory := load_inventory(path):
        return inventory
    if launcher.running_lab(home) and (roster := launcher.settled_roster(home)):
        return roster.inventory
    raise BadInput("there is no inventory", "Give one with -i, or start the lab with `farm up -i INVENTORY`.")


@contextmanager
def held(home: Home, device: str, notify: Callable[[str], None]) -> Iterator[None]:
    """The device's running jobs are done, and no others start."""
    with Session(home, notify) as session:
        client = session.open(None)
        found = [each for each in client.status().devices if each.name == device] if client else []
        if found and found[0].state == "busy":
            notify(f"waiting for the running jobs ({found[0].detail})")
        with client.hold(device) if client and found else nullcontext():
            yield


def status(session: Session) -> Status:
    if client := session.open(None):
        return client.status()
    session.notify("no coordinator is running")
    return Status(runs=session.own_archive.unfinished())


def diagnose(session: Session, inventory: Devices | None, words: list[str]) -> list[Diagnosis]:
    client = session.client(inventory)
    is_lab = is_remote() or launcher.running_lab(session.home)
    names = list(inventory or (() if is_lab else local_only()))
    if words:
        selectors = [Selector(all=[word]) for word in words]
        try:
            names = [each.name for each in Selection(client.list_devices(names)).select(selectors, ())]
        except BadInput as error:
            raise BadInput(error.message, error.mend) from None
    return client.diagnose(names)


def free_caches(session: Session, inventory: Devices | None) -> list[FreedCache]:
    if is_remote():  # The lab's caches are its owner's. Here lie only downloads.
        return [FreedCache(owner="this machine", freed_bytes=session.home.artifacts.evict(math.inf, ()))]
    return session.client(inventory).free_caches()


def enroll_user(home: Home, name: str, path: Path) -> None:
    from benchfarm.fleet.user_file import UserFile

    require_own_farm("enrol a user")
    if not name.strip() or not name.isprintable() or len(name) > 200:
        raise BadInput("this is not a name", "Use up to 200 printable characters.")
    if path.exists():
        raise BadInput(f"{path} exists", "Name a new file, or remove that one.", source="--out")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        UserFile(Enrolments(home.folder("keys")).credentials("user", name), path).write()
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}", source="--out") from None


def revoke(session: Session, name: str) -> list[Kind]:
    """A user also loses their runs and reservations."""
    require_own_farm("revoke credentials")
    enrolments = Enrolments(session.home.folder("keys"))
    kinds: list[Kind] = ["user", "agent"]
    revoked = [kind for kind in kinds if enrolments.revoke(kind, name)]
    if not revoked:
        known = [each for kind in kinds for each in enrolments.names(kind)]
        raise BadInput(f'no user or device "{name}" is enrolled', suggest(name, known, "enrolled names"))
    if "user" in revoked and name != current_user():
        store, client = session.own_archive.store, session.open(None)
        for run, user in store.runs(only_unfinished=True):
            if user == name:
                client.cancel(run.id) if client else store.cancel(run.id)
        for device, booking in store.lab.bookings().items():
            if booking.user == name:
                client.release(device) if client else store.lab.book(device, None)
    return revoked
